"""The parsers against canitoolcall's public fixtures, for the formats that we have."""

import json
import random

import pytest

from tests.workers.output.parsing import installed, parse, tools_of
from workers.grammar.spec import Reasoning
from workers.output.detection import CALL_FORMATS
from workers.output.parser import ParserOptions

pytestmark = pytest.mark.programs

FAMILIES = {
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen3_coder",
    "llama": "llama3",
    "mistral": "mistral",
}
DIFFERENCES = {
    "qwen3-hermes/truncated-second-parallel-call": "We return the cut call as text; it drops it.",
    "llama/l3-sglang-text-before-python-tag": "We drop the space before a call; it keeps it.",
}
COUNTS = {"qwen3-hermes": 50, "qwen3-xml": 54, "llama": 24, "mistral": 47}
BEGUN_IN_A_STREAM = {
    "qwen3-hermes/bug-sglang-30480-truncated-mid-arguments",
    "qwen3-hermes/vllm-invalid-json-missing-brace",
    "qwen3-hermes/truncated-mid-arguments-no-thinking",
    "qwen3-hermes/truncated-mid-arguments-thinking",
    "qwen3-hermes/truncated-second-parallel-call",
    "qwen3-xml/q38-truncated-in-parameter",
    "llama/l3-truncated-inside-parameters",
    "mistral/v13think-truncated-in-arguments",
}
"""The fixtures want no trace of a cut call. We stream arguments, so a stream has had its start."""


def fixtures(family):
    for path in sorted(installed(f"canitoolcall/_data/fixtures/{family}").glob("*.jsonl")):
        for fixture in map(json.loads, path.read_text().splitlines()):
            if not fixture["id"].startswith("llama/l4-"):  # Llama 4 writes Python, not JSON.
                yield fixture


def options_for(fixture):
    prompt, reasoning = fixture.get("generation_prompt", "").rstrip(), None
    if "[THINK]" in fixture["raw_output"]:
        reasoning = Reasoning("[THINK]", "[/THINK]")
    elif fixture["family"] != "llama" and not prompt.endswith("</think>"):
        reasoning = Reasoning("<think>", "</think>", opened=prompt.endswith("<think>"))
    call_format = CALL_FORMATS[FAMILIES[fixture["family"]]]
    return ParserOptions(reasoning, call_format, tools_of(fixture["tools"]))


def is_expected(parsed, fixture):
    if expected := fixture.get("expected"):
        calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        texts = expected.get("reasoning_content") or "", expected["content"] or ""
        return parsed[:2] == texts and json.dumps(parsed.calls) == json.dumps(calls)
    accepted = fixture["expected_error"]["accept"]
    return not parsed.calls and (
        "no_tool_calls" in accepted or parsed.text == fixture["raw_output"]
    )


def random_pieces(text, seed):
    cuts = sorted(random.Random(seed).choices(range(len(text)), k=len(text) // 4))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fixtures_pass_in_any_split_but_for_the_listed_differences(family):
    differing, count, begun = {}, 0, []
    for fixture in fixtures(family):
        options, output = options_for(fixture), fixture["raw_output"]
        whole = parse(options, [output])
        for pieces in (output, *(random_pieces(output, seed) for seed in range(5))):
            assert parse(options, pieces) == whole, fixture["id"]
        count += 1
        begun += [fixture["id"]] * (len(whole.streamed) > len(whole.calls))
        if not is_expected(whole, fixture):
            differing[fixture["id"]] = whole
    assert count == COUNTS[family]
    assert set(begun) == {id for id in BEGUN_IN_A_STREAM if id.startswith(f"{family}/")}
    assert set(differing) == {id for id in DIFFERENCES if id.startswith(f"{family}/")}, differing
