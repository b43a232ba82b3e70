"""What the last stage keeps on the device from one draw to the next, by slot."""

from collections.abc import Callable

import torch
from torch import Tensor

from workers.messages import Chunk
from workers.rank.device import Device
from workers.rank.groups import Collectives
from workers.rank.sampling.slot_sampler import SlotSampler


class Resident:
    """Each slot's sampling state, its last token, and the logits that wait for a late draw.

    Only the stage's first rank samples. A pipeline keeps no tokens or logits, since its plans
    always carry their tokens.
    """

    def __init__(self, device: Device, groups: Collectives, notify: Callable[[str], None]) -> None:
        setup, self._groups = device.setup, groups
        self._samples = setup.shard.tp_rank == 0
        slots = setup.max_batch_size if self._samples else 0
        self.sampler = SlotSampler(device, slots)
        if self._samples:
            self.sampler.use_kernels(notify)
        self._runs_ahead = setup.pp_size == 1
        self.logits = device.empty(
            (slots if self._runs_ahead else 0, setup.config.vocab_size), torch.float32
        )
        self._tokens = torch.zeros(setup.max_batch_size, dtype=torch.int64, device=device.where)

    def put(self, chunks: list[Chunk]) -> None:
        """Start the sampling state afresh for each whole chunk that has a slot and a draw."""
        if not self._samples:
            return
        for chunk in chunks:
            if chunk.draw and chunk.slot is not None:
                until = chunk.draw.banned_until
                self.sampler.put(chunk.slot, chunk.draw, torch.inf if until is None else until)

    def keep(self, slots: Tensor, tokens: Tensor | None) -> None:
        """Keep the tokens that were just picked. It is a collective, and other ranks pass None."""
        if self._runs_ahead:
            # The ranks share one pick, because different processors could round differently.
            shared = self._groups.sum(torch.zeros_like(slots) if tokens is None else tokens)
            self._tokens.index_copy_(0, slots, shared)

    def fill(self, tokens: Tensor) -> None:
        """Replace each `~slot` among a batch's input tokens by that slot's last token."""
        if self._runs_ahead:
            drawn = self._tokens.index_select(0, tokens.bitwise_not().clamp_(min=0))
            torch.where(tokens < 0, drawn, tokens, out=tokens)
