"""Policies: each scores a few candidates, and the lowest score wins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal
from zlib import crc32

from router.placement.targets import PlacementRequest, Target

PolicyName = Literal[
    "least_work",
    "random",
    "round_robin",
    "power_of_two",
    "cache_aware",
    "bucket",
    "manual",
    "consistent_hashing",
    "prefix_hash",
]

REUSE_WEIGHT = 3.0
"""Computing what another worker has cached also delays later prompts, and evicts their KV."""
TOKENS_PER_STREAM = 256
"""What an open stream costs a worker that does both phases, in prompt tokens."""
STREAMS_PER_TOKEN = 1 / 4096
"""What a token of context costs a decode, in open streams."""


@dataclass(slots=True)
class Choice:
    """What a policy is given."""

    seats: list[Target]
    uncached: list[int]
    """How many of the prompt's tokens each lacks; empty when a decode is being chosen."""
    facts: PlacementRequest
    now: float
    rate: float
    """The mean prefill speed, in tokens a second; 0 until it is known."""


Policy = Callable[[Choice], list[float]]


def rendezvous(key: int, seat: Target) -> float:
    """An order of the seats that depends on the key alone, and so is the same at every router."""
    mixed = (key ^ seat.salt) * 0x9E3779B97F4A7C15
    return ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 32) & 0xFFFFFFFF


def least_work(choice: Choice) -> list[float]:
    """For a prefill, the tokens to be computed before this prompt's first token."""
    scores = []
    if not choice.uncached:
        for seat in choice.seats:
            scores.append(decode_pressure(seat, choice.facts.prompt.tokens))
        return scores
    for index, seat in enumerate(choice.seats):
        new = choice.uncached[index]
        score = (seat.backlog(choice.now, choice.rate) + new) / seat.speed + REUSE_WEIGHT * new
        scores.append(score + TOKENS_PER_STREAM * seat.load if seat.held else score)
    return scores


def decode_pressure(seat: Target, tokens: int) -> float:
    """Its load with this request, made steeper as its KV pool fills."""
    held = seat.held + seat.others.held + tokens
    total = seat.worker.load.total_tokens
    pressure = len(seat.bookings) + seat.others.requests + 1 + held * STREAMS_PER_TOKEN
    return pressure / max(0.02, 1 - held / total) if total else pressure


def round_robin(choice: Choice) -> list[float]:
    return [seat.turn for seat in choice.seats]


def prefix_hash(choice: Choice) -> list[float]:
    return [rendezvous(choice.facts.prompt.marks[0], seat) for seat in choice.seats]


def by_routing_key(choice: Choice) -> list[float]:
    if not choice.facts.routing_key:
        return least_work(choice)
    key = crc32(choice.facts.routing_key.encode(errors="replace"))
    return [rendezvous(key, seat) for seat in choice.seats]


STICKY: frozenset[Policy] = frozenset({prefix_hash, by_routing_key})
"""Policies that must see every seat, however many there are."""


@dataclass(frozen=True, slots=True)
class CacheAware:
    """sglang-router's rule: the best cache hit, unless it is poor or the load is lopsided."""

    cache_threshold: float = 0.3
    balance_abs_threshold: float = 64
    balance_rel_threshold: float = 1.5

    def __call__(self, choice: Choice) -> list[float]:
        loads: list[float] = [seat.load for seat in choice.seats]
        least, most, prompt = min(loads), max(loads), choice.facts.prompt
        if most - least > self.balance_abs_threshold and most > least * self.balance_rel_threshold:
            return loads
        missing = [new / prompt.tokens for new in choice.uncached]
        return missing if 1 - min(missing, default=1) > self.cache_threshold else loads


def policy_named(name: PolicyName, cache_aware: CacheAware, dice: Random) -> Policy:
    def at_random(choice: Choice) -> list[float]:
        return [dice.random() for _ in choice.seats]

    def power_of_two(choice: Choice) -> list[float]:
        two = dice.sample(choice.seats, min(2, len(choice.seats)))
        return [seat.load + dice.random() if seat in two else math.inf for seat in choice.seats]

    policies: dict[PolicyName, Policy] = {
        "least_work": least_work,
        "random": at_random,
        "round_robin": round_robin,
        "power_of_two": power_of_two,
        "cache_aware": cache_aware,
        "bucket": least_work,
        "manual": by_routing_key,
        "consistent_hashing": by_routing_key,
        "prefix_hash": prefix_hash,
    }
    return policies[name]
