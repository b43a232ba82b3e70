"""Continuous batching: gives sequences their pages, makes batches and records their results."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Reversible
from dataclasses import dataclass

from pdcore.errors import ApiError
from workers.engine.jobs import FinishReason, StepOutput
from workers.engine.pages import PagePool
from workers.engine.sequence import Sequence, Stage
from workers.engine.shares import (
    GROWTH_TOKENS,
    PROMPT_TOKENS_PER_GROWTH,
    Shares,
    least_served,
    pages_soon,
)
from workers.engine.snapshots import Snapshots
from workers.messages import Chunk, Decode, LateDraw, Outcome, Token

ADMIT_TOKENS = 131072
"""The most tokens admitted in one call, since hashing their prompts blocks the event loop."""


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    """The sizes that bound a sequence and a batch."""

    max_model_len: int
    max_running: int
    chunk_tokens: int
    pp_size: int
    vocab_size: int


@dataclass(frozen=True, slots=True)
class BatchEntry:
    """One sequence's place in a batch."""

    sequence: Sequence
    generation: int
    chunk: Chunk | Decode | LateDraw


class Scheduler:
    """Admits sequences in the order that `Shares` gives, and makes batches of them.

    A sequence reserves its whole prompt at once, or waits.
    """

    def __init__(
        self, pool: PagePool, limits: SchedulerLimits, snapshots: Snapshots | None = None
    ) -> None:
        self.pool, self.limits = pool, limits
        self.snapshots = snapshots
        """None unless the model has recurrent layers."""
        self.longest = min(limits.max_model_len, pool.size * pool.page_size)
        self.live: dict[Sequence, None] = {}
        self.queue: OrderedDict[Sequence, None] = OrderedDict()
        self.holding: dict[Sequence, None] = {}
        """The sequences that hold pages, in the order of their admission."""
        self.counts: Counter[str] = Counter()
        self.batches_made = self.batches_recorded = 0
        self._prefilling: dict[Sequence, None] = {}
        self._free_slots = list(reversed(range(limits.max_running)))
        self._starved = False
        self._shares = Shares(pool, limits.max_running, self.holding)
        self._short_tokens = limits.chunk_tokens // 2
        """This part of each step is set aside for prompts that fit it, to pass longer ones."""

    def add(self, sequence: Sequence) -> None:
        self._shares.add(sequence)
        self.live[sequence] = None

    def enqueue(self, sequence: Sequence) -> None:
        self.queue[sequence] = None

    # Pages

    def admit(self, now: float) -> list[Sequence]:
        """Give pages to waiting sequences, and return those that got them."""
        admitted: list[Sequence] = []
        allowance = ADMIT_TOKENS
        while self.queue and not self._starved and allowance > 0:
            sequence = self._next_to_admit()
            # If it took its pages back now, it would only be preempted again.
            if sequence and sequence.preempted_by in self.queue:
                sequence = sequence.preempted_by
            if sequence is None or not self._make_room(sequence):
                break
            sequence.preempted_by = None
            allowance -= len(sequence.tokens)
            if sequence.admitted_at is None:
                sequence.admitted_at = now
            self._shares.admitted(in_order=sequence is next(iter(self.queue)))
            del self.queue[sequence]
            self.holding[sequence] = None
            sequence.slot = self._free_slots.pop()
            admitted.append(sequence)
            if sequence.leg == "decode":
                sequence.stage = Stage.RECEIVING
            else:
                sequence.stage = Stage.COMPUTING
                self._prefilling[sequence] = None
        return admitted

    def _next_to_admit(self) -> Sequence | None:
        sequence = self._shares.choose(self.queue)
        # Admitting no more than a step can take lets a later prompt reuse an earlier one's pages.
        backlog = sum(s.pending for s in self._prefilling)
        if sequence.leg == "decode" or backlog < self.limits.chunk_tokens:
            return sequence
        if sum(s.pending for s in self._prefilling if self._is_short(s)) < self._short_tokens:
            short = [s for s in self.queue if self._is_short(s)]
            return least_served(self._shares.most_urgent(short))
        return None

    def _is_short(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._short_tokens and sequence.leg != "decode"

    def _make_room(self, sequence: Sequence) -> bool:
        """Reserve a waiting sequence's pages, preempting other requests' surplus if need be."""
        while True:
            surplus = self._shares.surplus(sequence)
            if len(self.holding) < self.limits.max_running:
                spare = self._growth(sequence, set(surplus)) if sequence.leg == "decode" else 0
                if self._reserve(sequence, spare):
                    return True
            if (victim := _last_running(surplus)) is None:
                return False
            self._preempt(victim)
            victim.preempted_by = sequence

    def _growth(self, leg: Sequence, left_out: Collection[Sequence]) -> int:
        """The pages that running sequences will need while a decode leg waits for its KV."""
        running = [s for s in self.holding if s.leg is None and s not in left_out]
        shared = len(leg.tokens) // PROMPT_TOKENS_PER_GROWTH
        tokens = GROWTH_TOKENS + shared // max(1, len(running))
        return sum(max(0, pages_soon(s, self.pool, tokens) - len(s.pages)) for s in running)

    def _reserve(self, sequence: Sequence, spare: int) -> bool:
        pool, length = self.pool, len(sequence.tokens)
        if sequence.leg == "decode":
            reusable, wanted = length, min(pool.pages_for(length) + 1, pool.size)
        else:  # The last token must be computed for its logits, and all of them to score a prompt.
            reusable, wanted = 0 if sequence.scoring else length - 1, pool.pages_for(length)
        count = reusable // pool.page_size
        keys = sequence.page_keys(count, pool.page_size)[:count]
        if self.snapshots and sequence.leg != "decode":  # A prefill sends a decode leg its state.
            keys = keys[: self.snapshots.match(sequence, pool.cached_part(keys))]
        if (reserved := pool.reserve(wanted, keys, spare)) is None:
            return False
        sequence.pages, hits = reserved
        sequence.planned = sequence.computed = hits * pool.page_size
        self.counts["cached_tokens"] += sequence.planned
        if sequence.fresh:
            sequence.cached_tokens = min(sequence.planned, len(sequence.job.prompt))
            sequence.scores = []
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for the next token, preempting a surplus or younger sequence if need be.

        Nothing is preempted for a token that is still on the device, since it may be a stop token.
        """
        while (reserved := self.pool.reserve(1)) is None:
            victim = _last_running(self._shares.surplus()) or _last_running(self.holding)
            if victim is None or victim is sequence or not sequence.pending:
                self._starved = True  # It keeps its pages, and gets the next that comes free.
                return False
            self._preempt(victim)
        sequence.pages += reserved[0]
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.stage = Stage.WAITING
        self.enqueue(sequence)
        self.queue.move_to_end(sequence, last=False)
        self.counts["preemptions"] += 1

    def _publish(self, sequence: Sequence, start: int) -> None:
        """Cache the pages that positions from `start` on have filled, if their tokens are known."""
        size = self.pool.page_size
        for index in range(start // size, min(sequence.planned, len(sequence.tokens)) // size):
            self.pool.publish(sequence.pages[index], sequence.page_keys(index + 1, size)[index])

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's pages and slot. This is safe at once, as ranks run plans in order."""
        self.pool.release(sequence.pages)
        sequence.pages, sequence.planned, sequence.computed = [], 0, 0
        if sequence.slot is not None:
            self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages_sent, sequence.awaits_draw = None, 0, False
        sequence.generation += 1
        self.holding.pop(sequence, None)
        self._prefilling.pop(sequence, None)

    # Steps

    def next_batch(self, changes: bool = False, ahead: bool = False) -> list[BatchEntry]:
        """Plan one token for each running sequence, and then prompts up to the chunk size.

        With `changes`, a sequence that the ranks already know gets a `Decode`, and those come
        first. With `ahead` too, it need not wait for its last draw's result.

        A worker always passes `changes`. Without it every entry is a whole `Chunk`, which is kept
        only because programs written for 0.1.0 expect that.
        """
        self._starved = False
        running = self._decoding(changes and ahead)
        known = [self._plan_decode(s) for s in running if changes and s.pages_sent]
        batch = known + [self._plan(s, 1) for s in running if not (changes and s.pages_sent)]
        budget = self.limits.chunk_tokens
        set_aside = sum(s.plannable for s in self._prefilling if self._is_short(s))
        set_aside = min(set_aside, self._short_tokens)
        for sequence in list(self._prefilling):
            short = self._is_short(sequence)
            if (length := min(sequence.plannable, budget if short else budget - set_aside)) <= 0:
                continue
            budget -= length
            set_aside = max(0, set_aside - length) if short else set_aside
            self.counts["prefill_tokens"] += length
            batch.append(self._plan(sequence, length))
            if not sequence.pending:
                del self._prefilling[sequence]
        self.batches_made += bool(batch)
        return batch

    def late_draws(self) -> list[BatchEntry]:
        """Plan the draws that were waiting for masks, and now have them."""
        batch = []
        for sequence in self.holding:
            # Until the token before this draw arrives, the sequence's mask is that token's.
            if sequence.awaits_draw and sequence.mask and sequence.planned == len(sequence.tokens):
                assert sequence.slot is not None
                sequence.awaits_draw = False
                draw = LateDraw(sequence.slot, sequence.planned, sequence.mask)
                batch.append(BatchEntry(sequence, sequence.generation, draw))
        self.batches_made += bool(batch)
        return batch

    def _decoding(self, ahead: bool) -> list[Sequence]:
        """The running sequences for the next batch, each with a page for its token."""
        running = [s for s in self.holding if s.leg is None and s not in self._prefilling]
        share = -(-len(running) // self.limits.pp_size)  # Every pipeline stage gets a batch.
        chosen: list[Sequence] = []
        for sequence in running:
            if len(chosen) == share:
                break
            ready = (ahead and self._can_run_ahead(sequence)) or sequence.plannable
            if ready and sequence.stage is Stage.COMPUTING:
                has_room = sequence.planned < len(sequence.pages) * self.pool.page_size
                if has_room or self._grow(sequence):
                    chosen.append(sequence)
        # Finding a page for one sequence may have preempted another that was already chosen.
        return [sequence for sequence in chosen if sequence.stage is Stage.COMPUTING]

    def _can_run_ahead(self, sequence: Sequence) -> bool:
        """Whether its next token is being drawn, and will not be its last by length."""
        length, job = len(sequence.tokens), sequence.job
        if sequence.planned != length or sequence.awaits_draw:
            return False
        return length + 1 < min(len(job.prompt) + job.max_tokens, self.longest)

    def _plan(self, sequence: Sequence, length: int) -> BatchEntry:
        chunk = sequence.next_chunk(length)
        if self.snapshots:
            chunk = self.snapshots.mark(sequence, chunk, self._prefilling)
        sequence.planned += length
        sequence.pages_sent = len(sequence.pages) if chunk.draw else 0
        self._publish(sequence, chunk.start)
        return BatchEntry(sequence, sequence.generation, chunk)

    def _plan_decode(self, sequence: Sequence) -> BatchEntry:
        decode = sequence.next_decode()
        sequence.planned += 1
        sequence.pages_sent += decode.page is not None
        sequence.awaits_draw = decode.late
        if decode.token is not None:
            self._publish(sequence, decode.start)
        return BatchEntry(sequence, sequence.generation, decode)

    def record(self, batch: list[BatchEntry], outcomes: list[Outcome], now: float) -> None:
        self.batches_recorded += 1
        for entry, outcome in zip(batch, outcomes, strict=True):
            sequence = entry.sequence
            if entry.generation != sequence.generation:
                continue
            sequence.computed = entry.chunk.end
            sequence.scores += outcome.scores
            if outcome.token is None:
                continue
            self.counts["generated_tokens"] += 1
            if sequence.leg == "prefill":
                sequence.stage, sequence.first = Stage.SENDING, outcome.token
                sequence.sampled_at = now
                continue
            self.give(sequence, outcome.token)
            if sequence.planned % self.pool.page_size == 0:  # A step that ran ahead filled a page.
                self._publish(sequence, len(sequence.tokens) - 1)

    def commit(self, sequence: Sequence, first: Token) -> None:
        """Turn a decode leg whose KV has all arrived into an ordinary running sequence."""
        start = sequence.planned
        sequence.planned = sequence.computed = len(sequence.tokens)
        sequence.stage, sequence.leg = Stage.COMPUTING, None
        self._publish(sequence, start)
        self.give(sequence, first)

    def give(self, sequence: Sequence, token: Token) -> None:
        """Add a token to a sequence and send it to the sink, whichever worker sampled it."""
        step = StepOutput(token)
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
        self._shares.remove(sequence)
        if error:
            sequence.sink(error)


def _last_running(sequences: Reversible[Sequence]) -> Sequence | None:
    """The last sequence that can be preempted, which a leg of a hand-off cannot be."""
    return next((sequence for sequence in reversed(sequences) if sequence.leg is None), None)
