"""Runs forward passes: from the previous stage, through this rank's layers, to the next."""

from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from pdcore.errors import describe
from workers.messages import Chunk, Draw, Forward, Notice, Outcome, Sample, Sampling
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.checks import check_backend
from workers.rank.attention.cpu import CpuAttention
from workers.rank.batch import ForwardBatch, batch_order, make_batch
from workers.rank.device import Device, is_out_of_memory
from workers.rank.groups import Collectives
from workers.rank.models.loading import load_model
from workers.rank.models.rope import rotations
from workers.rank.node import RankProgress, Reporter
from workers.rank.pool import KvPool
from workers.rank.sampling.readout import Readout
from workers.rank.sampling.resident import Resident
from workers.rank.slots import Slots

Collect = Callable[[], list[Outcome]]
"""Returns a step's outcomes. It may be called only once the device has done the step."""

WARM_UP_DRAW = Draw(
    Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1),
    output=[0],
)
"""A draw that takes every path through the sampler."""
_WARM_UP_MASK = b"\xff" * 4


class Runner:
    """Holds this rank's layers and KV pool, and runs batches through them."""

    def __init__(
        self, device: Device, groups: Collectives, progress: RankProgress, report: Reporter
    ) -> None:
        self.setup, self.device, self.groups, self.progress = device.setup, device, groups, progress
        self._report = report
        self.model = load_model(device, groups, progress)
        self.pool = KvPool(device, pages=0)
        self.rotations = rotations(self.setup.config, self.setup.max_model_len).to(device.where)
        self.backend_type = self._checked_backend()
        self._slots = Slots()
        self._resident = Resident(device, groups, self.notify) if self.model.last else None

    def fast_backend(self) -> type[AttentionBackend]:
        """The attention backend to use if it passes the start-up check."""
        return CpuAttention

    def headroom(self) -> int:
        """The bytes to keep free for steps and links. Only a GPU must set any aside."""
        return 0

    def allocate(self, pages: int, states: int = 0) -> None:
        self.pool = KvPool(self.device, pages, states)
        # Linux maps memory when it is first touched, which would otherwise stall a step.
        self.pool.clear()
        self.rehearse([self.dummy(0, 1), self.dummy(0, 2)])

    def notify(self, text: str) -> None:
        self._report(Notice(text))

    def forward(self, chunks: list[Chunk]) -> list[Outcome]:
        """Launch one step and wait for it. This is kept only because release 0.1.0 has it."""
        collect = self.launch(Forward(chunks))
        with self.groups.catching_up():
            self.device.finish()
        return collect()

    def launch(self, forward: Forward) -> Collect:
        """Queue one step on the device. Only the first rank of the last stage has outcomes."""
        if self._resident:
            self._resident.put(forward.chunks)
        chunks = self._slots.chunks(forward)
        order = batch_order(chunks)
        received = None
        if not self.model.first:
            received = self.groups.receive(sum(len(chunk.tokens) for chunk in chunks))
        self.pool.restore(forward.chunks)
        hidden, collect = self._compute([chunks[i] for i in order], received)
        self.pool.snapshot(forward.chunks)
        if not self.model.last:
            self.groups.send(hidden)
        return lambda: [outcome for _, outcome in sorted(zip(order, collect(), strict=False))]

    def sample(self, op: Sample) -> Collect:
        """Queue the draws whose masks came after their step."""
        chunks = [self._slots.drawing(late) for late in op.draws]
        readout = Readout(chunks, self.device, self._resident)
        self.device.flush()
        return self._download(readout, readout.launch_late())

    def rehearse(self, chunks: list[Chunk]) -> Tensor:
        """Run a warm-up pass through this stage alone. All its ranks must call this together."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        phase, slots = self.progress.phase, self.setup.max_batch_size
        chunks = [replace(chunk, slot=i % slots) for i, chunk in enumerate(chunks)]
        if self._resident:
            self._resident.put(chunks)
        hidden, _ = self._compute(chunks, None if self.model.first else self.groups.blank(rows) + 1)
        self.device.finish()
        self.progress.phase = phase
        return hidden

    def dummy(self, start: int, length: int) -> Chunk:
        """A chunk for warm-up or padding, which reads and writes only the spare page."""
        length = min(length, self.setup.max_model_len - start)
        pages = [self.pool.spare_page] * -(-(start + length) // self.setup.page_size)
        return Chunk(start, [0] * length, pages, WARM_UP_DRAW, mask=_WARM_UP_MASK)

    def backend_for(self, batch: ForwardBatch) -> AttentionBackend:
        return self.backend_type(self.setup, self.pool, self.rotations, batch)

    def run_layers(
        self, chunks: list[Chunk], received: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        return self.model.forward(self.backend_for(self.upload_batch(chunks)), received, rows)

    def upload_batch(self, chunks: list[Chunk]) -> ForwardBatch:
        """Send a step's inputs to the device, and add the tokens that were drawn there."""
        batch = make_batch(chunks, self.device, self.pool.spare_state)
        self.device.flush()
        if self._resident:
            self._resident.fill(batch.tokens)
        return batch

    def _checked_backend(self) -> type[AttentionBackend]:
        try:
            fast = self.fast_backend()
            check_backend(fast, self.device, self.rotations)
        except Exception as error:  # Triton's compiler can raise anything.
            if is_out_of_memory(error):
                raise
            self.notify(f"the fast path failed its check, so plain torch runs: {describe(error)}")
            return AttentionBackend
        return fast

    def _compute(self, chunks: list[Chunk], received: Tensor | None) -> tuple[Tensor, Collect]:
        if not self.model.last:
            return self.run_layers(chunks, received, None), list
        in_slots = all(chunk.slot is not None for chunk in chunks)
        readout = Readout(chunks, self.device, self._resident if in_slots else None)
        hidden = self.run_layers(chunks, received, readout.rows)
        self.progress.phase = "sample"
        return hidden, self._download(readout, readout.launch(hidden, self.model.logits))

    def _download(self, readout: Readout, tables: list[Tensor]) -> Collect:
        """Queue the step's only copy from the device."""
        on_host = [self.device.download(torch.cat(tables))] if tables else []
        return lambda: readout.collect(on_host)
