"""One pair's staging buffer, and the frame that a transfer makes of it.

A frame is a stamp, the KV, any fixed states, and the stamp again with a checksum of what lies
between. An aborted NCCL transfer completes with garbage, and since its channels each carry a
stretch of the frame, both stamps can arrive while the middle does not.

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
_WORD_BYTES = 8


class Staging:
    """The buffer through which one route's KV is sent or received.

    If `states` is zero, another route carries the fixed states of this one's layers.
    """

    def __init__(
        self, route: Route, tokens: int, pool: KvPool, device: Device, states: int = 0
    ) -> None:
        self.route, self._pool, self._device = route, pool, device
        self._states = pool.route_states(route) if states else pool.states[:, :0]
        self._token_bytes, self._state_bytes = pool.route_bytes(route), self._states[0].nbytes
        self._token_words = -(-self._token_bytes // _WORD_BYTES)
        self._state_words = -(-self._state_bytes // _WORD_BYTES)
        self._capacity, self._state_capacity = tokens, states
        self.words = device.empty((self.frame_size(tokens, states),), torch.int64)

    def frame_size(self, tokens: int, states: int = 0) -> int:
        if tokens > self._capacity:
            raise ValueError(f"{tokens} tokens do not fit a staging buffer of {self._capacity}")
        if self._state_words and states > self._state_capacity:
            raise ValueError(f"{states} states do not fit a buffer of {self._state_capacity}")
        return tokens * self._token_words + states * self._state_words + 2 * _STAMP_WORDS

    def payload_bytes(self, op: Transfer) -> int:
        return op.tokens * self._token_bytes + op.states * self._state_bytes

    def gather(self, offset: int, slots: Tensor) -> None:
        self._pool.gather(self.route, slots, self._kv(offset, len(slots)))

    def scatter(self, offset: int, slots: Tensor) -> None:
        self._pool.scatter(self.route, slots, self._kv(offset, len(slots)))

    def gather_state(self, tokens: int, index: int, slot: int) -> None:
        """Copy a slot's state to place `index` among the states, which follow `tokens` of KV."""
        self._state(tokens, index).copy_(self._states[slot])

    def scatter_state(self, tokens: int, index: int, slot: int) -> None:
        self._states[slot].copy_(self._state(tokens, index))

    def seal(self, op: Transfer) -> None:
        stamp = self._device.upload(np.array(self._stamp(op), dtype=np.int64))
        self._device.flush()
        header, trailer = self._ends(op)
        header.copy_(stamp)
        trailer.copy_(stamp)
        trailer[-1] = self._payload(op).sum()

    def wipe(self, op: Transfer) -> None:
        """Erase the stamps before a receive, so that old ones cannot pass, and set the markers."""
        for end in self._ends(op):
            end.zero_()
        self._markers(op).fill_(_MARKER)

    def arrived(self, op: Transfer) -> int:
        """Count the markers that a transfer has overwritten so far."""
        return int((self._markers(op).cpu() != _MARKER).sum())

    def check(self, op: Transfer) -> None:
        """Raises ValueError unless the whole of this very transfer has arrived."""
        found = torch.cat([*self._ends(op), self._payload(op).sum()[None]]).tolist()
        header, trailer, checksum = found[:_STAMP_WORDS], found[_STAMP_WORDS:-1], found[-1]
        for name, right in (
            ("header", header == self._stamp(op)),
            ("trailer", trailer[:-1] == header[:-1]),
            ("checksum", trailer[-1] == checksum),
        ):
            if not right:
                raise ValueError(f"transfer {op.sequence} arrived with a wrong {name}")

    def _stamp(self, op: Transfer) -> list[int]:
        """The words that are not used are zero, so a stamp with no states is that of 0.1.0."""
        pair = (self.route.prefill_rank, self.route.decode_rank)
        fields = (_MAGIC, op.epoch, op.sequence, op.manifest, op.tokens, *pair, op.states)
        return [field % 2**63 for field in fields] + [0] * (_STAMP_WORDS - len(fields))

    def _ends(self, op: Transfer) -> tuple[Tensor, Tensor]:
        frame = self.words[: self.frame_size(op.tokens, op.states)]
        return frame[:_STAMP_WORDS], frame[-_STAMP_WORDS:]

    def _payload(self, op: Transfer) -> Tensor:
        return self.words[_STAMP_WORDS : self.frame_size(op.tokens, op.states) - _STAMP_WORDS]

    def _markers(self, op: Transfer) -> Tensor:
        payload = self._payload(op)
        return payload[:: max(len(payload) // _MAX_MARKERS, _LEAST_MARKER_GAP)]

    def _state(self, tokens: int, index: int) -> Tensor:
        end = self.frame_size(tokens, index + 1) - _STAMP_WORDS
        words = self.words[end - self._state_words : end]
        return words.view(torch.float32)[: self._states.shape[1]]

    def _kv(self, offset: int, tokens: int) -> Tensor:
        end = self.frame_size(offset + tokens) - _STAMP_WORDS
        return self.words[end - tokens * self._token_words : end]
