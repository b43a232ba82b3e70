"""Real chat templates, from trl, render our tool conversations."""

import json

import pytest

from pdcore.bodies import validate
from tests.workers.api.folders import VOCAB_SIZE, write_folder
from tests.workers.output.parsing import installed, parse
from workers.api.chat import plan_chat
from workers.api.schemas import ChatBody
from workers.api.text import load_text

pytestmark = pytest.mark.programs

NATIVE = {
    "Hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_vl"],
    "QwenXml": ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "nemotron_3_nano"],
    "Llama3": ["llama3_1", "llama3_2"],
}
GENERIC = ["llama3", "phi3", "phi3_5", "gemma", "gemma3", "gemma4", "cohere", "cohere2", "lfm2"]
GENERIC += ["deepseekv3", "deepseek_r1_distill", "glm4moe", "gptoss", "qwen2_5_vl"]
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


def plan(folder, name, **fields):
    template = installed(f"trl/chat_templates/{name}.jinja")
    text = load_text(write_folder(folder, "llama3"), VOCAB_SIZE, str(template))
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
