"""Forward passes on a GPU: it measures the largest step, and replays graphs for decoding."""

import torch
from torch import Tensor

from pdcore.errors import describe
from workers.messages import Chunk
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.checks import relative_error
from workers.rank.cuda.graphs import Graphs
from workers.rank.cuda.nccl import LINK_BYTES
from workers.rank.device import is_out_of_memory
from workers.rank.runner import Runner
from workers.rank.sampling.readout import SCORED_ROWS

_FRAGMENTATION = 1.25
_GRAPH_BYTES = 32 * 2**20
"""A generous estimate for one graph, which cannot be measured before the pool is sized."""
_REPLAY_TOLERANCE = 0.02


class CudaRunner(Runner):
    """A runner that sets memory aside for its largest step, and decodes through CUDA graphs."""

    graphs: Graphs | None = None
    _uncaptured: Graphs | None = None

    def fast_backend(self) -> type[AttentionBackend]:
        from workers.rank.cuda.attention import CudaAttention  # Triton may be missing

        return CudaAttention

    def headroom(self) -> int:
        where = self.device.where
        if self.groups.agree(self.backend_type.capturable and self.model.capturable):
            self._uncaptured = Graphs(self)
        torch.cuda.reset_peak_memory_stats(where)
        self.rehearse(self._largest_step())
        peak = torch.cuda.max_memory_allocated(where) - torch.cuda.memory_allocated(where)
        graphs = len(self._uncaptured.sizes) * _GRAPH_BYTES if self._uncaptured else 0
        return int(peak * _FRAGMENTATION) + graphs + self.setup.max_links * LINK_BYTES

    def allocate(self, pages: int, states: int = 0) -> None:
        super().allocate(pages, states)
        graphs, self._uncaptured = self._uncaptured, None
        if graphs is None:
            return
        if self._capture(graphs):
            self.graphs = graphs
        else:
            graphs.discard()
            # If the failure has broken the device, the start must fail, and not the first request.
            self.rehearse([self.dummy(0, 1)])

    def run_layers(
        self, chunks: list[Chunk], received: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        if self.graphs is None or not self.graphs.fit(chunks):
            return super().run_layers(chunks, received, rows)
        hidden = self.graphs.replay(chunks, received)
        return hidden if rows is None else hidden[rows]

    def _largest_step(self) -> list[Chunk]:
        """A full batch of decode rows, and prefill chunks at the end of the longest context."""
        setup = self.setup
        chunks = [self.dummy(0, 1)] * setup.max_batch_size
        left = setup.max_batch_tokens - setup.max_batch_size
        while (length := min(left, setup.max_model_len)) > 1:
            chunk = self.dummy(setup.max_model_len - length, length)
            chunks.append(
                Chunk(chunk.start, chunk.tokens, chunk.pages, None, chunk.tokens[:SCORED_ROWS])
            )
            left -= length
        return chunks

    def _capture(self, graphs: Graphs) -> bool:
        for size in reversed(graphs.sizes):
            graphs.warm_up(size)
            problem = ""
            try:
                graphs.capture(size)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                problem = describe(error)
            if not self._all_succeeded(problem):
                return False
        return self._all_succeeded(self._replay_problem(graphs))

    def _all_succeeded(self, problem: str) -> bool:
        """A stage's ranks must fall back together, or their collectives would differ in size."""
        if problem:
            self.notify(f"decoding without CUDA graphs, which is slower: {problem}")
        return self.groups.agree(not problem)

    def _replay_problem(self, graphs: Graphs) -> str:
        """Compare a replay with an ordinary pass, on inputs that no capture saw."""
        setup, pages = self.setup, list(range(min(3, self.pool.spare_page)))
        count = min(3, graphs.sizes[-1], len(pages) * setup.page_size, setup.max_model_len)
        chunks = [Chunk(i, [(i + 1) % setup.config.vocab_size], pages) for i in range(count)]
        padded, received = graphs.padded(chunks), None
        if not self.model.first:
            received = self.groups.blank(len(padded))
            received.view(-1).copy_(torch.arange(received.numel()).sin())
        replayed = graphs.replay(chunks, None if received is None else received[:count])
        error = relative_error(replayed, super().run_layers(padded, received, None)[:count])
        self.device.finish()
        return "" if error <= _REPLAY_TOLERANCE else f"a replay is off by {error:.1%}"
