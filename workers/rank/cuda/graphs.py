"""CUDA graphs of a stage's layers, for batches in which every chunk is one token."""

import bisect

import torch
from torch import Tensor

from workers.messages import Chunk
from workers.rank.batch import Batch, make_batch
from workers.rank.runner import Runner

_LARGEST = 512
"""Beyond this a step is long enough to hide its launches."""


def bucket_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, _LARGEST)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _LARGEST, 32)]
    return [size for size in sizes if size < largest] + [largest]


class Graphs:
    """One for each bucket. They share their input and output buffers, and one memory pool."""

    def __init__(self, runner: Runner) -> None:
        setup, self._runner = runner.setup, runner
        self.sizes = bucket_sizes(setup.max_batch_size)
        words = self.sizes[-1] * (4 + -(-setup.max_model_len // setup.page_size))
        self._packed = torch.zeros(words, dtype=torch.int64, device=runner.device.where)
        self._received = runner.groups.blank(self.sizes[-1])
        self._hidden = runner.groups.blank(self.sizes[-1])
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def warm_up(self, size: int) -> None:
        """On the capturing stream, for which cuBLAS must already have its workspace."""
        self._load(self.padded([], size))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._run(size)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._runner.device.finish()

    def capture(self, size: int) -> None:
        """Largest first, so that the others fit in its memory. It waits for the whole device."""
        graph = torch.cuda.CUDAGraph()
        # The outer block restores our stream, which a failed capture would not. The mode lets
        # NCCL's watchdog go on polling from its own thread.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            self._run(size)
        self._graphs[size] = graph

    def fit(self, chunks: list[Chunk]) -> bool:
        return len(chunks) <= self.sizes[-1] and all(len(chunk.tokens) == 1 for chunk in chunks)

    def padded(self, chunks: list[Chunk], size: int | None = None) -> list[Chunk]:
        """Filled up to a bucket with rows that read and write the spare page alone."""
        size = size or self.sizes[bisect.bisect_left(self.sizes, len(chunks))]
        return chunks + [self._runner.dummy(0, 1)] * (size - len(chunks))

    def replay(self, chunks: list[Chunk], received: Tensor | None) -> Tensor:
        """The result is a copy: a send to the next stage may outlast the next replay."""
        padded = self.padded(chunks)
        self._load(padded)
        if received is not None:
            self._received[: len(chunks)] = received
        self._graphs[len(padded)].replay()
        return self._hidden[: len(chunks)].clone()

    def _load(self, chunks: list[Chunk]) -> None:
        packed = make_batch(chunks, self._runner.device).packed
        self._runner.device.flush()
        self._packed[: len(packed)] = packed

    def _run(self, size: int) -> None:
        runner = self._runner
        batch = Batch(self._packed, size, [runner.setup.max_model_len] * size)
        received = None if runner.model.first else self._received[:size]
        self._hidden[:size] = runner.model.forward(runner.step(batch), received)
