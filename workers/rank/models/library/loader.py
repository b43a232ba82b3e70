"""Loads this rank's share of the weights into an empty model that transformers has built."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from pdcore.errors import FatalError
from workers.handoff.layout import split
from workers.messages import Span
from workers.rank.device import Device
from workers.rank.groups import Collectives
from workers.rank.linear import linear
from workers.rank.models.files import TensorFiles
from workers.rank.models.library.mixers import is_attention
from workers.rank.models.library.modules import Expert, Experts, Function, Product
from workers.rank.models.shares import (
    embed_share,
    inner_share,
    padded_share,
    times,
    vocabulary_share,
)

_BY_QUERY_HEAD = ("q_proj", "q_b_proj", "kv_b_proj", "o_proj", "sinks")
_BY_KV_HEAD = ("k_proj", "v_proj")
_BY_INNER_COLUMN = ("gate_proj", "up_proj", "down_proj")
_SPLIT_BY_INPUT = ("o_proj", "down_proj")
_READ_DIRECTLY = ("gate", "router", "wg", "kv_b_proj")
"""Linear modules whose weights other code reads, and which therefore stay as they are."""
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""The names of each stacked weight's parts, in checkpoints that store every expert separately."""


class Loader:
    """Reads tensors by the names that they have in transformers' modules."""

    def __init__(self, model: Any, device: Device, groups: Collectives) -> None:
        self._device, self._setup, self._groups = device, device.setup, groups
        self._files = TensorFiles(device)
        mapping = get_model_conversion_mapping(model, add_legacy=False)
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._stored = {rename_source_key(n, renamings, [])[0]: n for n in self._files.names}
        self._paths = {module: path for path, module in model.named_modules()}
        self._exact = [*(model._keep_in_fp32_modules_strict or ())]
        if device.dtype == torch.float16:
            self._exact += model._keep_in_fp32_modules or ()

    def load(self, module: Any, share: Span | None = None) -> nn.Module:
        """Return the module, or what replaces it. `share` limits its own tensors to some rows."""
        if hasattr(module, "has_gate"):  # Only transformers' stacked experts have this.
            return self._experts(module)
        shares = self._shares(module)
        for name in module.state_dict(keep_vars=True):
            if "." not in name:
                rows = shares.get(name, share)
                _assign(module, name, self._read(module, name, *[rows] if rows else []))
        for name, child in module.named_children():
            if type(child) is nn.Linear and name not in _READ_DIRECTLY:
                setattr(module, name, self._product(child, name, shares.get(name)))
            else:
                setattr(module, name, self.load(child, shares.get(name)))
        return module  # type: ignore[no-any-return]

    def embeddings(self, module: Any) -> nn.Module:
        module.padding_idx = None  # It matters only in training, and may lie outside the share.
        _assign(module, "weight", self._vocabulary(module, "weight"))
        return Function(
            functools.partial(embed_share, module, setup=self._setup, groups=self._groups)
        )

    def head(self, module: Any, embeddings: nn.Module | None) -> nn.Module:
        """`embeddings` is given if the head is tied to them, which a stored head overrides."""
        if embeddings is None or f"{self._paths[module]}.weight" in self._stored:
            weight = self._vocabulary(module, "weight")
        elif (weight := embeddings.get_parameter("weight")).is_meta:
            weight = self._vocabulary(embeddings, "weight")
        bias = None if module.bias is None else self._vocabulary(module, "bias")
        return Product(weight, bias, self._groups.concatenate)

    def _vocabulary(self, module: nn.Module, name: str) -> Tensor:
        return padded_share(self._read(module, name, vocabulary_share(self._setup)), self._setup)

    def _shares(self, module: Any) -> dict[str, Span]:
        """This rank's part of each member that is split. Every rank holds the others whole."""
        setup, shard = self._setup, self._setup.shard
        if setup.tp_size == 1:
            return {}
        if hasattr(module, "up_proj") and hasattr(module, "down_proj"):
            return dict.fromkeys(_BY_INNER_COLUMN, inner_share(module.up_proj.out_features, setup))
        if not is_attention(module):
            return {}
        if hasattr(module, "k_proj"):
            module.num_key_value_groups = len(range(*shard.heads)) // len(range(*shard.kv_heads))
        shares = {}
        for names, heads, total in (
            (_BY_QUERY_HEAD, shard.heads, setup.config.heads),
            (_BY_KV_HEAD, shard.kv_heads, setup.config.kv_heads),
        ):
            for name in names:
                if (member := getattr(module, name, None)) is not None:
                    size = getattr(member, "weight", member).shape[name in _SPLIT_BY_INPUT]
                    shares[name] = times(heads, size // total)
        return shares

    def _product(self, module: Any, name: str, share: Span | None) -> Product:
        biased = module.bias is not None
        if share and name in _SPLIT_BY_INPUT:
            weight = self._read(module, "weight", (0, module.out_features), share)
            biased &= self._setup.shard.tp_rank == 0  # The ranks' results are summed.
            return Product(weight, self._read(module, "bias") if biased else None, self._groups.sum)
        rows = [share] if share else []
        weight = self._read(module, "weight", *rows)
        return Product(weight, self._read(module, "bias", *rows) if biased else None)

    def _experts(self, module: Any) -> Experts:
        share = split(len(module.down_proj), self._setup.tp_size, self._setup.shard.tp_rank)
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        experts = [
            Expert(*(linear(*self._expert(module, name, index)) for name in names))
            for index in range(*share)
        ]
        activate = module._apply_gate if module.has_gate else module.act_fn
        return Experts(experts, share, activate, self._groups.sum)

    def _expert(self, module: Any, name: str, index: int) -> tuple[Tensor, Tensor | None]:
        """One expert's weight, as (output, input), and its bias."""
        path, one = self._paths[module], (index, index + 1)
        stacked = getattr(module, name)
        count, *shape = (stacked.mT if module.is_transposed else stacked).shape
        bias = self._read(module, f"{name}_bias", one)[0] if module.has_bias else None
        if f"{path}.{name}" in self._stored:
            transposed = module.is_transposed or self._is_stored_transposed(module)
            expected = (count, *reversed(shape)) if transposed else (count, *shape)
            weight = self._files.read(self._find(f"{path}.{name}", expected), one)[0]
            return (weight.mT.contiguous() if transposed else weight), bias
        spellings = [[f"{path}.{index}.{p}.weight" for p in each] for each in _EXPERT_PARTS[name]]
        parts = next((each for each in spellings if each[0] in self._stored), spellings[0])
        expected = (shape[0] // len(parts), shape[1])
        return torch.cat([self._files.read(self._find(part, expected)) for part in parts]), bias

    def _is_stored_transposed(self, module: Any) -> bool:
        """Qwen3-VL stores its experts transposed, which shows in a weight that is not square."""
        for name in _EXPERT_PARTS:
            if stored := self._stored.get(f"{self._paths[module]}.{name}"):
                found, own = self._files.shape(stored), getattr(module, name)
                if found == own.mT.shape != own.shape:
                    return True
        return False

    def _read(self, module: nn.Module, name: str, *spans: Span) -> Tensor:
        empty, path = getattr(module, name), f"{self._paths[module]}.{name}"
        exact = any(f".{part}." in f".{path}." for part in self._exact)
        dtype = torch.float32 if exact else empty.dtype
        return self._files.read(self._find(path, tuple(empty.shape)), *spans, dtype=dtype)

    def _find(self, name: str, shape: tuple[int, ...]) -> str:
        """The checkpoint's name for a tensor. Raises FatalError if it is missing or misshapen."""
        if (stored := self._stored.get(name)) is None:
            raise FatalError(f"the model's weights lack {name}")
        if (found := self._files.shape(stored)) != shape:
            raise FatalError(f"the model's {stored} is {found}, but config.json says {shape}")
        return stored


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
