"""What the router knows about each place where a leg can run."""

import itertools
from dataclasses import dataclass, field
from zlib import crc32

from bootstrap.records import Worker
from pdcore.errors import Owner
from router.placement.breaker import Breaker
from router.placement.prefixes import PrefixIndex
from router.placement.requests import Placement

_booking_ids = itertools.count(1)


@dataclass(slots=True)
class Pace:
    """Recent prefill work and the time that it took."""

    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float, keep: float = 1.0) -> None:
        self.tokens = self.tokens * keep + tokens
        self.seconds = self.seconds * keep + seconds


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

    def __post_init__(self) -> None:
        self.salt = crc32(f"{self.worker.id}@{self.dp_rank}".encode())

    def __str__(self) -> str:
        return self.worker.url + (f"#{self.dp_rank}" if self.dp_rank else "")

    @property
    def load(self) -> int:
        return len(self.bookings) + self.others.requests

    def backlog(self, now: float, mean_rate: float) -> float:
        """The tokens ahead of a new prompt, less what the first in line has probably done."""
        if not self.queued:
            return self.others.queued
        done = (now - self.busy_since) * mean_rate * self.speed
        most = 0.9 * next(iter(self.bookings)).work
        return self.others.queued + self.queued - (done if done < most else most)


class Booking(Placement):
    """The placer's own record of a placement, with the load that it adds to its targets."""

    __slots__ = ("decode", "pool", "prefill", "tokens", "work")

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
        self.prefill, self.decode, self.tokens, self.pool = prefill, decode, tokens, pool
        self.work = work
        """The uncached tokens that are still booked as queued."""

    def target_of(self, owner: Owner) -> Target | None:
        return {"prefill": self.prefill, "decode": self.decode}.get(owner)


class Pool:
    """The routable targets of one model."""

    _KEEP = 0.98  # the share of a target's pace that is kept after each round of prefills
    _PRIOR = 0.15  # the share of the pool's pace in a target's, which outweighs a few samples
    _NOISE = 1.25  # speeds within this factor of the mean count as equal, so that ties stay ties

    def __init__(self) -> None:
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
        self.pace, self.rate, self._samples = Pace(), 0.0, 0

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

    def partners_of(self, prefill: Worker) -> list[Target]:
        """The decodes that can take KV from this prefill."""
        key = prefill.pairing_key
        if (partners := self.partners.get(key)) is None:
            partners = self.partners[key] = []
            for target in self.decodes:
                if prefill.pairs_with(target.worker):
                    partners.append(target)
        return partners

    def learn(self, target: Target, tokens: int, seconds: float) -> None:
        """Record a finished prefill.

        Every target's record fades in turn, even if it is unused. That way, a target that once
        looked slow is tried again.
        """
        peers = self.wholes if target.worker.role == "both" else self.prefills
        if not peers or seconds <= 0:
            return
        self.pace.add(tokens, seconds, 1 - (1 - self._KEEP) / len(peers))
        self.rate = self.pace.tokens / self.pace.seconds
        target.pace.add(tokens, seconds)
        self._samples += 1
        due = peers[self._samples % len(peers)]
        due.pace.add(0, 0, self._KEEP)
        prior = self._PRIOR * self.pace.seconds / len(peers)
        speed = (due.pace.tokens / self.rate + prior) / (due.pace.seconds + prior)
        due.speed = 1.0 if 1 / self._NOISE < speed < self._NOISE else speed
