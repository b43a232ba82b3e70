"""Ways in which PD routers are known to hang, lie or blame the wrong worker."""

import asyncio
import json
import resource
import signal

import psutil
import pytest

from testing.waiting import until
from tests.router.puppets import CHAT, DONE, GENERATE, Leg, answer, chunk, event, hold

both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
async def test_a_reset_decode_is_named_and_its_prefill_leg_is_cancelled(stage, stream):
    prefill, decode = await stage.start()
    prefill.script = decode.script = hold
    call = stage.ask(stream=stream)
    waiting, leg = await stage.next_leg("prefill"), await stage.next_leg("decode")
    decode.script = Leg.reset
    leg.reset()
    await call
    assert (call.status, call.error["owner"]) == (502, "decode")
    assert decode.url in call.error["message"]
    await waiting.closed()
    await stage.serves()


async def test_a_lone_decode_that_lives_is_tried_again_after_a_reset(stage):
    _, decode = await stage.start()
    decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a")
    await call.has("a")
    leg.reset()
    (await stage.next_leg("decode")).finish("b")
    assert (await call).text == "ab" and not call.error


async def test_a_stream_that_flows_outlives_a_failing_health_check(stage):
    probes = ("--health-check-interval-secs", 0.1, "--health-failure-threshold", 1)
    _, decode = await stage.start(*probes)
    decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a")
    await call.has("a")
    decode.routes = {}

    async def is_out():
        leg.say("a")
        return (await stage.router.get(f"/workers/{decode.url}")).json()["state"] == "dead"

    await until(is_out)
    leg.finish("b")
    assert (await call).text.endswith("ab") and not call.error


async def test_a_stream_may_pause_again_once_its_decode_has_proved_alive(stage):
    probes = ("--health-check-interval-secs", 0.1, "--health-failure-threshold", 1)
    _, decode = await stage.start(*probes, "--inter-token-timeout-secs", 3, "--disable-retries")
    decode.script, routes = hold, decode.routes
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a")
    await call.has("a")
    for decode.routes, state in (({}, "dead"), (routes, "ready")):

        async def is_shown(state=state):
            leg.say("a")
            return (await stage.router.get(f"/workers/{decode.url}")).json()["state"] == state

        await until(is_shown)
    assert (await call).error["code"] == "token_timeout"  # and not the death, a second later


async def test_workers_that_read_one_body_differently_are_not_the_clients_fault(stage):
    await stage.start(layout="PDD")
    stage.script("decode", hold)
    call, first = stage.ask(), await stage.next_leg("decode")
    first.refuse(400, "different prompts", code="prompt_mismatch")
    answer(await stage.next_leg("decode"))
    assert (await call).text == "ok"
    assert await stage.metric("attempt_failures_total", owner="link") == 1


async def test_an_unknown_model_is_no_404_until_the_router_knows_its_workers(stage):
    silent = await stage.add("null", model="other")
    silent.frozen = True
    stage.puppets.remove(silent)
    await stage.start("--worker-urls", silent.url, "--health-check-timeout-secs", 2)
    stage.puppets.append(silent)
    seen = []

    async def is_final():
        seen.append((await stage.ask(model="other")).status)
        return seen[-1] == 404

    await until(is_final)
    assert set(seen[:-1]) == {503}


async def test_an_engine_without_generate_gives_a_404_and_opens_no_breaker(stage):
    (worker,) = await stage.start("--cb-failure-threshold", 1, layout="B")
    worker.script = lambda leg: leg.reply({"detail": "Not Found"}, 404)
    call = await stage.ask(GENERATE, text="Hi")
    assert (call.status, call.error["owner"], len(worker.legs)) == (404, "client", 1)
    await stage.serves()


async def test_a_prefills_error_reaches_the_client_while_the_decode_holds(stage):
    prefill, decode = await stage.start("--retry-initial-backoff-ms", 1)
    prefill.script, decode.script = lambda leg: leg.refuse(500, "layouts differ"), hold
    call = await stage.ask(stream=True)
    assert (call.status, call.error["owner"]) == (500, "prefill")
    assert "layouts differ" in call.error["message"]
    assert len(prefill.legs) == 5
    await until(lambda: all(leg.hung_up for leg in decode.legs))
    await stage.serves()


async def test_a_decodes_400_on_a_stream_is_a_real_400_and_opens_no_breaker(stage):
    prefill, decode = await stage.start("--cb-failure-threshold", 2)
    prefill.script, decode.script = hold, lambda leg: leg.refuse(400, "too long", param="prompt")
    for _ in range(50):
        call = await stage.ask(stream=True)
        assert (call.status, call.error["message"], call.error["param"]) == (
            400,
            "too long",
            "prompt",
        )
    assert len(decode.legs) == 50
    await stage.serves()


ABORTED = {"meta_info": {"finish_reason": {"type": "abort", "message": "bad", "status_code": 500}}}


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_failures_inside_a_200_are_retried_unseen(stage, role):
    await stage.start()
    opening = event(chunk("", chat=True, role="assistant", id="lost"))
    for fault, stream in [
        (
            lambda leg: leg.end(opening + event({"error": {"message": "x", "code": 500}}) + DONE),
            True,
        ),
        (lambda leg: leg.end(event(ABORTED) + DONE), True),
        (lambda leg: leg.reply(chunk("half", "abort")), False),
        (lambda leg: leg.reply({"object": "error", "message": "x", "code": 500}), False),
    ]:
        stage.script("prefill", hold)
        stage.script("decode", hold)
        call = stage.ask(CHAT, stream=stream)
        legs = {name: await stage.next_leg(name) for name in ("prefill", "decode")}
        fault(legs[role])
        answer(await stage.next_leg("prefill"))
        answer(await stage.next_leg("decode"))
        await call
        assert (call.status, call.text, {item["id"] for item in call.objects}) == (
            200,
            "ok",
            {"first"},
        )
    assert await stage.metric("attempt_failures_total", owner=role) == 4


@pytest.mark.parametrize(
    "cut",
    [
        Leg.end,
        Leg.reset,
        lambda leg: leg.end(DONE),
        lambda leg: leg.end(event(chunk("", "stop"))),
        lambda leg: leg.write(b'data: {"choices": [{"te\n\n'),
        lambda leg: leg.writer.write(b"no chunk size\r\n"),
    ],
)
async def test_a_cut_stream_ends_in_an_error_event_that_names_the_decode(stage, cut):
    _, decode = await stage.start("--disable-text-resume")
    decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a", "b", "c")
    await call.has("abc")
    cut(leg)
    await call
    assert decode.url in call.error["message"]
    assert call.raw.endswith(b"}\n\n" + DONE) and call.raw.count(DONE) == 1
    assert not any(choice["finish_reason"] for choice in call.choices)
    assert await stage.metric("requests_total", status="502", owner="decode") == 1


async def test_a_huge_event_and_torn_characters_arrive_unchanged(stage):
    _, decode = await stage.start()
    decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    huge, torn = (
        event(chunk("x" * 2**21)),
        event(chunk("日本語🙂")) + event(chunk("", "stop")) + DONE,
    )
    leg.write(huge)
    for byte in torn:
        leg.write(bytes([byte]))
    leg.end()
    assert (await call).raw == huge + torn


async def test_hang_ups_leave_exactly_the_live_load_and_open_no_breaker(stage):
    prefill, decode = await stage.start("--cb-failure-threshold", 2)
    prefill.script = decode.script = hold
    kept, kept_leg = stage.ask(stream=True), await stage.next_leg("decode")
    kept_leg.say("a")
    calls = [stage.ask(stream=number % 4 > 0) for number in range(200)]
    await until(lambda: len(prefill.legs) == len(decode.legs) == 201)
    talking = [leg for leg in decode.legs[1::2] if leg.body["stream"]]
    for leg in talking:
        leg.say("a")
    await until(lambda: sum(call.text == "a" for call in calls) == len(talking))
    for call in calls:
        call.task.cancel()
    await until(lambda: sum(leg.hung_up for leg in stage.legs) == 400)
    assert await stage.metric("worker_bookings", worker=decode.url) == 1
    assert await stage.metric("requests_total", status="499", owner="client") == 200
    kept_leg.finish("b")
    assert (await kept).text == "ab"
    await stage.serves()


async def test_a_prefill_that_keeps_failing_is_still_tried_when_there_is_no_other(stage):
    flags = ("--disable-retries", "--cb-failure-threshold", 3, "--cb-timeout-duration-secs", 2)
    prefill, decode = await stage.start(*flags)
    prefill.script, decode.script = lambda leg: leg.refuse(500), hold
    for _ in range(6):
        assert (await stage.ask()).status == 500
    assert len(prefill.legs) == 6
    await stage.serves()


async def test_a_reused_socket_that_closes_costs_a_new_room_and_no_blame(stage):
    prefill, decode = await stage.start("--disable-retries", "--cb-failure-threshold", 1)
    prefill.script = hold
    seen = set()

    def close_if_reused(leg):
        leg.writer.close() if leg.writer in seen else answer(leg)
        seen.add(leg.writer)

    decode.script = close_if_reused
    while len(seen) == len(
        decode.legs
    ):  # until a socket was reused, which is nearly always at once
        assert (await stage.ask(headers={"x-request-id": "same"})).text == "ok"
    assert decode.legs[-1].body["bootstrap_room"] != decode.legs[-2].body["bootstrap_room"]
    assert await stage.metric("attempt_failures_total", kind="stale") == 1
    await stage.serves()


async def test_legs_share_a_room_and_attempts_never_do(stage):
    prefill, decode = await stage.start()
    prefill.script = decode.script = hold
    for _ in range(2):
        call = stage.ask(headers={"x-request-id": "same"}, bootstrap_room=7)
        await stage.next_leg("prefill")
        (await stage.next_leg("decode")).refuse(503)
        await stage.next_leg("prefill")
        answer(await stage.next_leg("decode"))
        assert (await call).headers["x-request-id"] == "same"
    rooms = [leg.body["bootstrap_room"] for leg in decode.legs]
    assert rooms == [leg.body["bootstrap_room"] for leg in prefill.legs]
    assert len(set(rooms)) == 4 and all(2**40 < room < 2**63 for room in rooms)


async def test_a_failed_transfer_is_the_links_fault_and_another_pair_is_tried(stage):
    await stage.start(layout="PDD")
    stage.script("decode", hold)
    call, first = stage.ask(), await stage.next_leg("decode")
    first.refuse(500, "Decode transfer failed for request")
    second = await stage.next_leg("decode")
    answer(second)
    assert second.puppet is not first.puppet
    assert (await call).headers["x-pdgate-decode"] == second.puppet.url
    assert await stage.metric("attempt_failures_total", owner="link") == 1


async def test_requests_leave_a_frozen_worker_when_it_is_found_dead(stage):
    probes = ("--health-check-interval-secs", 0.1, "--health-check-timeout-secs", 1)
    await stage.start(*probes, "--health-failure-threshold", 2, layout="PDD")
    stage.script("decode", hold)
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a")
    leg.puppet.frozen = True
    (await stage.next_leg("decode")).finish("b")
    assert (await call).text == "ab"
    await leg.closed()


@pytest.mark.parametrize(
    ("flag", "code", "said"),
    [
        ("--first-token-timeout-secs", "first_token_timeout", ""),
        ("--inter-token-timeout-secs", "token_timeout", "a"),
        ("--request-timeout-secs", "request_timeout", ""),
    ],
)
async def test_each_deadline_ends_a_silent_request(stage, flag, code, said):
    prefill, decode = await stage.start(flag, 0.3, "--disable-retries")
    prefill.script, decode.script = hold, lambda leg: leg.say(*said)
    call = await stage.ask(stream=True)
    assert (call.status, call.text) == (200 if said else 504, said)
    assert call.error["code"] == code and decode.url in call.error["message"]
    await until(lambda: all(leg.hung_up for leg in stage.legs))


async def test_a_prefill_that_fails_after_the_first_token_does_not_matter(stage):
    prefill, decode = await stage.start()
    prefill.script = decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    await stage.next_leg("prefill")
    leg.say("a")
    await call.has("a")
    prefill.kill()
    await stage.router.get("/health")  # the router has seen the reset
    leg.finish("b")
    assert (await call).text == "ab" and len(decode.legs) == 1


async def test_a_reader_that_stops_costs_bounded_memory_and_is_cut_off(stage):
    prefill, decode = await stage.start("--write-timeout-secs", 0.5)
    prefill.script = decode.script = hold
    process = psutil.Process(stage.router.pid)
    before, call = process.memory_info().rss, stage.ask(stream=True)
    call.reading.clear()
    leg, data, sent = await stage.next_leg("decode"), event(chunk("x" * 2**16)), 0
    with pytest.raises(ConnectionError):
        while sent < 2**29:
            leg.write(data)
            sent += len(data)
            await leg.writer.drain()
    assert process.memory_info().rss - before < 2**25
    await (await stage.next_leg("prefill")).closed()
    await stage.at_rest()
    assert await stage.metric("requests_total", status="408", owner="client") == 1
    assert await stage.metric("attempt_failures_total") == 0


async def test_a_slow_reader_that_catches_up_loses_nothing_and_blames_no_worker(stage):
    _, decode = await stage.start()
    decode.script = hold
    call = stage.ask(stream=True)
    call.reading.clear()
    leg = await stage.next_leg("decode")
    leg.say(*["x" * 2**16] * 400)
    leg.finish("end")
    await until(lambda: call.raw)
    await stage.router.get("/health")
    assert leg.writer.transport.get_write_buffer_size() > 0  # it was held back, not swallowed
    call.reading.set()
    assert (await call).text == "x" * 2**16 * 400 + "end"


async def test_the_routers_own_file_limit_is_not_blamed_on_a_worker(stage):
    await stage.start("--disable-health-check", "--disable-retries", "--cb-failure-threshold", 1)
    process = psutil.Process(stage.router.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    call = await stage.ask()  # on the connection that waited for readiness
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (call.status, call.error["owner"]) == (503, "router")
    assert "Too many open files" in call.error["message"]
    await stage.serves()


async def test_sigterm_turns_unready_and_lets_streams_finish(stage):
    _, decode = await stage.start()
    decode.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("decode")
    leg.say("a")
    stage.router.signal(signal.SIGTERM)
    await stage.router.answers("/readiness", 503)
    assert (await stage.ask()).error["code"] == "draining"
    leg.finish("b")
    assert (await call).text == "ab"
    assert await stage.router.exited() == 0


async def test_what_outlasts_the_grace_period_gets_an_error_event(stage):
    _, decode = await stage.start("--shutdown-grace-period-secs", 0.1)
    decode.script = lambda leg: leg.say("a")
    call = stage.ask(stream=True)
    await call.has("a")
    stage.router.signal(signal.SIGTERM)
    assert (await call).error["code"] == "draining" and call.raw.endswith(DONE)
    assert await stage.router.exited() == 0


@pytest.mark.parametrize("limit", ["--max-concurrent-requests", "--rate-limit-tokens-per-second"])
async def test_what_is_still_queued_after_the_grace_period_gets_an_error_too(stage, limit):
    _, decode = await stage.start("--shutdown-grace-period-secs", 0.1, limit, 1)
    decode.script = hold
    calls = [stage.ask() for _ in range(60)]

    async def all_have_come():
        return (
            await stage.metric("requests_queued") + await stage.metric("requests_in_flight") == 60
        )

    await until(all_have_come)
    stage.router.signal(signal.SIGTERM)
    assert [(await call).error["code"] for call in calls] == ["draining"] * 60
    assert await stage.router.exited() == 0


async def test_the_end_of_a_reply_waits_for_its_reader_no_longer_than_the_request_may(stage):
    _, decode = await stage.start("--request-timeout-secs", 3, "--write-timeout-secs", 3600)
    decode.script = lambda leg: leg.finish("x" * 2**25)
    call = stage.ask()
    call.reading.clear()
    await until(lambda: call.status == 200)

    async def has_ended():
        return await stage.metric("requests_total")

    await until(has_ended)


async def test_overload_fills_a_bounded_queue_and_then_gets_429(stage):
    _, decode = await stage.start("--max-concurrent-requests", 2, "--queue-size", 3)
    decode.script = hold
    calls = [stage.ask() for _ in range(8)]
    await until(lambda: sum(call.status == 429 for call in calls) == 3)
    assert await stage.metric("requests_queued") == 3
    for _ in range(5):
        answer(await stage.next_leg("decode"))
    await asyncio.gather(*(call.task for call in calls))
    assert sorted(call.status for call in calls) == [200] * 5 + [429] * 3
    assert all(call.headers["Retry-After"] == "1" for call in calls if call.status == 429)
    await stage.serves()


@both_ways
async def test_the_prompts_logprobs_come_from_the_prefill_even_if_it_answers_last(stage, stream):
    def send(leg, scores):
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": scores}
        value = {"text": "ok", "meta_info": meta}
        leg.end(event(value) + DONE) if stream else leg.reply(value)

    prefill, decode = await stage.start()
    prefill.script, decode.script = hold, lambda leg: send(leg, [])
    call = stage.ask(GENERATE, text="Hi", return_logprob=True, stream=stream)
    await stage.next_leg("decode")
    await stage.router.get("/health")
    send(await stage.next_leg("prefill"), [[-1.5, 7, None]])
    assert (await call).objects[-1]["meta_info"]["input_token_logprobs"] == [[-1.5, 7, None]]


async def test_a_failure_is_logged_with_the_request_the_room_and_the_trace(stage):
    _, decode = await stage.start("--log-format", "json", "--disable-retries")
    decode.script = lambda leg: leg.refuse(500, "two\nlines")
    headers = {"x-request-id": "r-1", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    await stage.ask(headers=headers)
    await stage.at_rest()
    lines = [json.loads(line) for line in stage.router.log.splitlines()]
    ours = [line for line in lines if line.get("request_id") == "r-1"]
    room = decode.legs[0].body["bootstrap_room"]
    assert [(line["room"], line["trace_id"], line["owner"]) for line in ours] == [
        (room, "a" * 32, "decode")
    ] * 2
