"""A third-party engine's broken stream goes on elsewhere, from its text."""

import os

import pytest

from tests.router.puppets import CHAT, COMPLETIONS, chunk, event, hold

USER = {"role": "user", "content": "Hi"}


async def broken(stage, path, said, **fields):
    await stage.start(layout="PDD")
    stage.script("decode", hold)
    call, leg = stage.ask(path, stream=True, **fields), await stage.next_leg("decode")
    if path == CHAT:
        leg.say("", role="assistant")
    leg.say(*said)
    await call.has("".join(said))
    return call, leg


async def test_a_completion_keeps_its_id_its_limit_and_its_usage(stage):
    said = [" word"] * 500  # enough to be folded more than once on the way
    call, leg = await broken(stage, COMPLETIONS, said, max_tokens=510, min_tokens=505)
    for puppet in stage.puppets:
        puppet.routes["/tokenize"] = {"count": 502}  # some events held two tokens
    leg.write(event(chunk(" torn"))[:-9])
    leg.puppet.kill()
    second = await stage.next_leg("decode")
    assert second.body["prompt"] == "Hi" + "".join(said)
    assert (second.body["max_tokens"], second.body["min_tokens"]) == (8, 3)
    usage = {"prompt_tokens": 503, "completion_tokens": 8, "total_tokens": 511}
    second.finish(" end", id="second", usage=usage)
    await call
    assert call.text == "".join(said) + " end"
    assert {item["id"] for item in call.objects} == {"first"}
    assert call.objects[-1]["usage"] == usage | {"prompt_tokens": 1, "completion_tokens": 510}
    assert await stage.metric("resumes_total", mode="text") == 1
    assert "resuming a stream from its text" in stage.router.log


async def test_a_chat_repeats_neither_its_role_nor_a_trailing_space(stage):
    call, leg = await broken(stage, CHAT, ["One", " "], max_completion_tokens=9)
    leg.puppet.kill()
    second = await stage.next_leg("decode")
    assert second.body["messages"] == [USER, {"role": "assistant", "content": "One"}]
    assert second.body["continue_final_message"] and not second.body["add_generation_prompt"]
    assert second.body["max_completion_tokens"] == 8
    second.say("", role="assistant")
    second.say(" two")
    second.finish(" three")
    assert (await call).text == "One two three"
    assert sum("role" in choice["delta"] for choice in call.choices) == 1


async def test_a_continued_message_grows_through_two_breaks(stage):
    messages = [USER, {"role": "assistant", "content": "Well", "name": "x"}]
    call, leg = await broken(stage, CHAT, [" a"], messages=messages, continue_final_message=True)
    leg.end()
    second = await stage.next_leg("decode")
    second.say(" b")
    second.end()
    third = await stage.next_leg("decode")
    assert third.body["messages"] == [USER, messages[1] | {"content": "Well a b"}]
    third.finish(" c")
    assert (await call).text == " a b c"


async def test_a_stream_that_lost_only_its_ending_gets_no_token_beyond_its_limit(stage):
    call, leg = await broken(stage, COMPLETIONS, [" a", " b"], max_tokens=2)
    leg.puppet.kill()
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    (await stage.next_leg("decode")).finish(" extra", usage=usage)
    assert (await call).text == " a b"
    assert call.choices[-1]["finish_reason"] == "length"
    assert call.objects[-1]["usage"] == {
        "prompt_tokens": 1,
        "completion_tokens": 2,
        "total_tokens": 3,
    }


@pytest.mark.parametrize(
    ("path", "fields", "delta"),
    [
        (CHAT, {"tools": [{"type": "function"}], "tool_choice": "required"}, {}),
        (CHAT, {"include_reasoning": False}, {}),
        (CHAT, {"response_format": {"type": "json_object"}}, {}),
        (CHAT, {}, {"reasoning_content": "Hmm"}),
        (COMPLETIONS, {"logprobs": 0}, {}),
        (COMPLETIONS, {"prompt": [1, 2]}, {}),
    ],
)
async def test_what_is_not_plain_text_ends_in_an_error_instead(stage, path, fields, delta):
    call, leg = await broken(stage, path, ["a"], **fields)
    leg.say("b", **delta)
    await call.has("ab")
    leg.puppet.kill()
    assert leg.puppet.url in (await call).error["message"]
    assert sum(leg.puppet.role == "decode" for leg in stage.legs) == 1


async def test_a_refused_resume_ends_with_the_first_cause(stage):
    call, leg = await broken(stage, COMPLETIONS, ["a"])
    leg.puppet.kill()
    (await stage.next_leg("decode")).refuse(400, "the prompt is too long")
    await call
    assert call.error["owner"] == "decode" and leg.puppet.url in call.error["message"]
    assert "the prompt is too long" in stage.router.log


async def test_a_stream_of_many_megabytes_is_still_resumed(stage):
    call, leg = await broken(stage, COMPLETIONS, ["a"], max_tokens=999)
    for _ in range(12):
        leg.say("b", padding=os.urandom(2**19).hex())
    await call.has("a" + "b" * 12)
    leg.puppet.kill()
    (second := await stage.next_leg("decode")).finish("c")
    assert (second.body["prompt"], (await call).text) == ("Hia" + "b" * 12, "a" + "b" * 12 + "c")


async def test_a_request_that_sent_only_blanks_runs_again_whatever_it_asks_for(stage):
    call, leg = await broken(stage, CHAT, ["\n"], response_format={"type": "json_object"})
    leg.puppet.kill()
    second = await stage.next_leg("decode")
    assert second.body["messages"] == [USER]
    second.finish("\n{}")
    assert (await call).text == "\n{}"


async def test_with_no_tokenizer_an_answer_that_follows_reasoning_is_not_resumed(stage):
    call, leg = await broken(stage, CHAT, [])
    leg.say("", reasoning_content="Hmm")
    leg.say("Yes")
    await call.has("Yes")
    leg.puppet.kill()
    assert leg.puppet.url in (await call).error["message"]
    assert sum(leg.puppet.role == "decode" for leg in stage.legs) == 1
