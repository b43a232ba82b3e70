"""gpt-oss's Harmony: its messages, and the grammars that a chat request gets."""

import json
import shutil

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdcore.bodies import validate
from testing.models import tiny_model
from tests.workers.output.parsing import add_special_tokens, parse
from tests.workers.output.test_grammars import PROMISED, SCHEMA, Writer, accepts
from tests.workers.output.test_parser import TOOLS, seeded
from workers.api.chat import plan_chat
from workers.api.schemas import ChatBody
from workers.api.text import load_text
from workers.grammar.fields import ANY_OBJECT
from workers.grammar.spec import Grammar
from workers.output.formats.harmony import CALL, Harmony
from workers.output.parser import ParserOptions

OPTIONS = ParserOptions(tools=TOOLS, harmony=True)
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
FRAGMENTS = [
    *Harmony.markers,
    NEXT,
    THOUGHT,
    FINAL,
    CALL,
    " to=",
    "functions.f",
    "json",
    *"{} a\n<",
]
PLAN = [{"type": "function", "function": {"name": "plan", "parameters": SCHEMA, "strict": True}}]


@seeded
@given(st.lists(st.sampled_from([*FRAGMENTS, Harmony().write("g", {})]), max_size=14).map("".join))
def test_any_output_gives_the_same_result_whole_and_by_character(output):
    assert parse(OPTIONS, output) == parse(OPTIONS, [output])


@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        (f"{THOUGHT} a {NEXT}{THOUGHT}b\n{NEXT}{FINAL} c\n", "a\nb", " c\n"),
        (f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b", "", "a\nb"),
        (f"{THOUGHT}a{NEXT}<|channel|>fin", "a", ""),
        ('<|channel|>final {"a": 1}', "", '{"a": 1}'),
        (" no header", "", " no header"),
        (f"{THOUGHT}a{NEXT} to=python{THOUGHT}1+1", "a", f"{NEXT[7:]} to=python{THOUGHT}1+1"),
    ],
    ids=["two thoughts", "preamble", "cut header", "broken header", "no header", "unknown tool"],
)
def test_messages_go_to_their_channels(output, reasoning, text):
    assert parse(OPTIONS, output) == (reasoning, text, [], [])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("model") / "model")
    return load_text(add_special_tokens(folder, [CALL]), 400, None, "gpt-oss")


def plan(text, answer=None, **fields):
    body = validate(ChatBody, {"messages": [{"role": "user", "content": "hi"}]} | fields)
    return plan_chat(body, answer and Grammar(answer, "response_format"), text, 4096)


def test_a_call_ends_the_turn_even_if_the_config_does_not_say_so(text):
    assert text.vocabulary.id_of(CALL) in text.end_ids


def test_reasoning_that_is_not_separated_is_text_without_its_header(text):
    parsing = plan(text, separate_reasoning=False).parsing
    assert parse(parsing, f"{THOUGHT}a{NEXT}{FINAL}b")[:2] == ("", "a\nb")


@pytest.mark.parametrize("markers", [Harmony.markers, ()], ids=["as tokens", "spelled"])
@pytest.mark.parametrize(
    ("choice", "start"),
    [
        ("required", "<|channel|>c"),
        ("required", f"{THOUGHT}hm<|end|>"),
        ("auto", f"{THOUGHT}hm{NEXT}<|channel|>commentary<|message|>So.{NEXT}<|channel|>c"),
    ],
)
def test_every_call_that_a_grammar_allows_is_valid(text, markers, choice, start):
    planned, writer = plan(text, tools=PLAN, tool_choice=choice), Writer(list(markers))
    for seed in range(4):
        parsed = parse(planned.parsing, [writer.write(planned.grammar.answer, start, seed)])
        [(name, arguments)] = parsed.calls
        jsonschema.validate(arguments, PROMISED[name])
        assert parsed[:2] == ("hm" * ("hm" in start), "So." * ("So." in start))


@pytest.mark.parametrize("tools", [[], PLAN], ids=["alone", "beside tools"])
def test_a_structured_answer_is_the_final_message_and_may_spell_markers(text, tools):
    planned, answer = plan(text, ANY_OBJECT, tools=tools), json.dumps({"a": NEXT})
    writer, output = Writer([]), f"{THOUGHT}hm{NEXT}{FINAL}{answer}"
    assert accepts(writer, planned.grammar.answer, output)
    assert not accepts(writer, planned.grammar.answer, answer)
    assert not accepts(writer, planned.grammar.answer, f"{FINAL}words")
    assert parse(planned.parsing, output) == ("hm", answer, [], [])
