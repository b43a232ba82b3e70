"""The tensors in a checkpoint's files: their names, their checks and their digests."""

import hashlib
import math
import re
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from pdcore.errors import FatalError
from workers.config import ModelConfig

MXFP4_BLOCKS, MXFP4_SCALES = "_blocks", "_scales"
"""An MXFP4 weight is stored as two tensors, whose names end in these."""
_WIDE = ("F32", "F16", "BF16")
_WRAPPED = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_NOT_TEXT = re.compile(r"(model\.)?(vision_|visual\.|audio_|multi_modal_|embed_(vision|audio)|mtp)")
_LAYER = re.compile(r"\.layers\.(\d{1,9})\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_MAX_HEADER_BYTES = 100_000_000
_STRIPES, _STRIPE_BYTES = 8, 32_768


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Stored(NamedTuple):
    """One tensor of a checkpoint."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    """Its bytes on disk."""
    digest: bytes


def text_name(name: str, config: ModelConfig) -> str | None:
    """A tensor's name in a text-only checkpoint, or None if generating text does not need it."""
    name = _WRAPPED.sub("", name)
    layer = _LAYER.search(name)
    # DeepSeek and GLM store their layer for drafting tokens after the last real one.
    return None if _NOT_TEXT.match(name) or (layer and int(layer[1]) >= config.layers) else name


def scale_name(name: str, names: Container[str]) -> str | None:
    """The tensor that multiplies an FP8 weight. Despite its name, `_scale_inv` multiplies too."""
    return next((name + end for end in ("_scale_inv", "_scale") if name + end in names), None)


def scale_steps(
    shape: tuple[int, ...], scales: tuple[int, ...], block: tuple[int, int] | None
) -> list[int] | None:
    """How many values share a scale along each axis, or None if the scales do not fit."""
    if len(scales) > len(shape):
        return None
    counts = (*scales, *[1] * (len(shape) - len(scales)))
    blocks = [*[1] * len(shape), *(block or ())][-len(shape) :]
    steps = [
        next((step for step in (size, 1, wanted) if step and -(-size // step) == count), 0)
        for size, count, wanted in zip(shape, counts, blocks, strict=True)
    ]
    return steps if all(steps) else None


def read_tensors(path: Path, config: ModelConfig) -> dict[str, Stored]:
    """The text model's tensors in one safetensors file, by their text names."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = msgspec.json.decode(file.read(min(size, _MAX_HEADER_BYTES)), type=dict)
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeError):
            raise FatalError(f"{path.name} is not a safetensors file") from None
        tensors, file_size = {}, path.stat().st_size
        for stored_name, entry in entries.items():
            start, end = (8 + size + offset for offset in entry.data_offsets)
            if not 0 < start <= end <= file_size:
                raise FatalError(f"{path.name} is cut short")
            if name := text_name(stored_name, config):
                # A model may have 90,000 such tensors, which would take minutes to read in full.
                last = min(end, start + 4096) if _ONE_EXPERT.search(name) else end
                digest = _digest(file, start, last)
                tensors[name] = Stored(entry.dtype, entry.shape, end - start, digest)
    return tensors


def checked_weights(tensors: dict[str, Stored], config: ModelConfig) -> list[str]:
    """The names of the weights, and of their scales. Raises FatalError if one is unusable."""
    if config.library:  # Only the ranks know which tensors transformers' class needs.
        weights = sorted(name for name in tensors if name.endswith((".weight", "_proj", "_blocks")))
    else:
        weights = list(shapes := config.tensor_shapes())
        for name, shape in shapes.items():
            if name not in tensors:
                raise FatalError(f"its weights lack {name}")
            if (found := tensors[name].shape) != shape:
                raise FatalError(f"{name} is {found}, but config.json says {shape}")
    scales = [
        _checked_scale(name, tensors, config)
        for name in weights
        if tensors[name].dtype not in _WIDE
    ]
    return sorted(tensors) if config.library else weights + scales


def count_values(tensors: dict[str, Stored]) -> int:
    """How many values the weights have once they are widened."""
    return sum(
        math.prod(tensor.shape) * (2 if name.endswith(MXFP4_BLOCKS) else 1)
        for name, tensor in tensors.items()
        if not name.endswith(("_scale", "_scale_inv", MXFP4_SCALES))
    )


def _checked_scale(name: str, tensors: dict[str, Stored], config: ModelConfig) -> str:
    """The name of a quantized weight's scales. Raises FatalError if they are absent or unfit."""
    weight, quantization = tensors[name], config.quantization
    if quantization and (quantization.format, weight.dtype) == ("fp8", "F8_E4M3"):
        found = scale_name(name, tensors)
        if found and tensors[found].dtype in (*_WIDE, "F8_E8M0"):
            if scale_steps(weight.shape, tensors[found].shape, quantization.block):
                return found
            raise FatalError(f"{found} is {tensors[found].shape}, which does not fit its weight")
    elif quantization and (quantization.format, weight.dtype) == ("mxfp4", "U8"):
        found = name.removesuffix(MXFP4_BLOCKS) + MXFP4_SCALES
        if found in tensors and (*tensors[found].shape, 16) == weight.shape:
            return found
    else:
        problem = "config.json does not describe quantized weights of that type"
        raise FatalError(f"{name} is {weight.dtype}, but {problem}")
    raise FatalError(f"its weights lack the scales of {name}")


def _digest(file: BinaryIO, start: int, end: int) -> bytes:
    """Hash evenly spaced stripes of a tensor. That is enough, as training changes all of it."""
    digest = hashlib.sha256()
    step = max(_STRIPE_BYTES, -(-(end - start) // _STRIPES))
    for offset in (*range(start, end, step), max(start, end - _STRIPE_BYTES)):
        file.seek(offset)
        digest.update(file.read(min(_STRIPE_BYTES, end - offset)))
    return digest.digest()
