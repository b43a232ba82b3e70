"""What the server adds to the translators: keys, counts, limits and errors, as SDKs see them."""

import anthropic
import openai
import pytest

from tests.clients.scripted import ScriptedModel
from tests.router.client_apis.test_errors import LIMIT_REFUSALS, PROMPT_REFUSALS
from tests.router.puppets import DONE, MODEL, chunk, event, hold

HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}


def clients(stage, key="k"):
    return (
        openai.AsyncOpenAI(base_url=f"{stage.url}/v1", api_key=key, max_retries=0),
        anthropic.AsyncAnthropic(base_url=stage.url, api_key=key, max_retries=0),
    )


def say_ok(leg):
    leg.reply({"choices": [{"message": {"content": "ok"}, "finish_reason": "length"}]})


async def test_keys_counts_and_refusals(stage):
    await ScriptedModel().start(stage, "--api-key", "k")
    ours, theirs = clients(stage)
    async with ours, theirs:
        for messages in (theirs.messages, theirs.beta.messages):
            counted = await messages.count_tokens(**HELLO)
            assert counted.input_tokens == len("<tools>[]</tools><user>Hi</turn><assistant>")
        with pytest.raises(anthropic.AuthenticationError) as caught:
            await theirs.with_options(api_key="wrong").messages.count_tokens(**HELLO)
        assert caught.value.body["error"]["type"] == "authentication_error"
        with pytest.raises(anthropic.BadRequestError) as caught:
            await theirs.messages.create(**HELLO, max_tokens=9, container="container_1")
        assert caught.value.body["error"]["message"].startswith("container: ")
        with pytest.raises(openai.BadRequestError) as caught:
            await ours.responses.create(model=MODEL, input="Hi", previous_response_id="resp_1")
        assert caught.value.param == "previous_response_id"
        stage.script("decode", say_ok)
        await theirs.messages.create(**HELLO, max_tokens=9)
    assert not any("x-api-key" in leg.headers for leg in stage.legs)


async def test_a_limit_beyond_the_context_is_lowered_and_a_prompt_beyond_it_is_refused(stage):
    def refuse_any_limit(leg):
        leg.refuse(400, LIMIT_REFUSALS[0]) if "max_tokens" in leg.body else say_ok(leg)

    await ScriptedModel().start(stage)
    for role in ("prefill", "decode"):
        stage.script(role, refuse_any_limit)
    ours, theirs = clients(stage)
    async with ours, theirs:
        message = await theirs.messages.create(**HELLO, max_tokens=4000)
        assert (message.content[0].text, message.stop_reason) == ("ok", "max_tokens")
        response = await ours.responses.create(model=MODEL, input="Hi", max_output_tokens=4000)
        assert (response.output_text, response.status) == ("ok", "incomplete")

        for role in ("prefill", "decode"):
            stage.script(role, lambda leg: leg.refuse(400, PROMPT_REFUSALS[0]))
        with pytest.raises(anthropic.BadRequestError, match="too long: 5000 tokens > 4096 maximum"):
            await theirs.messages.create(**HELLO, max_tokens=9, stream=True)
        with pytest.raises(openai.BadRequestError) as caught:
            await ours.responses.create(model=MODEL, input="Hi")
        assert caught.value.code == "context_length_exceeded"
        stream = await ours.responses.create(model=MODEL, input="Hi", stream=True)
        with pytest.raises(openai.APIError) as caught:
            [got async for got in stream]
        assert caught.value.code == "context_length_exceeded"


async def test_a_conversation_keeps_to_one_decode_under_a_policy_that_goes_by_keys(stage):
    await stage.start("--policy", "consistent_hashing", layout="PDDD")
    stage.script("decode", say_ok)
    chosen = {}
    for turn in range(3):
        for name in map(str, range(12)):
            headers = {"x-claude-code-session-id": name}
            for call in (
                await stage.ask("/v1/responses", input=f"Turn {turn}", prompt_cache_key=name),
                await stage.ask("/v1/messages", headers=headers, max_tokens=9, **HELLO),
            ):
                decode = call.headers["x-pdgate-decode"]
                assert chosen.setdefault(name, decode) == decode
    assert len(set(chosen.values())) > 1


async def test_openais_stream_helper_takes_keep_alives_before_and_inside_an_item(stage):
    await stage.start("--keep-alive-interval-secs", 0.05)
    stage.script("decode", hold)
    client, seen = clients(stage)[0], []
    async with client, client.responses.stream(model=MODEL, input="Hi") as stream:
        decode = await stage.next_leg("decode")
        async for got in stream:
            seen.append(got.type.removeprefix("response."))
            if seen == ["created", "in_progress", "in_progress"]:
                decode.say("o")
            elif seen[-2:] == ["output_text.delta", "in_progress"]:
                decode.end(event(chunk("k", "stop", chat=True)) + DONE)
        assert (await stream.get_final_response()).output_text == "ok"
