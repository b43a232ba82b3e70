"""Reads slices of a checkpoint's tensors onto the device, and widens those that are quantized."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from workers.checkpoint import weight_files
from workers.messages import Span
from workers.rank.device import Device
from workers.tensors import MXFP4_BLOCKS, MXFP4_SCALES, scale_name, scale_steps, text_name

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of E2M1. A nibble's highest bit is the sign."""


class TensorFiles:
    """A checkpoint's tensors by their text names, as they would be if nothing were quantized."""

    def __init__(self, device: Device) -> None:
        self._device, self._config = device, device.setup.config
        folder = Path(device.setup.model_dir)
        self._stored: dict[str, tuple[Any, str]] = {}
        for file_name in weight_files(folder):
            file: Any = safe_open(folder / file_name, framework="pt")
            for stored_name in file.keys():  # noqa: SIM118, since it is not a mapping
                if name := text_name(stored_name, self._config):
                    self._stored[name] = file, stored_name
        self.names = [name.removesuffix(MXFP4_BLOCKS) for name in self._stored]

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._stored:
            file, stored_name = self._stored[name]
            return tuple(file.get_slice(stored_name).get_shape())
        experts, outputs, groups, pairs = self.shape(name + MXFP4_BLOCKS)
        return experts, groups * pairs * 2, outputs

    def read(self, name: str, *spans: Span, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor, or a span of each of its first axes, by default in the device's type."""
        part = self._slice(name, spans) if name in self._stored else self._mxfp4(name, spans)
        if part.dtype == torch.float8_e4m3fn:
            part = part.float().mul_(self._fp8_scales(name, spans))
        # A view of the mapped file would change or fault if the file changed, so this copies.
        return part.to(self._device.where, dtype or self._device.dtype, copy=True).contiguous()

    def _slice(self, name: str, spans: tuple[Span, ...] = ()) -> Tensor:
        file, stored_name = self._stored[name]
        index = tuple(slice(*span) for span in spans)
        part: Tensor = file.get_slice(stored_name)[index] if index else file.get_tensor(stored_name)
        return part

    def _fp8_scales(self, name: str, spans: tuple[Span, ...]) -> Tensor:
        """A scale for each value in the spans, which may therefore begin inside a block."""
        shape, found = self.shape(name), scale_name(name, self._stored)
        assert found and self._config.quantization, "the node has checked the scales"
        scales = self._slice(found).float()
        steps = scale_steps(shape, scales.shape, self._config.quantization.block)
        scales = scales.view(*scales.shape, *[1] * (len(shape) - scales.dim()))
        for axis, step in enumerate(steps or ()):
            span = spans[axis] if axis < len(spans) else (0, shape[axis])
            if scales.shape[axis] > 1:
                scales = scales.index_select(axis, torch.arange(*span) // step)
        return scales

    def _mxfp4(self, name: str, spans: tuple[Span, ...]) -> Tensor:
        """Each byte has two values, low nibble first, and every 32 share a power of two."""
        blocks, scales = (
            self._slice(name + end, spans[:1]) for end in (MXFP4_BLOCKS, MXFP4_SCALES)
        )
        nibbles = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
        values = torch.tensor([*_FP4, *(-value for value in _FP4)])[nibbles.int()]
        whole = values.mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(-2).mT
        return whole[(slice(None), *(slice(*span) for span in spans[1:]))]
