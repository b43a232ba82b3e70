"""Reads how a checkpoint is quantized, from each of the ways in which tools write that down."""

from typing import Any

import msgspec

from pdcore.errors import FatalError
from workers.config.shape import Count, Quantization

_Block = tuple[Count, Count] | None


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    block_structure: _Block = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None


class _Section(msgspec.Struct):
    quant_method: str | None = None
    weight_block_size: _Block = None
    quant_algo: str | None = None
    """Only NVIDIA's ModelOpt writes this."""
    config_groups: dict[str, _Group] = {}
    """Only compressed-tensors needs this."""
    transform_config: dict[str, Any] | None = None
    """Rotations of the weights, which the layers' inputs would have to undo."""


def read_quantization(raw: dict[str, Any], modelopt: Any) -> Quantization | None:
    """Raises FatalError for a format that ranks cannot widen."""
    given = raw.get("quantization_config") or raw.get("quantization")
    if not given and isinstance(modelopt, dict):
        given = modelopt.get("quantization")
    if not given:
        return None
    try:
        section = msgspec.convert(given, _Section)
    except msgspec.ValidationError as error:
        raise FatalError(f"malformed quantization_config: {error}") from None
    name = section.quant_algo or section.quant_method
    if name == "compressed-tensors":
        return _compressed_tensors(section)
    if name in ("fp8", "fbgemm_fp8", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Quantization("fp8", section.weight_block_size)
    if name == "mxfp4":
        return Quantization("mxfp4")
    raise _refusal(name or "this one")


def _compressed_tensors(section: _Section) -> Quantization:
    if section.transform_config:
        raise _refusal("compressed-tensors with a transform_config")
    schemes = [group.weights for group in section.config_groups.values() if group.weights]
    for scheme in schemes:
        name = f"compressed-tensors {scheme.type}{scheme.num_bits}"
        if (scheme.type, scheme.num_bits) != ("float", 8):
            raise _refusal(name)
        if scheme.strategy not in ("tensor", "channel", "block"):
            raise _refusal(f"{name} by {scheme.strategy}")
    blocks = {scheme.block_structure for scheme in schemes} - {None}
    if len(blocks) > 1:
        raise _refusal("compressed-tensors with several block sizes")
    return Quantization("fp8", next(iter(blocks), None))


def _refusal(name: str) -> FatalError:
    return FatalError(f"quantized models ({name!r}) are not supported: only FP8 and MXFP4 are")
