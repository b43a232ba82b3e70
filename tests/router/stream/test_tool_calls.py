"""With an engine that cannot resume inside a tool call, a client never sees half of one."""

from testing.waiting import until
from tests.router.puppets import CHAT, DONE, chunk, event, hold

TOOLS = [{"type": "function", "function": {"name": "look"}}]


def part_of_call(arguments):
    call = {"index": 0, "function": {"arguments": arguments}}
    return event(chunk(None, chat=True, tool_calls=[call]))


def arguments_in(call):
    calls = [each for choice in call.choices for each in choice["delta"].get("tool_calls", ())]
    return "".join(each["function"]["arguments"] for each in calls)


async def half_way_through_a_call(stage, *flags):
    await stage.start(*flags, layout="PDD")
    stage.script("decode", hold)
    call, leg = stage.ask(CHAT, tools=TOOLS, stream=True), await stage.next_leg("decode")
    leg.write(part_of_call('{"lost'))

    async def router_has_it():
        return await stage.metric("time_to_first_token_seconds_count")

    await until(router_has_it)
    return call, leg


async def test_a_break_inside_a_call_is_retried_unseen(stage):
    call, first = await half_way_through_a_call(stage)
    assert not call.raw

    first.reset()
    second = await stage.next_leg("decode")
    second.write(part_of_call('{"a"') + part_of_call(": 1}"))
    second.end(event(chunk("", "tool_calls", chat=True)) + DONE)

    assert arguments_in(await call) == '{"a": 1}' and not call.error
    assert second.body["messages"] == first.body["messages"]


async def test_a_flag_lets_calls_stream_and_a_break_is_then_an_error(stage):
    call, first = await half_way_through_a_call(stage, "--stream-tool-calls")
    await until(lambda: call.raw)

    first.reset()

    assert (await call).error["owner"] == "decode" and arguments_in(call) == '{"lost'


async def test_a_held_call_that_stalls_meets_the_deadline_between_tokens(stage):
    await half_way_through_a_call(stage, "--inter-token-timeout-secs", 0.3)

    await stage.next_leg("decode")

    assert await stage.metric("attempt_failures_total", kind="stalled", owner="decode") >= 1
