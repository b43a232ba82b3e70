"""Whatever a format's grammar lets a model write, the parser reads as valid calls."""

import itertools
import random
from pathlib import Path

import jsonschema
import pytest
from tokenizers import Tokenizer

from pdcore.errors import ApiError
from testing.models import EOS, tiny_model
from tests.workers.output.parsing import parse
from tests.workers.output.test_parser import each_format
from workers.api.vocabulary import Vocabulary
from workers.grammar.compiler import Compiler, next_mask
from workers.grammar.fields import ANY_OBJECT
from workers.grammar.messages import Tokens
from workers.grammar.spec import Grammar, OneOf
from workers.output.calls import Tool
from workers.output.formats.dsml import DSML
from workers.output.formats.gemma4 import QUOTE, Gemma4
from workers.output.formats.glm import END_VALUE
from workers.output.formats.granite import Granite
from workers.output.formats.llama3 import TAG, Llama3
from workers.output.formats.qwen_xml import QwenXml
from workers.output.parser import ParserOptions

PROPERTIES = {
    "free": {"type": "string", "description": "Any text"},
    "unit": {"type": "string", "enum": ["c", "1"]},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "days": {"type": "integer", "minimum": 1, "maximum": 7},
    "note": {"type": ["string", "null"], "maxLength": 3},
    "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["free", "code", "days", "flags"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
LOOSE = {
    "properties": {
        "on": {"type": "boolean", "not": {"const": 1}},
        "tags": {"type": "array", "items": {"enum": ["a"]}, "uniqueItems": True},
        "name": {"type": "str", "format": "unheard-of"},
    },
    "required": ["on", "absent"],
}
TOOLS = [Tool("plan", SCHEMA, strict=True), Tool("plain"), Tool("loose", LOOSE)]
PROMISED = {
    "plan": SCHEMA,
    "plain": {"const": {}},
    "loose": {"properties": {"on": {"type": "boolean"}, "tags": {"items": {"const": "a"}}}},
}
CLOSERS = (END_VALUE, QUOTE, f"</{DSML}", DSML)


class Writer:
    """A model that writes at random within a grammar, and likes to close what it has opened."""

    def __init__(self, added):
        tokenizer = Tokenizer.from_file(str(Path(tiny_model()) / "tokenizer.json"))
        tokenizer.add_special_tokens(added)
        self.vocabulary = Vocabulary(tokenizer, tokenizer.get_vocab_size())
        self.compiler = Compiler(Tokens(tokenizer.to_str(), self.vocabulary.size, [EOS]))

    def ids(self, text):
        return self.vocabulary.encode(text, False, 1000)

    def write(self, pattern, start, seed):
        draw, matcher = random.Random(seed), self.compiler.compile(Grammar(pattern, "tools"))
        closers = [[EOS], *map(self.ids, ('"', "}", "]", "\n</parameter>", *CLOSERS))]
        ids = self.ids(start)
        assert matcher.try_consume_tokens(ids) == len(ids)
        while ids[-1:] != [EOS]:
            assert len(ids) < 5000
            mask = int.from_bytes(next_mask(matcher, []), "little")
            more = draw.choice(closers)
            if matcher.validate_tokens(more) < len(more) or not mask >> more[0] & 1:
                more = [draw.choice([t for t in range(self.vocabulary.size) if mask >> t & 1])]
            matcher.consume_tokens(more)
            ids += more
        return self.vocabulary.decode(ids[:-1])


@each_format
@pytest.mark.parametrize("markers", ["as tokens", "spelled"])
@pytest.mark.parametrize("choice", ["required", "named", "auto"])
def test_every_call_that_a_grammar_allows_is_valid(call_format, markers, choice):
    writer = Writer(list(call_format.markers) if markers == "as tokens" else [])
    pattern, start = call_format.only_calls(TOOLS, single=False), ""
    if choice == "named":
        pattern = call_format.only_calls(TOOLS[:1], single=True)
    elif choice == "auto":
        pattern = call_format.text_and_calls(TOOLS, single=False)
        start = "{" if call_format.first_openers else f"So.{call_format.openers[0]}"
    options = ParserOptions(None, call_format, {tool.name: tool for tool in TOOLS}, enforced=True)
    names = []
    for seed in range(8):
        parsed = parse(options, [output := writer.write(pattern, start, seed)])
        assert len(parsed.calls) == len(parsed.streamed) > 0, output
        assert choice == "auto" or not parsed.text, output
        for name, arguments in parsed.calls:
            jsonschema.validate(arguments, PROMISED[name])
            names.append(name)
    assert names == ["plan"] * 8 if choice == "named" else len(set(names)) > 1


@each_format
def test_a_grammar_allows_the_calls_that_the_model_was_trained_on_and_plain_text(call_format):
    writer = Writer(list(call_format.markers))
    call = call_format.write("loose", {"on": True, "tags": ["a"]})
    for pattern, text in [
        (call_format.only_calls(TOOLS, single=False), call),
        (call_format.text_and_calls(TOOLS, single=False), call),
        (call_format.text_and_calls(TOOLS, single=False), "It is {1}\n"),
    ]:
        matcher, ids = writer.compiler.compile(Grammar(pattern, "tools")), writer.ids(text)
        assert matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting(), text


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"anyOf": [SCHEMA]}, "may only list"),
        ({"required": ["absent"]}, "may only list"),
        ({"properties": {"a": {"items": {"$ref": "#"}}}}, "must point into"),
        (
            {"properties": {str(n): {"$ref": "#/$defs/a"} for n in range(99)}}
            | {"$defs": {"a": {"description": "x" * 99_000}}},
            "over the limit",
        ),
    ],
)
def test_a_strict_schema_that_xml_cannot_enforce_is_refused(schema, words):
    with pytest.raises(ApiError, match=words):
        QwenXml().only_calls([Tool("f", schema, strict=True)], single=True)


def accepts(writer, pattern, text):
    matcher, ids = writer.compiler.compile(Grammar(pattern, "tools")), writer.ids(text)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize("required", ["", "a", "c", "be"])
def test_gemmas_grammar_allows_just_the_sets_of_keys_that_the_schema_does(required):
    inner = {"properties": {key: {"type": "null"} for key in "edcba"}, "required": [*required]}
    tool = Tool("f", {"properties": {"x": inner | {"type": "object"}}}, strict=True)
    writer, pattern = Writer(list(Gemma4.markers)), Gemma4().only_calls([tool], single=True)
    for size in range(6):
        for keys in itertools.combinations("abcde", size):
            call = Gemma4().write("f", {"x": dict.fromkeys(keys)})
            assert accepts(writer, pattern, call) == set(required).issubset(keys), call


@pytest.mark.parametrize("opener", Granite.openers)
def test_either_of_granites_openers_starts_a_call_that_a_strict_tool_constrains(opener):
    writer, pattern = Writer(list(Granite.markers)), Granite().text_and_calls(TOOLS, single=False)
    valid, invalid = (
        f'So.{opener}[{{"name": "{name}", "arguments": {{}}}}]' for name in ("plain", "plan")
    )
    assert accepts(writer, pattern, valid) and not accepts(writer, pattern, invalid)
    options = ParserOptions(None, Granite(), {"plain": TOOLS[1]}, enforced=True)
    assert parse(options, valid)[1:3] == ("So.", [("plain", {})])


def test_a_json_answer_beside_llamas_calls_is_allowed_and_is_never_a_call():
    writer, tools = Writer([TAG]), {tool.name: tool for tool in TOOLS}
    pattern = OneOf((Llama3().marked_calls(TOOLS, single=False), ANY_OBJECT))
    options = ParserOptions(None, Llama3(), tools, enforced=True, structured=True)
    for answer in ('{"answer": 3}', '{ "name": "plan", "parameters": {"bad": 1}}'):
        assert accepts(writer, pattern, answer)
        assert parse(options, answer)[1:3] == (answer, [])
    call = TAG + Llama3().write("plain", {})
    assert accepts(writer, pattern, call) and parse(options, call).calls == [("plain", {})]


def test_llamas_tag_spelled_out_does_not_get_past_a_strict_tool():
    invalid = TAG + Llama3().write("plan", {"bad": 1})
    assert not accepts(Writer([]), Llama3().text_and_calls(TOOLS, single=False), invalid)
    options = ParserOptions(None, Llama3(), {"plan": TOOLS[0]}, enforced=True)
    assert parse(options, f"hi {invalid}")[1:3] == (f"hi {invalid}", [])
