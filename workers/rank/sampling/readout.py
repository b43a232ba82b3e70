"""Turns the last stage's hidden states into each chunk's token and prompt logprobs."""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from workers.messages import Chunk, Outcome, Token
from workers.rank.batch import end_of
from workers.rank.device import Device
from workers.rank.sampling.sampler import Sampler

SCORED_ROWS = 128
"""Prompt tokens are scored this many at a time, since each takes a whole vocabulary of floats."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Readout:
    """One step's outputs. It is made before the pass, so that its uploads go with the batch's."""

    def __init__(self, chunks: list[Chunk], device: Device) -> None:
        self._chunks, self._reporting = chunks, device.setup.shard.tp_rank == 0
        starts = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        draws = [(chunk.draw, end_of(chunk)) for chunk in chunks if chunk.draw]
        targets = [target for chunk in chunks for target in chunk.targets]
        rows = [starts[i + 1] - 1 for i, chunk in enumerate(chunks) if chunk.draw]
        rows += [starts[i] + j for i, chunk in enumerate(chunks) for j in range(len(chunk.targets))]
        self.rows = device.upload(np.array(rows or [0], dtype=np.int64))
        """The batch's rows that need logits. Some kernels need at least one, so row 0 stands in."""
        self._draws = len(draws)
        self._targets = device.upload(np.array(targets, dtype=np.int64))
        masks = [chunk.mask for chunk in chunks if chunk.draw]
        self._sampler = Sampler(draws, device, masks) if self._reporting else Sampler([], device)
        wanted = [draw.sampling.logprobs for draw, _ in draws]
        self._drawn_logprobs = any(count is not None for count in wanted)
        wanted += [chunk.alternatives for chunk in chunks]
        self._alternatives = min(
            max(count or 0 for count in wanted), device.setup.config.vocab_size
        )

    def launch(self, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Queue the work, and return result tables that have a line for each of `rows`.

        Only the first rank samples, but every rank calls `head`, which is a collective.
        """
        tables = []
        if self._draws:
            logits = head(hidden[: self._draws])
            if self._reporting:
                logits = logits.float().contiguous()
                logprobs = logits.log_softmax(dim=1) if self._drawn_logprobs else None
                tables.append(self._table(self._sampler.pick(logits), logprobs))
        for start in range(0, len(self._targets), SCORED_ROWS):
            logits = head(hidden[self._draws + start :][:SCORED_ROWS])
            if self._reporting:
                logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
                tables.append(self._table(self._targets[start : start + SCORED_ROWS], logprobs))
        return tables

    def collect(self, tables: list[Tensor]) -> list[Outcome]:
        """Read the tables back, in the step's only copy from the device."""
        if not self._reporting:
            return []
        lines = torch.cat(tables).tolist() if tables else []
        drawn, scored = iter(lines[: self._draws]), iter(lines[self._draws :])
        return [self._outcome(chunk, drawn, scored) for chunk in self._chunks]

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
        lines = islice(scored, len(chunk.targets))
        return Outcome(token, [_token(line, chunk.alternatives) for line in lines])


def _token(line: list[float], alternatives: int | None) -> Token:
    if alternatives is None:
        return Token(int(line[0]))
    half = len(line) // 2
    own, *top = zip(map(int, line[:half]), line[half:], strict=True)
    return Token(*own, top[:alternatives])
