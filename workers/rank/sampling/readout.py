"""Turns the last stage's hidden states into each chunk's token and prompt logprobs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from workers.messages import Chunk, Outcome, Token
from workers.rank.device import Device
from workers.rank.sampling.resident import Resident
from workers.rank.sampling.sampler import Sampler

SCORED_ROWS = 128
"""Prompt tokens are scored this many at a time, since each takes a whole vocabulary of floats."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Readout:
    """One step's outputs. It is made before the pass, so that its uploads go with the batch's.

    A serving rank passes `resident`, and the chunks draw by the state in their slots. Without it,
    as in release 0.1.0, each chunk's draw must carry its whole state.
    """

    def __init__(
        self, chunks: list[Chunk], device: Device, resident: Resident | None = None
    ) -> None:
        self._chunks, self._reporting = chunks, device.setup.shard.tp_rank == 0
        self._resident = resident
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        drawing = [i for i, chunk in enumerate(chunks) if chunk.draw]
        late = [i for i, chunk in enumerate(chunks) if chunk.late]
        rows, targets = [ends[i] - 1 for i in drawing + late], []
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.targets:
                rows += range(end - len(chunk.tokens), end)[: len(chunk.targets)]
                targets += chunk.targets
        self.rows = device.upload(np.array(rows or [0], dtype=np.int64))
        """The batch's rows that need logits. Some kernels need at least one, so row 0 stands in."""
        self._draws, self._last_rows = len(drawing), len(drawing) + len(late)
        """`rows` begins with the last rows of the chunks that draw now, and then of late ones."""
        self._targets = device.upload(np.array(targets, dtype=np.int64))
        slots = [chunks[i].slot or 0 for i in drawing + late]
        self._slots = device.upload(np.array(slots, dtype=np.int64))
        if self._reporting and drawing:
            self._pick = _picker([chunks[i] for i in drawing], device, resident)
        wanted = {chunk.draw.sampling.logprobs for chunk in chunks if chunk.draw}
        self._drawn_logprobs = bool(wanted - {None})
        wanted |= {chunk.alternatives for chunk in chunks}
        self._alternatives = min(
            max(count or 0 for count in wanted), device.setup.config.vocab_size
        )

    def launch(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Queue the work, and return result tables with a line for each draw and each target.

        Only the first rank samples, but every rank calls `head`, which is a collective.
        """
        tables, draws = [], self._draws
        if self._last_rows:
            logits = head(hidden[: self._last_rows])
            if self._last_rows > draws and self._resident and self._reporting:
                self._resident.logits.index_copy_(0, self._slots[draws:], logits[draws:].float())
            tables = self._draw(logits[:draws]) if draws else []
        for start in range(0, len(self._targets), SCORED_ROWS):
            logits = head(hidden[self._last_rows + start :][:SCORED_ROWS])
            if self._reporting:
                logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
                tables.append(self._table(self._targets[start : start + SCORED_ROWS], logprobs))
        return tables

    def launch_late(self) -> list[Tensor]:
        """As `launch`, but draw from the logits that earlier passes left in the chunks' slots."""
        assert self._resident is not None
        kept = self._resident.logits
        return self._draw(kept.index_select(0, self._slots) if self._reporting else kept)

    def collect(self, tables: list[Tensor]) -> list[Outcome]:
        """Read the tables, which may already have been copied to the host."""
        if not self._reporting:
            return []
        lines = torch.cat(tables).tolist() if tables else []
        drawn, scored = iter(lines[: self._draws]), iter(lines[self._draws :])
        return [self._outcome(chunk, drawn, scored) for chunk in self._chunks]

    def _draw(self, logits: Tensor) -> list[Tensor]:
        tokens, tables = None, []
        if self._reporting:
            logprobs = logits.log_softmax(1, dtype=torch.float32) if self._drawn_logprobs else None
            tokens = self._pick(logits)
            tables.append(self._table(tokens, logprobs))
        if self._resident:
            self._resident.keep(self._slots[: self._draws], tokens)
        return tables

    def _table(self, tokens: Tensor, logprobs: Tensor | None) -> Tensor:
        """Each line has a token, its alternatives, and then the logprobs of all of those."""
        tokens = tokens[:, None]
        if logprobs is None:
            return tokens.double().expand(-1, 2 + 2 * self._alternatives)
        if self._alternatives:
            tokens = torch.cat([tokens, logprobs.topk(self._alternatives).indices], dim=1)
        found = logprobs.gather(1, tokens).nan_to_num_(_LEAST_LOGPROB).clamp_(min=_LEAST_LOGPROB)
        return torch.cat([tokens.double(), found.double()], dim=1)

    def _outcome(
        self, chunk: Chunk, drawn: Iterator[list[float]], scored: Iterator[list[float]]
    ) -> Outcome:
        token = _token(next(drawn), chunk.draw.sampling.logprobs) if chunk.draw else None
        if not chunk.targets:
            return Outcome(token)
        lines = islice(scored, len(chunk.targets))
        return Outcome(token, [_token(line, chunk.alternatives) for line in lines])


def _picker(
    chunks: list[Chunk], device: Device, resident: Resident | None
) -> Callable[[Tensor], Tensor]:
    """Upload what these chunks' draws need, and return a function from logits to tokens."""
    if resident is None:
        draws = [(chunk.draw, chunk.end) for chunk in chunks if chunk.draw]
        sampler = Sampler(draws, device, [chunk.mask for chunk in chunks])
        return lambda logits: sampler.pick(logits.float().contiguous())
    masks = {row: chunk.mask for row, chunk in enumerate(chunks) if chunk.mask is not None}
    slots, positions = [chunk.slot or 0 for chunk in chunks], [chunk.end for chunk in chunks]
    return partial(resident.sampler.pick, resident.sampler.prepare(slots, positions, masks))


def _token(line: list[float], alternatives: int | None) -> Token:
    if alternatives is None:
        return Token(int(line[0]))
    half = len(line) // 2
    own, *top = zip(map(int, line[:half]), line[half:], strict=True)
    return Token(*own, top[:alternatives])
