"""What the router knows about each place where a leg can run."""

import itertools
import math
from dataclasses import dataclass, field
from zlib import crc32

from bootstrap.records import Worker
from pdcore.errors import Owner
from router.placement.breaker import Breaker
from router.placement.prefixes import PrefixIndex
from router.placement.requests import Placement
from router.placement.timing import LARGEST_GROUP, Pace, Timing

NEARLY = 0.9
"""Limits within this share of each other count as equal, since tokens are only estimated."""
_NOTICEABLE_WAIT = 0.75
"""A prompt is noticeably delayed if the work ahead of it takes this share of its own time."""
_JITTER_S = 0.02
"""A prefill that takes less than this is never late, since a busy router errs by as much."""
_FEWEST_TOKENS_TO_ESTIMATE = 256
"""A rate learnt from shorter prompts is mostly a batch's fixed cost, so no estimate rests on it."""
_ESTIMATE_HALF_LIFE_S = 120.0
"""Estimates that keep a worker busy halve in this time, so that a wrong rate cannot throttle it."""
_booking_ids = itertools.count(1)


@dataclass(slots=True)
class Others:
    """The load that a worker last reported beyond ours, which other routers sent."""

    requests: int = 0
    queued: int = 0
    held: int = 0


@dataclass(slots=True, eq=False)
class Target:
    """A worker, or one data-parallel rank of a prefill, which has its own queue and cache."""

    worker: Worker
    dp_rank: int
    breaker: Breaker
    cache: PrefixIndex
    salt: int = 0
    bookings: dict["Booking", None] = field(default_factory=dict)
    """These are in order of arrival. A prefill keeps only those that it has yet to compute."""
    queued: int = 0
    """The uncached tokens still to be computed here."""
    busy_since: float = 0.0
    """When the first of those began to be computed."""
    held: int = 0
    """The prompt tokens of the requests being decoded here."""
    others: Others = field(default_factory=Others)
    pace: Pace = field(default_factory=Pace)
    speed: float = 1.0
    """Its prefill speed, as a multiple of the mean among its model's workers."""
    turn: int = 0
    restarts: int = 0
    line: dict["Booking", None] = field(default_factory=dict)
    """The bookings that are yet to be computed and whose end is seen or estimated, in order."""
    in_line: int = 0
    """The tokens of `queued` that belong to the bookings in `line`."""
    estimates: int = 0
    """How many of the line's prompts have an estimated end."""
    estimated_since: float = 0.0
    estimated_until: float = -math.inf
    """The latest stretch of time for which the line has rested on estimates alone."""
    stalled: dict["Booking", None] = field(default_factory=dict)
    """The bookings that were sent while this decode was full, until their prompts are computed."""
    stalled_since: float = 0.0
    """When the first of those was sent, or one was last computed."""
    credited_until: float = -math.inf
    """The balancer is told that this prefill is busy until then. `credit` sets it."""
    booked_at: float = -math.inf
    limit: float = math.inf
    """The most tokens that its context and its KV pool allow one request."""
    no_tools_until: float = -math.inf
    prefill_samples: int = 0
    was_late: bool = False
    """Whether its last prefill took over twice as long as expected."""
    gap_s: float = 0.0
    """Its streams' usual time between tokens."""
    gap_samples: int = 0
    prefill_lag: float = 1.0
    decode_lag: float = 1.0
    """How many times as long it takes as its peers if it is slow, and otherwise 1."""
    is_invited: bool = False
    """Whether placement scores it as idle and healthy until its next booking. This is set to try a
    slow worker, to use one while the queue is long, and to probe for another lane at a busy one."""

    def __post_init__(self) -> None:
        self.salt = crc32(f"{self.worker.id}@{self.dp_rank}".encode())

    def __str__(self) -> str:
        return self.worker.url + (f"#{self.dp_rank}" if self.dp_rank else "")

    @property
    def load(self) -> int:
        return len(self.bookings) + self.others.requests

    @property
    def lag(self) -> float:
        return max(self.prefill_lag, self.decode_lag)

    @property
    def is_slow(self) -> bool:
        return self.prefill_lag > 1 or self.decode_lag > 1

    def is_full(self, tokens: int) -> bool:
        """Whether a prompt of this size would wait for memory or for a place to decode in."""
        load = self.worker.load
        return (
            0 < load.total_tokens < load.used_tokens + tokens or 0 < load.max_running <= self.load
        )

    def backlog(self, now: float, mean_rate: float) -> float:
        """The tokens ahead of a new prompt, less those that have probably been computed.

        Work that is overdue counts again, since the worker may have become slow or be stuck.
        """
        if not self.line:
            return self.others.queued + self.queued
        done = (now - self.busy_since) * mean_rate * self.speed
        # The first prompt may end only with the rest of its batch.
        expected = min(self.in_line, next(iter(self.line)).work + LARGEST_GROUP)
        if done > expected:
            done = max(0.0, 2 * expected - done)
        return self.others.queued + self.queued - done

    def lane_for(self, tokens: int, now: float, timing: Timing) -> int:
        """The `Booking.lane` of a prompt with so many uncached tokens, if it were sent now."""
        if not self.line:
            return 1
        ahead_s, own_s = timing.own_s(self.in_line) - (now - self.busy_since), timing.own_s(tokens)
        if len(self.line) == 1 and abs(ahead_s) < own_s / 10:
            return 1
        # On a worker with several lanes, the first in line began before the last one ended.
        ahead_s -= max(0.0, self.busy_since - next(iter(self.line)).sent_at)
        return len(self.line) + 1 if ahead_s >= own_s * _NOTICEABLE_WAIT else 0

    def join_line(self, booking: "Booking", now: float, timing: Timing) -> None:
        booking.sent_at, booking.lane = now, self.lane_for(booking.work, now, timing)
        if not self.line:
            self.busy_since = now
        self.line[booking] = None
        self.in_line += booking.work

    def join_line_unseen(self, booking: "Booking", now: float, pool: "Pool") -> None:
        """Give an estimated time to a prompt whose end will not be seen, if a rate is known."""
        if not pool.can_estimate:
            return
        if not self.line:
            self.busy_since = now
            if now - self.estimated_until > pool.timing.longest_s:
                self.estimated_since = now
        at_rate_s = booking.work / pool.rate
        # The shorter of two estimates is taken, since a long one would leave the worker idle.
        seconds = max(min(at_rate_s, booking.work * pool.timing.per_token_s), at_rate_s / 2)
        halvings = min((now - self.estimated_since) / _ESTIMATE_HALF_LIFE_S, 20)
        booking.estimated_s = seconds / self.speed * 0.5**halvings
        self.estimates += 1
        self.line[booking] = None
        self.in_line += booking.work

    def pass_estimated(self, now: float) -> float:
        """Drop the prompts whose estimated end has come. Returns the seconds until the next."""
        while self.line and (first := next(iter(self.line))).estimated_s:
            if (end := self.busy_since + first.estimated_s) > now:
                return end - now
            self.busy_since = end
            self.take_as_computed(first, end)
        return math.inf

    def take_as_computed(self, booking: "Booking", now: float) -> None:
        """End a prompt's estimated time in the line."""
        self.leave_line(booking)
        self.queued -= booking.work
        booking.unseen_work, booking.work, self.estimated_until = booking.work, 0, now

    def leave_line(self, booking: "Booking") -> None:
        if booking in self.line:
            del self.line[booking]
            self.in_line -= booking.work
            if booking.estimated_s:
                self.estimates -= 1

    def credit(self, booking: "Booking", now: float, pool: "Pool") -> None:
        """Count this prefill as busy, from now, for as long as a finished prompt probably took.

        The prompt had waited for a full decode, so the router could not see when it began.
        """
        if not pool.can_estimate:
            return
        until = max(now, self.credited_until) + booking.work / (pool.rate * self.speed)
        # However wrong the rate is, the prompt took no longer than the time since it was booked.
        latest = now + (now - booking.decodes_from)
        self.credited_until = max(self.credited_until, min(until, latest))

    def in_hand(self, now: float, mean_rate: float) -> int:
        """The tokens that keep it busy: those in its line, and what is left of its credit."""
        return self.in_line + round(max(0.0, self.credited_until - now) * mean_rate * self.speed)

    def forget_speed(self) -> None:
        self.pace, self.gap_s, self.prefill_samples, self.gap_samples = Pace(), 0.0, 0, 0
        self.speed = self.prefill_lag = self.decode_lag = 1.0


class Booking(Placement):
    """The placer's own record of a placement, with the load that it adds to its targets."""

    __slots__ = (
        "decode",
        "decodes_from",
        "estimated_s",
        "lane",
        "pool",
        "prefill",
        "sent_at",
        "tokens",
        "unseen_work",
        "work",
    )

    def __init__(
        self,
        prefill: Target | None,
        decode: Target,
        tokens: int,
        work: int,
        pool: "Pool",
        fallback: bool = False,
    ) -> None:
        first, prefill_id = prefill or decode, prefill.worker.id if prefill else None
        self.id, self.prefill_id, self.decode_id = next(_booking_ids), prefill_id, decode.worker.id
        self.prefill_url, self.decode_url = first.worker.url, decode.worker.url
        self.dp_rank, self.fallback = first.dp_rank, fallback
        self.held_s, self.fresh = 0.0, False
        self.prefill, self.decode, self.tokens, self.pool = prefill, decode, tokens, pool
        self.work = work
        """The uncached tokens that are still booked as queued."""
        self.estimated_s = 0.0
        """Its prompt's estimated time, if it is in a line and its end will not be seen."""
        self.unseen_work = 0
        """What `work` was when that time ran out."""
        self.sent_at = self.decodes_from = 0.0
        self.lane = 0
        """1 if it was sent to a target that was idle or about to be; otherwise its place in line.
        0 means that its time says nothing about lanes, since the work ahead was too small to delay
        it noticeably."""

    def target_of(self, owner: Owner) -> Target | None:
        return {"prefill": self.prefill, "decode": self.decode}.get(owner)


class Pool:
    """The routable targets of one model."""

    _KEEP = 0.98  # the share of the pool's pace that is kept after each round of prefills
    _MEMORY = 8  # a target's pace covers about the time of this many typical prompts
    _PRIOR = 2  # typical prompts at the mean speed are added to it, to outweigh a few samples
    _NOISE = 1.25  # speeds within this factor of the mean count as equal, so that ties stay ties

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.base = self
        """For an adapter or a second name, the model's own pool, which does the learning."""
        self.computers: list[Target] = []
        """The targets that can start a request: prefills that have a decode, and `wholes`."""
        self.vacant: Target | None = None
        """The last of those that the scheduler found to have room."""
        self.has_stalled = False
        """Whether any decode may have stalled bookings."""
        self.is_uneven = False
        """Whether its workers' limits differ."""
        self.least_limit = math.inf
        self.no_tools_until = -math.inf
        self.prefills: list[Target] = []
        self.decodes: list[Target] = []
        self.wholes: list[Target] = []
        """Workers of the role "both"."""
        self.poolers: list[Target] = []
        """Workers that only embed or rerank."""
        self.longest_context: int | None = 0
        self.partners: dict[object, list[Target]] = {}
        self.takes_batches = True
        """False if batches must be split, since a hand-off or a resume is for one sample."""
        self.pace, self.rate, self.timing = Pace(), 0.0, Timing()

    @property
    def can_estimate(self) -> bool:
        """Whether its rate is known well enough to give a prompt's time."""
        return bool(self.rate) and self.timing.typical >= _FEWEST_TOKENS_TO_ESTIMATE

    def clear(self) -> None:
        self.prefills, self.decodes, self.wholes, self.partners = [], [], [], {}
        self.poolers, self.longest_context = [], 0
        self.takes_batches = True

    def add(self, target: Target) -> None:
        if not target.worker.generates:
            self.poolers.append(target)
            return
        own, longest = target.worker.max_model_len, self.longest_context
        self.longest_context = max(own, longest) if own and longest is not None else None
        roles = {"prefill": self.prefills, "decode": self.decodes, "both": self.wholes}
        roles[target.worker.role].append(target)
        self.takes_batches &= (
            target.worker.role == "both" and not target.worker.capabilities.resumes_from_ids
        )

    def complete(self, pools: dict[str, "Pool"]) -> None:
        """Call this once every target has been added."""
        everyone = self.prefills + self.decodes + self.wholes
        models = {target.worker.model for target in everyone}
        self.base = pools[models.pop()] if len(models) == 1 else self
        self.computers = [t for t in self.prefills if self.partners_of(t.worker)] + self.wholes
        limits = [target.limit for target in everyone]
        self.least_limit = min(limits, default=math.inf)
        self.is_uneven = bool(limits) and self.least_limit < NEARLY * max(limits)
        self.vacant = None

    def partners_of(self, prefill: Worker) -> list[Target]:
        """The decodes that can take KV from this prefill."""
        key = prefill.pairing_key
        if (partners := self.partners.get(key)) is None:
            partners = self.partners[key] = []
            for target in self.decodes:
                if prefill.pairs_with(target.worker):
                    partners.append(target)
        return partners

    def finished(self, target: Target, booking: Booking, now: float) -> None:
        """Learn from a prompt in the target's line that has been computed."""
        timing, seconds = self.timing, now - booking.sent_at
        target.leave_line(booking)
        may_be_mixed = target.estimates or booking.sent_at < target.estimated_until
        if may_be_mixed and self._ended_among_estimates(target, booking, now):
            return
        first = next(iter(target.line), None)
        if seconds > 0 and not target.is_slow:
            has_company = first and first.sent_at < now - seconds / 4
            was_alone = booking.lane == 1 and not has_company
            # Earlier prompts were there until the last one ended, or still are if it overtook one.
            ahead_until = now if first and first.id < booking.id else target.busy_since
            ahead_s = ahead_until - booking.sent_at
            shows_lanes = ahead_s > _NOTICEABLE_WAIT * timing.own_s(booking.work)
            timing.add(booking.work, seconds, booking.lane if shows_lanes else 0, was_alone)
        self.learn(target, booking.work, min(seconds, now - target.busy_since))
        timing.ended_at = target.busy_since = now
        # A prompt that has been overtaken and is long overdue waits for something else.
        while first and first.id < booking.id and not first.estimated_s:
            usual_s = timing.fixed_s + first.work / (self.rate * target.speed or math.inf)
            if now - first.sent_at < 3 * usual_s:
                break
            target.leave_line(first)
            first = next(iter(target.line), None)

    def _ended_among_estimates(self, target: Target, booking: Booking, now: float) -> bool:
        """Whether unseen work is part of the prompt's time. If so, only the line is corrected."""
        first, seconds = next(iter(target.line), None), now - booking.sent_at
        while first and first.estimated_s and first.id < booking.id:
            target.busy_since += first.estimated_s
            target.take_as_computed(first, now)
            first = next(iter(target.line), None)
        has_company = first and target.estimates and first.sent_at < now - seconds / 4
        if not has_company and booking.sent_at >= target.estimated_until:
            return False
        if seconds > 2 * self.timing.own_s(booking.work):  # it waited, so the worker was not idle
            target.estimated_since = now
        if has_company:  # the rest of its batch would seem to have taken no time
            target.estimated_until = now
        # The next prompts may have been computed in the same batch.
        began = target.busy_since + booking.work * self.timing.per_token_s
        began = min(now, max(began, now - LARGEST_GROUP / self.rate))
        self.timing.ended_at, target.busy_since = now, began if has_company else now
        return True

    def learn(self, target: Target, tokens: int, seconds: float) -> None:
        """Record the time that a target took for so many tokens, since its previous end."""
        peers = self.wholes if target.worker.role == "both" else self.prefills
        if not peers or seconds < 0 or not (seconds or self.rate):
            return
        timing = self.timing
        if target.prefill_lag == 1 or not self.rate:
            keep = 1 - (1 - self._KEEP) / len(peers)
            self.pace.add(tokens, seconds, keep)
            self.rate = self.pace.tokens / self.pace.seconds
            timing.longest_s = max(seconds, timing.longest_s * keep)
        self._learn_speed(target, tokens, seconds)

    def _learn_speed(self, target: Target, tokens: int, seconds: float) -> None:
        rate, own_s = self.rate, self.timing.own_s(tokens)
        # The rate counts on full batches, and a worker is not slow for having had only one prompt.
        usual_s = max(tokens / rate, min(max(own_s, _JITTER_S), seconds))
        # The rest of this prompt's batch has been computed too, and will be reported next.
        rest_s = max(0.0, min(min(target.in_line, LARGEST_GROUP) / rate, seconds - usual_s))
        was_late, target.was_late = target.was_late, seconds > 2 * (usual_s + rest_s)
        if target.was_late and not was_late:  # once may be a prefix that the cache had lost
            seconds = 2 * (usual_s + rest_s)
        typical_s = (self.timing.typical or tokens) / rate
        pace, prior = target.pace, self._PRIOR * typical_s / target.prefill_lag
        pace.add(usual_s * rate, seconds, math.exp(-seconds / (self._MEMORY * typical_s)))
        target.prefill_samples += 1
        speed = (pace.tokens / rate + rest_s + prior) / (pace.seconds + prior)
        target.speed = 1.0 if 1 / self._NOISE < speed < self._NOISE else speed
