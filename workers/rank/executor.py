"""Carries out the leader's orders on the compute thread, and decides nothing."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pdcore.errors import FatalError
from workers.handoff.layout import piece_states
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
    Sample,
    Scatter,
    Setup,
    Transfer,
)
from workers.rank.cuda.device import CudaDevice
from workers.rank.cuda.runner import CudaRunner
from workers.rank.device import MOST_LAUNCHED, Device, is_out_of_memory, keep_freed_memory
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.distributed.store import Relay
from workers.rank.groups import Collectives
from workers.rank.linear import bound_kernel_caches
from workers.rank.node import RankProgress, Reporter
from workers.rank.runner import Collect, Runner
from workers.rank.transfer.link import RankLink

POLL_S = 0.0001
"""How often the device is asked about a plan. A blocking wait would keep the next plan waiting."""


@dataclass(frozen=True, slots=True)
class _Launched:
    """A plan that is queued on the device."""

    number: int
    is_done: Callable[[], bool]
    steps: list[Collect]


class Executor:
    """Owns the rank's device, model and links, and runs the operations of each plan in order."""

    @torch.inference_mode()
    def __init__(
        self, setup: Setup, report: Reporter, mailboxes: Mailboxes, progress: RankProgress
    ) -> None:
        self._setup, self._report = setup, report
        self._mailboxes, self._progress = mailboxes, progress
        self._links: dict[int, RankLink] = {}
        self._launched: deque[_Launched] = deque()
        torch.set_num_threads(setup.threads)
        keep_freed_memory()
        bound_kernel_caches()
        on_gpu = setup.device == "cuda" or (setup.device == "auto" and torch.cuda.is_available())
        device_type, runner_type = (CudaDevice, CudaRunner) if on_gpu else (Device, Runner)
        with _out_of_memory("for the model: raise --tp-size or --pp-size, or lower --dtype"):
            self._device = device_type(setup)
            # Ranks join their groups before loading, whose time varies too much for a deadline.
            self._groups = Collectives(
                self._device, self._relay(WORKER_GROUPS, setup.timeout), progress
            )
            self.runner = runner_type(self._device, self._groups, progress, report)
        # Launching a step that reads from the device takes as long as the step, and would hold
        # back the tokens of the one before it.
        self._most_launched = MOST_LAUNCHED if self.runner.model.capturable else 1

    @torch.inference_mode()
    def measure(self) -> Loaded:
        """Work out how much memory is left for the KV pool."""
        setup, device = self._setup, self._device
        flags = "--chunked-prefill-size, --max-running-requests or --context-length"
        with _out_of_memory(f"for a full batch: lower {flags}"):
            headroom = self.runner.headroom()
        token_bytes, state_bytes = self.runner.pool.token_bytes, self.runner.pool.state_bytes
        staging = setup.piece_tokens * token_bytes + piece_states(setup.config) * state_bytes
        spare = max(device.spare_bytes(headroom) - setup.max_links * staging, 0)
        return Loaded(
            device.kind,
            device.dtype_name,
            device.backend,
            token_bytes,
            spare,
            serial=device.serial_links,
            state_bytes=state_bytes,
        )

    @torch.inference_mode()
    def allocate(self, pages: int, states: int = 0) -> None:
        self._progress.phase = "allocate"
        with _out_of_memory("for the KV pool: lower --max-total-tokens or --mem-fraction-static"):
            self.runner.allocate(pages, states)

    def run(self, plan: Plan) -> Done:
        """Launch a plan and wait for it, with no other under way. A serving rank never waits so."""
        self.launch(plan)
        [done] = self.finished(interrupted=lambda: False)
        return done

    @torch.inference_mode()
    def launch(self, plan: Plan) -> None:
        """Queue a plan's work on the device. Exhaust `finished` before calling this again."""
        self._progress.plan, steps = plan.number, []
        for op in plan.ops:
            self._progress.phase = type(op).__name__.lower()
            if isinstance(op, Sample):
                steps.append(self.runner.sample(op))
            elif isinstance(op, Forward) and (op.chunks or op.decodes):
                steps.append(self.runner.launch(op))
            else:
                self.execute(op)
        self._launched.append(_Launched(plan.number, self._device.end_plan(), steps))

    def finished(self, interrupted: Callable[[], bool]) -> Iterator[Done]:
        """Wait for the launched plans in order, but stop early if another can be launched."""
        while self._launched:
            with self._groups.catching_up():
                while not self._launched[0].is_done():
                    if len(self._launched) < self._most_launched and interrupted():
                        return
                    time.sleep(POLL_S)
            plan = self._launched.popleft()
            yield Done(plan.number, [outcome for collect in plan.steps for outcome in collect()])

    def execute(self, op: Op) -> list[Outcome] | None:
        """Carry out a link's op. It also runs a `Forward`, only because release 0.1.0 did."""
        self._progress.phase = type(op).__name__.lower()
        match op:
            case Forward(chunks) if chunks:
                return self.runner.forward(chunks)
            case Connect(link):
                relay = self._relay(link, op.timeout)
                self._links[link] = RankLink(op, relay, self._device, self.runner.pool)
            case Gather(link) | Scatter(link) if link in self._links:
                self._links[link].copy(op)
            case Transfer(link) if link in self._links:
                self._links[link].transfer(op)
            case Disconnect(link) if link in self._links:
                del self._links[link]
                self._mailboxes.close(link)
        return None

    def _relay(self, link: int, timeout: float) -> Relay:
        return Relay(link, self._mailboxes.open(link), self._report, time.monotonic() + timeout)


@contextmanager
def _out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise FatalError(f"out of memory {advice}") from error
        raise
