"""The trained model that calls tools, set up so that real engines also see it reason.

Its weights are untouched. It was never taught `<think>` and `</think>`, so each trades ids with an
ordinary token, which the model copies from an example in the prompt.
"""

import json
from pathlib import Path

from testing.models import TOOL_MODEL
from workers.checkpoint import open_checkpoint

END_OF_TEXT = 100257
_PARSERS = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
PARSERS = {"sglang": _PARSERS, "vllm": [*_PARSERS, "--enable-auto-tool-choice"]}
_TRADES = {"<think>": "Thought", "</think>": "Answer"}
_RENAMED = "<|start_of_role|>", "<|im_start|>"
"""vLLM's parser needs the second name to tell this turn's thought from the example's."""
_STYLED = r"""
{%- for message in messages %}
    {{- '<|start_of_role|>' + message.role + '<|end_of_role|>' }}
    {%- set given = message.content %}
    {%- set content = given if given is string else given | map(attribute='text') | join %}
    {%- if message.role == 'assistant' and loop.last %}
        {%- set parts = content.split('</think>') %}
        {%- if style == 'qwen3' %}
            {%- set written = parts[0].split('<think>')[-1] if parts | length > 1 else '' %}
            {{- '<think>\n' + (message.reasoning_content or written).strip('\n') }}
            {{- '\n</think>\n\n' + parts[-1].lstrip('\n') }}
        {%- else %}
            {{- parts[-1] }}
        {%- endif %}
    {%- else %}
        {{- content }}
    {%- endif %}
    {{- '<|end_of_text|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_of_role|>assistant<|end_of_role|>' + ('<think>\n' if style == 'r1' else '') }}
{%- endif %}
"""
"""A request's `style` makes it treat the last message as Qwen3's or DeepSeek-R1-Distill's does."""


def write(folder):
    source = Path(open_checkpoint(TOOL_MODEL).folder)
    folder.mkdir()
    for name in "config.json", "generation_config.json", "model.safetensors":
        (folder / name).symlink_to(source / name)
    own = (source / "chat_template.jinja").read_text()
    template = "{%- if style is defined %}" + _STYLED + "{%- else %}" + own + "{%- endif %}"
    (folder / "chat_template.jinja").write_text(template.replace(*_RENAMED))

    tokenizer = json.loads((source / "tokenizer.json").read_text().replace(*_RENAMED))
    vocabulary = tokenizer["model"]["vocab"]
    for added in tokenizer["added_tokens"]:
        if other := _TRADES.get(added["content"]):
            vocabulary[other], added["id"] = added["id"], vocabulary[other]
        vocabulary[added["content"]] = added["id"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    del settings["added_tokens_decoder"]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
