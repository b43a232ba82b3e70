"""Runs forward passes: from the previous stage, through this rank's layers, to the next."""

from torch import Tensor

from pdcore.errors import describe
from workers.messages import Chunk, Draw, Notice, Outcome, Sampling
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.checks import check_step
from workers.rank.attention.cpu import CpuAttention
from workers.rank.batch import Batch, batch_order, make_batch
from workers.rank.device import Device, is_out_of_memory
from workers.rank.groups import Groups
from workers.rank.models.model import Model
from workers.rank.models.rope import rotations
from workers.rank.node import Progress, Reporter
from workers.rank.pool import Pool
from workers.rank.sampling.readout import Readout

WARM_UP_DRAW = Draw(
    Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1),
    output=[0],
)
"""One that takes every path through the sampler."""
_WARM_UP_MASK = b"\xff" * 4


class Runner:
    def __init__(
        self, device: Device, groups: Groups, progress: Progress, report: Reporter
    ) -> None:
        self.setup, self.device, self.groups, self.progress = device.setup, device, groups, progress
        self._report = report
        self.model = Model(device, groups, progress)
        self.pool = Pool(device, pages=0)
        self.rotations = rotations(self.setup.config, self.setup.max_model_len).to(device.where)
        self.step_type = self._checked_step()

    def fast_step(self) -> type[AttentionBackend]:
        return CpuAttention

    def headroom(self) -> int:
        """The memory that steps and links will need, where that must be known beforehand."""
        return 0

    def allocate(self, pages: int) -> None:
        self.pool = Pool(self.device, pages)
        self.pool.kv.zero_()  # the kernel maps memory when it is first touched, which stalls a step
        self.rehearse([self.dummy(0, 1), self.dummy(0, 2)])

    def notify(self, text: str) -> None:
        self._report(Notice(text))

    def forward(self, chunks: list[Chunk]) -> list[Outcome]:
        """Returns no outcomes but on the first rank of the last stage."""
        order = batch_order(chunks)
        rows = sum(len(chunk.tokens) for chunk in chunks)
        received = None if self.model.first else self.groups.receive(rows)
        hidden, outcomes = self._compute([chunks[i] for i in order], received)
        if not self.model.last:
            self.groups.send(hidden)
        return [outcome for _, outcome in sorted(zip(order, outcomes, strict=False))]

    def rehearse(self, chunks: list[Chunk]) -> Tensor:
        """A pass through this stage alone, which all its ranks must make together."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        phase = self.progress.phase
        hidden, _ = self._compute(chunks, None if self.model.first else self.groups.blank(rows) + 1)
        self.device.finish()
        self.progress.phase = phase
        return hidden

    def dummy(self, start: int, length: int) -> Chunk:
        """A chunk that touches the spare page alone."""
        length = min(length, self.setup.max_model_len - start)
        pages = [self.pool.spare_page] * -(-(start + length) // self.setup.page_size)
        return Chunk(start, [0] * length, pages, WARM_UP_DRAW, mask=_WARM_UP_MASK)

    def step(self, batch: Batch) -> AttentionBackend:
        return self.step_type(self.setup, self.pool, self.rotations, batch)

    def run_layers(
        self, chunks: list[Chunk], received: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        batch = make_batch(chunks, self.device)
        self.device.flush()
        return self.model.forward(self.step(batch), received, rows)

    def _checked_step(self) -> type[AttentionBackend]:
        try:
            fast = self.fast_step()
            check_step(fast, self.device, self.rotations)
        except Exception as error:  # a compiler can raise anything
            if is_out_of_memory(error):
                raise
            self.notify(f"the fast path failed its check, so plain torch runs: {describe(error)}")
            return AttentionBackend
        return fast

    def _compute(
        self, chunks: list[Chunk], received: Tensor | None
    ) -> tuple[Tensor, list[Outcome]]:
        if not self.model.last:
            return self.run_layers(chunks, received, None), []
        readout = Readout(chunks, self.device)
        hidden = self.run_layers(chunks, received, readout.rows)
        self.progress.phase = "sample"
        tables = readout.launch(hidden, self.model.logits)
        with self.groups.catching_up():
            return hidden, readout.collect(tables)
