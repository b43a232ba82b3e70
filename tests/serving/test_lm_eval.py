"""lm-eval scores a task through the router as it does with transformers in its own process."""

import json

import pytest

from testing.cluster import MODEL_NAME, Cluster
from testing.models import DEFAULT_MODEL
from tests.serving.clients import run_client
from tests.serving.counters import counting

pytestmark = [pytest.mark.programs, pytest.mark.timeout(900)]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a small village"]),
    ("One, two, three,", ["four", "nine", "purple"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "north"]),
    ("The opposite of hot is", ["cold", "tall", "naïve"]),
    ("日本の首都は", ["東京", "大阪", "パリ"]),
    (
        "A cluster splits the work of a language model in two. One worker reads the whole prompt "
        "at once, and another writes the answer, one token at a",
        ["time", "distance", "fair price"],
    ),
]


def write_task(folder):
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))


async def evaluate(folder, client, options):
    """For each choice: its log-likelihood, and whether greedy decoding would give it."""
    arguments = ["--model", client, "--model_args", options, "--tasks", "local", "--device", "cpu"]
    arguments += ["--include_path", folder, "--output_path", folder / client, "--log_samples"]
    await run_client("lm_eval", *arguments, "--batch_size", 4, folder=folder)
    [samples] = (folder / client).rglob("samples_local_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    scores = [score for row in rows for score in row["filtered_resps"]]
    return [float(score[0]) for score in scores], [str(score[1]) for score in scores]


async def test_local_completions_gets_the_log_likelihoods_of_transformers(tmp_path):
    write_task(tmp_path)
    expected, greedy = await evaluate(tmp_path, "hf", f"pretrained={DEFAULT_MODEL},dtype=float32")
    assert len(expected) == 18 and set(greedy) == {"True", "False"}
    with Cluster(tmp_path, DEFAULT_MODEL) as cluster:
        url = cluster.add_router().url + "/v1/completions"
        workers = cluster.add_worker("prefill"), cluster.add_worker("decode")
        await cluster.ready()
        options = f"base_url={url},model={MODEL_NAME},tokenizer={DEFAULT_MODEL},max_retries=1"
        async with counting(*workers) as (_, decode):
            found = await evaluate(tmp_path, "local-completions", options)
    assert found == (pytest.approx(expected, abs=1e-3), greedy)
    assert (decode.handoffs, decode.computed) == (18, 0)
