"""Phases and spans across a real router and native workers."""

import asyncio
import time

import pytest

from testing.cluster import MODEL_NAME, Answer, prompts
from testing.waiting import until
from tests.compat.release import released
from tests.router.traffic.collector import CLIENTS_SPAN, QUICK, TRACE, TRACEPARENT, Collector
from tests.router.traffic.reading import record_of, server_timing, spent

DELAY_S, LAYERS = 0.4, 4
KEEP_ALL = ("--slow-request-secs", 1e-6)
OVERHANG_S = 0.25
"""A worker's span ends just after it has written its reply, which may end the router's span."""


async def timed(cluster, prompt, tokens, **options):
    """The answer and its record, whose phases must add up to what the client measured."""
    began = time.monotonic()
    answer = await cluster.complete(prompt, tokens, **options)
    measured = time.monotonic() - began
    assert (answer.error, len(answer.tokens)) == (None, tokens)
    record = await record_of(cluster.router, answer.headers["x-request-id"])
    print(f"the client measured {measured:.4f} s, and the phases are {dict(spent(record))}")
    # The router may finish just after the client has the answer, but always before it gives out
    # the record.
    assert measured - DELAY_S < spent(record).total() <= time.monotonic() - began + 0.001
    return answer, record


async def test_a_delay_shows_in_its_phase_and_a_retried_and_resumed_request_is_one_trace(cluster):
    async with (collector := Collector()).over_http() as flags:
        cluster.add_router(*flags, *KEEP_ALL, env=QUICK)
        prefill, decode, spare = (
            cluster.add_worker(role, *flags, "--rank-timeout", 30, env=QUICK, start=start)
            for role, start in (("prefill", True), ("decode", True), ("decode", False))
        )
        await cluster.ready(prefill, decode)
        await check_delays(cluster, prefill, decode)
        await cluster.ready(spare.start())
        await check_trace(cluster, collector, prefill, [decode, spare])


async def check_delays(cluster, prefill, decode):
    warm, *others = prompts(4)
    await cluster.complete(warm, 2)
    body = {"model": MODEL_NAME, "prompt": warm, "max_tokens": 2, "ignore_eos": True}
    pid = await decode.arm(0, f"slow:{DELAY_S / LAYERS}")
    whole = await cluster.router.post("/v1/completions", body)
    decode.disarm(pid)
    timing = server_timing(whole.headers)
    assert timing["decode"] > 0.75 * DELAY_S and "unknown" not in timing
    assert "x-pdgate-timing" not in whole.headers

    plants = {
        "prefill": (prefill, f"slow:{DELAY_S / LAYERS}", "layer"),
        "handoff": (decode, f"slow:{DELAY_S}", "transfer"),
        "decode": (decode, f"slow:{DELAY_S / LAYERS}", "layer"),
    }
    for prompt, (phase, (worker, *fault)) in zip(others, plants.items(), strict=True):
        pid = await worker.arm(0, *fault)
        answer, record = await timed(cluster, prompt, 2, stream_options=None)
        worker.disarm(pid)
        # A rank may begin its pause a moment before the leader notes that the phase has begun.
        assert spent(record)[phase] > 0.75 * DELAY_S and "unknown" not in spent(record)
        assert (record["prompt_tokens"], record["completion_tokens"]) == (len(prompt), 2)
        if phase != "decode":
            assert server_timing(answer.headers)[phase] > 0.75 * DELAY_S


async def check_trace(cluster, collector, prefill, decodes):
    """The first hand-off fails, and then the decode that streams the answer does."""
    pids = {decode: await decode.arm(0, "slow:0.2") for decode in decodes}
    sender = await prefill.arm(0, "fail-link", "transfer")
    failures = cluster.router.log.count("an attempt failed")
    answer = Answer()
    asking = asyncio.create_task(
        timed(cluster, prompts(1, seed=1)[0], 20, answer=answer, headers=TRACEPARENT)
    )
    await until(lambda: cluster.router.log.count("an attempt failed") > failures, "a failure")
    prefill.disarm(sender)
    await until(lambda: answer.tokens, "a first token")
    serving = next(each for each in decodes if each.url == answer.headers["x-pdgate-decode"])
    for decode, pid in pids.items():
        if decode is not serving:
            decode.disarm(pid)
    await serving.arm(0, "raise")
    _, record = await asking
    assert record["trace_id"] == TRACE and record["completion_tokens"] == 20

    def attempts_with_legs():
        requests = collector.under(CLIENTS_SPAN)
        attempts = collector.under(requests[0].id)[1:] if requests else []
        legs = [len({*each.attributes.values()} & urls) for each in attempts]
        return attempts and legs == [len(collector.under(a.id)) for a in attempts] and attempts

    urls = {worker.url for worker in (prefill, *decodes)}
    attempts = await until(attempts_with_legs, "the spans of every leg")
    *retried, broken, resumed = attempts
    assert retried and all(each.attributes["error.type"] == "link_broken" for each in retried)
    assert broken.failed and broken.attributes["pdgate.decode"] == serving.url
    assert resumed.attributes["pdgate.resumes"] and not resumed.failed
    assert len(attempts) == len(record["attempts"])
    legs = {leg.attributes["pdgate.leg"]: leg for leg in collector.under(retried[0].id)}
    names = [span.name for span in collector.under(legs["prefill"].id)]
    assert names == ["tokenize", "link", "prefill_queue", "prefill", "handoff"]
    assert collector.under(legs["decode"].id)[-1].name == "await_kv"

    by_id = {span.id: span for span in collector.spans if span.trace == TRACE}
    [request] = collector.under(CLIENTS_SPAN)
    for span in by_id.values():
        parent = span if span is request else by_id[span.parent]
        slack = 0.001 if span.service == parent.service else OVERHANG_S
        assert parent.start - 0.001 <= span.start <= span.end <= parent.end + slack, (span, parent)
    phases = [value for key, value in request.attributes.items() if "pdgate.phase." in key]
    assert sum(phases) == pytest.approx(request.end - request.start, abs=0.001)


@pytest.mark.programs
async def test_a_released_worker_leaves_its_phases_unknown(cluster):
    for old_role, known in ("prefill", {"dispatch"}), ("decode", set()):
        cluster.add_router(*KEEP_ALL)
        workers = [
            cluster.add_worker(role, **(released() if role == old_role else {}))
            for role in ("prefill", "decode")
        ]
        await cluster.ready(*workers)
        _, record = await timed(cluster, prompts(1)[0], 4)
        assert spent(record).keys() >= {"unknown", "decode", *known}
        assert not spent(record).keys() & {"prefill", "handoff"}
        cluster.stop()
