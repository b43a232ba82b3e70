"""Placement filters the workers, scores those that are left, picks one and books it."""

import logging
import math
from collections.abc import Container
from dataclasses import replace
from functools import partial

from bootstrap.records import Worker
from router.failures import Failure
from router.placement import slowness
from router.placement.fit import may_not_fit, unfit
from router.placement.fleet import Fleet
from router.placement.own_policy import OwnPolicy
from router.placement.policies import (
    LOAD_SLACK,
    STICKY,
    Choice,
    Policy,
    decode_pressure,
    least_work,
    load_bound,
    needs_load_bound,
    rendezvous,
)
from router.placement.prefixes import Prompt
from router.placement.requests import Placement, PlacementRequest
from router.placement.targets import Booking, Pool, Target

log = logging.getLogger(__name__)

MANY_PREFILLS, MANY_DECODES = 64, 16
SAMPLE = 8
"""In a large fleet, only this many targets are scored, along with the one that holds the prompt's
prefix. A choice then costs the same however large the fleet is."""
MOST_HOLDERS = 50_000
_AFTER_ALL_BREAKERS = float("inf")


class Placer:
    def __init__(
        self, fleet: Fleet, prefill_policy: Policy, decode_policy: Policy, min_handoff: int = 0
    ) -> None:
        self.fleet = fleet
        self._prefill_policy, self._decode_policy = prefill_policy, decode_policy
        self._min_handoff = min_handoff
        both = prefill_policy, decode_policy
        self.own_policies = [policy for policy in both if isinstance(policy, OwnPolicy)]
        self._never_sampled = STICKY.union(self.own_policies)
        self._turn = 0
        self._open: dict[int, Booking] = {}
        # Large fleets use this to find the target that last saw a prefix. It has two generations.
        self._holders: tuple[dict[int, Target], dict[int, Target]] = ({}, {})

    def place(self, request: PlacementRequest, now: float) -> Booking | None:
        """Book a pair, or one worker for both phases. None if no worker can serve."""
        if (pool := self.fleet.pools.get(request.model)) is None:
            return None
        self._turn += 1
        is_in_doubt = may_not_fit(pool, request, now)
        if is_in_doubt and request.task == "generate" and (others := unfit(pool, request, now)):
            fitting = replace(request, avoid=request.avoid | others)
            if booking := self._place(pool, fitting, now):
                return booking
        return self._place(pool, request, now)

    def _place(self, pool: Pool, request: PlacementRequest, now: float) -> Booking | None:
        # Breakers must not leave a model with nothing, so the second choice ignores them.
        for when in (now, _AFTER_ALL_BREAKERS):
            prefill, decode, is_fallback = self._choose(pool, request, when)
            if decode:
                booking = self._book(pool, prefill, decode, request, now)
                booking.fallback = is_fallback
                return booking
        return None

    @property
    def counts_work(self) -> bool:
        """Whether prompts go where there is least work, which late binding relies on."""
        return self._prefill_policy is least_work

    def least_uncached(self, pool: Pool, request: PlacementRequest) -> int:
        """The tokens that the worker with the best cache would have to compute."""
        prompt, targets = request.prompt, pool.computers
        if len(targets) > MANY_PREFILLS:
            targets = self._holders_of(prompt, targets)
        return min([target.cache.uncached(prompt) for target in targets], default=prompt.tokens)

    def needs_no_prefill(self, pool: Pool, request: PlacementRequest, now: float) -> bool:
        """Whether the request is short enough to go straight to a decode."""
        return bool(self._min_handoff and self._near_decode(pool, request, now))

    def decoded(self, booking: Placement, gap_s: float) -> None:
        """Record an attempt's recent time between tokens."""
        if own := self._open.get(booking.id):
            slowness.note_gap(own.decode, gap_s)

    def answered(self, booking: Placement, tokens: int, now: float) -> None:
        """Record a success, which made so many tokens."""
        self.judge(booking, None, now)
        own = self._open.get(booking.id)
        # If the prefill's end was not seen, its time is included, and must be a small part.
        if own and tokens >= slowness.FEWEST_GAPS and own.work + own.unseen_work <= 16 * tokens:
            slowness.note_gap(own.decode, (now - own.decodes_from) / (tokens - 1))

    def review(self, now: float) -> None:
        """Find the slow workers. Call this several times a second."""
        for pool in self.fleet.pools.values():
            if pool.base is pool:
                slowness.review(pool, now, self._turn)
                for target in pool.wholes:
                    target.pass_estimated(now)
                pool.has_stalled = any(target.stalled for target in pool.decodes + pool.wholes)

    def can_serve(self, model: str, now: float) -> bool:
        return self.fleet.status(model).serving

    def prefilled(self, booking: Placement, now: float) -> None:
        """Record that the prompt has been computed, which shows how fast its worker is."""
        if (own := self._open.get(booking.id)) and own.work:
            target = own.prefill or own.decode
            if own in target.line and not own.estimated_s:
                own.pool.base.finished(target, own, now)
            elif own in own.decode.stalled:
                own.decode.stalled_since = now
                target.credit(own, now, own.pool.base)
            own.decodes_from = now
            _unqueue(own)

    def release(self, booking: Placement) -> bool:
        """End a booking, and say whether that may make room. A second call does nothing."""
        if (own := self._open.pop(booking.id, None)) is None:
            return False
        if had_work := own.work > 0:
            _unqueue(own)
        del own.decode.bookings[own]
        own.decode.held -= own.tokens
        return had_work or bool(own.decode.stalled)

    def judge(self, booking: Placement, failure: Failure | None, now: float) -> None:
        """Tell the breakers: all of them of a success, and only the owner's of a failure."""
        fleet = self.fleet
        if failure is None:
            for worker_id in (booking.prefill_id, booking.decode_id):
                if worker_id and (targets := fleet.targets.get(worker_id)):
                    targets[0].breaker.succeeded(now)
            if fleet.links and (link := booking.link) and link in fleet.links:
                fleet.links[link].succeeded(now)
        elif failure.blames:
            if failure.owner == "link" and (link := booking.link):
                fleet.link_breaker(link).failed(now)
            elif targets := fleet.targets.get(booking.worker_of(failure.owner) or ""):
                targets[0].breaker.failed(now)

    def _choose(
        self, pool: Pool, request: PlacementRequest, now: float
    ) -> tuple[Target | None, Target | None, bool]:
        """A prefill if there is to be a hand-off, a decode, and whether that is a fallback."""
        if request.task != "generate":
            return None, self._pick_single(pool, request, now), False
        if self._min_handoff and (near := self._near_decode(pool, request, now)):
            return None, near, False
        prefill, decode = self._pair(pool, request, now) if request.pairs else (None, None)
        whole = self._pick_prefill(pool.wholes, pool, request, now) if pool.wholes else None
        if whole and (decode is None or _lighter(whole, decode)):
            return None, whole, False
        if decode:
            return prefill, decode, False
        return None, self._pick_decode(_self_sufficient(pool.decodes), request, now), True

    def _pick_single(self, pool: Pool, request: PlacementRequest, now: float) -> Target | None:
        """The least busy worker that may have the route. One that lacks it says so."""
        others = pool.wholes + pool.decodes + pool.prefills
        groups = (pool.poolers, pool.wholes) if request.task == "pool" else (others, pool.poolers)
        usable = next(filter(None, (_usable(group, request, now) for group in groups)), [])
        return min(usable, key=lambda target: (target.load, target.turn), default=None)

    def _pair(
        self, pool: Pool, request: PlacementRequest, now: float
    ) -> tuple[Target | None, Target | None]:
        prefills = pool.prefills
        crowded: tuple[Target | None, Target | None] = None, None
        while prefill := self._pick_prefill(prefills, pool, request, now):
            if decode := self._pick_decode(self._linked(prefill, pool, request, now), request, now):
                if not _is_crowded_cohort(prefill, decode, pool):
                    return prefill, decode
                crowded = crowded if crowded[0] else (prefill, decode)
                partners = pool.partners_of(prefill.worker)
                prefills = [t for t in prefills if pool.partners_of(t.worker) is not partners]
            else:
                prefills = _without_its_like(prefill, prefills, pool, request, now)
        return crowded

    def _linked(
        self, prefill: Target, pool: Pool, request: PlacementRequest, now: float
    ) -> list[Target]:
        """The decodes that this prefill can hand off to."""
        partners = pool.partners_of(prefill.worker)
        if not (request.avoid or self.fleet.links):
            return partners
        cut_off = self.fleet.cut_off(prefill.worker.id, request.avoid, now)
        return _other_than(cut_off, partners) if cut_off else partners

    def _near_decode(self, pool: Pool, request: PlacementRequest, now: float) -> Target | None:
        """A decode that lacks so little of the prompt that a hand-off would not pay."""
        prompt, least = request.prompt, self._min_handoff
        able = _self_sufficient(pool.decodes)
        near = [target for target in able if target.cache.uncached(prompt) < least]
        if near and len(near) < len(able):
            bound = load_bound(able)
            near = [target for target in near if target.load <= bound]
        return self._pick_decode(near, request, now)

    def _pick_prefill(
        self, targets: list[Target], pool: Pool, request: PlacementRequest, now: float
    ) -> Target | None:
        prompt, policy = request.prompt, self._prefill_policy
        if len(targets) > MANY_PREFILLS and policy not in self._never_sampled:
            likely = self._holders_of(prompt, targets)
            if (vacant := pool.base.vacant) and vacant in targets:
                likely.append(vacant)
            candidates = self._sample(targets, request, now) + _usable(likely, request, now)
        else:
            candidates = _usable(targets, request, now)
        uncached = []
        for target in candidates:
            uncached.append(target.cache.uncached(prompt))
        return _pick("prefill", policy, Choice(candidates, uncached, request, now, pool.base.rate))

    def _pick_decode(
        self, targets: list[Target], request: PlacementRequest, now: float
    ) -> Target | None:
        policy = self._decode_policy
        is_large = len(targets) > MANY_DECODES and policy not in self._never_sampled
        candidates = (
            self._sample(targets, request, now) if is_large else _usable(targets, request, now)
        )
        return _pick("decode", policy, Choice(candidates, [], request, now, 0.0))

    def _sample(self, targets: list[Target], request: PlacementRequest, now: float) -> list[Target]:
        """A window that moves on with each placement; or all, if none in it can be used."""
        start = self._turn * SAMPLE % len(targets)
        window = targets[start : start + SAMPLE] + targets[: max(0, start + SAMPLE - len(targets))]
        return _usable(window, request, now) or _usable(targets, request, now)

    def _holders_of(self, prompt: Prompt, targets: list[Target]) -> list[Target]:
        """The target that last saw the longest prefix of this prompt, if it is one of these."""
        lately, before = self._holders
        for prefix in reversed(prompt.prefix_hashes):
            if holder := lately.get(prefix) or before.get(prefix):
                return [holder] if holder in targets else []
        return []

    def _book(
        self,
        pool: Pool,
        prefill: Target | None,
        decode: Target,
        request: PlacementRequest,
        now: float,
    ) -> Booking:
        prompt = request.prompt
        first, most_hashes = prefill or decode, self.fleet.hashes_each
        work = first.cache.add(prompt, most_hashes) if prompt.prefix_hashes else 0
        booking = Booking(prefill, decode, prompt.tokens, work, pool)
        self._open[booking.id], booking.decodes_from = booking, now
        is_seen = prefill or (request.streams and decode.worker.role == "both")
        if work and decode.is_full(prompt.tokens):  # its time would say nothing of its prefill
            if not decode.stalled:
                decode.stalled_since = now
            decode.stalled[booking], pool.base.has_stalled = None, True
        elif work and is_seen:
            first.join_line(booking, now, pool.base.timing)
        elif work and decode.worker.role == "both" and request.task == "generate":
            first.join_line_unseen(booking, now, pool.base)
        first.queued += booking.work
        first.bookings[booking] = decode.bookings[booking] = None
        first.turn = decode.turn = self._turn
        first.booked_at = decode.booked_at = now
        first.is_invited = decode.is_invited = False
        decode.held += prompt.tokens
        if prefill and self._min_handoff:
            decode.cache.add(prompt, most_hashes)
        if len(pool.prefills if prefill else pool.wholes) > MANY_PREFILLS:
            if len(self._holders[0]) > MOST_HOLDERS:
                self._holders = ({}, self._holders[0])
            self._holders[0].update(dict.fromkeys(prompt.prefix_hashes, first))
        return booking


def _usable(targets: list[Target], request: PlacementRequest, now: float) -> list[Target]:
    """The targets that may get this request."""
    usable = []
    for target in targets:
        if target.breaker.open_until <= now:
            usable.append(target)
    if request.avoid:
        usable = _other_than(request.avoid, usable)
    if request.begun_by:
        usable = _like(request.begun_by, usable)
    return usable


def _other_than(ids: Container[object], targets: list[Target]) -> list[Target]:
    return [target for target in targets if target.worker.id not in ids]


def _like(worker: Worker, targets: list[Target]) -> list[Target]:
    """The targets that would read a request and continue its stream just as this worker did."""

    def is_alike(other: Worker) -> bool:
        templates = {worker.template_fingerprint, other.template_fingerprint} - {""}
        has_weights = (other.dialect, other.fingerprint) == (worker.dialect, worker.fingerprint)
        return has_weights and len(templates) <= 1

    return [target for target in targets if is_alike(target.worker)]


def _self_sufficient(decodes: list[Target]) -> list[Target]:
    return [target for target in decodes if target.worker.capabilities.prefills_for_itself]


def _without_its_like(
    prefill: Target, prefills: list[Target], pool: Pool, request: PlacementRequest, now: float
) -> list[Target]:
    """Leave out a prefill that found no decode, and those that would find none either."""
    partners = pool.partners_of(prefill.worker)
    if _usable(partners, request, now):  # only its own links are at fault
        return _other_than([prefill.worker.id], prefills)
    return [target for target in prefills if pool.partners_of(target.worker) is not partners]


def _is_crowded_cohort(prefill: Target, decode: Target, pool: Pool) -> bool:
    """Whether the decodes that suit this prefill have far more to do than the model's others."""
    if len(pool.partners) < 2 or len(pool.partners_of(prefill.worker)) == len(pool.decodes):
        return False
    return decode.load > LOAD_SLACK and decode.load > load_bound(pool.decodes)


def _lighter(one: Target, other: Target) -> bool:
    ranks = [
        (not target.is_invited, decode_pressure(target, 0) * target.lag**2, target.turn)
        for target in (one, other)
    ]
    return ranks[0] < ranks[1]


def _pick(role: str, policy: Policy, choice: Choice) -> Target | None:
    if not choice.targets:
        return None
    scores = policy(choice)
    picked = _lowest(choice, scores)
    if picked.load > LOAD_SLACK and needs_load_bound(policy, picked):
        bound = load_bound(choice.targets)
        if picked.load > bound:
            for index, target in enumerate(choice.targets):
                scores[index] = scores[index] if target.load <= bound else math.inf
            picked = _lowest(choice, scores)
    if log.isEnabledFor(logging.DEBUG):
        table = ", ".join(map("{} {:.6g}".format, choice.targets, scores))
        extra = {"request_id": choice.request.request_id, "tokens": choice.request.prompt.tokens}
        log.debug("%s: picked %s, the lowest of %s", role, picked, table, extra=extra)
    return picked


def _lowest(choice: Choice, scores: list[float]) -> Target:
    best = min(scores)
    if scores.count(best) == 1:
        return choice.targets[scores.index(best)]
    return _break_tie(choice, scores, best)


def _break_tie(choice: Choice, scores: list[float], best: float) -> Target:
    """Break ties by hashing the first uncached block.

    That block is the same in every turn of a conversation that is new to this router, and it
    differs between conversations that only share a system prompt.
    """
    prompt = choice.request.prompt
    key = prompt.hash_after(prompt.tokens - min(choice.uncached or [prompt.tokens]))
    tied = [target for index, target in enumerate(choice.targets) if scores[index] == best]
    return min(tied, key=partial(rendezvous, key))


def _unqueue(booking: Booking) -> None:
    target = booking.prefill or booking.decode
    target.leave_line(booking)
    booking.decode.stalled.pop(booking, None)
    target.queued -= booking.work
    booking.work = 0
    if booking.prefill:
        target.bookings.pop(booking, None)
