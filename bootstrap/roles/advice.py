"""What the balancer tells people, as records and in words."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from bootstrap.records import Demand, Name, Record, Role, RoleRequest
from bootstrap.roles.cohorts import SIDES, Cohort, Side, other
from bootstrap.roles.shortage import TOLERANCE
from bootstrap.roles.usage import Usage

Verdict = Literal["measuring", "balanced", "move", "add"]
Outcome = Literal["begun", "done", "failed"]


class Need(Record):
    """The workers of one role."""

    ready: int
    needed: float | None = None
    """This includes headroom, and is at least 1. None while the load is unknown."""


class Advice(Record):
    """How one model's prefills and decodes fit its load."""

    model: str
    prefill: Need
    decode: Need
    queued_tokens: int
    verdict: Verdict
    text: str
    is_for_operator: bool = False
    """Whether it asks for something that the cluster will not do by itself."""


class RoleChange(Record):
    """One worker's change of role, whoever asked for it."""

    at: float
    worker: str
    """Its URL."""
    model: str
    old_role: Role
    role: Role
    reason: str
    outcome: Outcome = "begun"
    problem: str = ""

    def __str__(self) -> str:
        verb = {"begun": "is becoming", "done": "became", "failed": "did not become"}[self.outcome]
        why = self.problem or self.reason
        return f"the {self.old_role} {self.worker} {verb} a {self.role}{why and f': {why}'}"


class Balance(Record):
    """The balancer's part of `GET /status`."""

    advice: tuple[Advice, ...] = ()
    changes: tuple[RoleChange, ...] = ()
    """The latest, with the newest first."""


def reason_for(cohort: Cohort, usage: Usage, short: Side) -> str:
    """Why a worker should take the role `short`, as a clause."""
    return _load(cohort, usage) if cohort.ready(short) else f"no {short} is ready"


class Move(NamedTuple):
    """A move that would help, as far as the balancer has got with it."""

    role: Side
    is_due: bool
    obstacle: str = ""
    """A sentence on why the balancer does not make it."""
    is_manual: bool = False


def advise(cohort: Cohort, usage: Usage, move: Move | None) -> Advice:
    verdict, text = _judge(cohort, usage, move)
    prefill, decode = (
        Need(
            ready=len(cohort.ready(side)),
            needed=round(usage.needed(side), 2) if usage.is_known else None,
        )
        for side in SIDES
    )
    return Advice(
        model=cohort.model,
        prefill=prefill,
        decode=decode,
        queued_tokens=round(usage.queued_tokens),
        verdict=verdict,
        text=text[0].upper() + text[1:],
        is_for_operator=verdict == "add" or bool(move and move.is_due and move.is_manual),
    )


def _judge(cohort: Cohort, usage: Usage, move: Move | None) -> tuple[Verdict, str]:
    if changing := cohort.changing():
        worker = changing[0]
        return "move", f"the {worker.role} {worker.url} is becoming a {worker.next_role}."
    if move:
        reason = reason_for(cohort, usage, move.role)
        remedy = f"{other(move.role)} should become a {move.role}."
        if not move.is_due:
            return "measuring", f"{reason}. If this lasts, one {remedy}"
        return "move", f"{reason}. One {remedy} {move.obstacle}".strip()
    if missing := [side for side in SIDES if not cohort.ready(side)]:
        return "add", f"no {' or '.join(missing)} is ready, and no worker can be spared for that."
    if not usage.sees_decodes:
        return "measuring", "the decodes have not shown their load yet."
    if not usage.is_known:
        return "measuring", "the load is still being measured."
    lacking = [
        _count(math.ceil(usage.needed(side)) - len(cohort.ready(side)), side)
        for side in SIDES
        if usage.needed(side) > TOLERANCE * len(cohort.ready(side))
    ]
    if lacking:
        return "add", f"{_load(cohort, usage)}. No move would help: add {' and '.join(lacking)}."
    return "balanced", f"{_load(cohort, usage)}. The split suits the load."


def _load(cohort: Cohort, usage: Usage) -> str:
    def how_full(side: Side, word: str) -> str:
        count = len(cohort.ready(side))
        share = min(1.0, usage.used(side) / max(1, count))
        return f"{_count(count, side)} {'is' if count == 1 else 'are'} {share:.0%} {word}"

    text = f"{how_full('prefill', 'busy')} and {how_full('decode', 'full')}"
    queued = round(usage.queued_tokens)
    return f"{text}, with {queued:,} prompt tokens queued" if queued > 1 else text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class DemandReport(Record):
    """`PUT /demand`: what a router that follows a registry knows of the load."""

    router: Name
    """Any id that no other router has."""
    models: Demand = Field(max_length=10_000)


class DemandReply(Record):
    """The registry's answer to that."""

    balance: Balance
    interval: float
    """The seconds until the next report."""
    switches: dict[str, RoleRequest] = Field(default={})
    """By worker id, the third-party workers that its balancer is draining for a change. The router
    passes these on, since other registries must stop their traffic too."""
