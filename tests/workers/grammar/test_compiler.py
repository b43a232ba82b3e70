"""What each kind of pattern accepts, and why a grammar is refused."""

import json
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from pdcore.errors import ApiError
from testing.models import EOS, tiny_model
from tests.workers.api.folders import STYLES, VOCAB_SIZE, write_folder
from workers.api.text import load_text
from workers.grammar.compiler import Compiler, GrammarError, next_mask
from workers.grammar.fields import ANY_OBJECT, read_grammar
from workers.grammar.messages import Tokens
from workers.grammar.spec import (
    AnyText,
    Concat,
    Exact,
    Grammar,
    Json,
    Marker,
    OneOf,
    Reasoning,
    Repeat,
    Until,
)

TOKENIZER = Tokenizer.from_file(str(Path(tiny_model()) / "tokenizer.json"))
TOKENIZER.add_tokens(["<think>", "</think>", "<call>", "</call>", "[THINK]", "[/THINK]"])
TOKENIZER.add_special_tokens(["[CALLS]"])
PADDED_SIZE = 352
COMPILER = Compiler(Tokens(TOKENIZER.to_str(), PADDED_SIZE, [0, EOS]))
INTEGER = {"type": "integer"}


def allows(mask, token):
    return bool(int.from_bytes(mask, "little") >> token & 1)


def accepts(grammar, text):
    """Whether the masks lead through the text to an end. A `|` splits what would be one token."""
    matcher, output = COMPILER.compile(grammar), []
    for part in text.split("|"):
        output += TOKENIZER.encode(part).ids
    return matcher.try_consume_tokens(output) == len(output) and allows(next_mask(matcher, []), EOS)


def check(grammar, good, bad):
    assert [text for text in good + bad if accepts(grammar, text)] == good


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ["{}", '{"a": [1]}'], ["[]", "{", " {}"]),
        ({"structured_outputs": {"json_object": True}}, ["{\n  }"], ["1", "{" + " " * 40 + "}"]),
        (schema_format(INTEGER), ["-12"], ["1.5", '"1"', ""]),
        (schema_format({}), ["null", '"é"'], ["nul"]),
        ({"response_format": {"type": "json_schema", "schema": INTEGER}}, ["3"], ["x"]),
        ({"structured_outputs": {"json": INTEGER, "regex": None}}, ["3"], ["x"]),
        ({"guided_json": '{"type": "integer"}'}, ["3"], ["x"]),
        ({"json_schema": '{"const": "<call>"}'}, ['"<|call>"'], ['"<call>"']),
        ({"regex": r"^\d+/[a-c]$"}, ["12/a"], ["12/d", "12/aa"]),
        ({"guided_regex": "a*\n?"}, ["", "aa\n"], ["b"]),
        ({"structured_outputs": {"regex": "(é|日本)+"}}, ["é日本"], ["日"]),
        ({"guided_choice": ["no", "none", 'a"\\\n\x7f']}, ["no", "none", 'a"\\\n\x7f'], ["non"]),
        ({"guided_choice": ["", "😀"]}, ["", "😀"], ["a"]),
        ({"structured_outputs": {"choice": [f"c{n}" for n in range(5000)]}}, ["c4999"], ["c5000"]),
        ({"ebnf": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["((x)"]),
        ({"guided_grammar": 'start: WORD ("," WORD)*\nWORD: /[a-z]+/'}, ["a,bc"], ["a,"]),
        ({"structured_outputs": {"grammar": "root ::= [0-9]{2}"}}, ["42"], ["4"]),
    ],
)
def test_each_field_constrains_the_answer(fields, good, bad):
    check(read_grammar(fields), good, bad)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"guided_json": {}, "json_schema": {}},
        {"response_format": {"type": "text"}, "regex": None, "ebnf": "", "guided_choice": []},
        {"response_format": {}, "structured_outputs": {"json": None, "json_object": False}},
    ],
)
def test_fields_that_ask_for_nothing_give_no_grammar(fields):
    assert read_grammar(fields) is None


@pytest.mark.parametrize(
    ("fields", "param", "why"),
    [
        ({"response_format": "json"}, "response_format", "must be an object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        (schema_format([1]), "response_format.json_schema.schema", "must be a JSON schema"),
        ({"regex": "a", "guided_json": INTEGER}, "regex", "cannot be combined with guided_json"),
        ({"regex": 0}, "regex", "must be a string"),
        ({"regex": "\ud800"}, "regex", "not valid Unicode"),
        ({"regex": "a" * 2**20}, "regex", "over the limit"),
        ({"guided_choice": ["a", 1]}, "guided_choice.1", "must be a string"),
        ({"guided_choice": ["a"] * 10_001}, "guided_choice", "at most 10000"),
        ({"structured_outputs": {"schema": {}}}, "structured_outputs", "needs one of json"),
        (
            {"structured_outputs": {"json": {}, "whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
            "not supported",
        ),
    ],
)
def test_a_malformed_field_is_a_400_that_names_it(fields, param, why):
    with pytest.raises(ApiError, match=why) as raised:
        read_grammar(fields)

    assert (raised.value.status, raised.value.param) == (400, param)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"not": INTEGER, "x-guidance": {"lenient": True}}), '"not"'),
        (schema_format({"oneOf": [INTEGER, {"minimum": 2}]}), "use anyOf"),
        (schema_format({"type": "string", "format": "zip"}), "Unknown format: zip"),
        (schema_format({"type": "string", "minLength": 3, "maxLength": 1}), "Unsatisfiable"),
        (schema_format({"$ref": "#/$defs/missing"}), "missing"),
        (schema_format({"$ref": "#"}), "no token can continue"),
        ({"json_schema": "{'type': 'object'}"}, "the schema is not JSON"),
        ({"json_schema": "[" * 100_000}, "nested too deeply"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"ebnf": "root ::= missing"}, "missing"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_says_why(fields, why):
    with pytest.raises(GrammarError, match=why):
        next_mask(COMPILER.compile(read_grammar(fields)), [])


@pytest.mark.parametrize(
    ("start", "end"), [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<idea>", "</idea>")]
)
def test_the_answer_is_constrained_only_after_the_reasoning(start, end):
    optional, opened = (Grammar(ANY_OBJECT, "", Reasoning(start, end, o)) for o in (False, True))
    spelled = f"{end[:2]}|{end[2:]}"

    check(
        optional,
        ["{}", f"{start}[ no JSON{end}\n\n{{}}", f"{start}{spelled}{{}}"],
        [f"{start}{{}}", f"{start}{end}text", f"hm{end}{{}}", f"{start}{end}{end}{{}}"],
    )
    check(opened, [f"hm{end}{{}}"], ["{}", f"hm{end}"])


@pytest.mark.parametrize("fields", [{"regex": "\nx"}, {"guided_choice": ["\nx"]}])
def test_an_answers_own_newlines_come_after_the_two_that_the_parser_drops(fields):
    grammar = read_grammar(fields, Reasoning("<think>", "</think>", opened=True))

    check(grammar, ["hm</think>\n\n\nx"], ["hm</think>\nx", "hm</think>\n\nx"])


def test_calls_are_described_by_markers_text_and_schemas():
    tree = {"$defs": {"n": INTEGER}, "type": "array", "items": {"$ref": "#/$defs/n"}}
    named = [Concat((Exact(f"{name}="), Json.of(s, ""))) for name, s in (("f", tree), ("g", {}))]
    rest = Concat((OneOf(tuple(named)), Exact("\n"), Marker("</call>")))
    required = Grammar(Repeat(Concat((Marker("<call>"), rest)), 1, 2), "")
    auto = Grammar(Concat((Repeat(Concat((Until("<call>"), rest))), AnyText())), "")
    call, wrong = "<call>f=[1]\n</call>", '<call>f=["1"]\n</call>'

    check(required, [call, call + "<call>g=1\n</call>"], ["", "hi", wrong, call * 3])
    check(auto, ["", "hi", f"so {call} and {call}."], [wrong, "<ca|ll>h=1", "so <call>"])
    check(Grammar(Concat((Marker("[CALLS]"), Until("\n</p>"))), ""), ["[CALLS]<a\n</p>"], ["a"])


def test_a_finished_answer_allows_each_end_token_and_padding_is_never_allowed():
    free = next_mask(COMPILER.compile(Grammar(AnyText(), "")), [])
    done = next_mask(COMPILER.compile(Grammar(Exact("a"), "")), TOKENIZER.encode("a").ids)

    assert [token for token in range(PADDED_SIZE) if allows(done, token)] == [0, EOS]
    assert not any(allows(free, t) for t in range(TOKENIZER.get_vocab_size(), PADDED_SIZE))


@pytest.mark.parametrize("style", STYLES)
def test_masks_agree_with_the_text_that_each_kind_of_tokenizer_gives(tmp_path, style):
    text, rng = load_text(write_folder(tmp_path, style), VOCAB_SIZE), random.Random(0)
    compiler = Compiler(Tokens(text.vocabulary.to_json(), VOCAB_SIZE, sorted(text.end_ids)))
    free = {"type": "string", "minLength": 9, "maxLength": 9}
    schema = {"type": "array", "prefixItems": [{"const": "the é 日"}, free], "items": False}
    start = compiler.compile(Grammar(Json.of(schema | {"minItems": 2}, ""), ""))

    for _ in range(10):
        matcher, output = start.deep_copy(), []
        while not text.end_ids.intersection(output):
            mask = next_mask(matcher, output[-1:])
            output.append(rng.choice([t for t in range(VOCAB_SIZE) if allows(mask, t)]))

        fixed, nine = json.loads(b"".join(map(text.vocabulary.piece, output[:-1])))
        assert (fixed, len(nine)) == ("the é 日", 9)
