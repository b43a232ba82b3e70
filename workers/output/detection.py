"""Chooses a model's tool-call and reasoning formats, from a flag or from its chat template."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from pdcore.errors import FatalError
from workers.grammar.spec import Reasoning
from workers.output.formats.base import CallFormat
from workers.output.formats.dsml import DSML, DeepSeekV4, DeepSeekV32, DeepSeekV41
from workers.output.formats.gemma4 import Gemma4
from workers.output.formats.glm import Glm, GlmCompact
from workers.output.formats.granite import Granite
from workers.output.formats.harmony import ANALYSIS, Harmony
from workers.output.formats.hermes import Hermes
from workers.output.formats.llama3 import Llama3
from workers.output.formats.mistral import ARGS, Mistral, MistralList
from workers.output.formats.qwen_xml import QwenXml
from workers.output.formats.sections import DEEPSEEK, KIMI, DeepSeekV3, DeepSeekV31, KimiK2

T = TypeVar("T")
_DETECT = (None, "auto")

CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), Hermes()),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QwenXml()),
    **dict.fromkeys(("llama3", "llama3_json"), Llama3()),
    "mistral": Mistral(),
    "granite": Granite(),
    **dict.fromkeys(("gpt_oss", "openai"), Harmony()),
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), DeepSeekV3()),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), DeepSeekV31()),
    **dict.fromkeys(("deepseekv32", "deepseek_v32"), DeepSeekV32()),
    **dict.fromkeys(("deepseekv4", "deepseek_v4"), DeepSeekV4()),
    "deepseekv41": DeepSeekV41(),
    **dict.fromkeys(("glm", "glm45"), Glm()),
    "glm47": GlmCompact(),
    "kimi_k2": KimiK2(),
    "gemma4": Gemma4(),
}
"""The values of `--tool-call-parser`, which are SGLang's and vLLM's names."""

_THINK = Reasoning("<think>", "</think>")
REASONING_FORMATS: dict[str, Reasoning | None] = {
    **dict.fromkeys(("qwen3", "qwen3_thinking", "glm45", "kimi_k2", "nemotron_3"), _THINK),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41"), _THINK),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "gemma4": Reasoning("<|channel>", "<channel|>", label="thought"),
    **dict.fromkeys(("gpt_oss", "openai_gptoss"), ANALYSIS),
    "none": None,
}
"""The values of `--reasoning-parser`."""

_SIGNS = {
    "gpt_oss": ("<|channel|>", "<|message|>", "<|call|>"),
    "deepseekv32": (DSML, "function_calls>"),
    "deepseekv4": (DSML, "tool_calls>"),
    "deepseekv41": (DSML, " calls>"),
    "deepseekv3": (DEEPSEEK[0], "```json"),
    "deepseekv31": (DEEPSEEK[0],),
    "kimi_k2": (KIMI[0],),
    "gemma4": ("<|tool_call>",),
    "glm47": ("</arg_key><arg_value>",),
    "glm": ("<arg_key>",),
    "qwen3_coder": ("<function=", "<parameter="),
    "hermes": ("<tool_call>", "arguments", '"name'),
    "granite": ("<|tool_call|>", "<|start_of_role|>"),
    "mistral": ("[TOOL_CALLS]",),
    "llama3": ("<|start_header_id|>", "ipython"),
}
"""The first format whose strings are all in a template's source is that template's."""


def formats_of(
    template: str,
    is_token: Callable[[str], bool],
    call_flag: str | None,
    reasoning_flag: str | None,
) -> tuple[CallFormat | None, Reasoning | None]:
    """A model's two formats. Raises FatalError if a flag is unknown or does not fit the other."""
    calls, reasoning = call_format_of(template, call_flag), reasoning_of(template, reasoning_flag)
    if call_flag in _DETECT and isinstance(calls, DeepSeekV3) and not is_token(DEEPSEEK[0]):
        calls = None  # R1's distilled models have its template, but never learned its markers.
    if isinstance(calls, Harmony) and reasoning_flag in _DETECT:
        reasoning = ANALYSIS
    if reasoning and isinstance(calls, Harmony) != (reasoning == ANALYSIS):
        raise FatalError(
            "--tool-call-parser and --reasoning-parser must both be gpt-oss, or neither"
        )
    return calls, reasoning


def call_format_of(template: str, flag: str | None = None) -> CallFormat | None:
    """None if the template has no format that we know. Raises FatalError for an unknown flag."""
    if flag in _DETECT:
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
    # Harmony's end marker is in other families' templates too, such as Phi-3's.
    known = (r for r in REASONING_FORMATS.values() if r and r != ANALYSIS)
    return next((r for r in known if r.start in template or r.end in template), None)


def _named(choices: Mapping[str, T], flag: str, value: str) -> T:
    name = value.strip().lower().replace("-", "_")
    if name not in choices:
        raise FatalError(f"{flag} {value!r} is not known; use one of {', '.join(choices)}")
    return choices[name]
