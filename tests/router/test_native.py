"""Recovery with real workers, and sglang-router in front of them."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
from functools import partial

import aiohttp
import pytest

from testing import peers
from testing.cluster import MODEL_NAME, complete, prompts
from testing.models import reference
from testing.waiting import free_port, until
from tests.router.puppets import CHAT, COMPLETIONS, GENERATE, Call
from tests.serving.stall import stall_after

CUT, LENGTH = 4, 12
POISON = [300, 301, 300, 302]


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


def ask(http, url, path=COMPLETIONS, **fields):
    body = {"model": MODEL_NAME, "stream": True, "stream_options": {"include_usage": True}}
    if path != GENERATE:
        body |= {"max_tokens": LENGTH, "ignore_eos": True}
    return Call(http, url + path, json.dumps(body | fields), {"Content-Type": "application/json"})


def pieces(call):
    return [choice["text"] for choice in call.choices]


def outcome(call):
    """All of a stream but its id, its time and what came from a cache."""
    if "meta_info" in (last := call.objects[-1]):
        return [item["text"] for item in call.objects], last["output_ids"]
    return call.choices, last["usage"] | {"prompt_tokens_details": None}


async def breaks_in_odd_places(http, url, sampling):
    """Two requests: one whose token CUT ends inside a character, one inside its stop string."""
    found = {}
    for seed in range(100):
        tries = [sampling | {"prompt": prompt} for prompt in prompts(40, 4, seed)]
        for fields, call in [(fields, ask(http, url, **fields)) for fields in tries]:
            said = pieces(await call)
            before, after = said[CUT - 1 : CUT + 1]
            if not before and after[:1] > "\x7f" and after[0] != "\ufffd":
                found["character"] = fields
            stop = before + after
            if before and after and "".join(said).index(stop) == len("".join(said[: CUT - 1])):
                found["stop"] = fields | {"stop": stop}
        if len(found) == 2:
            return list(found.values())
    raise AssertionError(f"found only {found}")


async def test_a_decode_killed_in_mid_stream_changes_nothing_for_the_client(cluster, http):
    router = cluster.add_router()
    cluster.add_worker("prefill")
    doomed = cluster.add_worker("decode", prepare=partial(stall_after, CUT))
    alone = cluster.add_worker("null", register=False)
    await cluster.ready(*cluster.workers[:2])
    await alone.ready()
    requests = []
    for sampling in ({"temperature": 0}, {"temperature": 1.0, "seed": 7}):
        requests += await breaks_in_odd_places(http, alone.url, sampling)
        requests.append(sampling | {"path": CHAT, "messages": [{"role": "user", "content": "Hi"}]})
        options = sampling | {"max_new_tokens": LENGTH, "ignore_eos": True}
        requests.append({"path": GENERATE, "text": "Hi", "sampling_params": options})
    requests.append(requests[-1] | {"return_logprob": True})
    unbroken = [await ask(http, alone.url, **request) for request in requests]
    assert sum(c["finish_reason"] == "stop" for call in unbroken for c in call.choices) == 2

    calls = [ask(http, router.url, **request) for request in requests]
    await until(lambda: all(len(call.objects) == CUT for call in calls), "every stream to stall")
    await cluster.ready(cluster.add_worker("decode"))
    doomed.kill()
    for call, expected in zip(calls, unbroken, strict=True):
        assert outcome(await call) == outcome(expected)
        identities = {(o.get("meta_info", o)["id"], o.get("created")) for o in call.objects}
        assert len(identities) == 1
    assert await router.metric("pdgate_router_resumes_total", mode="ids") == len(calls)
    assert await router.metric("pdgate_router_fallbacks_total") == 1  # the one with logprobs


async def test_a_resume_that_outgrew_the_prefills_pool_goes_to_a_decode_alone(cluster, http):
    router, prompt = cluster.add_router(), list(range(10, 40))
    cluster.add_worker("prefill", "--max-total-tokens", 32, "--page-size", 16)
    doomed = cluster.add_worker("decode", prepare=partial(stall_after, CUT))
    await cluster.ready()
    call = ask(http, router.url, prompt=prompt, temperature=0)
    await until(lambda: len(call.objects) == CUT, "the stream to stall")
    spare = cluster.add_worker("decode")
    await cluster.ready(spare)
    assert (await cluster.listed(spare, "ready"))["fingerprint"]
    doomed.kill()
    tokens = [token for choice in (await call).choices for token in choice["token_ids"]]
    assert tokens == reference(cluster.model).greedy_batch([prompt], LENGTH, ignore_eos=True)[0]
    assert await router.metric("pdgate_router_fallbacks_total") == 1


async def test_an_allowed_sites_page_and_any_model_name_get_past_a_workers_own_checks(cluster):
    cluster.add_router("--cors-allowed-origins", "http://chat.example", "--any-model-name")
    for role in ("prefill", "decode"):
        cluster.add_worker(role)
    await cluster.ready()
    url, fetch = cluster.router.url, {"Sec-Fetch-Site": "cross-site"}
    allowed = await complete(url, "Hi", headers=fetch | {"Origin": "http://chat.example"})
    assert (allowed.error, len(allowed.tokens)) == (None, 8)
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://chat.example"
    other = await complete(url, "Hi", headers=fetch | {"Origin": "http://other.example"})
    assert other.status == 403 and "--cors-allowed-origins" in other.error["message"]
    assert await cluster.router.metric("pdgate_router_attempt_failures_total") == 0
    for name in ("gpt-4", "default"):
        assert (await complete(url, "Hi", model=name)).tokens == allowed.tokens


async def test_with_every_prefill_killed_a_decode_prefills_for_itself(cluster):
    router = cluster.add_router()
    *prefills, decode = (cluster.add_worker(role) for role in ("prefill", "prefill", "decode"))
    await cluster.ready()
    held = [await prefill.arm(0, "hold") for prefill in prefills]
    asked = prompts(12)
    aboard = asyncio.gather(*(cluster.complete(prompt) for prompt in asked[:8]))
    for prefill, pid in zip(prefills, held, strict=True):
        await prefill.hit(pid)
    for prefill in prefills:
        prefill.kill()
    answers = await aboard + [await cluster.complete(prompt) for prompt in asked[8:]]
    assert [answer.error for answer in answers] == [None] * 12
    expected = reference(cluster.model).greedy_batch(asked, 8, ignore_eos=True)
    assert [answer.tokens for answer in answers] == expected
    assert {answer.headers["x-pdgate-prefill"] for answer in answers} == {decode.url}
    assert await router.metric("pdgate_router_fallbacks_total") == 12
    assert (await router.get("/readiness")).status_code == 200


def crash_on_poison():
    from workers.rank.models.model import ModelShard

    forward = ModelShard.forward

    def poisoned(model, step, *rest):
        if ", ".join(map(str, POISON)) in str(step.batch.tokens.tolist()):
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(model, step, *rest)

    ModelShard.forward = poisoned


async def test_a_request_that_crashes_its_rank_is_ended_before_it_takes_every_spare(cluster):
    cluster.add_router()
    for role in ("prefill", "prefill", "prefill", "decode"):
        cluster.add_worker(role, prepare=crash_on_poison)
    await cluster.ready()
    await asyncio.gather(*map(cluster.complete, prompts(6)))  # leaves links and idle connections
    answer = await cluster.complete(POISON)
    assert (answer.status, answer.error["code"]) == (500, "request_aboard_crashes")
    assert answer.error["incident"]["cause"]["rank"] == 0
    assert answer.headers["x-should-retry"] == "false"
    await until(lambda: sum(w.leader.status is not None for w in cluster.workers) == 2, "two exits")
    (prompt,) = prompts(1, seed=1)
    answer = await cluster.complete(prompt)
    assert answer.tokens == reference(cluster.model).greedy(prompt, 8, ignore_eos=True)
    living = [worker.url for worker in cluster.workers if worker.leader.status is None]
    assert [answer.headers[f"x-pdgate-{role}"] for role in ("prefill", "decode")] == living


async def test_a_short_prompt_skips_the_hand_off_when_asked_to(cluster):
    router = cluster.add_router("--min-handoff-tokens", 50)
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    for length, first in [(10, decode), (200, prefill)]:
        (prompt,) = prompts(1, length)
        answer = await cluster.complete(prompt)
        assert answer.headers["x-pdgate-prefill"] == first.url
        assert answer.tokens == reference(cluster.model).greedy(prompt, 8, ignore_eos=True)
    assert await router.metric("pdgate_router_handoffs_skipped_total") == 1


@pytest.mark.programs
async def test_sglang_router_in_front_of_our_workers_gives_reference_tokens(cluster, http):
    prefill, decode = [await cluster.add_worker(role).ready() for role in ("prefill", "decode")]
    port = free_port()
    words = shlex.split(peers.command("sglang-router").format(port=port, metrics_port=free_port()))
    words += ["--pd-disaggregation", "--worker-startup-check-interval", "1"]
    words += ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    model, url = reference(cluster.model), f"http://127.0.0.1:{port}"
    messages = [{"role": "user", "content": "Hello there"}]

    async def serving():
        try:
            return (await complete(url, "Hi", 1)).status == 200
        except (aiohttp.ClientError, ValueError):
            return False

    with subprocess.Popen(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as peer:
        try:
            await until(serving, "sglang-router to serve")
            for stream in (False, True):
                fields = {"temperature": 0, "stream": stream, "stream_options": None}
                for path, name, prompt in [
                    (COMPLETIONS, "prompt", "Once"),
                    (CHAT, "messages", messages),
                ]:
                    call = await ask(http, url, path, **fields, **{name: prompt})
                    tokens = [token for choice in call.choices for token in choice["token_ids"]]
                    assert tokens == model.greedy(prompt, LENGTH, ignore_eos=True)
            options = {"temperature": 0, "max_new_tokens": LENGTH, "ignore_eos": True}
            call = await ask(http, url, GENERATE, text="Once", sampling_params=options)
            assert call.objects[-1]["output_ids"] == model.greedy("Once", LENGTH, ignore_eos=True)
        finally:
            peer.kill()
    assert await decode.metric("pdgate_kv_handoff_bytes_total") > 0
