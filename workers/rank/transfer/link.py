"""One rank's end of a link: its staging buffers, a thread that waits and one that reports progress.

Only plans touch pages, on the compute thread; transfers touch only staging buffers. So a receive
need not wait for the steps that were planned before it, once the buffers' last KV is in its pages.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import torch

from workers.messages import (
    Connect,
    Connected,
    Gather,
    LinkFailed,
    Moving,
    Route,
    Scatter,
    Transfer,
    Transferred,
)
from workers.rank.device import Device
from workers.rank.distributed.channel import describe_failure
from workers.rank.distributed.store import Relay, RelayStore
from workers.rank.node import start_thread
from workers.rank.pool import KvPool, slots_of
from workers.rank.transfer.staging import Staging

LinkJob = Callable[[], None]
PROGRESS_INTERVAL_S = 0.25


class RankLink:
    """Runs one link's ops. It reports its first error as `LinkFailed`, and then does nothing.

    It ends as soon as a `Disconnect` arrives and closes its mailbox, because one of its kernels may
    be blocking the plans ahead of that op. The copies in those plans are still made.
    """

    def __init__(self, op: Connect, relay: Relay, device: Device, pool: KvPool) -> None:
        self._relay, self._device = relay, device
        self._sending = op.side == "prefill"
        self._channel = device.channel(self._sending)
        self._buffers: list[Staging] = []
        self._failed, self._ended, self._issuing = False, threading.Event(), threading.Lock()
        self._jobs: SimpleQueue[LinkJob | None] = SimpleQueue()  # one build or transfer at a time
        self._under_way: Connect | Transfer | None = None
        self._reported_progress: tuple[int, int] | None = None
        self._posted_at, self._last_posted = 0.0, 0
        self._announced: Scatter | None = None
        """The latest scatter that has arrived in a plan. It may still wait for its turn."""
        self._scattered: Scatter | None = None
        self._scatter_is_done: Callable[[], bool] = lambda: True
        start_thread(f"link-{op.link}", self._work)
        start_thread(f"link-{op.link}-progress", self._watch)
        if not (self._sending or self._channel.on_compute_thread):
            relay.mailbox.on_preview = self._preview
        relay.mailbox.when_closed(self._end)
        self._attempt(lambda: self._allocate(op, pool))
        self._begin(lambda: self._connect(op), then=self._connected)

    def copy(self, op: Gather | Scatter) -> None:
        """Copy KV and fixed states between the pool and the staging buffers."""
        if self._failed or not self._buffers:
            return
        places, offset = [], 0
        for part in op.parts:
            if part.pages:
                slots = slots_of(part.pages, part.tokens, self._device.setup.page_size)
                places.append((offset, self._device.upload(slots)))
            offset += len(range(*part.tokens))
        self._device.flush()
        gathering = isinstance(op, Gather)
        move = Staging.gather if gathering else Staging.scatter
        move_state = Staging.gather_state if gathering else Staging.scatter_state
        for buffer in self._buffers:
            for place in places:
                move(buffer, *place)
            for index, slot in enumerate(op.states):
                if slot is not None:
                    move_state(buffer, offset, index, slot)
        if isinstance(op, Scatter):
            self._scattered, self._scatter_is_done = op, self._device.mark()

    def transfer(self, op: Transfer) -> None:
        """Post a transfer, unless that was done when its plan arrived."""
        if op.sequence > self._last_posted:
            self._last_posted, deadline = op.sequence, time.monotonic() + op.timeout
            self._begin(lambda: self._post(op), then=lambda: self._finish(op, deadline))

    def _preview(self, op: Scatter | Transfer) -> None:
        """Post a receive ahead of its turn if the buffers are free. The reading thread calls this.

        A decode orders a receive only after the one before it has ended, so none can be overtaken.
        """
        if isinstance(op, Scatter):
            self._announced = op
        elif self._scattered is self._announced:
            self.transfer(op)

    def _end(self) -> None:
        """Make the link's thread abort the pairs. Any thread may call this, and it never blocks."""
        self._ended.set()
        self._channel.interrupt()
        self._jobs.put(None)

    def _begin(self, start: LinkJob, then: LinkJob) -> None:
        if self._channel.on_compute_thread:
            with self._issuing:
                self._attempt(start)
        elif not self._ended.is_set():
            self._jobs.put(start)
        if not self._ended.is_set():
            self._jobs.put(then)

    def _work(self) -> None:
        with self._device.aside(), torch.inference_mode():
            while job := self._jobs.get():
                self._attempt(job)
            with self._issuing:  # No thread may be inside a call on a group when it is aborted.
                pass
            self._channel.close()

    def _watch(self) -> None:
        """This needs a thread of its own, because a wait on Gloo cannot be polled."""
        with self._device.aside(), torch.inference_mode():
            while not self._ended.wait(PROGRESS_INTERVAL_S):
                self._attempt(self._report_progress)

    def _report_progress(self) -> None:
        if (op := self._under_way) is None:
            return
        sequence = arrived = 0
        if isinstance(op, Transfer):
            sequence = op.sequence
            arrived = 0 if self._sending else sum(b.arrived(op) for b in self._buffers)
        if (sequence, arrived) != self._reported_progress:
            self._reported_progress = sequence, arrived
            self._relay.report(Moving(op.link, sequence))

    def _attempt(self, job: LinkJob) -> None:
        try:
            if not self._ended.is_set():
                job()
        except Exception as error:
            if not self._ended.is_set():
                self._failed = True
                self._ended.set()
                # Report before the pairs close, so that this comes before the peer's own error.
                self._relay.report(LinkFailed(self._relay.link, describe_failure(error)))
                self._jobs.put(None)

    def _allocate(self, op: Connect, pool: KvPool) -> None:
        rank = self._device.setup.shard.rank
        self._buffers = [
            Staging(route, op.piece_tokens, pool, self._device, states_on(route, op))
            for route in op.routes
            if rank == (route.prefill_rank if self._sending else route.decode_rank)
        ]

    def _connect(self, op: Connect) -> None:
        self._under_way = op
        for buffer in self._buffers:
            name = f"pair-{buffer.route.prefill_rank}-{buffer.route.decode_rank}"
            self._channel.connect(RelayStore(self._relay, name), buffer.words)

    def _connected(self) -> None:
        self._channel.wait(self._relay.deadline)
        self._under_way = None
        self._relay.report(Connected(self._relay.link, self._channel.transport))

    def _post(self, op: Transfer) -> None:
        # A GPU starts a transfer only after the work on the stream that posts it.
        free = not self._sending and self._scatter_is_done()
        with self._device.aside() if free else contextlib.nullcontext():
            for buffer in self._buffers:
                if self._sending:
                    buffer.seal(op)
                else:
                    buffer.wipe(op)
            self._posted_at = time.monotonic()
            self._channel.post([b.frame_size(op.tokens, op.states) for b in self._buffers])
        self._under_way = op

    def _finish(self, op: Transfer, deadline: float) -> None:
        self._channel.wait(deadline)
        self._under_way, seconds = None, time.monotonic() - self._posted_at
        for buffer in () if self._sending else self._buffers:
            buffer.check(op)
        size = sum(buffer.payload_bytes(op) for buffer in self._buffers)
        self._relay.report(Transferred(op.link, op.sequence, size, seconds))


def states_on(route: Route, op: Connect) -> int:
    """How many fixed states the route's buffer holds.

    Every rank of a stage has the same fixed states, so only a receiver's first route carries them.
    """
    alike = (r for r in op.routes if (r.decode_rank, r.layers) == (route.decode_rank, route.layers))
    return op.piece_states if route == next(alike) else 0
