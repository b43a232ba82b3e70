"""The workers as targets and pools, with the breakers of workers and links."""

import math
from collections.abc import Collection, Sequence

from bootstrap.records import Worker
from bootstrap.state.serving import Exclusions, ModelStatus, model_status
from pdcore.errors import ApiError, Incident
from router.placement.breaker import Breaker, BreakerRules
from router.placement.prefixes import PrefixIndex
from router.placement.requests import Link, Placement
from router.placement.slowness import describe
from router.placement.targets import Others, Pool, Target

UNKNOWN_CACHE_TOKENS = 1_500_000
"""The cache assumed of a worker that does not report its size."""
MOST_HASHES, MOST_HASHES_EACH = 400_000, 16_384
"""Bounds on the prefix indexes. A hash takes about 90 bytes."""
_MOST_DP_RANKS = 256


def _standing(worker: Worker) -> tuple[object, ...]:
    """All that decides which pool a worker is in, with whom it pairs, and what fits it."""
    limits = worker.max_model_len, worker.load.total_tokens
    return worker.routable, worker.names, worker.pairing_key, worker.generates, limits


class Fleet:
    """This router's view of the workers. The registry's changes come in through `update`."""

    def __init__(self, rules: BreakerRules) -> None:
        self.targets: dict[str, list[Target]] = {}
        """By worker id."""
        self.links: dict[Link, Breaker] = {}
        """Only links that have failed are listed."""
        self.hashes_each = MOST_HASHES_EACH
        self.unreachable: set[str] = set()
        """The ids of workers that this router cannot connect to."""
        self._rules = rules
        self._base_models: list[str] = []
        self._pools: dict[str, Pool] = {}
        self._stale = False

    @property
    def pools(self) -> dict[str, Pool]:
        """By every name that workers list. A name whose workers are all down has an empty pool."""
        if self._stale:
            self._regroup()
        return self._pools

    @property
    def base_models(self) -> list[str]:
        """The models that generate, without their adapters and second names."""
        if self._stale:
            self._regroup()
        return self._base_models

    def worker(self, worker_id: str) -> Worker | None:
        """The latest record of a worker, or None if it has been removed."""
        targets = self.targets.get(worker_id)
        return targets[0].worker if targets else None

    def workers_of(self, placement: Placement) -> tuple[Worker, Worker]:
        """The prefill and the decode of a new placement. With no hand-off they are the same."""
        decode = self.targets[placement.decode_id][0].worker
        prefill_id = placement.prefill_id
        return self.targets[prefill_id][0].worker if prefill_id else decode, decode

    def can_run(self, placement: Placement) -> bool:
        """Whether its workers are still routable."""
        workers = map(self.worker, placement.link or [placement.decode_id])
        return all(worker and worker.routable for worker in workers)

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
            for name in worker.names:
                if name not in self._pools:
                    self._pools[name] = old.get(name) or Pool(name)
                for target in targets if worker.routable else ():
                    self._pools[name].add(target)
        for pool in self._pools.values():
            pool.complete(self._pools)
        workers = [
            targets[0].worker for targets in self.targets.values() if targets[0].worker.model
        ]
        generating = [worker for worker in workers if worker.generates]
        self._base_models = sorted({worker.model for worker in generating or workers})

    def update(self, worker: Worker, now: float) -> None:
        """Take in a worker's latest record."""
        ranks = min(max(1, worker.dp_size), _MOST_DP_RANKS) if worker.role == "prefill" else 1
        targets = self.targets.get(worker.id, [])
        old = targets[0].worker if targets else None
        if old is None or len(targets) != ranks or old.role != worker.role:
            self._forget_links(worker.id)
            self.unreachable.discard(worker.id)
            targets = self._new_targets(worker, ranks, targets)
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
            limits = worker.max_model_len, worker.load.total_tokens // ranks
            target.limit = min((limit for limit in limits if limit > 0), default=math.inf)
            if old is None or old.load != worker.load:
                target.others = _others(target, ranks)
                if worker.role == "both" and not worker.load.waiting:  # so all of ours have begun
                    target.stalled.clear()
        self._note_links(old, worker, now)

    def _new_targets(self, worker: Worker, ranks: int, before: list[Target]) -> list[Target]:
        """Open bookings stay on the targets that they were made on, and end there."""
        breaker = Breaker(self._rules)
        targets = [Target(worker, rank, breaker, PrefixIndex(0)) for rank in range(ranks)]
        if before:
            old = before[0].worker
            is_same_start = old.boot_id == worker.boot_id and old.state != "dead"
            for target in targets:
                target.restarts = before[0].restarts + (not is_same_start)
            # A native worker keeps its cache when its role changes. Other engines flush theirs.
            is_kept = worker.capabilities.sends_heartbeats and old.cache_epoch == worker.cache_epoch
            if is_same_start and is_kept and len(before) == ranks == 1:
                targets[0].cache = before[0].cache
        return targets

    def remove(self, worker_id: str) -> None:
        self._stale |= self.targets.pop(worker_id, None) is not None
        self._forget_links(worker_id)
        self.unreachable.discard(worker_id)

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

    def set_reachable(self, worker_id: str, is_reachable: bool, now: float = -math.inf) -> bool:
        """Record whether the router's own path to a worker works. Returns whether that is news.

        A worker returns on trial, since a path that connects may still lose large packets.
        """
        targets = self.targets.get(worker_id)
        if not targets or is_reachable == (worker_id not in self.unreachable):
            return False
        if is_reachable:
            self.unreachable.remove(worker_id)
            targets[0].breaker.trip(now)
        else:
            self.unreachable.add(worker_id)
            targets[0].breaker.hold_open()
        return True

    def has_better_peer(self, worker_id: str) -> bool:
        """Whether a worker of its model and role has succeeded since it last served or failed."""
        if not (targets := self.targets.get(worker_id)):
            return False
        own, breaker = targets[0].worker, targets[0].breaker
        last_heard = max(breaker.succeeded_at, breaker.suspected_at)
        return any(
            (peer.worker.model, peer.worker.role) == (own.model, own.role)
            and peer.breaker.succeeded_at > last_heard
            for peer, *_ in self.targets.values()
        )

    def longest_context(self, model: str) -> int | None:
        """None if any of the model's workers does not say."""
        pool = self.pools.get(model)
        return pool.longest_context if pool else None

    def exclusions(self) -> Exclusions:
        """What status reports. An unreachable worker is listed, although it is a last resort.

        One with an open breaker is a last resort too, but is not listed: it is soon tried again.
        """
        slow = {
            worker_id: describe(targets)
            for worker_id, targets in self.targets.items()
            if targets[0].worker.routable and any(target.is_slow for target in targets)
        }
        return Exclusions(workers=self.unreachable, slow=slow)

    def status(self, model: str, lost: Sequence[Worker] = ()) -> ModelStatus:
        """`lost` are crashed workers that the registry no longer lists."""
        return model_status(model, [*self._workers_for(model), *lost], Exclusions(self.unreachable))

    def trouble(self, model: str, now: float) -> tuple[str, Incident | None]:
        """Why a model cannot be served, in words, and the earliest incident behind that."""
        return self._trouble(model, ())

    def unserved(self, model: str, lost: Sequence[Worker] = ()) -> ApiError:
        """The error for a request that no worker can take."""
        why, incident = self._trouble(model, lost)
        message = f"no worker can serve {model or 'requests'}: {why}"
        return ApiError(503, "no_worker_available", message, owner="router", incident=incident)

    def _trouble(self, model: str, lost: Sequence[Worker]) -> tuple[str, Incident | None]:
        workers = [*self._workers_for(model), *(w for w in lost if model in ("", *w.names))]
        incidents = [w.incident for w in workers if w.incident and not w.routable]
        # A worker that has never answered has no model yet, and may be the one that is missing.
        named = [
            w if w.model and model else w.model_copy(update={"model": model or "?"})
            for w in workers
        ]
        status = model_status(model or "?", named, self.exclusions())
        why = status.note or "none of its workers can take this request"
        return why, min(incidents, key=lambda incident: incident.at, default=None)

    def _workers_for(self, model: str) -> list[Worker]:
        workers = (targets[0].worker for targets in self.targets.values())
        return [worker for worker in workers if model in worker.names or not worker.model]

    def _restarted(self, worker_id: str) -> None:
        self._forget_links(worker_id)
        self.unreachable.discard(worker_id)
        for target in self.targets[worker_id]:
            target.cache.clear()
            target.breaker.reset()
            target.restarts += 1
            target.forget_speed()
            target.no_tools_until = -math.inf

    def _forget_links(self, worker_id: str) -> None:
        self.links = {link: b for link, b in self.links.items() if worker_id not in link}

    def _note_links(self, old: Worker | None, decode: Worker, now: float) -> None:
        """A broken link is avoided for a while and then tried, since only use rebuilds it."""
        if old and old.links == decode.links:
            return
        before = {link.standing for link in old.links} if old else set()
        for status in decode.links:
            if status.standing in before:
                continue
            if status.state == "broken":
                self.link_breaker((status.peer_id, decode.id)).trip(now)
            elif status.state == "up":
                self.links.pop((status.peer_id, decode.id), None)


def _others(target: Target, ranks: int) -> Others:
    load = target.worker.load
    return Others(
        max(0, (load.running + load.waiting) // ranks - len(target.bookings)),
        max(0, load.waiting_tokens // ranks - sum(booking.tokens for booking in target.bookings)),
        max(0, load.used_tokens // ranks - target.held),
    )
