"""The parsers against canitoolcall's public fixtures, for the formats that we have."""

import json
import random

import msgspec
import pytest

from tests.workers.output.parsing import installed, parse, tools_of
from workers.grammar.spec import Reasoning
from workers.output.detection import CALL_FORMATS, REASONING_FORMATS
from workers.output.parser import ParserOptions

pytestmark = pytest.mark.programs

FAMILIES = {
    "qwen3-hermes": {"": "hermes"},
    "qwen3-xml": {"": "qwen3_coder"},
    "llama": {"": "llama3"},
    "mistral": {"": "mistral"},
    "gpt-oss": {"": "gpt_oss"},
    "deepseek": {
        "V3.1": "deepseekv31",
        "V3.2": "deepseekv32",
        "V4.1": "deepseekv41",
        "V4": "deepseekv4",
        "": "deepseekv3",
    },
    "glm": {"4.5": "glm", "": "glm47"},
    "kimi": {"": "kimi_k2"},
    "gemma4": {"": "gemma4"},
}
"""A fixture's format is the first whose key is in the name of its model."""
NOT_READ = ("llama/l4-", "kimi/k3-")
KEPT_AS_TEXT = {
    "qwen3-hermes/truncated-second-parallel-call",
    "gpt-oss/llamacpp-builtin-python-recipient",
    "deepseek/v32-truncated-second-parallel-call",
    "deepseek/v4-truncated-second-parallel-call",
    "deepseek/v41-truncated-second-parallel-call",
    "kimi/k2i-vllm-noise-between-markers",
    "gemma4/truncated-second-parallel-call",
}
"""We return what is no valid call as text, and these fixtures drop it."""
SPACE_DROPPED = {
    "llama/l3-sglang-text-before-python-tag",
    "kimi/k2i-vllm-single-call-content-before",
    "kimi/k2i-vllm-three-tool-calls",
    "kimi/k2i-vllm-multiline-json",
    "kimi/k2i-vllm-id-without-functions-prefix",
    "kimi/k2i-vllm-content-after-tool-section",
    "gemma4/sglang-text-before-call",
    "gemma4/sglang-text-around-call",
}
"""We drop the space before a call, and these fixtures keep it."""
COUNTS = {"qwen3-hermes": 50, "qwen3-xml": 54, "llama": 24, "mistral": 47}
COUNTS |= {"gpt-oss": 51, "deepseek": 85, "glm": 51, "kimi": 26, "gemma4": 48}
BEGUN_IN_A_STREAM = {
    "qwen3-hermes/bug-sglang-30480-truncated-mid-arguments",
    "qwen3-hermes/vllm-invalid-json-missing-brace",
    "qwen3-hermes/truncated-mid-arguments-no-thinking",
    "qwen3-hermes/truncated-mid-arguments-thinking",
    "qwen3-hermes/truncated-second-parallel-call",
    "qwen3-xml/q38-truncated-in-parameter",
    "llama/l3-truncated-inside-parameters",
    "mistral/v13think-truncated-in-arguments",
    "gpt-oss/harmony-truncated-in-arguments",
    "deepseek/vllm-v3-malformed-missing-brace",
    *(f"deepseek/{v}-truncated-mid-arguments" for v in ("v3", "v31", "v32", "v4", "v41")),
    *(f"deepseek/{v}-truncated-second-parallel-call" for v in ("v32", "v4", "v41")),
    "glm/glm47-truncated-inside-arg-value",
    "glm/glm47-truncated-before-close-call",
    "glm/glm45-truncated-after-arg-key",
    "kimi/k26-truncated-inside-arguments",
    "gemma4/truncated-mid-string",
    "gemma4/truncated-before-close",
    "gemma4/truncated-second-parallel-call",
}
"""The fixtures want no trace of a cut call. We stream arguments, so a stream has had its start."""


def fixtures(family):
    for path in sorted(installed(f"canitoolcall/_data/fixtures/{family}").glob("*.jsonl")):
        for fixture in map(json.loads, path.read_text().splitlines()):
            if not fixture["id"].startswith(NOT_READ):
                yield fixture


def prompt_of(fixture):
    """The end of the prompt. The fixtures of a few families give it only if it is not the usual."""
    if "generation_prompt" in fixture or fixture["family"] not in ("glm", "kimi"):
        return fixture.get("generation_prompt", "")
    family = installed(f"canitoolcall/_data/fixtures/{fixture['family']}/family.json")
    models = {m["repo"]: m for m in json.loads(family.read_text())["reference_models"]}
    return models[fixture["models"][0]]["default_generation_prompt"]


def options_for(fixture):
    family, tools = fixture["family"], tools_of(fixture["tools"])
    if family == "gpt-oss":
        return ParserOptions(tools=tools, harmony=True)
    prompt, reasoning = prompt_of(fixture).rstrip(), None
    markers = REASONING_FORMATS["gemma4" if family == "gemma4" else "qwen3"]
    if "[THINK]" in fixture["raw_output"]:
        reasoning = Reasoning("[THINK]", "[/THINK]")
    elif family != "llama" and not prompt.endswith(markers.end):
        reasoning = msgspec.structs.replace(markers, opened=prompt.endswith(markers.start))
    name = next(name for key, name in FAMILIES[family].items() if key in fixture["models"][0])
    return ParserOptions(reasoning, CALL_FORMATS[name], tools)


def is_expected(parsed, fixture):
    if expected := fixture.get("expected"):
        calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        texts = expected.get("reasoning_content") or "", expected["content"] or ""
        return parsed[:2] == texts and _as_json(parsed.calls) == _as_json(calls)
    accepted = fixture["expected_error"]["accept"]
    return not parsed.calls and (
        "no_tool_calls" in accepted or parsed.text == fixture["raw_output"]
    )


def _as_json(calls):
    """Unlike `==`, this tells 1 from 1.0 and from True. Gemma sorts its keys."""
    return json.dumps(calls, sort_keys=True)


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
            assert is_expected(whole._replace(text=fixture["expected"]["content"] or ""), fixture)
    assert count == COUNTS[family]
    assert set(begun) == {id for id in BEGUN_IN_A_STREAM if id.startswith(f"{family}/")}
    listed = KEPT_AS_TEXT | SPACE_DROPPED
    assert set(differing) == {id for id in listed if id.startswith(f"{family}/")}, differing
