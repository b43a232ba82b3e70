"""Carries out the leader's orders on the compute thread, and decides nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pdcore.errors import FatalError, describe
from workers.messages import (
    WORKER_GROUPS,
    Connect,
    Disconnect,
    Done,
    Forward,
    Gather,
    Loaded,
    Op,
    Outcome,
    Plan,
    Scatter,
    Setup,
    Transfer,
)
from workers.rank.device import Device, keep_freed_memory
from workers.rank.groups import Groups
from workers.rank.link import Link
from workers.rank.mailboxes import Mailboxes
from workers.rank.node import Progress, Reporter
from workers.rank.runner import Runner
from workers.rank.store import Relay


class Executor:
    def __init__(
        self, setup: Setup, report: Reporter, mailboxes: Mailboxes, progress: Progress
    ) -> None:
        self._setup, self._report = setup, report
        self._mailboxes, self._progress = mailboxes, progress
        self._links: dict[int, Link] = {}
        torch.set_num_threads(setup.threads)
        keep_freed_memory()
        with _out_of_memory("for the model: raise --tp-size or --pp-size, or lower --dtype"):
            self._device = Device(setup)
            # Groups first: loading takes one rank much longer than another.
            self._groups = Groups(self._device, self._relay(WORKER_GROUPS, setup.timeout), progress)
            self.runner = Runner(self._device, self._groups, progress)

    def measure(self) -> Loaded:
        setup, device = self._setup, self._device
        with _out_of_memory(
            "for a full batch: lower --chunked-prefill-size or --max-running-requests"
        ):
            self.runner.profile()
        token_bytes = self.runner.pool.token_bytes
        staging = setup.max_links * setup.piece_tokens * token_bytes
        spare = max(device.spare_bytes() - staging, 0)
        return Loaded(device.where.type, device.dtype_name, device.backend, token_bytes, spare)

    def allocate(self, pages: int) -> None:
        self._progress.phase = "allocate"
        with _out_of_memory("for the KV pool: lower --max-total-tokens or --mem-fraction-static"):
            self.runner.allocate(pages)

    def run(self, plan: Plan) -> Done:
        self._progress.plan = plan.number
        outcomes = [outcome for op in plan.ops for outcome in self.execute(op) or ()]
        with self._groups.catching_up():
            self._device.finish()
        return Done(plan.number, outcomes)

    def execute(self, op: Op) -> list[Outcome] | None:
        self._progress.phase = type(op).__name__.lower()
        match op:
            case Forward(chunks) if chunks:
                with torch.inference_mode():
                    return self.runner.forward(chunks)
            case Connect(link):
                relay = self._relay(link, op.timeout)
                self._links[link] = Link(op, relay, self._device, self.runner.pool)
            case Gather(link) | Scatter(link) if link in self._links:
                self._links[link].copy(op)
            case Transfer(link) if link in self._links:
                self._links[link].transfer(op)
            case Disconnect(link) if link in self._links:
                self._links.pop(link).close()
                self._mailboxes.close(link)
        return None

    def _relay(self, link: int, timeout: float) -> Relay:
        return Relay(link, self._mailboxes.open(link), self._report, time.monotonic() + timeout)


@contextmanager
def _out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's caching allocator has an exception of its own for this.
        signs = ("out of memory", "allocate memory", "alloc_failed", "memoryerror")
        if any(sign in describe(error).lower() for sign in signs):
            raise FatalError(f"out of memory {advice}") from error
        raise
