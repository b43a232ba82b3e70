"""The model families, and how each one's `config.json` is read without torch."""

from typing import Any

import msgspec

from pdcore.errors import FatalError
from workers.config.families import ALIASES, LIBRARY_FAMILIES, WRAPPERS
from workers.config.library import read_library
from workers.config.llama import FAMILIES, is_llama_like, read_llama
from workers.config.quantization import read_quantization
from workers.config.shape import (
    Count,
    Fixed,
    LayerState,
    ModelConfig,
    Multipliers,
    Paged,
    Positive,
    Quantization,
)

__all__ = [
    "ALL_FAMILIES",
    "FAMILIES",
    "Count",
    "Fixed",
    "LayerState",
    "ModelConfig",
    "Multipliers",
    "Paged",
    "Positive",
    "Quantization",
    "parse_config",
]

ALL_FAMILIES = tuple(dict.fromkeys([*FAMILIES, *LIBRARY_FAMILIES, *WRAPPERS, "kimi_k2"]))
"""Every `model_type` that a worker serves. `FAMILIES` has those that our own layers run."""


def parse_config(raw: Any, modelopt: Any = None) -> ModelConfig:
    """Raises FatalError, naming what is malformed or not supported.

    `modelopt` is the content of `hf_quant_config.json`, if the checkpoint has that file.
    """
    text = _text_config(raw)
    quantization = read_quantization(raw | text, modelopt)
    config = read_llama(text) if is_llama_like(text) else read_library(text)
    return msgspec.structs.replace(config, quantization=quantization)


def _text_config(raw: Any) -> dict[str, Any]:
    """The config of the text model, which a multimodal checkpoint wraps."""
    if not isinstance(raw, dict):
        raise FatalError("malformed config.json: not a JSON object")
    family, text, generates = raw.get("model_type"), raw, "ForCausalLM"
    if isinstance(family, str) and family in WRAPPERS:
        if not isinstance(raw.get("text_config"), dict):
            raise FatalError(f"malformed config.json: {family} needs a text_config")
        inherited = {k: raw[k] for k in ("dtype", "torch_dtype", "tie_word_embeddings") if k in raw}
        text = {"model_type": WRAPPERS[family]} | inherited | raw["text_config"]
        family, generates = text["model_type"], "ForConditionalGeneration"
    family = ALIASES.get(str(family), str(family))
    if family not in FAMILIES and family not in LIBRARY_FAMILIES:
        known = "workers serve llama and the other types that docs/models.md lists"
        raise FatalError(f"unsupported architecture {family!r}: {known}")
    names = raw.get("architectures")
    if isinstance(names, list) and names and generates not in str(names):
        raise FatalError(f"unsupported architecture {names[0]!r}: it does not generate text")
    return text | {"model_type": family}
