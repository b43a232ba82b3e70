"""CUDA graphs of a stage's layers, for batches in which every chunk is one token."""

import bisect
import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from workers.messages import Chunk
from workers.rank.batch import ForwardBatch
from workers.rank.runner import Runner

_LARGEST = 512
"""A larger batch takes long enough to hide the cost of launching its kernels."""


def bucket_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, _LARGEST)
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _LARGEST, 32)]
    return [size for size in sizes if size < largest] + [largest]


class Graphs:
    """One graph for each bucket of batch sizes. They share their buffers and one memory pool."""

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
        """Run once on the capture's stream, for which cuBLAS needs a workspace beforehand."""
        self._load(self.padded([], size))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._run(size)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._runner.device.finish()

    def capture(self, size: int) -> None:
        """Capture one graph, after waiting for the whole device.

        The largest must be captured first, so that the others fit in its memory.
        """
        graph = torch.cuda.CUDAGraph()
        # The outer block restores our stream, which a failed capture would not. The mode lets
        # NCCL's watchdog go on polling from its own thread.
        with (
            _collector_paused(),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            self._run(size)
        self._graphs[size] = graph

    def discard(self) -> None:
        """Free the graphs and their memory, whether or not a capture has failed."""
        # After a failed capture, torch 2.11 leaves its allocator capturing, and so it never frees
        # a tensor that a send has used. If the allocator is not capturing, this call raises.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._runner.device.where.index, self._memory)
        self._graphs.clear()
        torch.cuda.empty_cache()

    def fit(self, chunks: list[Chunk]) -> bool:
        return len(chunks) <= self.sizes[-1] and all(len(chunk.tokens) == 1 for chunk in chunks)

    def padded(self, chunks: list[Chunk], size: int | None = None) -> list[Chunk]:
        """The chunks, filled up to a bucket with rows that touch only the spare page."""
        size = size or self.sizes[bisect.bisect_left(self.sizes, len(chunks))]
        return chunks + [self._runner.dummy(0, 1)] * (size - len(chunks))

    def replay(self, chunks: list[Chunk], received: Tensor | None) -> Tensor:
        """Return a copy of the output, since sending it on may outlast the next replay."""
        padded = self.padded(chunks)
        self._load(padded)
        if received is not None:
            self._received[: len(chunks)] = received
        self._graphs[len(padded)].replay()
        return self._hidden[: len(chunks)].clone()

    def _load(self, chunks: list[Chunk]) -> None:
        packed = self._runner.upload_batch(chunks).packed
        self._packed[: len(packed)] = packed

    def _run(self, size: int) -> None:
        runner = self._runner
        batch = ForwardBatch(self._packed, size, [runner.setup.max_model_len] * size)
        received = None if runner.model.first else self._received[:size]
        self._hidden[:size] = runner.model.forward(runner.backend_for(batch), received)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage collector could destroy an unused graph, and that spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
