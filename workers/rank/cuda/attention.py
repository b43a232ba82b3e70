"""A layer's work between its matrix products, in Triton kernels and flash attention."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from workers.rank.attention.backend import AttentionBackend
from workers.rank.cuda import kernels

_MOST_SPLITS = 64
_LEAST_SPAN = 256
"""A split of fewer tokens would cost more to merge than it saves."""
_SPLITS_PER_PROCESSOR = 16
"""A processor runs about four splits at once, so a split takes about a quarter of the kernel."""
_HEAD_BLOCK, _GATE_BLOCK, _ROW_BLOCK = 8, 1024, 64
_LEAST_DOT = 16
"""`tl.dot` takes no smaller side."""
GATHERED_TOKENS = 32768
"""The most context tokens gathered at once for prefill chunks, unless one alone has more. Chunks
can share cached pages, so their contexts together may be far larger than the pool."""


class CudaAttention(AttentionBackend):
    """Uses a paged Triton kernel for decode rows, and flash attention for prefill chunks."""

    capturable = True

    def gate(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        gated = gate_up.new_empty(rows, width)
        kernels.gate[rows, -(-width // _GATE_BLOCK)](gate_up, gated, width, _GATE_BLOCK)
        return gated

    def rotate_and_store(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> None:
        rows, all_heads, dim = qkv.shape
        kernels.rotate_and_store[rows, -(-all_heads // _HEAD_BLOCK)](
            qkv,
            self.pool.layers[layer],
            self.batch.slots,
            self.rotations,
            head_norms,
            self.setup.config.norm_eps,
            HEADS=self.heads,
            KV_HEADS=self.kv_heads,
            DIM=dim,
            NORMED=head_norms is not None,
            HEAD_BLOCK=_HEAD_BLOCK,
            DIM_BLOCK=_block_for(dim),
        )

    def attend_decodes(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """Each row's context is split in proportion to its length, so no row holds up the rest.

        The splits are planned on the device. No shape depends on a context's length, so one graph
        serves all lengths.
        """
        batch, dim = self.batch, qkv.shape[2]
        if not (rows := len(batch.contexts)):
            return
        window = min(window or self.setup.max_model_len, self.setup.max_model_len)
        firsts, owners = self.decode_splits(window)
        partials = qkv.new_empty(len(owners), self.heads, dim, dtype=torch.float32)
        log_masses = qkv.new_empty(len(owners), self.heads, dtype=torch.float32)
        attended = qkv.new_empty(rows, self.heads, dim)
        # A block of keys and one of values take at most 32 KiB of shared memory.
        block = max(_LEAST_DOT, min(64, 2**14 // (_block_for(dim) * qkv.element_size())))
        sizes = {"DIM": dim, "DIM_BLOCK": _block_for(dim), "BLOCK": block}
        kernels.attend_splits[len(owners), self.kv_heads](
            *(qkv, cache, batch.positions, batch.tables, batch.pages, firsts, owners),
            *(partials, log_masses, rows, window, self.scale),
            HEADS=self.heads,
            KV_HEADS=self.kv_heads,
            PAGE_SIZE=self.setup.page_size,
            GROUP_BLOCK=_block_for(self.heads // self.kv_heads),
            num_stages=2,
            **sizes,
        )
        kernels.merge_splits[rows, self.heads](
            *(partials, log_masses, batch.positions, firsts, attended, window),
            SPLIT_BLOCK=_MOST_SPLITS,
            **sizes,
        )
        yield attended

    def attend_prefills(self, qkv: Tensor, cache: Tensor, window: int | None) -> Iterator[Tensor]:
        """torch's flash attention cannot read small pages, so contexts are gathered for it."""
        if not self.batch.prefills or not _has_flash(qkv):
            yield from super().attend_prefills(qkv, cache, window)
            return
        for members, bounds in self._prefill_groups:
            prefills = self.batch.prefills[members]
            rows = slice(prefills[0].rows.start, prefills[-1].rows.stop)
            if all(chunk.length == chunk.context_length for chunk in prefills):
                context = self._kv(qkv[rows])
            else:
                slots = self.batch.context_slots[
                    prefills[0].context.start : prefills[-1].context.stop
                ]
                context = cache.index_select(0, slots)
            # This is the operator under `varlen_attn`, whose signature differs in 2.11 and 2.13.
            # The causal mask aligns a chunk's last query with its last key.
            yield torch.ops.aten._flash_attention_forward(
                qkv[rows, : self.heads],
                *context.unbind(1),
                *bounds,
                max(chunk.length for chunk in prefills),
                max(chunk.context_length for chunk in prefills),
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                scale=self.scale,
                window_size_left=window - 1 if window else -1,
                window_size_right=0,
            )[0]

    def decode_splits(self, window: int) -> tuple[Tensor, Tensor]:
        """Each decode row's first split, and each split's row. Layers share them by window."""
        if window not in self._splits:
            positions, rows = self.batch.positions, len(self.batch.contexts)
            spare = -(-_SPLITS_PER_PROCESSOR * _processors(positions.device) // self.kv_heads)
            firsts = positions.new_empty(rows + 1, dtype=torch.int32)
            owners = firsts.new_empty(min(rows + spare, rows * _MOST_SPLITS))
            kernels.plan_splits[(1,)](
                positions,
                firsts,
                owners,
                rows,
                window,
                spare,
                _LEAST_SPAN,
                _MOST_SPLITS,
                _ROW_BLOCK,
            )
            self._splits[window] = firsts, owners
        return self._splits[window]

    @functools.cached_property
    def _splits(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    @functools.cached_property
    def _prefill_groups(self) -> list[tuple[slice, Tensor]]:
        """Groups of chunks, with the offsets of each chunk's queries and keys within its group."""
        prefills, groups, first = self.batch.prefills, [], 0
        for last in range(1, len(prefills) + 1):
            start = prefills[first].context.start
            if last == len(prefills) or prefills[last].context.stop - start > GATHERED_TOKENS:
                bounds = self.batch.prefill_bounds[:, first : last + 1]
                groups.append((slice(first, last), bounds - bounds[:, :1]))
                first = last
        return groups


def _block_for(size: int) -> int:
    return max(_LEAST_DOT, 1 << (size - 1).bit_length())


@functools.cache
def _processors(where: torch.device) -> int:
    return int(torch.cuda.get_device_properties(where).multi_processor_count)


def _has_flash(qkv: Tensor) -> bool:
    dim = qkv.shape[2]
    fits = qkv.dtype != torch.float32 and dim % 8 == 0 and dim <= 256
    return fits and torch.cuda.get_device_capability(qkv.device) >= (8, 0)
