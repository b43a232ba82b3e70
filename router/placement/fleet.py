"""The workers as seats and pools, with the breakers of workers and links."""

from collections.abc import Collection

from bootstrap.records import Worker
from pdcore.errors import Incident
from router.placement.breaker import Breaker, BreakerRules
from router.placement.prefixes import PrefixIndex
from router.placement.targets import Link, Others, Pace, Pool, Target

UNKNOWN_CACHE_TOKENS = 1_500_000
"""The cache assumed of a worker that does not report its size."""
MOST_MARKS, MOST_MARKS_EACH = 400_000, 16_384
"""Bounds on the prefix indexes. A mark takes about 90 bytes."""
_MOST_DP_RANKS = 256
_MOST_NAMED = 4


def _standing(worker: Worker) -> tuple[object, ...]:
    """All that decides which pool a worker is in, and with whom it pairs."""
    return worker.routable, worker.model, worker.dialect, worker.kv_format


class Fleet:
    def __init__(self, rules: BreakerRules) -> None:
        self.seats: dict[str, list[Target]] = {}
        """By worker id."""
        self.links: dict[Link, Breaker] = {}
        """Only links that have failed are listed."""
        self.marks_each = MOST_MARKS_EACH
        self._rules = rules
        self._pools: dict[str, Pool] = {}
        self._stale = False

    @property
    def pools(self) -> dict[str, Pool]:
        """By model. A model whose workers are all down has an empty pool."""
        if self._stale:
            self._regroup()
        return self._pools

    def _regroup(self) -> None:
        old, self._pools, self._stale = self._pools, {}, False
        count = sum(map(len, self.seats.values()))
        self.marks_each = min(MOST_MARKS_EACH, MOST_MARKS // max(1, count))
        for pool in old.values():
            pool.clear()
        for _, seats in sorted(self.seats.items()):
            worker = seats[0].worker
            if worker.model and worker.model not in self._pools:
                self._pools[worker.model] = old.get(worker.model) or Pool()
            if worker.model and worker.routable:
                for seat in seats:
                    self._pools[worker.model].add(seat)

    def update(self, worker: Worker, now: float) -> None:
        """Take in a worker's latest record."""
        ranks = min(max(1, worker.dp_size), _MOST_DP_RANKS) if worker.role == "prefill" else 1
        seats = self.seats.get(worker.id, [])
        old = seats[0].worker if seats else None
        if old is None or len(seats) != ranks or old.role != worker.role:
            breaker = Breaker(self._rules)
            seats = [Target(worker, rank, breaker, PrefixIndex(0)) for rank in range(ranks)]
            self.seats[worker.id], self._stale, old = seats, True, None
        else:
            self._stale |= _standing(old) != _standing(worker)
            if old.boot_id != worker.boot_id or (old.state == "dead" and worker.routable):
                self._restarted(worker.id)
            elif old.cache_epoch != worker.cache_epoch:
                self.forget_cache(worker.id)
        for seat in seats:
            seat.worker = worker
            seat.cache.capacity = worker.load.total_tokens // ranks or UNKNOWN_CACHE_TOKENS
            if old is None or old.load != worker.load:
                seat.others = _others(seat, ranks)
        self._note_links(old, worker, now)

    def remove(self, worker_id: str) -> None:
        self._stale |= self.seats.pop(worker_id, None) is not None
        self._forget_links(worker_id)

    def forget_cache(self, worker_id: str) -> None:
        for seat in self.seats.get(worker_id, ()):
            seat.cache.clear()

    def link_breaker(self, link: Link) -> Breaker:
        """A link to a worker that has left gets a breaker that is not kept."""
        breaker = self.links.get(link) or Breaker(self._rules)
        if link[0] in self.seats and link[1] in self.seats:
            self.links[link] = breaker
        return breaker

    def cut_off(self, prefill_id: str, avoid: Collection[str | Link], now: float) -> set[str]:
        """The decodes whose link to this prefill is to be avoided, or has an open breaker."""
        links = [link for link, breaker in self.links.items() if breaker.is_open(now)]
        links += [link for link in avoid if isinstance(link, tuple)]
        return {decode for prefill, decode in links if prefill == prefill_id}

    def trouble(self, model: str, now: float) -> tuple[str, Incident | None]:
        """In words, why a model cannot be served; and the earliest incident behind that."""
        seats = [s[0] for s in self.seats.values() if s[0].worker.model in (model, "")]
        seats = [seat for seat in seats if seat.worker.state != "follower"]
        out = [seat for seat in seats if not seat.worker.routable or seat.breaker.is_open(now)]
        incidents = [seat.worker.incident for seat in out if seat.worker.incident]
        roles = {seat.worker.role for seat in seats}
        notes = [_why_out(seat) for seat in out[:_MOST_NAMED]]
        if "both" not in roles:
            notes += [
                f"no {r} worker is registered" for r in ("prefill", "decode") if r not in roles
            ]
        unpaired = "no prefill can hand off to any decode: their links are broken, or they differ"
        unpaired += " in dialect or KV format (see /workers)"
        return "; ".join(notes) or unpaired, min(incidents, key=lambda i: i.at, default=None)

    def _restarted(self, worker_id: str) -> None:
        self._forget_links(worker_id)
        for seat in self.seats[worker_id]:
            seat.cache.clear()
            seat.breaker.reset()
            seat.restarts += 1
            seat.pace, seat.speed = Pace(), 1.0

    def _forget_links(self, worker_id: str) -> None:
        self.links = {link: b for link, b in self.links.items() if worker_id not in link}

    def _note_links(self, old: Worker | None, decode: Worker, now: float) -> None:
        """A link reported broken is left alone for a while, then tried: use rebuilds it."""
        if old and old.links == decode.links:
            return
        for status in set(decode.links).difference(old.links if old else ()):
            if status.state == "broken":
                self.link_breaker((status.peer_id, decode.id)).trip(now)
            elif status.state == "up":
                self.links.pop((status.peer_id, decode.id), None)


def _why_out(seat: Target) -> str:
    worker = seat.worker
    if worker.routable:
        return f"{worker.role} {worker.url} failed too often, and its breaker is open"
    return f"{worker.role} {worker.url} is {worker.state}" + (
        worker.reason and f" ({worker.reason})"
    )


def _others(seat: Target, ranks: int) -> Others:
    load = seat.worker.load
    return Others(
        max(0, (load.running + load.waiting) // ranks - len(seat.bookings)),
        max(0, load.waiting_tokens // ranks - sum(booking.tokens for booking in seat.bookings)),
        max(0, load.used_tokens // ranks - seat.held),
    )
