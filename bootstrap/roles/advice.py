"""Puts a cohort's load, and the move that would help it, into words."""

import math
from typing import NamedTuple

from bootstrap.roles.cohorts import SIDES, Cohort, Side, other
from bootstrap.roles.reports import Advice, AdviceVerdict, Need
from bootstrap.roles.shortage import TOLERANCE
from bootstrap.roles.usage import CohortUsage


def reason_for(cohort: Cohort, usage: CohortUsage, short: Side) -> str:
    """Why a worker should take the role `short`, as a clause."""
    return _load(cohort, usage) if cohort.ready(short) else f"no {short} is ready"


class Move(NamedTuple):
    """A move that would help, whether it is due yet, and what keeps the balancer from it."""

    role: Side
    is_due: bool
    obstacle: str = ""
    """A sentence on why the balancer does not make it."""
    is_manual: bool = False
    """Only an operator can make it."""


def advise(cohort: Cohort, usage: CohortUsage, move: Move | None) -> Advice:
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


def _judge(cohort: Cohort, usage: CohortUsage, move: Move | None) -> tuple[AdviceVerdict, str]:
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


def _load(cohort: Cohort, usage: CohortUsage) -> str:
    def how_full(side: Side, word: str) -> str:
        count = len(cohort.ready(side))
        share = min(1.0, usage.used(side) / max(1, count))
        return f"{_count(count, side)} {'is' if count == 1 else 'are'} {share:.0%} {word}"

    text = f"{how_full('prefill', 'busy')} and {how_full('decode', 'full')}"
    queued = round(usage.queued_tokens)
    return f"{text}, with {queued:,} prompt tokens queued" if queued > 1 else text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
