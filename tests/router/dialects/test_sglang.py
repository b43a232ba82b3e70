"""Aborts made at an SGLang engine, the names that they go by, and its bootstrap host."""

import pytest

from router.dialects.request_names import EARLY_ABORT_S, RequestNames
from tests.router.puppets import CHAT, DONE, GENERATE, USAGE, chunk, event, hold


def aborted(text, **cause):
    return {"text": text, "meta_info": {"id": "x", "finish_reason": {"type": "abort", **cause}}}


@pytest.mark.parametrize("layout", ["BB", "PDD"])
async def test_an_abort_ends_the_request_unless_it_reports_a_failure(stage, layout):
    await stage.start(layout=layout)
    stage.script(role := "null" if layout == "BB" else "decode", hold)
    call = stage.ask(GENERATE, text="think", rid="rollout-7")
    first = await stage.next_leg(role)
    first.reply(aborted("lost", message="Out of memory", status_code=500))
    second = await stage.next_leg(role)
    second.reply(aborted("part", message="Aborted", status_code=None))
    assert first.body["rid"] == second.body["rid"] == "rollout-7"
    assert ((await call).status, call.objects[0]["text"]) == (200, "part")
    assert await stage.metric("retries_total") == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_an_abort_at_the_prefill_ends_the_request_and_the_waiting_decode(stage, stream):
    _, decode = await stage.start()
    stage.script("prefill", hold)
    stage.script("decode", hold)
    call = stage.ask(CHAT, stream=stream, rid="rollout-7")
    leg, waiting = await stage.next_leg("prefill"), await stage.next_leg("decode")
    ending = chunk("", "abort", chat=True)
    leg.end(event(ending) + DONE) if stream else leg.reply(ending | {"usage": USAGE})
    assert [choice["finish_reason"] for choice in (await call).choices] == ["abort"]
    await waiting.closed()
    assert [c.body for c in decode.calls if c.path == "/abort_request"] == [{"rid": "rollout-7"}]
    assert len(stage.legs) == 2


async def test_a_rid_is_not_used_while_an_abort_of_it_could_hit_another_request(stage):
    await stage.start(layout="B")
    stage.script("null", hold)

    async def name_given(rid):
        call, leg = stage.ask(rid=rid), await stage.next_leg("null")
        return call, leg, leg.body["rid"]

    first, leg, name = await name_given("r-1")
    assert name == "r-1"
    for rid in "r-1", "r-10", "r-":
        call, other, name = await name_given(rid)
        assert not name.startswith("r")
        other.finish()
        assert (await call).objects[0]["id"] == rid
    leg.finish()
    await first
    again, leg, name = await name_given("r-1")
    assert name == "r-1"
    again.task.cancel()
    await leg.closed()
    assert (await name_given("r-1"))[2] != "r-1"


async def test_a_rid_is_not_used_just_after_a_stream_that_had_it(stage):
    await stage.start(layout="B")
    for _ in range(2):
        assert (await stage.ask(stream=True, rid="turn")).text == "ok"
    assert [leg.body["rid"] == "turn" for leg in stage.legs] == [True, False]


def test_names_are_kept_apart_for_each_engine_and_come_back_after_an_abort():
    names = RequestNames()
    assert not any(names.claim("a", name, 0) for name in ("", "0", "be", "HEALTH", "x" * 999))
    assert all(names.claim("a", name, 0) for name in ("r-1", "r-3", "r-20", "f" * 32))
    assert not names.claim("a", "r-2", 0) and names.claim("b", "r-2", 0)
    names.release("a", "r-20", EARLY_ABORT_S)
    assert not names.claim("a", "r-2", EARLY_ABORT_S - 1)
    assert names.claim("a", "r-2", EARLY_ABORT_S + 1)


async def test_an_older_release_gets_an_ipv6_bootstrap_host_in_brackets(stage):
    for role in "prefill", "decode":
        (await stage.add(role, host="::1")).routes["/server_info"]["version"] = "0.5.6"
    await stage.start(layout="")
    await stage.ask()
    assert [leg.body["bootstrap_host"] for leg in stage.legs] == ["[::1]", "[::1]"]


async def test_a_huge_rid_is_not_copied_into_every_event(stage):
    await stage.start(layout="B")
    call = await stage.ask(stream=True, rid="r" * 2**20)
    assert call.text == "ok" and len(call.raw) < 2**10
