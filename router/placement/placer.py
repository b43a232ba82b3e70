"""Placement: filter, score, pick; and the bookings that follow from it."""

import logging
from collections.abc import Container
from functools import partial

from bootstrap.records import Worker
from router.attempt.failures import Failure
from router.placement.fleet import Fleet
from router.placement.policies import STICKY, Choice, Policy, decode_pressure, rendezvous
from router.placement.prefixes import Prompt
from router.placement.targets import Booking, PlacementRequest, Pool, Target

log = logging.getLogger(__name__)

MANY_PREFILLS, MANY_DECODES = 64, 16
SAMPLE = 8
"""Of many seats only these few are scored, and the one that holds the prompt's prefix, so that a
choice costs no more in a larger fleet."""
MOST_HOLDERS = 50_000
_ANY_PROMPT = Prompt.of(b"", 1)


class Placer:
    def __init__(
        self, fleet: Fleet, prefill_policy: Policy, decode_policy: Policy, min_handoff: int = 0
    ) -> None:
        self.fleet = fleet
        self._prefill_policy, self._decode_policy = prefill_policy, decode_policy
        self._min_handoff = min_handoff
        self._turn = 0
        # In a fleet too large to score whole: who last saw each mark, lately and before that.
        self._holders: tuple[dict[int, Target], dict[int, Target]] = ({}, {})

    def place(self, facts: PlacementRequest, now: float) -> Booking | None:
        """Book a pair, or one worker for both phases. None if no worker can serve."""
        if (pool := self.fleet.pools.get(facts.model)) is None:
            return None
        self._turn += 1
        if self._min_handoff and (near := self._near_decode(pool, facts, now)):
            return self._book(pool, None, near, facts.prompt, now)
        prefill, decode = self._pair(pool, facts, now) if facts.pairs else (None, None)
        whole = self._pick_prefill(pool.wholes, pool, facts, now) if pool.wholes else None
        if whole and (decode is None or _lighter(whole, decode)):
            prefill, decode = None, whole
        if decode:
            return self._book(pool, prefill, decode, facts.prompt, now)
        if decode := self._pick_decode(_self_sufficient(pool.decodes), facts, now):
            booking = self._book(pool, None, decode, facts.prompt, now)
            booking.fallback = True
            return booking
        return None

    def can_serve(self, model: str, now: float) -> bool:
        pool, facts = self.fleet.pools[model], PlacementRequest(model, _ANY_PROMPT)
        if _usable(pool.wholes + _self_sufficient(pool.decodes), facts, now):
            return True
        return bool(_usable(pool.decodes, facts, now)) and any(
            _usable(self._linked(prefill, pool, facts, now), facts, now)
            for prefill in _usable(pool.prefills, facts, now)
        )

    def prefilled(self, booking: Booking, now: float) -> None:
        """The prompt has been computed, which shows how fast its worker is."""
        if booking.work:
            seat = booking.prefill or booking.decode
            if seat.worker.role != "decode":
                booking.pool.learn(seat, booking.work, now - seat.busy_since)
            seat.busy_since = now
            _unqueue(booking)

    def release(self, booking: Booking) -> None:
        """End a booking. Releasing it again does nothing."""
        if booking.work:
            _unqueue(booking)
        if booking in booking.decode.bookings:
            del booking.decode.bookings[booking]
            booking.decode.held -= booking.tokens

    def judge(self, booking: Booking, failure: Failure | None, now: float) -> None:
        """Move the breakers: all of them for a success, only the owner's for a failure."""
        if failure is None:
            booking.decode.breaker.succeeded(now)
            if booking.prefill:
                booking.prefill.breaker.succeeded(now)
            if self.fleet.links and (link := booking.link) and link in self.fleet.links:
                self.fleet.links[link].succeeded(now)
        elif failure.blames:
            if failure.owner == "link" and (link := booking.link):
                self.fleet.link_breaker(link).failed(now)
            elif seat := booking.seat_of(failure.owner):
                seat.breaker.failed(now)

    def _pair(
        self, pool: Pool, facts: PlacementRequest, now: float
    ) -> tuple[Target | None, Target | None]:
        prefills = pool.prefills
        while prefill := self._pick_prefill(prefills, pool, facts, now):
            if decode := self._pick_decode(self._linked(prefill, pool, facts, now), facts, now):
                return prefill, decode
            prefills = _without_its_like(prefill, prefills, pool, facts, now)
        return None, None

    def _linked(
        self, prefill: Target, pool: Pool, facts: PlacementRequest, now: float
    ) -> list[Target]:
        """The decodes that this prefill can hand off to."""
        partners = pool.partners_of(prefill.worker)
        if not (facts.avoid or self.fleet.links):
            return partners
        cut_off = self.fleet.cut_off(prefill.worker.id, facts.avoid, now)
        return _other_than(cut_off, partners) if cut_off else partners

    def _near_decode(self, pool: Pool, facts: PlacementRequest, now: float) -> Target | None:
        """A decode that lacks so little of the prompt that a hand-off would not pay."""
        prompt, least = facts.prompt, self._min_handoff
        able = _self_sufficient(pool.decodes)
        return self._pick_decode([s for s in able if s.cache.uncached(prompt) < least], facts, now)

    def _pick_prefill(
        self, seats: list[Target], pool: Pool, facts: PlacementRequest, now: float
    ) -> Target | None:
        prompt, policy = facts.prompt, self._prefill_policy
        if len(seats) > MANY_PREFILLS and policy not in STICKY:
            holders = _usable(self._holders_of(prompt, seats), facts, now)
            candidates = self._sample(seats, facts, now) + holders
        else:
            candidates = _usable(seats, facts, now)
        uncached = []
        for seat in candidates:
            uncached.append(seat.cache.uncached(prompt))
        return _pick("prefill", policy, Choice(candidates, uncached, facts, now, pool.rate))

    def _pick_decode(
        self, seats: list[Target], facts: PlacementRequest, now: float
    ) -> Target | None:
        policy = self._decode_policy
        is_large = len(seats) > MANY_DECODES and policy not in STICKY
        candidates = self._sample(seats, facts, now) if is_large else _usable(seats, facts, now)
        return _pick("decode", policy, Choice(candidates, [], facts, now, 0.0))

    def _sample(self, seats: list[Target], facts: PlacementRequest, now: float) -> list[Target]:
        """A window that moves on with each placement; or all, if none in it can be used."""
        start = self._turn * SAMPLE % len(seats)
        window = seats[start : start + SAMPLE] + seats[: max(0, start + SAMPLE - len(seats))]
        return _usable(window, facts, now) or _usable(seats, facts, now)

    def _holders_of(self, prompt: Prompt, seats: list[Target]) -> list[Target]:
        """The seat that last saw the longest prefix of this prompt, if it is one of these."""
        lately, before = self._holders
        for mark in reversed(prompt.marks):
            if holder := lately.get(mark) or before.get(mark):
                return [holder] if holder in seats else []
        return []

    def _book(
        self, pool: Pool, prefill: Target | None, decode: Target, prompt: Prompt, now: float
    ) -> Booking:
        first, most_marks = prefill or decode, self.fleet.marks_each
        booking = Booking(prefill, decode, prompt.tokens, first.cache.add(prompt, most_marks), pool)
        if not first.queued:
            first.busy_since = now
        first.queued += booking.work
        first.bookings[booking] = decode.bookings[booking] = None
        first.turn = decode.turn = self._turn
        decode.held += prompt.tokens
        if prefill and self._min_handoff:
            decode.cache.add(prompt, most_marks)
        if len(pool.prefills if prefill else pool.wholes) > MANY_PREFILLS:
            if len(self._holders[0]) > MOST_HOLDERS:
                self._holders = ({}, self._holders[0])
            self._holders[0].update(dict.fromkeys(prompt.marks, first))
        return booking


def _usable(seats: list[Target], facts: PlacementRequest, now: float) -> list[Target]:
    """The filter."""
    usable = []
    for seat in seats:
        if seat.breaker.open_until <= now:
            usable.append(seat)
    if facts.avoid:
        usable = _other_than(facts.avoid, usable)
    if facts.begun_by:
        usable = _like(facts.begun_by, usable)
    return usable


def _other_than(ids: Container[object], seats: list[Target]) -> list[Target]:
    return [seat for seat in seats if seat.worker.id not in ids]


def _like(worker: Worker, seats: list[Target]) -> list[Target]:
    kind = worker.dialect, worker.fingerprint
    return [seat for seat in seats if (seat.worker.dialect, seat.worker.fingerprint) == kind]


def _self_sufficient(decodes: list[Target]) -> list[Target]:
    return [seat for seat in decodes if seat.worker.capabilities.prefills_for_itself]


def _without_its_like(
    prefill: Target, prefills: list[Target], pool: Pool, facts: PlacementRequest, now: float
) -> list[Target]:
    """Leave out a prefill that found no decode, and those that would find none either."""
    partners = pool.partners_of(prefill.worker)
    if _usable(partners, facts, now):  # only its own links are at fault
        return _other_than([prefill.worker.id], prefills)
    return [seat for seat in prefills if pool.partners_of(seat.worker) is not partners]


def _lighter(one: Target, other: Target) -> bool:
    return (decode_pressure(one, 0), one.turn) < (decode_pressure(other, 0), other.turn)


def _pick(role: str, policy: Policy, choice: Choice) -> Target | None:
    if not choice.seats:
        return None
    scores = policy(choice)
    best = min(scores)
    if scores.count(best) == 1:
        picked = choice.seats[scores.index(best)]
    else:
        picked = _break_tie(choice, scores, best)
    if log.isEnabledFor(logging.DEBUG):
        table = ", ".join(map("{} {:.6g}".format, choice.seats, scores))
        extra = {"request_id": choice.facts.request_id, "tokens": choice.facts.prompt.tokens}
        log.debug("%s: picked %s, the lowest of %s", role, picked, table, extra=extra)
    return picked


def _break_tie(choice: Choice, scores: list[float], best: float) -> Target:
    """By the first mark that nobody has. It is the same for every turn of a conversation that is
    new to this router, yet differs between conversations that share a system prompt."""
    prompt = choice.facts.prompt
    key = prompt.mark_after(prompt.tokens - min(choice.uncached or [prompt.tokens]))
    tied = [seat for index, seat in enumerate(choice.seats) if scores[index] == best]
    return min(tied, key=partial(rendezvous, key))


def _unqueue(booking: Booking) -> None:
    seat = booking.prefill or booking.decode
    seat.queued -= booking.work
    booking.work = 0
    if booking.prefill:
        seat.bookings.pop(booking, None)
