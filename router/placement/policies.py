"""Policies: each scores a few candidates, and the lowest score wins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal
from zlib import crc32

from router.placement.requests import PlacementRequest
from router.placement.targets import Target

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
INVITED = -1.0
"""This puts a worker that is to be tried ahead of an idle one."""
LOAD_FACTOR, LOAD_SLACK = 1.25, 8
"""Affinity gives way at a worker with this multiple of the mean load, plus this many requests."""


@dataclass(slots=True)
class Choice:
    """What a policy is given."""

    targets: list[Target]
    uncached: list[int]
    """How many of the prompt's tokens each lacks; empty when a decode is being chosen."""
    request: PlacementRequest
    now: float
    rate: float
    """The mean prefill speed, in tokens a second; 0 until it is known."""


Policy = Callable[[Choice], list[float]]


def rendezvous(key: int, target: Target) -> float:
    """An order of the targets that depends on the key alone, and so is the same at every router."""
    mixed = (key ^ target.salt) * 0x9E3779B97F4A7C15
    return ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 32) & 0xFFFFFFFF


def least_work(choice: Choice) -> list[float]:
    """For a prefill, the tokens to be computed before this prompt's first token."""
    scores = []
    if not choice.uncached:
        for target in choice.targets:
            score = decode_pressure(target, choice.request.prompt.tokens)
            if target.decode_lag > 1:
                score *= target.decode_lag**2
            scores.append(INVITED if target.is_invited else score)
        return scores
    for index, target in enumerate(choice.targets):
        new = choice.uncached[index]
        score = (target.backlog(choice.now, choice.rate) + new) / target.speed + REUSE_WEIGHT * new
        if target.held:
            score += TOKENS_PER_STREAM * target.load
        if target.decode_lag > 1:
            score = (score + TOKENS_PER_STREAM) * target.decode_lag**2
        # An invited worker counts as idle and healthy, so only a better cache keeps a prompt away.
        scores.append((1 + REUSE_WEIGHT) * new + INVITED if target.is_invited else score)
    return scores


def decode_pressure(target: Target, tokens: int) -> float:
    """Its load with this request, made steeper as its KV pool fills."""
    held = target.held + target.others.held + tokens
    total = target.worker.load.total_tokens
    pressure = len(target.bookings) + target.others.requests + 1 + held * STREAMS_PER_TOKEN
    return pressure / max(0.02, 1 - held / total) if total else pressure


def round_robin(choice: Choice) -> list[float]:
    return [target.turn for target in choice.targets]


def prefix_hash(choice: Choice) -> list[float]:
    return [rendezvous(choice.request.prompt.prefix_hashes[0], target) for target in choice.targets]


def by_routing_key(choice: Choice) -> list[float]:
    if not choice.request.routing_key:
        return least_work(choice)
    key = crc32(choice.request.routing_key.encode(errors="replace"))
    return [rendezvous(key, target) for target in choice.targets]


STICKY: frozenset[Policy] = frozenset({prefix_hash, by_routing_key})
"""Policies that must see every target, however many there are."""


@dataclass(frozen=True, slots=True)
class CacheAware:
    """sglang-router's rule: the best cache hit, unless it is poor or the load is lopsided."""

    cache_threshold: float = 0.3
    balance_abs_threshold: float = 64
    balance_rel_threshold: float = 1.5

    def __call__(self, choice: Choice) -> list[float]:
        loads: list[float] = [target.load for target in choice.targets]
        least, most, prompt = min(loads), max(loads), choice.request.prompt
        if most - least > self.balance_abs_threshold and most > least * self.balance_rel_threshold:
            return loads
        missing = [new / prompt.tokens for new in choice.uncached]
        return missing if 1 - min(missing, default=1) > self.cache_threshold else loads


def load_bound(targets: list[Target]) -> float:
    """The most requests that affinity may put on one of these, as in bounded-load hashing."""
    loads = [target.load for target in targets if not target.is_slow]
    return LOAD_FACTOR * sum(loads) / len(loads) + LOAD_SLACK if loads else math.inf


def needs_load_bound(policy: Policy, target: Target) -> bool:
    """Whether the policy would send a popular prefix or key here however many requests it has."""
    if isinstance(policy, CacheAware):  # an operator who sets its thresholds has chosen a bound
        usual = CacheAware(policy.cache_threshold)
        return policy == usual
    return policy in STICKY or (policy is least_work and target.worker.role == "both")


def policy_named(name: PolicyName, cache_aware: CacheAware, dice: Random) -> Policy:
    def at_random(choice: Choice) -> list[float]:
        return [dice.random() for _ in choice.targets]

    def power_of_two(choice: Choice) -> list[float]:
        two = dice.sample(choice.targets, min(2, len(choice.targets)))
        return [
            target.load + dice.random() if target in two else math.inf for target in choice.targets
        ]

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
