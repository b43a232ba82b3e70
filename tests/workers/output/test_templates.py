"""Real chat templates, from trl, render our tool conversations."""

import json
import re

import pytest

from pdcore.bodies import validate
from tests.workers.api.folders import VOCAB_SIZE, write_folder
from tests.workers.output.parsing import add_special_tokens, installed, parse
from workers.api.chat import plan_chat
from workers.api.schemas import ChatBody
from workers.api.text import load_text
from workers.output.formats.sections import DEEPSEEK

pytestmark = pytest.mark.programs

NATIVE = {
    "Hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_vl"],
    "QwenXml": ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "nemotron_3_nano"],
    "Llama3": ["llama3_1", "llama3_2"],
    "Glm": ["glm4moe"],
    "Gemma4": ["gemma4", "gemma4_v3", "gemma4_v5"],
}
GENERIC = ["llama3", "phi3", "phi3_5", "gemma", "gemma3", "cohere", "cohere2", "lfm2"]
GENERIC += ["deepseek_r1_distill", "qwen2_5_vl"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]
ARGUMENTS = [{"city": 'Zürich "West"', "days": 2}, {"city": "12", "days": 12}]
CALLS = [
    {"id": f"call_{i}", "function": {"name": "forecast", "arguments": json.dumps(arguments)}}
    for i, arguments in enumerate(ARGUMENTS)
]
HISTORY = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": None, "reasoning_content": "THOUGHT", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_0", "content": "FIRST"},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "SECOND"}]},
]


def plan(folder, name, tokens=(), **fields):
    template = installed(f"trl/chat_templates/{name}.jinja")
    folder = add_special_tokens(write_folder(folder, "llama3"), tokens)
    text = load_text(folder, VOCAB_SIZE + len(tokens), str(template))
    body = validate(ChatBody, {"messages": HISTORY, "tools": TOOLS} | fields)
    return text, plan_chat(body, None, text, 4096)


@pytest.mark.parametrize(
    ("name", "native"),
    [(name, kind) for kind in NATIVE for name in NATIVE[kind]] + [(n, None) for n in GENERIC],
)
def test_our_parser_reads_back_the_calls_that_a_template_wrote(tmp_path, name, native):
    text, planned = plan(tmp_path, name)
    support, prompt = text.tools, planned.prompt
    assert type(support.call_format).__name__ == (native or "Hermes")
    assert support.renders_tools == support.renders_calls == bool(native)
    assert prompt.index("forecast") < prompt.index("FIRST") < prompt.index("SECOND")
    turn = prompt[prompt.index("QUESTION") : prompt.index("FIRST")]
    turn = turn.replace("<|end_header_id|>", "<|python_tag|>")  # Llama's calls start a message.
    options = type(planned.parsing)(None, support.call_format, planned.parsing.tools)
    assert parse(options, [turn]).calls == [("forecast", arguments) for arguments in ARGUMENTS]


@pytest.mark.parametrize(
    ("name", "fields", "opened"),
    [
        ("qwen3", {}, False),
        ("qwen3", {"reasoning_effort": "none"}, None),
        ("qwen3", {"thinking": {"type": "disabled"}}, None),
        ("qwen3_5_think", {}, True),
        ("qwen3_5_think", {"chat_template_kwargs": {"thinking": False}}, None),
        ("qwen3_5_nothink", {}, None),
        ("qwen3_5_nothink", {"reasoning": {"effort": "high"}}, True),
        ("deepseek_r1_distill", {}, True),
        ("qwen2_5", {"reasoning_effort": "high"}, None),
        ("glm4moe", {}, False),
        ("glm4moe", {"enable_thinking": False}, None),
        ("gemma4_v5", {"enable_thinking": True}, True),
        ("gemma4_v5", {"enable_thinking": True, "messages": HISTORY[:1]}, False),
        ("phi3", {}, None),
    ],
)
def test_the_switches_decide_whether_the_answer_starts_in_reasoning(tmp_path, name, fields, opened):
    reasoning = plan(tmp_path, name, **fields)[1].parsing.reasoning
    assert (reasoning and reasoning.opened) == opened


def test_the_effort_and_earlier_reasoning_reach_the_template(tmp_path):
    prompt = plan(tmp_path, "qwen3_8", reasoning_effort="low")[1].prompt
    assert "Reasoning effort is set to low" in prompt and "<think>\nTHOUGHT" in prompt
    unknown = plan(tmp_path, "qwen3_8", reasoning_effort="max")[1].prompt
    assert unknown == plan(tmp_path, "qwen3_8")[1].prompt


@pytest.mark.parametrize(("name", "renders_calls"), [("deepseekv3", 1), ("deepseek_r1_distill", 0)])
def test_deepseeks_templates_get_instructions_and_arguments_as_text(tmp_path, name, renders_calls):
    """The second template, which is also V3's first, shows no call beside text."""
    text, planned = plan(tmp_path, name, DEEPSEEK)
    support, prompt = text.tools, planned.prompt
    assert (support.renders_tools, support.renders_calls) == (False, renders_calls)
    calls = [("forecast", arguments) for arguments in ARGUMENTS]
    assert type(support.call_format).__name__ == "DeepSeekV3"
    assert json.dumps(TOOLS[0]["function"]) in prompt[: prompt.index("QUESTION")]
    assert support.call_format.write_all(calls) in prompt[: prompt.index("FIRST")]


def test_gpt_oss_is_shown_every_call_before_its_own_result(tmp_path):
    question, calls, first, second = HISTORY
    late = {"role": "system", "content": "RULE"}
    messages = [question, calls | {"content": "SAID"}, second, late, first]
    planned = plan(tmp_path, "gptoss", messages=messages, reasoning_effort="max")[1]
    prompt = planned.prompt
    words = (
        "Reasoning: high",
        "RULE",
        "type forecast",
        "QUESTION",
        '"12"',
        "SECOND",
        "West",
        "FIRST",
    )
    assert sorted(words, key=prompt.index) == list(words)
    turn = prompt[prompt.index("QUESTION") :].partition("<|end|>")[2]
    parsed = parse(planned.parsing, [re.sub(r"<\|start\|>functions.*?<\|end\|>", "", turn)])
    assert parsed[:3] == ("THOUGHT\n\nSAID", "", [("forecast", a) for a in ARGUMENTS[::-1]])


def test_gpt_oss_takes_back_a_malformed_call_and_can_continue_an_answer(tmp_path):
    broken = {"role": "assistant", "content": " to=x<|channel|>analysis<|message|>{"}
    messages = [HISTORY[0], broken, HISTORY[0], {"role": "assistant", "content": "BEGUN"}]
    planned = plan(tmp_path, "gptoss", messages=messages, continue_final_message=True)[1]
    assert planned.prompt.endswith("<|channel|>final<|message|>BEGUN") and not planned.parsing
