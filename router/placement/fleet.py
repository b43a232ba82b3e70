"""The workers as targets and pools, with the breakers of workers and links."""

from collections.abc import Collection

from bootstrap.records import Worker
from pdcore.errors import Incident
from router.placement.breaker import Breaker, BreakerRules
from router.placement.prefixes import PrefixIndex
from router.placement.requests import Link, Placement
from router.placement.targets import Others, Pace, Pool, Target

UNKNOWN_CACHE_TOKENS = 1_500_000
"""The cache assumed of a worker that does not report its size."""
MOST_HASHES, MOST_HASHES_EACH = 400_000, 16_384
"""Bounds on the prefix indexes. A hash takes about 90 bytes."""
_MOST_DP_RANKS = 256
_MOST_NAMED = 4


def _standing(worker: Worker) -> tuple[object, ...]:
    """All that decides which pool a worker is in, and with whom it pairs."""
    return worker.routable, worker.model, worker.dialect, worker.kv_format


class Fleet:
    """This router's view of the workers. The registry's changes come in through `update`."""

    def __init__(self, rules: BreakerRules) -> None:
        self.targets: dict[str, list[Target]] = {}
        """By worker id."""
        self.links: dict[Link, Breaker] = {}
        """Only links that have failed are listed."""
        self.hashes_each = MOST_HASHES_EACH
        self._rules = rules
        self._pools: dict[str, Pool] = {}
        self._stale = False

    @property
    def pools(self) -> dict[str, Pool]:
        """By model. A model whose workers are all down has an empty pool."""
        if self._stale:
            self._regroup()
        return self._pools

    def worker(self, worker_id: str) -> Worker | None:
        """The latest record of a worker, or None if it has been removed."""
        targets = self.targets.get(worker_id)
        return targets[0].worker if targets else None

    def workers_of(self, placement: Placement) -> tuple[Worker, Worker]:
        """The prefill and the decode of a new placement. With no hand-off they are the same."""
        decode = self.targets[placement.decode_id][0].worker
        prefill_id = placement.prefill_id
        return self.targets[prefill_id][0].worker if prefill_id else decode, decode

    def spare_decode(self, prefill: Worker, other_than: str) -> str | None:
        """The id of another decode that pairs with this prefill."""
        pool = self.pools.get(prefill.model)
        ids = (target.worker.id for target in (pool.partners_of(prefill) if pool else ()))
        return next((each for each in ids if each != other_than), None)

    def restarts(self, worker_id: str) -> int:
        """How often this router has seen a worker restart."""
        targets = self.targets.get(worker_id)
        return targets[0].restarts if targets else 0

    def is_avoided(self, what: str | Link, now: float) -> bool:
        """Whether new requests are kept away from this worker or link."""
        if isinstance(what, tuple):
            return what in self.links and self.links[what].is_open(now)
        targets = self.targets.get(what)
        return not (targets and targets[0].worker.routable) or targets[0].breaker.is_open(now)

    def _regroup(self) -> None:
        old, self._pools, self._stale = self._pools, {}, False
        count = sum(map(len, self.targets.values()))
        self.hashes_each = min(MOST_HASHES_EACH, MOST_HASHES // max(1, count))
        for pool in old.values():
            pool.clear()
        for _, targets in sorted(self.targets.items()):
            worker = targets[0].worker
            if worker.model and worker.model not in self._pools:
                self._pools[worker.model] = old.get(worker.model) or Pool()
            if worker.model and worker.routable:
                for target in targets:
                    self._pools[worker.model].add(target)

    def update(self, worker: Worker, now: float) -> None:
        """Take in a worker's latest record."""
        ranks = min(max(1, worker.dp_size), _MOST_DP_RANKS) if worker.role == "prefill" else 1
        targets = self.targets.get(worker.id, [])
        old = targets[0].worker if targets else None
        if old is None or len(targets) != ranks or old.role != worker.role:
            breaker = Breaker(self._rules)
            targets = [Target(worker, rank, breaker, PrefixIndex(0)) for rank in range(ranks)]
            self.targets[worker.id], self._stale, old = targets, True, None
        else:
            self._stale |= _standing(old) != _standing(worker)
            if old.boot_id != worker.boot_id or (old.state == "dead" and worker.routable):
                self._restarted(worker.id)
            elif old.cache_epoch != worker.cache_epoch:
                self.forget_cache(worker.id)
        for target in targets:
            target.worker = worker
            target.cache.capacity = worker.load.total_tokens // ranks or UNKNOWN_CACHE_TOKENS
            if old is None or old.load != worker.load:
                target.others = _others(target, ranks)
        self._note_links(old, worker, now)

    def remove(self, worker_id: str) -> None:
        self._stale |= self.targets.pop(worker_id, None) is not None
        self._forget_links(worker_id)

    def forget_cache(self, worker_id: str) -> None:
        for target in self.targets.get(worker_id, ()):
            target.cache.clear()

    def link_breaker(self, link: Link) -> Breaker:
        """A link to a worker that has left gets a breaker that is not kept."""
        breaker = self.links.get(link) or Breaker(self._rules)
        if link[0] in self.targets and link[1] in self.targets:
            self.links[link] = breaker
        return breaker

    def cut_off(self, prefill_id: str, avoid: Collection[str | Link], now: float) -> set[str]:
        """The decodes whose link to this prefill is to be avoided, or has an open breaker."""
        links = [link for link, breaker in self.links.items() if breaker.is_open(now)]
        links += [link for link in avoid if isinstance(link, tuple)]
        return {decode for prefill, decode in links if prefill == prefill_id}

    def trouble(self, model: str, now: float) -> tuple[str, Incident | None]:
        """Why a model cannot be served, in words, and the earliest incident behind that."""
        targets = [s[0] for s in self.targets.values() if s[0].worker.model in (model, "")]
        targets = [target for target in targets if target.worker.state != "follower"]
        out = [
            target
            for target in targets
            if not target.worker.routable or target.breaker.is_open(now)
        ]
        incidents = [target.worker.incident for target in out if target.worker.incident]
        roles = {target.worker.role for target in targets}
        notes = [_why_out(target) for target in out[:_MOST_NAMED]]
        if "both" not in roles:
            notes += [
                f"no {r} worker is registered" for r in ("prefill", "decode") if r not in roles
            ]
        unpaired = "no prefill can hand off to any decode: their links are broken, or they differ"
        unpaired += " in dialect or KV format (see /workers)"
        return "; ".join(notes) or unpaired, min(incidents, key=lambda i: i.at, default=None)

    def _restarted(self, worker_id: str) -> None:
        self._forget_links(worker_id)
        for target in self.targets[worker_id]:
            target.cache.clear()
            target.breaker.reset()
            target.restarts += 1
            target.pace, target.speed = Pace(), 1.0

    def _forget_links(self, worker_id: str) -> None:
        self.links = {link: b for link, b in self.links.items() if worker_id not in link}

    def _note_links(self, old: Worker | None, decode: Worker, now: float) -> None:
        """A broken link is avoided for a while and then tried, since only use rebuilds it."""
        if old and old.links == decode.links:
            return
        for status in set(decode.links).difference(old.links if old else ()):
            if status.state == "broken":
                self.link_breaker((status.peer_id, decode.id)).trip(now)
            elif status.state == "up":
                self.links.pop((status.peer_id, decode.id), None)


def _why_out(target: Target) -> str:
    worker = target.worker
    if worker.routable:
        return f"{worker.role} {worker.url} failed too often, and its breaker is open"
    return f"{worker.role} {worker.url} is {worker.state}" + (
        worker.reason and f" ({worker.reason})"
    )


def _others(target: Target, ranks: int) -> Others:
    load = target.worker.load
    return Others(
        max(0, (load.running + load.waiting) // ranks - len(target.bookings)),
        max(0, load.waiting_tokens // ranks - sum(booking.tokens for booking in target.bookings)),
        max(0, load.used_tokens // ranks - target.held),
    )
