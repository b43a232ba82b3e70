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
from workers.rank.node import CollectiveError, Progress


class Groups:
    def __init__(self, device: Device, relay: Relay, progress: Progress) -> None:
        setup, self._progress, self._device = device.setup, progress, device
        tp_rank, stage = setup.shard.tp_rank, setup.shard.pp_rank
        self._stores: list[RelayStore] = []
        self._sends: deque[tuple[dist.Work, Tensor]] = deque()
        self._tp: Group = None
        self._previous: Group = None
        self._next: Group = None
        if setup.tp_size > 1:
            self._tp = self._join(relay, f"stage-{stage}", tp_rank, setup.tp_size)
            self.agree(True)  # NCCL connects, and takes its memory, on first use
        # A pair for each direction: within one NCCL group, a receive would queue behind a send.
        if stage > 0:
            self._previous = self._join(relay, f"pipe-{stage - 1}-{tp_rank}", RECEIVER, 2)
            self.receive(1)
        if stage < setup.pp_size - 1:
            self._next = self._join(relay, f"pipe-{stage}-{tp_rank}", SENDER, 2)
            self.send(self.blank(1))
            self._settle(0)

    def blank(self, rows: int) -> Tensor:
        width = self._device.setup.config.hidden_size
        return torch.zeros(rows, width, dtype=self._device.dtype, device=self._device.where)

    def sum(self, part: Tensor) -> Tensor:
        """Over the stage's ranks, in place."""
        if self._tp:
            options = dist.AllreduceOptions()
            options.asyncOp = False  # NCCL then runs on the compute stream, and returns no work
            with self._collective():
                if work := self._tp.allreduce([part], options):
                    work.wait()
        return part

    def concatenate(self, part: Tensor) -> Tensor:
        """The stage's equally wide parts, side by side."""
        if not self._tp:
            return part
        parts = [torch.empty_like(part) for _ in range(self._device.setup.tp_size)]
        with self._collective():
            self._tp.allgather([parts], [part]).wait()
        return torch.cat(parts, dim=1)

    def agree(self, mine: bool) -> bool:
        """Whether it holds on every rank of the stage."""
        return not self.sum(torch.tensor([float(not mine)], device=self._device.where)).item()

    def receive(self, rows: int) -> Tensor:
        """The previous stage's hidden states."""
        hidden = self.blank(rows)
        with self._collective():
            self._previous.recv([hidden], SENDER, TAG).wait()
        return hidden

    def send(self, hidden: Tensor) -> None:
        """Hand over to the next stage, without waiting for it to be free."""
        with self._collective():
            self._sends.append((self._next.send([hidden], RECEIVER, TAG), hidden))
        self._settle(self._device.setup.pp_size + 1)

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Around a wait for the device. On a GPU, that is where a collective is really awaited."""
        self._progress.waiting = bool(self._stores) and self._device.kind == "cuda"
        try:
            yield
        finally:
            self._progress.waiting = False

    def _settle(self, unsettled: int) -> None:
        while len(self._sends) > unsettled:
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
        self._progress.waiting = True
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise  # this device's own trouble, which only came to light here
        except (RuntimeError, OSError) as error:
            raise CollectiveError(describe_failure(error)) from error
        finally:
            self._progress.waiting = False
