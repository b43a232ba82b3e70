"""The parser gives one result for any output, however that output is split."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.output.parsing import parse
from workers.grammar.spec import Reasoning
from workers.output.calls import Tool
from workers.output.detection import CALL_FORMATS
from workers.output.formats.hermes import Hermes
from workers.output.formats.mistral import MistralList
from workers.output.formats.qwen_xml import QwenXml
from workers.output.parser import Parser, ParserOptions

THINK = Reasoning("<think>", "</think>")
TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = {"f": Tool("f", {"properties": TYPES}), "g": Tool("g")}
FORMATS = [*dict.fromkeys(CALL_FORMATS.values()), MistralList()]
FORMATS.remove(CALL_FORMATS["gpt_oss"])  # Harmony has no text outside its messages.
FORMATS.remove(CALL_FORMATS["deepseekv4"])  # It is V3.2's but for one name.
each_format = pytest.mark.parametrize("call_format", FORMATS, ids=lambda f: type(f).__name__)
seeded = settings(max_examples=40, deadline=None, derandomize=True)

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("[ARGS]", "<function=f>", "</function>", "<parameter=s>", "<parameter=n>", "</parameter>"),
    *('{"name": "f", "arguments": ', '{"name": "g"', '"name"', *'{}[]":,;\\\n f1<é'),
]


def options(call_format, **changes):
    return ParserOptions(THINK, call_format, TOOLS, **changes)


@each_format
@seeded
@given(st.data())
def test_any_output_gives_the_same_result_whole_and_by_character(call_format, data):
    call = call_format.write("f", {"s": "a", "n": 1})
    cut = data.draw(st.integers(0, len(call)))
    fragments = FRAGMENTS + re.findall("<[^<>]*>", call) * 3
    noise = st.lists(st.sampled_from(fragments), max_size=12).map("".join)
    output = data.draw(noise) + call[:cut] + data.draw(noise) + call[cut:] + data.draw(noise)
    assert parse(options(call_format), output) == parse(options(call_format), [output])


@each_format
@seeded
@given(st.text('a <>/"\\\n{}[]é🙂', max_size=12), st.integers(), st.sampled_from([None, "x"]))
def test_calls_are_read_back_as_they_were_written(call_format, string, number, optional):
    calls = [("f", {"s": string, "n": number, "o": optional}), ("g", {})]
    written = call_format.write_all(calls)
    parsed = parse(options(call_format), f"<think>\nhm\n</think>\n\n{written}\n")
    assert parsed[:3] == ("hm", "", calls)


@each_format
def test_a_call_that_is_cut_anywhere_is_whole_or_is_text(call_format):
    arguments = {"s": "a}", "n": 12}
    call = call_format.write("f", arguments)
    for cut in range(len(call) + 1):
        parsed = parse(options(call_format), call[:cut])
        if parsed.calls:
            assert parsed.calls == [("f", arguments)]
        elif call[:cut].strip() not in call_format.openers:
            assert parsed.text == call[:cut]
    assert parsed.calls


@each_format
def test_a_string_argument_is_streamed_before_the_call_ends(call_format):
    call, parser = call_format.write("f", {"s": "first second"}), Parser(options(call_format), "")
    parser.feed(call[: call.index(" second")])
    [delta] = parser.take()[1]
    assert (delta.name, delta.arguments, parser.calls) == ("f", '{"s": "first', [])


@pytest.mark.parametrize(
    "broken",
    [
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"s": "a\n</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": ' + "[" * 5000 + "]" * 5000 + "}}",
        "<tool_call>f()</tool_call>",
    ],
    ids=range(7),
)
def test_a_malformed_call_is_text_and_spares_the_next_call(broken):
    parsed = parse(options(Hermes()), ["So: ", broken, "\n", Hermes().write("g", {})])
    assert (parsed.text, parsed.calls) == (f"So: {broken}", [("g", {})])


@pytest.mark.parametrize(
    "inner",
    [
        '{"arguments": {"n": 1}, "name": "f"}',
        '{"name": "f", "arguments": "{\\"n\\": 1}"}',
        '{"id": 7, "name": "f", "parameters": {"n": 1}, "why": null}',
    ],
)
def test_the_variations_of_small_models_are_calls(inner):
    assert parse(options(Hermes()), f"<tool_call>{inner}")[1:3] == ("", [("f", {"n": 1})])


@each_format
@pytest.mark.parametrize("text", [" a\n\n", "\n", "a <think>b</think>", '{"name": "Ann"}', "<th"])
def test_an_answer_with_no_reasoning_or_call_is_unchanged(call_format, text):
    assert parse(options(call_format), text) == ("", text, [], [])


@each_format
def test_the_answer_ends_with_the_only_call_that_is_allowed(call_format):
    written = call_format.write_all([("g", {})] * 2)
    assert parse(options(call_format, single_call=True), written)[1:3] == ("", [("g", {})])


@each_format
def test_a_call_to_an_unknown_tool_is_text(call_format):
    call = call_format.write("other", {"n": 1})
    assert parse(options(call_format), call) == ("", call, [], [])


def test_gemmas_nesting_is_bounded():
    call = "<|tool_call>call:g{a:" + "[" * 5000 + "]" * 5000 + "}"
    assert parse(options(CALL_FORMATS["gemma4"]), [call])[1:3] == (call, [])


def test_a_marker_inside_a_structured_answer_is_text():
    answer = '["<tool_call>{}", "<function=g></function>"]'
    assert parse(options(QwenXml(), structured=True), answer) == ("", answer, [], [])


def test_ids_differ_between_calls_and_replies_and_are_otherwise_fixed():
    def ids(seed):
        return [
            call[0] for call in parse(options(Hermes()), [Hermes().write("g", {})] * 2, seed)[3]
        ]

    assert ids("a") == ids("a") and len({*ids("a"), *ids("b")}) == 4
