"""Tools and reasoning on the chat route, and `/tokenize`."""

import json
import shutil

import openai
import pytest
from tokenizers import Tokenizer

from pdcore.errors import FatalError
from testing.models import EOS, tiny_model
from tests.workers.api.answers import CHAT, events_of, message_of, resume_after, streamed
from tests.workers.api.edge import CONTEXT, VOCAB_SIZE, edge, ids_of, tiny_text
from workers.api.text import load_text
from workers.grammar.spec import Reasoning
from workers.output.detection import CALL_FORMATS

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
HELLO = [{"role": "user", "content": "hello"}]
ASK = {"messages": HELLO, "tools": TOOLS}
CALLS = [("f", {"city": 'Zü"日', "days": 2}), ("g", {})]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|channel>", "<channel|>"]
MARKERS += sorted({m for each in CALL_FORMATS.values() for m in each.markers} - {*MARKERS})
PARSERS = ["hermes", "qwen3_coder", "llama3", "mistral", "gpt-oss"]
MORE_PARSERS = ["granite", "deepseekv3", "deepseekv31", "deepseekv32", "glm", "kimi_k2", "gemma4"]
PARSERS += [pytest.param(name, marks=pytest.mark.programs) for name in MORE_PARSERS]
OPENINGS = {
    "llama3": "<think>\nhm 🙂\n</think>\n\nOne sec.\n<|python_tag|>",
    "gemma4": "<|channel>thought\nhm 🙂\n<channel|>One sec.",
    "gpt-oss": "<|channel|>analysis<|message|>hm 🙂<|end|><|start|>assistant"
    "<|channel|>commentary<|message|>One sec.<|end|><|start|>assistant",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tiny model, with the markers as special tokens."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("model") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def scripted(backend, folder, parser="hermes"):
    """Script an answer with reasoning, text and two calls. Gives the API in front of it."""
    reasoning = {"gemma4": "gemma4", "gpt-oss": None}.get(parser, "qwen3")
    text = load_text(folder, VOCAB_SIZE + len(MARKERS), None, parser, reasoning)
    opening = OPENINGS.get(parser, "<think>\nhm 🙂\n</think>\n\nOne sec.\n")
    answer = opening + text.tools.call_format.write_all(CALLS)
    backend.script = [*text.vocabulary.encode(answer, False, 1000), EOS]
    backend.context = 4000, 4000
    return edge(backend, text=lambda: text)


def calls_of(message):
    return [(name, json.loads(arguments)) for _, name, arguments in message["calls"]]


@pytest.mark.parametrize("parser", PARSERS)
async def test_a_resume_at_any_token_gives_the_very_chunks_still_to_come(backend, folder, parser):
    body = streamed(ASK | {"stop": ["sec!", '"days": 3']})
    async with scripted(backend, folder, parser) as http:
        unbroken = events_of(await http.post(CHAT, json=body))
        message = message_of(unbroken)
        assert (message["reasoning"], message["content"]) == ("hm 🙂", "One sec.")
        assert (calls_of(message), message["finish"]) == (CALLS, "tool_calls")
        for cut in range(1, len(unbroken) - 1):
            resume = {"resume": resume_after(unbroken[:cut])}
            assert events_of(await http.post(CHAT, json=body | resume)) == unbroken[cut:]


async def test_the_official_client_reads_calls_whole_and_streamed(backend, folder):
    async with scripted(backend, folder) as http:
        client = openai.AsyncOpenAI(
            base_url=f"{http.base_url}/v1", api_key="-", _strict_response_validation=True
        )
        async with client:
            whole = await client.chat.completions.create(model="org/tiny", n=2, **ASK)
            async with client.chat.completions.stream(model="org/tiny", **ASK) as stream:
                pieced = await stream.get_final_completion()
    choices = [*whole.choices, *pieced.choices]
    for choice in choices:
        calls = [call.function for call in choice.message.tool_calls]
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert (choice.message.content, choice.message.reasoning_content) == ("One sec.", "hm 🙂")
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 6


async def test_a_call_that_is_cut_short_is_text_and_never_parses_in_a_stream(backend, folder):
    async with scripted(backend, folder) as http:
        body = ASK | {"max_tokens": backend.script.index(ids_of("2")[0]) + 1}
        whole = message_of([(await http.post(CHAT, json=body)).json()])
        pieced = message_of(events_of(await http.post(CHAT, json=streamed(body))))
    assert whole["content"].startswith('One sec.\n<tool_call>\n{"name": "f"')
    assert pieced | {"calls": []} == whole and whole["finish"] == "length"
    assert [call[2] for call in pieced["calls"]] == ['{"city": "Zü\\"日", "days": 2']


@pytest.mark.parametrize(
    ("fields", "reasoning", "calls", "finish"),
    [
        ({"parallel_tool_calls": False}, "hm 🙂", CALLS[:1], "tool_calls"),
        ({"tool_choice": "none"}, "hm 🙂", [], "stop"),
        ({"include_reasoning": False}, "", CALLS, "tool_calls"),
        ({"separate_reasoning": False}, "", CALLS, "tool_calls"),
    ],
)
async def test_the_request_decides_what_is_split(backend, folder, fields, reasoning, calls, finish):
    async with scripted(backend, folder) as http:
        message = message_of([(await http.post(CHAT, json=ASK | fields)).json()])
    assert (message["reasoning"], calls_of(message), message["finish"]) == (
        reasoning,
        calls,
        finish,
    )
    assert ("hm" in message["content"]) == ("separate_reasoning" in fields)


async def test_reasoning_that_stays_in_the_content_does_not_hide_the_calls(backend, folder):
    body = ASK | {"separate_reasoning": False, "response_format": {"type": "json_object"}}
    async with scripted(backend, folder) as http:
        start, end = (backend.script.index(VOCAB_SIZE + at) for at in (1, 2))
        del backend.script[start + 1 : end]  # A structured answer has no text before its calls.
        message = message_of([(await http.post(CHAT, json=body)).json()])
    assert (message["content"], calls_of(message)) == ("<think>\nhm 🙂\n</think>", CALLS)


async def test_a_resume_may_give_its_characters_in_the_form_that_old_workers_refuse(
    backend, folder
):
    async with scripted(backend, folder) as http:
        unbroken = events_of(await http.post(CHAT, json=streamed(ASK)))
        resume = resume_after(unbroken[:40])
        assert resume["sent_chars"] > 0
        resume["sent_chars"] = {"content": resume["sent_chars"]}
        rest = events_of(await http.post(CHAT, json=streamed(ASK | {"resume": resume})))
    assert rest == unbroken[40:]


async def test_an_answer_that_an_older_worker_began_goes_on_as_plain_text(backend, folder):
    async with scripted(backend, folder) as http:
        body = streamed({"messages": HELLO})
        plain = events_of(await http.post(CHAT, json=body | {"separate_reasoning": False}))
        resume = {"resume": resume_after(plain[:4])}
        assert events_of(await http.post(CHAT, json=body | resume)) == plain[4:]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, None),
        ({"tool_choice": "required"}, "tools"),
        ({"tool_choice": TOOLS[0]}, "tools"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
async def test_a_grammar_is_used_only_where_needed_and_follows_reasoning(
    backend, folder, fields, param
):
    async with scripted(backend, folder) as http:
        await http.post(CHAT, json=ASK | fields | {"max_tokens": 1})
    grammar = backend.jobs[0].grammar
    assert (grammar and grammar.param) == param
    assert not grammar or grammar.reasoning == Reasoning("<think>", "</think>")


async def test_a_template_that_knows_no_tools_gets_them_as_text(http, backend):
    backend.context = 4000, 4000
    functions = [{"name": "f", "arguments": arguments} for arguments in ('{"days": 1}', "", '{"d')]
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [{"id": "1", "function": f} for f in functions]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "user", "content": "so?"},
    ]
    await http.post(CHAT, json={"messages": messages, "tools": TOOLS, "max_tokens": 1})
    turns = tiny_text().vocabulary.decode(backend.jobs[0].prompt).split("<|im_start|>")
    _, system, _, assistant, result, _ = turns
    assert system.startswith("system\n") and json.dumps(TOOLS[1]["function"]) in system
    written = [json.loads(line)["arguments"] for line in assistant.splitlines() if "name" in line]
    assert written == [{"days": 1}, {}, {"invalid_json": '{"d'}]
    assert result == "user\n<tool_response>\nrain\n</tool_response>\nso?<|im_end|>\n"


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "max"}, True),
        ({"enable_thinking": False, "reasoning_effort": "high"}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"effort": "none"}, "reasoning_effort": None}, False),
        ({"thinking": {"type": "disabled"}, "enable_thinking": None}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}, "enable_thinking": False}, True),
    ],
)
async def test_the_thinking_switches_reach_the_template(http, backend, fields, thinks):
    await http.post(CHAT, json={"messages": HELLO, "max_tokens": 1} | fields)
    assert ("(no thinking)" not in tiny_text().vocabulary.decode(backend.jobs[0].prompt)) == thinks


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_flag_replaces_the_template_however_it_was_saved(folder, tmp_path, encoding):
    file = tmp_path / "mine.jinja"
    file.write_text("{{ messages[0].content }}\n[THINK]", encoding, newline="\r\n")
    text = load_text(folder, VOCAB_SIZE, str(file))
    assert text.template.render(HELLO, {}, True) == "hello\n[THINK]"
    assert text.reasoning.end == "[/THINK]"
    assert text.template_fingerprint != tiny_text().template_fingerprint


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("no-such-file",), "--chat-template no-such-file is not a readable"),
        ((None, "pythonic"), "--tool-call-parser 'pythonic' is not known; use one of hermes"),
        ((None, None, "hunyuan"), "--reasoning-parser 'hunyuan' is not known"),
        ((None, "hermes", "gpt-oss"), "must both be gpt-oss, or neither"),
        ((None, "gpt-oss", "qwen3"), "must both be gpt-oss, or neither"),
    ],
)
def test_a_bad_flag_is_named(folder, flags, words):
    with pytest.raises(FatalError, match=words):
        load_text(folder, VOCAB_SIZE, *flags)


async def test_tokenize_gives_the_tokens_that_generation_would_use(http, backend):
    counted = (await http.post("/tokenize", json=ASK)).json()
    assert counted["count"] == len(counted["tokens"]) > counted["max_model_len"] == CONTEXT
    backend.context = 4000, 4000
    await http.post(CHAT, json=ASK | {"max_tokens": 1})
    assert counted["tokens"] == backend.jobs[0].prompt
    plain = await http.post("/v1/tokenize", json={"prompt": "to b", "return_token_strs": True})
    assert (plain.json()["tokens"], plain.json()["token_strs"]) == (
        ids_of("to b"),
        ["to", " ", "b"],
    )
    for body in ({}, ASK | {"prompt": "a"}, {"prompt": [1]}):
        assert (await http.post("/tokenize", json=body)).json()["error"]["param"] == "prompt"
