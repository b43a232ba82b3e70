"""Placement: filter, score, pick; and the bookings that follow from it."""

import logging
from collections.abc import Callable

from bootstrap.records import Dialect
from router.failures import Failure
from router.placement.fleet import Fleet
from router.placement.policies import STICKY, Choice, Policy, decode_pressure, rendezvous
from router.placement.prefixes import Prompt
from router.placement.seats import Booking, Facts, Pool, Seat

log = logging.getLogger(__name__)

PREFILLS_FOR_ITSELF: frozenset[Dialect | None] = frozenset({"native", "vllm-nixl", "vllm-mooncake"})
"""Dialects whose decodes can take a request with no hand-off."""
PREFILL_SAMPLE, DECODE_SAMPLE = 24, 8
"""Of more seats than this, only so many are scored: a choice costs the same in any fleet."""
MOST_MARKS, MOST_MARKS_EACH = 400_000, 16_384
"""Bounds on the prefix indexes. A mark takes about 90 bytes."""
_ANY_PROMPT = Prompt.of(b"", 1)

Filter = Callable[[Seat], bool]


class Placer:
    def __init__(
        self, fleet: Fleet, prefill_policy: Policy, decode_policy: Policy, min_handoff: int = 0
    ) -> None:
        self.fleet = fleet
        self._prefill_policy, self._decode_policy = prefill_policy, decode_policy
        self._min_handoff = min_handoff
        self._turn = 0
        # In a fleet too large to score whole: who last saw each mark, lately and before that.
        self._holders: tuple[dict[int, Seat], dict[int, Seat]] = ({}, {})

    def place(self, facts: Facts, now: float) -> Booking | None:
        """Book a pair, or one worker for both phases. None if no worker can serve."""
        if (pool := self.fleet.pools.get(facts.model)) is None:
            return None
        self._turn += 1
        usable = _filter(facts, now)
        if self._min_handoff and (near := self._near_decode(pool, facts, usable, now)):
            return self._book(None, near, facts.prompt, now)
        prefill, decode = (facts.pairs and self._pair(pool, facts, usable, now)) or (None, None)
        whole = self._pick_prefill(pool.wholes, pool, facts, usable, now) if pool.wholes else None
        if whole and (decode is None or _lighter(whole, decode)):
            prefill, decode = None, whole
        if decode:
            return self._book(prefill, decode, facts.prompt, now)
        if decode := self._pick_decode(pool.decodes, facts, _self_sufficient(usable), now):
            return self._book(None, decode, facts.prompt, now, fallback=True)
        return None

    def can_serve(self, model: str, now: float) -> bool:
        pool, usable = self.fleet.pools[model], _filter(Facts(model, _ANY_PROMPT), now)
        if any(map(usable, pool.wholes)) or any(map(_self_sufficient(usable), pool.decodes)):
            return True
        return any(map(usable, pool.decodes)) and any(
            any(map(self._linked(prefill, usable, frozenset(), now), partners))
            for prefill in filter(usable, pool.prefills)
            if (partners := pool.partners_of(prefill.worker))
        )

    def prefilled(self, booking: Booking, now: float) -> None:
        """The prompt has been computed, which shows how fast its worker is."""
        seat = booking.prefill or booking.decode
        if booking.work and (pool := self.fleet.pools.get(seat.worker.model)):
            if seat.worker.role != "decode":
                pool.learn(seat, booking.work, now - seat.busy_since)
            seat.busy_since = now
        _unqueue(booking)

    def release(self, booking: Booking) -> None:
        """End a booking. Releasing it again does nothing."""
        _unqueue(booking)
        if booking in booking.decode.bookings:
            del booking.decode.bookings[booking]
            booking.decode.held -= booking.tokens

    def judge(self, booking: Booking, failure: Failure | None, now: float) -> None:
        """Move the breakers: all of them for a success, only the owner's for a failure."""
        link = booking.link
        if failure is None:
            booking.decode.breaker.succeeded(now)
            if booking.prefill and link:
                booking.prefill.breaker.succeeded(now)
                if breaker := self.fleet.links.get(link):
                    breaker.succeeded(now)
        elif failure.blames:
            if failure.owner == "link" and link:
                self.fleet.link_breaker(link).failed(now)
            elif seat := booking.seat_of(failure.owner):
                seat.breaker.failed(now)

    def _pair(
        self, pool: Pool, facts: Facts, usable: Filter, now: float
    ) -> tuple[Seat, Seat] | None:
        prefills = pool.prefills
        while prefill := self._pick_prefill(prefills, pool, facts, usable, now):
            partners = pool.partners_of(prefill.worker)
            linked = self._linked(prefill, usable, facts.avoid, now)
            if decode := self._pick_decode(partners, facts, linked, now):
                return prefill, decode
            if any(map(usable, partners)):  # only this prefill's links are at fault
                prefills = [seat for seat in prefills if seat.worker is not prefill.worker]
            else:
                prefills = [s for s in prefills if pool.partners_of(s.worker) is not partners]
        return None

    def _linked(
        self, prefill: Seat, usable: Filter, avoid: frozenset[object], now: float
    ) -> Filter:
        if not (avoid or self.fleet.links):
            return usable

        def linked(decode: Seat) -> bool:
            breaker = self.fleet.links.get(link := (prefill.worker.id, decode.worker.id))
            return usable(decode) and link not in avoid and not (breaker and breaker.is_open(now))

        return linked

    def _near_decode(self, pool: Pool, facts: Facts, usable: Filter, now: float) -> Seat | None:
        """A decode that lacks so little of the prompt that a hand-off would not pay."""
        prompt = facts.prompt

        def near(seat: Seat) -> bool:
            return (
                usable(seat) and prompt.tokens_after(seat.cache.depth(prompt)) < self._min_handoff
            )

        return self._pick_decode(pool.decodes, facts, _self_sufficient(near), now)

    def _pick_prefill(
        self, seats: list[Seat], pool: Pool, facts: Facts, usable: Filter, now: float
    ) -> Seat | None:
        prompt, policy = facts.prompt, self._prefill_policy
        candidates = self._candidates(seats, usable, policy, PREFILL_SAMPLE)
        if not candidates:
            return None
        if len(seats) > PREFILL_SAMPLE:
            candidates += [s for s in self._holders_of(prompt, seats) if usable(s)]
        depths = [seat.cache.depth(prompt) for seat in candidates]
        # The first mark that nobody has is the same for every turn of a conversation that is new
        # to this router, yet differs between conversations that share a system prompt.
        tie_key = prompt.marks[min(max(depths), len(prompt.marks) - 1)]
        return _pick("prefill", policy, Choice(candidates, depths, facts, now, pool.rate), tie_key)

    def _pick_decode(
        self, seats: list[Seat], facts: Facts, usable: Filter, now: float
    ) -> Seat | None:
        policy = self._decode_policy
        if candidates := self._candidates(seats, usable, policy, DECODE_SAMPLE):
            choice = Choice(candidates, [], facts, now, 0.0)
            return _pick("decode", policy, choice, facts.prompt.marks[0])
        return None

    def _candidates(
        self, seats: list[Seat], usable: Filter, policy: Policy, most: int
    ) -> list[Seat]:
        if len(seats) > most and policy not in STICKY:
            start = self._turn * (most + 1) % len(seats)
            window = seats[start : start + most] + seats[: max(0, start + most - len(seats))]
            if sample := list(filter(usable, window)):
                return sample
        return list(filter(usable, seats))

    def _holders_of(self, prompt: Prompt, seats: list[Seat]) -> list[Seat]:
        """The seat that last saw the longest prefix of this prompt, if it is one of these."""
        for holders in self._holders:
            for mark in reversed(prompt.marks):
                if holder := holders.get(mark):
                    return [holder] if holder in seats else []
        return []

    def _book(
        self, prefill: Seat | None, decode: Seat, prompt: Prompt, now: float, fallback: bool = False
    ) -> Booking:
        first = prefill or decode
        work = self._remember(first, prompt)
        booking = Booking(prefill, decode, prompt.tokens, work, fallback)
        if not first.queued:
            first.busy_since = now
        first.queued += work
        first.bookings[booking] = decode.bookings[booking] = None
        first.turn = decode.turn = self._turn
        decode.held += prompt.tokens
        if prefill and self._min_handoff:
            self._remember(decode, prompt)
        if len(self.fleet.seats) > PREFILL_SAMPLE or first.worker.dp_size > 1:
            if len(self._holders[0]) > MOST_MARKS // 8:
                self._holders = ({}, self._holders[0])
            self._holders[0].update(dict.fromkeys(prompt.marks, first))
        return booking

    def _remember(self, seat: Seat, prompt: Prompt) -> int:
        """Note that the seat will have the prompt, and return how many tokens it lacked."""
        new = prompt.tokens_after(seat.cache.depth(prompt))
        share = MOST_MARKS // (len(self.fleet.seats) * max(1, seat.worker.dp_size))
        seat.cache.add(prompt, new, min(MOST_MARKS_EACH, share))
        return new


def _filter(facts: Facts, now: float) -> Filter:
    avoid, dialects = facts.avoid, facts.dialects
    if not avoid and dialects is None:
        return lambda seat: seat.breaker.open_until <= now
    return lambda seat: (
        seat.breaker.open_until <= now
        and seat.worker.id not in avoid
        and (dialects is None or seat.worker.dialect in dialects)
    )


def _self_sufficient(usable: Filter) -> Filter:
    return lambda seat: seat.worker.dialect in PREFILLS_FOR_ITSELF and usable(seat)


def _lighter(one: Seat, other: Seat) -> bool:
    return (decode_pressure(one, 0), one.turn) < (decode_pressure(other, 0), other.turn)


def _pick(role: str, policy: Policy, choice: Choice, tie_key: int) -> Seat:
    seats, scores = choice.seats, policy(choice)
    best = min(scores)
    if scores.count(best) == 1:
        picked = seats[scores.index(best)]
    else:
        tied = [seat for seat, score in zip(seats, scores, strict=True) if score == best]
        picked = min(tied, key=lambda seat: rendezvous(tie_key, seat))
    if log.isEnabledFor(logging.DEBUG):
        table = ", ".join(f"{seat} {score:.6g}" for seat, score in zip(seats, scores, strict=True))
        extra = {"request_id": choice.facts.request_id, "tokens": choice.facts.prompt.tokens}
        log.debug("%s: picked %s, the lowest of %s", role, picked, table, extra=extra)
    return picked


def _unqueue(booking: Booking) -> None:
    seat = booking.prefill or booking.decode
    seat.queued -= booking.work
    booking.work = 0
    if booking.prefill:
        seat.bookings.pop(booking, None)
