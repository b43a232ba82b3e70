"""The sampler's interface in release 0.1.0, in which every draw carries its whole state.

It is a wrapper around a `SlotSampler` that lasts for one step. Only chunks with no slot use it, and
a leader never sends those.
"""

from collections.abc import Sequence

from torch import Tensor

from workers.messages import Draw
from workers.rank.device import Device
from workers.rank.sampling.noise import gumbel_noise
from workers.rank.sampling.slot_sampler import SlotSampler

__all__ = ["Sampler", "gumbel_noise"]


class Sampler:
    """One step's draws, each with the position of the token that it picks.

    `masks` has a grammar's bit mask, or None, for each draw.
    """

    def __init__(
        self, draws: list[tuple[Draw, int]], device: Device, masks: Sequence[bytes | None] = ()
    ) -> None:
        self._slots = SlotSampler(device, len(draws))
        for slot, (draw, _) in enumerate(draws):
            self._slots.put(slot, draw)
        by_row = {row: mask for row, mask in enumerate(masks) if mask is not None}
        positions = [position for _, position in draws]
        self._draws = self._slots.prepare(range(len(draws)), positions, by_row)

    def pick(self, logits: Tensor) -> Tensor:
        """Pick one token for each row of logits. float32 logits may be overwritten."""
        return self._slots.pick(self._draws, logits)
