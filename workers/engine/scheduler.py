"""Continuous batching: who gets pages, who is in the next step, and who has finished."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from pdcore.errors import ApiError
from workers.engine.jobs import FinishReason, Step
from workers.engine.pages import PagePool
from workers.engine.sequence import Sequence, Stage
from workers.messages import Chunk, Outcome, Token

ADMIT_TOKENS = 131072
"""The most tokens admitted in one call. Hashing prompts takes time on the loop that heartbeats."""
GROWTH_TOKENS = 256
"""A claim cannot be preempted, so it leaves running sequences room for this many more tokens."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that bound a sequence and a batch."""

    max_model_len: int
    max_running: int
    chunk_tokens: int
    pp_size: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class Entry:
    """One sequence's place in a batch."""

    sequence: Sequence
    generation: int
    chunk: Chunk


class Scheduler:
    """First come, first served. A sequence reserves its whole prompt at once, or waits."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.longest = min(limits.max_model_len, pool.size * pool.page_size)
        self.live: dict[Sequence, None] = {}
        self.queue: OrderedDict[Sequence, None] = OrderedDict()
        self.holding: dict[Sequence, None] = {}
        """The sequences that hold pages, in the order of their admission."""
        self.counts: Counter[str] = Counter()
        self.batches_made = self.batches_recorded = 0
        self._prefilling: dict[Sequence, None] = {}
        self._starved = False

    def add(self, sequence: Sequence) -> None:
        self.live[sequence] = None

    def enqueue(self, sequence: Sequence) -> None:
        self.queue[sequence] = None

    # Pages

    def admit(self, now: float) -> list[Sequence]:
        """Give pages to the head of the queue, and return the sequences that got them."""
        admitted: list[Sequence] = []
        if not self.queue or self._starved:
            return admitted
        # Admitting no more than a step can take lets a later prompt reuse an earlier one's pages.
        backlog = sum(sequence.pending for sequence in self._prefilling)
        allowance, growth = ADMIT_TOKENS, None
        while self.queue and len(self.holding) < self.limits.max_running and allowance > 0:
            sequence = next(iter(self.queue))
            receives = sequence.leg == "decode"
            if receives and growth is None:
                growth = self._growth()
            step_is_full = backlog >= self.limits.chunk_tokens and not receives
            if step_is_full or not self._reserve(sequence, (growth or 0) if receives else 0):
                break
            allowance -= len(sequence.tokens)
            if sequence.admitted_at is None:
                sequence.admitted_at = now
            del self.queue[sequence]
            self.holding[sequence] = None
            admitted.append(sequence)
            if receives:
                sequence.stage = Stage.RECEIVING
            else:
                sequence.stage = Stage.COMPUTING
                self._prefilling[sequence] = None
                backlog += sequence.pending
        return admitted

    def _growth(self) -> int:
        """The pages that running sequences will soon ask for."""
        pages = 0
        for sequence in self.holding:
            if sequence.leg is None:
                ahead = min(sequence.job.max_tokens - sequence.generated, GROWTH_TOKENS)
                pages += max(
                    0, self.pool.pages_for(len(sequence.tokens) + ahead) - len(sequence.pages)
                )
        return pages

    def _reserve(self, sequence: Sequence, spare: int) -> bool:
        pool, length = self.pool, len(sequence.tokens)
        if sequence.leg == "decode":
            reusable, wanted = length, min(pool.pages_for(length) + 1, pool.size)
        else:  # its last token must be run, and all of them if they are to be scored
            reusable, wanted = 0 if sequence.scoring else length - 1, pool.pages_for(length)
        count = reusable // pool.page_size
        reserved = pool.reserve(wanted, sequence.page_keys(count, pool.page_size)[:count], spare)
        if reserved is None:
            return False
        sequence.pages, hits = reserved
        sequence.planned = sequence.computed = hits * pool.page_size
        self.counts["cached_tokens"] += sequence.planned
        if sequence.fresh:
            sequence.cached_tokens = min(sequence.planned, len(sequence.job.prompt))
            sequence.scores = []
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for its next token, from younger sequences if need be."""
        while (reserved := self.pool.reserve(1)) is None:
            running = (s for s in reversed(self.holding) if s.leg is None)
            if (youngest := next(running)) is sequence:
                self._starved = True  # it keeps its pages, and gets the next that comes free
                return False
            self.release(youngest)
            youngest.stage = Stage.WAITING
            self.enqueue(youngest)
            self.queue.move_to_end(youngest, last=False)
            self.counts["preemptions"] += 1
        sequence.pages += reserved[0]
        return True

    def _publish(self, sequence: Sequence, start: int) -> None:
        """Cache the pages that positions from `start` on have filled."""
        size = self.pool.page_size
        for index in range(start // size, sequence.planned // size):
            self.pool.publish(sequence.pages[index], sequence.page_keys(index + 1, size)[index])

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's pages. This is safe at once, because ranks run plans in order."""
        self.pool.release(sequence.pages)
        sequence.pages, sequence.planned, sequence.computed = [], 0, 0
        sequence.generation += 1
        self.holding.pop(sequence, None)
        self._prefilling.pop(sequence, None)

    # Steps

    def next_batch(self) -> list[Entry]:
        """Plan one token for each running sequence, and then prompts up to the chunk size."""
        self._starved = False
        batch: list[Entry] = []
        running = [s for s in self.holding if s.leg is None and s not in self._prefilling]
        share = -(-len(running) // self.limits.pp_size)  # so that every stage has a batch
        for sequence in running:
            if len(batch) == share:
                break
            if sequence.stage is Stage.COMPUTING and sequence.plannable:
                has_room = len(sequence.tokens) <= len(sequence.pages) * self.pool.page_size
                if has_room or self._grow(sequence):
                    batch.append(self._plan(sequence, 1))
        budget = self.limits.chunk_tokens
        for sequence in list(self._prefilling):
            if not (length := min(sequence.plannable, budget)):
                continue
            budget -= length
            self.counts["prefill_tokens"] += length
            batch.append(self._plan(sequence, length))
            if not sequence.pending:
                del self._prefilling[sequence]
        self.batches_made += bool(batch)
        return batch

    def _plan(self, sequence: Sequence, length: int) -> Entry:
        chunk = sequence.next_chunk(length)
        sequence.planned += length
        self._publish(sequence, chunk.start)
        return Entry(sequence, sequence.generation, chunk)

    def record(self, batch: list[Entry], outcomes: list[Outcome], now: float) -> None:
        self.batches_recorded += 1
        for entry, outcome in zip(batch, outcomes, strict=True):
            sequence = entry.sequence
            if entry.generation != sequence.generation:
                continue
            sequence.computed = entry.chunk.start + len(entry.chunk.tokens)
            sequence.scores += outcome.scores
            if outcome.token is None:
                continue
            self.counts["generated_tokens"] += 1
            if sequence.leg == "prefill":
                sequence.stage, sequence.first = Stage.SENDING, outcome.token
                sequence.sampled_at = now
            else:
                self.give(sequence, outcome.token)

    def commit(self, sequence: Sequence, first: Token) -> None:
        """Turn a decode leg whose KV has all arrived into an ordinary running sequence."""
        start = sequence.planned
        sequence.planned = sequence.computed = len(sequence.tokens)
        sequence.stage, sequence.leg = Stage.COMPUTING, None
        self._publish(sequence, start)
        self.give(sequence, first)

    def give(self, sequence: Sequence, token: Token) -> None:
        """Add a token to a sequence and send it to the sink, whichever worker sampled it."""
        step = Step(token)
        if sequence.fresh:
            step.cached_tokens = sequence.cached_tokens
            step.prompt_scores = sequence.scores if sequence.scoring else None
        sequence.tokens.append(token.id)
        sequence.mask = None
        step.finish = self._finish_reason(sequence)
        if step.finish:
            self.close(sequence)
        sequence.sink(step)

    def _finish_reason(self, sequence: Sequence) -> FinishReason | None:
        if sequence.tokens[-1] in sequence.job.stop_ids:
            return "stop"
        full = sequence.generated >= sequence.job.max_tokens or len(sequence.tokens) >= self.longest
        return "length" if full or sequence.leg == "prefill" else None

    def close(self, sequence: Sequence, error: ApiError | None = None) -> None:
        """End a sequence in any stage. Only the first call counts."""
        if sequence.stage is Stage.CLOSED:
            return
        sequence.stage = Stage.CLOSED
        self.release(sequence)
        self.queue.pop(sequence, None)
        del self.live[sequence]
        if error:
            sequence.sink(error)
