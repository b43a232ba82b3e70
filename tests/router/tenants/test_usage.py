"""What tenants are charged, and the limits that follow from it, at a real router."""

import json

from testing.waiting import until
from tests.router.puppets import CHAT, DONE, MODEL, USAGE, answer, chunk, event, hold
from tests.router.tenants.config_file import key

LOGGED = ("--access-log", "--log-format", "json")


def heeds_stream_options(leg):
    if not leg.body.get("stream"):
        leg.finish("ok")
    elif leg.body.get("stream_options", {}).get("include_usage"):
        leg.say("o")
        leg.finish("k")
    else:
        leg.say("o")
        leg.end(event(chunk("k", "length")) + DONE)


async def logged(stage, call):
    """The prompt and completion tokens in a request's line, and whether they are estimates."""

    def find():
        lines = map(json.loads, stage.router.log.split("\n")[:-1])
        mine = (line for line in lines if line.get("request_id") == call.headers["x-request-id"])
        return next((line for line in mine if "seconds" in line), None)

    line = await until(find, "the request's line in the log")
    return line["prompt_tokens"], line["completion_tokens"], "usage_estimated" in line


async def used(stage, tenant):
    kinds = ("prompt", "completion")
    labels = {"tenant": tenant, "model": MODEL}
    return [await stage.metric("tenant_tokens_total", kind=kind, **labels) for kind in kinds]


async def test_usage_is_exact_and_is_shown_only_to_a_client_that_asked(stage, config):
    _, decode = await stage.start(*config.write(a={}, b={}), *LOGGED)
    decode.script, asks = heeds_stream_options, {"stream_options": {"include_usage": True}}

    for fields, shown, completion in (
        ({}, [USAGE], 2),
        ({"stream": True}, [], 2),
        ({"stream": True} | asks, [USAGE], 2),
        ({"stream": True, "n": 3, "stream_options": {"include_usage": False}}, [], 6),
    ):
        call = await stage.ask(headers=key("a"), **fields)
        assert [item["usage"] for item in call.objects if "usage" in item] == shown
        assert await logged(stage, call) == (5, completion, False)

    assert [await used(stage, "a"), await used(stage, "b")] == [[20, 12], [0, 0]]
    assert '"tenant": "a"' in stage.router.log
    assert await stage.metric("tenant_time_to_first_token_seconds_count", tenant="a") == 3


async def test_a_cancelled_request_is_counted_and_a_refused_one_is_not(stage, config):
    prefill, decode = await stage.start(*config.write(a={}), *LOGGED)
    decode.script = hold
    stream = stage.ask(stream=True, headers=key("a"))
    await until(lambda: stage.metric("prefill_seconds_count"))
    (await stage.next_leg("decode")).say("a", "b", "c")
    await stream.has("abc")
    stream.task.cancel()
    assert await logged(stage, stream) == (5, 3, True)

    prefill.script = hold
    whole = stage.ask(prompt="x" * 400, headers=key("a"))
    await stage.next_leg("decode")
    whole.task.cancel()
    await stage.at_rest()
    assert await used(stage, "a") == [105, 3]

    decode.script = lambda leg: leg.refuse(400)
    assert await logged(stage, await stage.ask(headers=key("a"))) == (0, 0, False)
    assert await stage.metric("tenant_requests_total", tenant="a", status="499") == 2


async def test_a_resumed_stream_is_counted_as_its_client_sees_it(stage, config):
    await stage.start(*config.write(a={}), *LOGGED, layout="BB")
    stage.script("null", hold)
    for puppet in stage.puppets:
        puppet.routes["/tokenize"] = {"count": 2}
    call = stage.ask(stream=True, stream_options={"include_usage": True}, headers=key("a"))
    (first := await stage.next_leg("null")).say("a", "b")
    await call.has("ab")
    first.reset()
    (await stage.next_leg("null")).finish("c", usage=USAGE | {"prompt_tokens": 7})

    usage = (await call).objects[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 4)
    assert await logged(stage, call) == (5, 4, False)


async def test_with_no_tenants_the_log_has_usage_and_a_headers_name_is_no_label(stage):
    (worker,) = await stage.start(*LOGGED, layout="B")
    worker.script = heeds_stream_options

    call = await stage.ask(prompt="x" * 400, stream=True, headers={"x-smg-tenant-id": "made-up"})

    assert await logged(stage, call) == (100, 2, True) and "made-up" in stage.router.log
    assert "tenant" not in (await stage.router.get("/metrics")).text


async def test_each_limit_refuses_its_own_tenant_and_says_when_to_come_back(stage, config):
    limits = {"few": {"requests_per_minute": 2}, "small": {"tokens_per_minute": 60}}
    (worker,) = await stage.start(*config.write(**limits, one={"max_concurrent": 1}), layout="B")

    calls = [await stage.ask(headers=key("few")) for _ in range(3)]
    assert [call.status for call in calls] == [200, 200, 429]
    assert [call.headers["x-ratelimit-remaining-requests"] for call in calls] == ["1", "0", "0"]
    assert 1 <= int(calls[-1].headers["Retry-After"]) <= 30
    anthropic = await stage.ask("/v1/messages", headers=key("few"))
    assert anthropic.error["type"] == "rate_limit_error"

    worker.script = lambda leg: leg.finish("long", usage=USAGE | {"completion_tokens": 600})
    first, second = [await stage.ask(CHAT, stream=True, headers=key("small")) for _ in range(2)]
    assert (first.status, first.headers["x-ratelimit-limit-tokens"]) == (200, "60")
    assert second.status == 429 and 480 < int(second.headers["Retry-After"]) <= 546

    worker.script = hold
    running = stage.ask(headers=key("one"))
    await until(lambda: stage.metric("tenant_requests_in_flight", tenant="one"))
    assert (await stage.ask(headers=key("one"))).error["code"] == "rate_limit_exceeded"
    running.task.cancel()
    await stage.at_rest()
    worker.script = answer
    assert (await stage.ask(headers=key("one"))).status == 200
