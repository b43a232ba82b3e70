"""The collectives between a worker's own ranks: within a stage, and from stage to stage."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from workers.rank.device import Device
from workers.rank.distributed.channel import RECEIVER, SENDER, TAG, Group, describe_failure
from workers.rank.distributed.store import Relay, RelayStore
from workers.rank.node import CollectiveError, RankProgress


class Collectives:
    """This rank's tensor-parallel group, and its pairs with the neighbouring pipeline stages."""

    def __init__(self, device: Device, relay: Relay, progress: RankProgress) -> None:
        setup, self._progress, self._device = device.setup, progress, device
        tp_rank, stage = setup.shard.tp_rank, setup.shard.pp_rank
        self._stores: list[RelayStore] = []
        self._sends: deque[tuple[dist.Work, Tensor]] = deque()
        self._tp: Group = None
        self._previous: Group = None
        self._next: Group = None
        if setup.tp_size > 1:
            self._tp = self._join(relay, f"stage-{stage}", tp_rank, setup.tp_size)
            self.agree(True)  # NCCL connects and allocates its buffers on first use.
        # Each neighbour gets its own group, since within one a receive would wait behind a send.
        if stage > 0:
            self._previous = self._join(relay, f"pipe-{stage - 1}-{tp_rank}", RECEIVER, 2)
            self.receive(1)
        if stage < setup.pp_size - 1:
            self._next = self._join(relay, f"pipe-{stage}-{tp_rank}", SENDER, 2)
            self.send(self.blank(1))
            self._finish_sends(keep=0)

    def blank(self, rows: int) -> Tensor:
        """Hidden states of zeros."""
        width = self._device.setup.config.hidden_size
        return torch.zeros(rows, width, dtype=self._device.dtype, device=self._device.where)

    def sum(self, part: Tensor) -> Tensor:
        """All-reduce over the stage's ranks, in place."""
        if self._tp:
            options = dist.AllreduceOptions()
            options.asyncOp = False  # NCCL then runs on the compute stream, and returns no work
            with self._collective():
                if work := self._tp.allreduce([part], options):
                    work.wait()
        return part

    def concatenate(self, part: Tensor) -> Tensor:
        """All-gather the ranks' parts, which are equally wide, along the columns."""
        if not self._tp:
            return part
        parts = [torch.empty_like(part) for _ in range(self._device.setup.tp_size)]
        with self._collective():
            self._tp.allgather([parts], [part]).wait()
        return torch.cat(parts, dim=1)

    def agree(self, mine: bool) -> bool:
        """Whether every rank of the stage passed True."""
        return not self.sum(torch.tensor([float(not mine)], device=self._device.where)).item()

    def receive(self, rows: int) -> Tensor:
        """Receive the previous stage's hidden states."""
        hidden = self.blank(rows)
        with self._collective():
            self._previous.recv([hidden], SENDER, TAG).wait()
        return hidden

    def send(self, hidden: Tensor) -> None:
        """Send hidden states to the next stage, without waiting for it to be free."""
        with self._collective():
            self._sends.append((self._next.send([hidden], RECEIVER, TAG), hidden))
        self._finish_sends(keep=self._device.setup.pp_size + 1)

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Report a wait for the GPU as a wait for other ranks.

        NCCL's calls return at once, so a missing peer shows only when the device is awaited.
        """
        self._progress.waiting = bool(self._stores) and self._device.kind == "cuda"
        try:
            yield
        finally:
            self._progress.waiting = False

    def _finish_sends(self, keep: int) -> None:
        while len(self._sends) > keep:
            with self._collective():
                self._sends[0][0].wait()
            self._sends.popleft()

    def _join(self, relay: Relay, name: str, rank: int, size: int) -> Group:
        self._stores.append(RelayStore(relay, name))
        with self._collective():
            return self._device.group(self._stores[-1], rank, size)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        self._progress.collectives += 1
        was_waiting, self._progress.waiting = self._progress.waiting, True
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # This device failed, so the error is a cause and not a consequence.
        except (RuntimeError, OSError) as error:
            raise CollectiveError(describe_failure(error)) from error
        finally:
            self._progress.waiting = was_waiting
