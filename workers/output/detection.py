"""Chooses a model's tool-call and reasoning formats, from a flag or from its chat template."""

from collections.abc import Mapping
from typing import TypeVar

from pdcore.errors import FatalError
from workers.grammar.spec import Reasoning
from workers.output.formats.base import CallFormat
from workers.output.formats.hermes import Hermes
from workers.output.formats.llama3 import Llama3
from workers.output.formats.mistral import ARGS, Mistral, MistralList
from workers.output.formats.qwen_xml import QwenXml

T = TypeVar("T")

CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), Hermes()),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QwenXml()),
    **dict.fromkeys(("llama3", "llama3_json"), Llama3()),
    "mistral": Mistral(),
}
"""The values of `--tool-call-parser`, which are SGLang's and vLLM's names."""

_THINK = Reasoning("<think>", "</think>")
REASONING_FORMATS: dict[str, Reasoning | None] = {
    **dict.fromkeys(("qwen3", "qwen3_thinking", "deepseek_r1"), _THINK),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "none": None,
}
"""The values of `--reasoning-parser`."""

_SIGNS = {
    "qwen3_coder": ("<function=", "<parameter="),
    "hermes": ("<tool_call>", "arguments", '"name'),
    "mistral": ("[TOOL_CALLS]",),
    "llama3": ("<|start_header_id|>", "ipython"),
}
"""The first format whose strings are all in a template's source is that template's."""


def call_format_of(template: str, flag: str | None = None) -> CallFormat | None:
    """None if the template has no format that we know. Raises FatalError for an unknown flag."""
    if flag in (None, "auto"):
        flag = next(
            (name for name, signs in _SIGNS.items() if all(s in template for s in signs)), ""
        )
    if not flag:
        return None
    found = _named(CALL_FORMATS, "--tool-call-parser", flag)
    return MistralList() if isinstance(found, Mistral) and ARGS not in template else found


def reasoning_of(template: str, flag: str | None = None) -> Reasoning | None:
    """None if the model does not reason. Raises FatalError for an unknown flag."""
    if flag and flag != "auto":
        return _named(REASONING_FORMATS, "--reasoning-parser", flag)
    known = filter(None, REASONING_FORMATS.values())
    return next((r for r in known if r.start in template or r.end in template), None)


def _named(choices: Mapping[str, T], flag: str, value: str) -> T:
    name = value.strip().lower().replace("-", "_")
    if name not in choices:
        raise FatalError(f"{flag} {value!r} is not known; use one of {', '.join(choices)}")
    return choices[name]
