"""A following router's reports of its demand, which each registry answers with its advice."""

import asyncio
import logging
from collections.abc import Callable

from pydantic import ValidationError

from bootstrap.calls import Reply
from bootstrap.records import Demand, new_boot_id
from bootstrap.replication.replicas import Replicas
from bootstrap.roles.advice import Balance, DemandReply, DemandReport

log = logging.getLogger(__name__)

RETRY_S = 1.0
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 0.02, 10.0


class Reporter:
    """Every registry is told, so that any of them can take over the balancing."""

    def __init__(self, replicas: Replicas, demand: Callable[[], Demand]) -> None:
        self.balance: Balance | None = None
        """None while no registry answers, or all are of a release that has no balancer."""
        self._replicas, self._demand, self._id = replicas, demand, new_boot_id()
        self._passed_on: set[tuple[str, str]] = set()
        self._is_locked_out = False

    async def keep_reporting(self) -> None:
        while True:
            interval = RETRY_S
            try:
                interval = await self._report()
            except Exception:  # If this loop ended, the advice shown here would freeze.
                log.exception("could not report the demand to the registry")
            await asyncio.sleep(interval)

    async def _report(self) -> float:
        """Returns the seconds until the next report."""
        body = DemandReport(router=self._id, models=self._demand()).model_dump_json().encode()
        outcomes = await self._replicas.relay("PUT", "/demand", body)
        answers = [
            each for url in self._replicas.urls if isinstance(each := outcomes.get(url), Reply)
        ]
        replies = [reply for answer in answers if (reply := _read(answer))]
        self.balance = max((reply.balance for reply in replies), key=_known_needs, default=None)
        self._note_refusal(answers)
        await self._pass_on_switches(replies)
        interval = min((reply.interval for reply in replies), default=RETRY_S)
        return max(SHORTEST_INTERVAL_S, min(interval, LONGEST_INTERVAL_S))

    def _note_refusal(self, answers: list[Reply]) -> None:
        refusal = next((answer for answer in answers if answer.status in (401, 403)), None)
        if refusal and not self._is_locked_out:
            log.warning("the balancer will not know of this router's queue: %s", refusal.problem())
        self._is_locked_out |= refusal is not None

    async def _pass_on_switches(self, replies: list[DemandReply]) -> None:
        switches = {key: request for reply in replies for key, request in reply.switches.items()}
        self._passed_on &= {(key, request.role) for key, request in switches.items()}
        for worker_id, request in switches.items():
            if (worker_id, request.role) not in self._passed_on and len(self._replicas.urls) > 1:
                body = request.model_dump_json().encode()
                outcomes = await self._replicas.relay("POST", f"/workers/{worker_id}/role", body)
                if all(isinstance(outcomes.get(url), Reply) for url in self._replicas.urls):
                    self._passed_on.add((worker_id, request.role))


def _known_needs(balance: Balance) -> int:
    """A registry that has just started knows none yet."""
    return sum(advice.prefill.needed is not None for advice in balance.advice)


def _read(answer: Reply) -> DemandReply | None:
    try:
        return DemandReply.model_validate_json(answer.body) if answer.status == 200 else None
    except ValidationError:
        return None
