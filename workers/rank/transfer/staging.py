"""One pair's staging buffer, and the frame that a transfer makes of it.

A frame is a stamp, the KV, and the stamp again with a checksum of the KV. An aborted NCCL transfer
completes with garbage, and since its channels each carry a stretch of the frame, both stamps can
arrive while the middle does not.

Neither backend says how far a transfer has come. So the receiver first writes a marker into evenly
spaced words of its buffer, and can then count how many the arriving KV has overwritten.
"""

import numpy as np
import torch
from torch import Tensor

from workers.messages import Route, Transfer
from workers.rank.device import Device
from workers.rank.pool import KvPool

_MAGIC = int.from_bytes(b"pdgateKV")
_STAMP_WORDS = 16
"""The last word is the checksum's place. 128 bytes keep the KV aligned."""
_MARKER = int.from_bytes(b"not here")
_MAX_MARKERS, _LEAST_MARKER_GAP = 1024, 128


class Staging:
    """The buffer through which one route's KV is sent or received."""

    def __init__(self, route: Route, tokens: int, pool: KvPool, device: Device) -> None:
        self.route, self._pool, self._device = route, pool, device
        self._token_words, self._capacity = pool.route_bytes(route) // 8, tokens
        self.words = device.empty((self.frame_size(tokens),), torch.int64)

    def frame_size(self, tokens: int) -> int:
        if tokens > self._capacity:
            raise ValueError(f"{tokens} tokens do not fit a staging buffer of {self._capacity}")
        return tokens * self._token_words + 2 * _STAMP_WORDS

    def gather(self, offset: int, slots: Tensor) -> None:
        self._pool.gather(self.route, slots, self._kv(offset, len(slots)))

    def scatter(self, offset: int, slots: Tensor) -> None:
        self._pool.scatter(self.route, slots, self._kv(offset, len(slots)))

    def seal(self, op: Transfer) -> None:
        stamp = self._device.upload(np.array(self._stamp(op), dtype=np.int64))
        self._device.flush()
        header, trailer = self._ends(op)
        header.copy_(stamp)
        trailer.copy_(stamp)
        trailer[-1] = self._kv(0, op.tokens).sum()

    def wipe(self, op: Transfer) -> None:
        """Erase the stamps before a receive, so that old ones cannot pass, and set the markers."""
        for end in self._ends(op):
            end.zero_()
        self._markers(op.tokens).fill_(_MARKER)

    def arrived(self, tokens: int) -> int:
        """Count the markers that a transfer of so many tokens has overwritten so far."""
        return int((self._markers(tokens).cpu() != _MARKER).sum())

    def check(self, op: Transfer) -> None:
        """Raises ValueError unless the whole of this very transfer has arrived."""
        found = torch.cat([*self._ends(op), self._kv(0, op.tokens).sum()[None]]).tolist()
        header, trailer, checksum = found[:_STAMP_WORDS], found[_STAMP_WORDS:-1], found[-1]
        for name, right in (
            ("header", header == self._stamp(op)),
            ("trailer", trailer[:-1] == header[:-1]),
            ("checksum", trailer[-1] == checksum),
        ):
            if not right:
                raise ValueError(f"transfer {op.sequence} arrived with a wrong {name}")

    def _stamp(self, op: Transfer) -> list[int]:
        pair = (self.route.prefill_rank, self.route.decode_rank)
        fields = [n % 2**63 for n in (_MAGIC, op.epoch, op.sequence, op.manifest, op.tokens, *pair)]
        return fields + [0] * (_STAMP_WORDS - len(fields))

    def _ends(self, op: Transfer) -> tuple[Tensor, Tensor]:
        frame = self.words[: self.frame_size(op.tokens)]
        return frame[:_STAMP_WORDS], frame[-_STAMP_WORDS:]

    def _markers(self, tokens: int) -> Tensor:
        kv = self._kv(0, tokens)
        return kv[:: max(len(kv) // _MAX_MARKERS, _LEAST_MARKER_GAP)]

    def _kv(self, offset: int, tokens: int) -> Tensor:
        end = self.frame_size(offset + tokens) - _STAMP_WORDS
        return self.words[end - tokens * self._token_words : end]
