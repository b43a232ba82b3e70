"""Compares a fast attention backend with the plain one, on random data in the model's shapes."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from workers.config import ModelConfig, Paged
from workers.messages import Chunk
from workers.rank.attention.backend import AttentionBackend
from workers.rank.batch import batch_order, make_batch
from workers.rank.device import Device
from workers.rank.pool import KvPool

SPANS = ((0, 1), (36, 1), (599, 1), (0, 5), (150, 129))
"""Each chunk's start and length: short and long decode rows, a first chunk and a later chunk."""
_SOME_WINDOW = 100
"""transformers' layers name their windows only as they run, so the check tries this one."""
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The worst row's error. A NaN in either tensor gives NaN, which fails any tolerance."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)).max())


def check_backend(
    fast: type[AttentionBackend],
    device: Device,
    rotations: Tensor,
    spans: tuple[tuple[int, int], ...] = SPANS,
) -> None:
    """Raise ValueError, naming the operation, if `fast` differs from the plain backend."""
    setup = device.setup
    chunks = _chunks(spans, setup.page_size, setup.max_model_len)
    pool = KvPool(device, sum(len(chunk.pages) for chunk in chunks))
    batch = make_batch([chunks[i] for i in batch_order(chunks)], device)
    device.flush()
    for window, layer in _cases(setup.config, pool).items():
        # The reference uses no fused kernel, whose faults would be blamed on the fast backend.
        with sdpa_kernel(SDPBackend.MATH):
            plain = AttentionBackend(setup, pool, rotations, batch)
            expected = dict(_results(plain, layer, window))
        for name, found in _results(fast(setup, pool, rotations, batch), layer, window):
            if not (error := relative_error(found, expected[name])) <= _TOLERANCES[device.dtype]:
                raise ValueError(f"{name} is off by {error:.2%}")
    device.finish()


def _cases(config: ModelConfig, pool: KvPool) -> dict[int | None, int]:
    """Map each window that is to be checked to a layer that the fast backend serves."""
    if not config.library:
        return {config.windows[layer]: layer for layer in pool.layers}
    plain = [layer for layer in pool.layers if config.states[layer] == Paged(2, config.head_dim)]
    return dict.fromkeys((None, _SOME_WINDOW), plain[0]) if plain else {}


def _chunks(spans: tuple[tuple[int, int], ...], page_size: int, longest: int) -> list[Chunk]:
    ends = [min(start + length, longest) for start, length in spans]
    counts = [-(-end // page_size) for end in ends]
    pages = reversed(range(sum(counts)))
    return [
        Chunk(max(end - length, 0), [0] * min(length, end), list(islice(pages, count)))
        for (_, length), end, count in zip(spans, ends, counts, strict=True)
    ]


def _results(
    backend: AttentionBackend, layer: int, window: int | None
) -> Iterator[tuple[str, Tensor]]:
    config, cache = backend.setup.config, backend.pool.layers[layer]
    generator, rows = torch.Generator().manual_seed(0), len(backend.batch.tokens)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(cache)

    cache.copy_(noise(*cache.shape))
    qkv = noise(rows, backend.heads + 2 * backend.kv_heads, config.head_dim)
    norms = (
        noise(backend.heads + backend.kv_heads, config.head_dim)
        if config.family == "qwen3"
        else None
    )
    if config.library:  # transformers' layers rotate and gate for themselves.
        backend.store(layer, qkv)
        yield "attention", backend.attend_within(layer, qkv, window)
        return
    backend.rotate_and_store(layer, qkv, norms)
    yield "the rotation", qkv
    yield "the stored KV", cache.clone()
    yield "attention", backend.attend(layer, qkv)
    yield "the gate", backend.gate(noise(3, 2 * 1100))
