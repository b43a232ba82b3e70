"""What the router knows about each place where a leg can run."""

from dataclasses import dataclass, field
from zlib import crc32

from bootstrap.records import Dialect, Worker
from pdcore.errors import Owner
from router.placement.breaker import Breaker
from router.placement.prefixes import PrefixIndex, Prompt

Link = tuple[str, str]
"""The ids of a prefill and a decode."""


@dataclass(slots=True)
class PlacementRequest:
    """All that placement is told about a request."""

    model: str
    prompt: Prompt
    routing_key: str = ""
    begun_by: Worker | None = None
    """The decode whose stream it continues, which only one of its dialect and weights can."""
    avoid: frozenset[str | Link] = frozenset()
    """Worker ids and links."""
    request_id: str = ""
    pairs: bool = True
    """False for what is not to be handed off, such as a batch that was left whole."""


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
    """A worker; or one data-parallel rank of a prefill, which has its own queue and cache."""

    worker: Worker
    dp_rank: int
    breaker: Breaker
    cache: PrefixIndex
    salt: int = 0
    bookings: dict["Booking", None] = field(default_factory=dict)
    """In order of arrival. A prefill's are those that it has yet to compute."""
    queued: int = 0
    """The uncached tokens still to be computed here."""
    busy_since: float = 0.0
    """When the first of those began to be computed."""
    held: int = 0
    """The prompt tokens of the requests being decoded here."""
    others: Others = field(default_factory=Others)
    pace: Pace = field(default_factory=Pace)
    speed: float = 1.0
    """As a multiple of the mean among its model's workers."""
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


@dataclass(slots=True, eq=False)
class Booking:
    """One attempt's claim on its workers. With no prefill, the decode does both phases."""

    prefill: Target | None
    decode: Target
    tokens: int
    work: int
    """The uncached tokens that are still booked as queued."""
    pool: "Pool"
    fallback: bool = False
    """Whether the decode prefills only because no prefill could."""

    @property
    def link(self) -> Link | None:
        return (self.prefill.worker.id, self.decode.worker.id) if self.prefill else None

    def seat_of(self, owner: Owner) -> Target | None:
        return {"prefill": self.prefill, "decode": self.decode}.get(owner)


class Pool:
    """The routable seats of one model."""

    _KEEP = 0.98  # of what a seat has shown, after each round of the pool's prefills
    _PRIOR = 0.15  # the share of the pool's pace in a seat's, which outweighs a few samples
    _NOISE = 1.25  # speeds within this factor of the mean count as equal, so that ties stay ties

    def __init__(self) -> None:
        self.prefills: list[Target] = []
        self.decodes: list[Target] = []
        self.wholes: list[Target] = []
        """Workers of the role "both"."""
        self.partners: dict[tuple[Dialect | None, str], list[Target]] = {}
        self.takes_batches = True
        """A hand-off and a native resume are each for one sample."""
        self.pace, self.rate, self._samples = Pace(), 0.0, 0

    def clear(self) -> None:
        self.prefills, self.decodes, self.wholes, self.partners = [], [], [], {}
        self.takes_batches = True

    def add(self, seat: Target) -> None:
        roles = {"prefill": self.prefills, "decode": self.decodes, "both": self.wholes}
        roles[seat.worker.role].append(seat)
        self.takes_batches &= seat.worker.role == "both" and seat.worker.dialect != "native"

    def partners_of(self, prefill: Worker) -> list[Target]:
        """The decodes that can take KV from this prefill."""
        key = prefill.dialect, prefill.kv_format
        if (partners := self.partners.get(key)) is None:
            partners = self.partners[key] = []
            for seat in self.decodes:
                if prefill.pairs_with(seat.worker):
                    partners.append(seat)
        return partners

    def learn(self, seat: Target, tokens: int, seconds: float) -> None:
        """Note a finished prefill. Every seat's record fades in turn, used or not: one that
        looked slow once is tried again."""
        peers = self.wholes if seat.worker.role == "both" else self.prefills
        if not peers or seconds <= 0:
            return
        self.pace.add(tokens, seconds, 1 - (1 - self._KEEP) / len(peers))
        self.rate = self.pace.tokens / self.pace.seconds
        seat.pace.add(tokens, seconds)
        self._samples += 1
        due = peers[self._samples % len(peers)]
        due.pace.add(0, 0, self._KEEP)
        prior = self._PRIOR * self.pace.seconds / len(peers)
        speed = (due.pace.tokens / self.rate + prior) / (due.pace.seconds + prior)
        due.speed = 1.0 if 1 / self._NOISE < speed < self._NOISE else speed
