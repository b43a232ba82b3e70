"""`pdgate bench` against a real cluster, alone and beside guidellm."""

import json

import pytest

from pdgate.bench import BenchSettings
from pdgate.bench.load import Load
from pdgate.bench.report import summarize
from pdgate.bench.workload import make_workload
from tests.serving.clients import run_client
from tests.serving.counters import counting

# guidellm times only chunks with text, so the tiny model must write letters, not random bytes.
LETTERS = {"logit_bias": {str(token): 100 for token in range(259, 320)}}


async def bench(cluster, **flags):
    settings = BenchSettings(url=cluster.router.url, **flags)
    load = Load(settings, make_workload(settings))
    await load.send()
    return summarize(load.outcomes, settings.slo_ttft, settings.slo_tpot)


@pytest.fixture
async def workers(cluster):
    cluster.add_router()
    started = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    return started


async def test_its_counts_are_the_workers_own(cluster, workers, tmp_path):
    row = {"timestamp": 0, "input_length": 800, "output_length": 80}
    rows = [json.dumps(row | {"hash_ids": [0, number]}) for number in range(1, 11)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(rows))
    async with counting(*workers) as (prefill, decode):
        report = await bench(
            cluster, trace=trace, length_scale=1 / 8, vocab_size=320, max_concurrency=1
        )
    assert (report.completed, report.short, report.prompt_tokens) == (10, 0, 1000)
    assert report.cached_tokens == 1000 - prefill.computed == 9 * 64
    assert report.output_tokens == prefill.generated + decode.generated == 100
    chat = await bench(cluster, endpoint="chat", num_prompts=5, input_len=8, output_len=4)
    assert (chat.completed, chat.output_tokens) == (5, 20)


@pytest.mark.programs
@pytest.mark.timeout(900)
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
async def test_guidellm_has_no_errors_and_the_same_figures(cluster, workers, tmp_path, route):
    # Sleeping layers set the pace, so that the two runs are alike however busy the machine is.
    await bench(cluster, num_prompts=1, output_len=2)
    await workers[0].arm(0, "slow:0.15")
    await workers[1].arm(0, "slow:0.03")
    backend = {"kind": "openai_http", "target": cluster.router.url, "request_format": route}
    await run_client(
        *("guidellm", "run", "--disable-console-interactive"),
        *("--backend", json.dumps(backend | {"extras": {"body": LETTERS}})),
        *("--tokenizer", f"kind=huggingface_auto,model={cluster.model}"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=8"),
        *("--profile", "kind=synchronous", "--constraint", "kind=max_requests,count=9"),
        *("--output", f"kind=json,path={tmp_path / 'guidellm.json'}"),
        folder=tmp_path,
    )
    theirs = json.loads((tmp_path / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    endpoint = "chat" if "chat" in route else "completions"
    load = {"num_prompts": 9, "max_concurrency": 1, "input_len": 16, "output_len": 8}
    ours = await bench(cluster, endpoint=endpoint, extra_body=LETTERS, **load)

    totals = theirs["request_totals"]
    # GuideLLM signals its end before it queues its last result, which a busy machine then loses.
    assert totals["successful"] in (8, 9) and (totals["errored"], totals["incomplete"]) == (0, 0)
    assert (ours.completed, ours.output_tokens) == (9, 72)
    assert theirs["output_token_count"]["successful"]["total_sum"] == 8 * totals["successful"]
    for name, statistic, figure in (
        ("time_to_first_token_ms", "median", 1000 * ours.ttft_s.p50),
        ("inter_token_latency_ms", "median", 1000 * ours.tpot_s.p50),
        ("request_latency", "median", ours.latency_s.p50),
        ("output_tokens_per_second", "mean", ours.output_tokens_per_s),
    ):
        print(name, figure, theirs[name]["successful"][statistic])
        assert figure == pytest.approx(theirs[name]["successful"][statistic], rel=0.2), name
