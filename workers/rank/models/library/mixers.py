"""Connects the only modules that mix tokens, attention and recurrent layers, to the pool.

transformers sees a batch as one long sequence with no cache. Every other module works on each
token alone, and so gives the same result however the sequences are packed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from pdcore.errors import FatalError
from workers.config import Fixed, LayerState, Paged
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.scored import Scoring, attend_scored
from workers.rank.device import Device

IMPLEMENTATION = "pdgate"
"""The name under which transformers finds our attention."""


@dataclass
class CurrentPass:
    """The forward pass that is under way. transformers' layers have no argument to carry it."""

    backend: AttentionBackend | None = None
    """None while the start-up check runs transformers' own attention on a whole sequence."""
    received: Tensor | None = None
    """The previous stage's hidden states."""


class _Window(NamedTuple):
    """Stands in for a mask. Not every family tells attention its window, but all tell the mask."""

    size: int | None


def connect(layer: Any, index: int, current: CurrentPass, device: Device) -> nn.Module | None:
    """Make a decoder layer keep its state in the pool, and return its mixer if it has one."""
    state = device.setup.config.states[index]
    for name, child in layer.named_children():
        if is_attention(child) and isinstance(state, Paged):
            kind = LatentAttention if state.parts == 1 else PagedAttention
            child.attend_in_pool = kind(child, index, current)
            return child  # type: ignore[no-any-return]
        if _convolution(child) and isinstance(state, Fixed):
            setattr(layer, name, mixer := Recurrent(child, index, current, device))
            return mixer
        if is_attention(child) or _convolution(child):
            raise _misread(index, state, type(child).__name__)
    if state is not None:
        raise _misread(index, state, "nothing")
    return None


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


class PagedAttention:
    """Stores a layer's keys and values in its pages, and attends over them."""

    def __init__(self, module: Any, layer: int, current: CurrentPass) -> None:
        self._module, self._layer, self._current = module, layer, current

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Each tensor is (row, head, dimension)."""
        backend = self._current.backend
        assert backend is not None
        fused = keys.shape[1:] == (backend.kv_heads, backend.setup.config.head_dim)
        if fused and scoring.sinks is None and not scoring.soft_cap:
            qkv, backend.scale = torch.cat([queries, keys, values], dim=1), scoring.scale
            backend.store(self._layer, qkv)
            return backend.attend_within(self._layer, qkv, scoring.window).view_as(queries)
        cache = self._store(backend, torch.stack([keys, values], dim=1))
        return attend_scored(backend, queries, cache, values.shape[-1], scoring)

    def _store(self, backend: AttentionBackend, kept: Tensor) -> Tensor:
        """Write each row's state to its slot, and return the layer's cache in the same shape."""
        cache = backend.pool.layers[self._layer]
        if cache[0].numel() != kept[0].numel():
            state = backend.setup.config.states[self._layer]
            raise _misread(self._layer, state, f"{tuple(kept.shape[1:])} for each token")
        return cache.view(-1, *kept.shape[1:]).index_copy_(0, backend.batch.slots, kept)


class LatentAttention(PagedAttention):
    """DeepSeek's attention, with the latents stored as they are and never expanded.

    A head's key is `K @ latent`, so its query is multiplied by `K` instead. Its value is
    `V @ latent`, so `V` is applied once, to the weighted sum of the latents.
    """

    def __init__(self, module: Any, layer: int, current: CurrentPass) -> None:
        super().__init__(module, layer, current)
        expand = module.expand_kv
        module.expand_kv = lambda *latents: latents if current.backend else expand(*latents)
        widths = [module.qk_nope_head_dim, module.v_head_dim]
        by_head = torch.unflatten(module.kv_b_proj.weight, 0, (-1, sum(widths)))
        self._to_keys, self._to_values = by_head.split_with_sizes(widths, dim=1)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        backend = self._current.backend
        assert backend is not None
        latents, rotated_keys, unrotated = keys, values, self._to_keys.shape[1]
        cache = self._store(backend, torch.cat([latents, rotated_keys], dim=-1)[:, None])
        absorbed = torch.einsum("rhd,hdl->rhl", queries[..., :unrotated], self._to_keys)
        queries = torch.cat([absorbed, queries[..., unrotated:]], dim=-1)
        summed = attend_scored(backend, queries, cache, latents.shape[-1], scoring)
        return torch.einsum("rhl,hdl->rhd", summed, self._to_values)


class Recurrent(nn.Module):
    """Runs a recurrent module on all decode rows together, and then on each prefill chunk."""

    def __init__(self, module: nn.Module, layer: int, current: CurrentPass, device: Device) -> None:
        super().__init__()
        self.module, self._layer, self._current = module, layer, current
        convolution, config = _convolution(module), device.setup.config
        assert convolution is not None
        # One token through the module shows the shape of what it keeps.
        inputs = convolution.weight.new_zeros(1, convolution.in_channels, *convolution.kernel_size)
        cache = _RecurrentCache([inputs])
        module(inputs.new_zeros(1, 1, config.hidden_size), cache=cache)
        self._shapes = [part.shape[1:] for part in cache.parts]
        self._sizes = [shape.numel() for shape in self._shapes]
        if Fixed(sum(self._sizes)) != config.states[layer]:
            raise _misread(layer, config.states[layer], f"{sum(self._sizes)} values")

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        if (backend := self._current.backend) is None:
            whole: Tensor = self.module(hidden_states, **options)
            return whole
        batch, hidden, outputs = backend.batch, hidden_states[0], []
        states, decodes = backend.pool.fixed[self._layer], len(batch.contexts)
        if decodes:
            slots, starts = batch.states[:decodes], batch.positions[:decodes]
            outputs.append(self._advance(hidden[:decodes, None], states, slots, starts))
        for i, chunk in enumerate(batch.prefills, decodes):
            slots, starts = batch.states[i : i + 1], batch.positions[chunk.rows][:1]
            outputs.append(self._advance(hidden[None, chunk.rows], states, slots, starts))
        return torch.cat(outputs)[None]

    def _advance(self, hidden: Tensor, states: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """Run equally long pieces of some sequences, each from its own state."""
        # At position 0 the slot still holds another sequence's state.
        before = states.index_select(0, slots).masked_fill_(starts[:, None] == 0, 0)
        parts = zip(before.split_with_sizes(self._sizes, dim=1), self._shapes, strict=True)
        inputs, *recurrent = (part.view(-1, *shape) for part, shape in parts)
        cache = _RecurrentCache([inputs.to(hidden.dtype), *recurrent])
        output: Tensor = self.module(hidden, cache=cache)
        states.index_copy_(0, slots, torch.cat([p.flatten(1).float() for p in cache.parts], dim=1))
        return output.flatten(0, 1)


class _RecurrentCache:
    """The part of transformers' `Cache` that one recurrent module uses."""

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts
        """The convolution's last inputs, and then the recurrent state if the module has one."""

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.parts[0]

    def update_conv_state(self, inputs: Tensor, layer_idx: int, **_: Any) -> Tensor:
        joined = torch.cat([self.parts[0], inputs], dim=-1)
        self.parts[0] = joined[..., inputs.shape[-1] :]
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.parts[1] if len(self.parts) > 1 else None

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self.parts[1:] = [state]

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The scheduler counts each sequence's tokens."""


def _convolution(module: nn.Module) -> nn.Conv1d | None:
    """Every recurrent module begins with a short convolution, and no other module has one."""
    return next((child for child in module.children() if isinstance(child, nn.Conv1d)), None)


def _misread(layer: int, state: LayerState, found: str) -> FatalError:
    return FatalError(
        f"by config.json layer {layer} keeps {state}, but in transformers it keeps {found}"
    )


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: _Window | None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    window = attention_mask.size if attention_mask else None
    scoring = Scoring(scale, window, options.get("softcap"), options.get("s_aux"))
    by_row = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    return module.attend_in_pool(*by_row, scoring)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda local_size=None, **_: _Window(local_size))
