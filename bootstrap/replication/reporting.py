"""A following router's reports of its demand, which each registry answers with its advice."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pydantic import ValidationError

from bootstrap.calls import Reply
from bootstrap.records import Demand, RoleRequest, new_boot_id
from bootstrap.replication.replicas import Replicas, is_good
from bootstrap.roles.reports import Balance, DemandReply, DemandReport
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

RETRY_S = 1.0
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 0.02, 10.0


class _Notice(NamedTuple):
    """The news, for the registry at `target`, that the one at `source` is switching a worker."""

    source: str
    target: str
    worker_id: str
    role: str


class DemandReporter:
    """Every registry is told, so that any of them can take over the balancing."""

    def __init__(self, replicas: Replicas, demand: Callable[[], Demand], tasks: Tasks) -> None:
        self.balance: Balance | None = None
        """None while no registry answers, or all are of a release that has no balancer."""
        self._replicas, self._demand, self._id = replicas, demand, new_boot_id()
        self._tasks = tasks
        self._told: set[_Notice] = set()
        """The notices that a registry has accepted, or that are on their way to it."""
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
        answers = {
            url: each for url in self._replicas.urls if isinstance(each := outcomes.get(url), Reply)
        }
        replies = {url: reply for url, answer in answers.items() if (reply := _read(answer))}
        balances = (reply.balance for reply in replies.values())
        self.balance = max(balances, key=_known_needs, default=None)
        self._note_refusal(answers.values())
        self._pass_on_switches(replies)
        interval = min((reply.interval for reply in replies.values()), default=RETRY_S)
        return max(SHORTEST_INTERVAL_S, min(interval, LONGEST_INTERVAL_S))

    def _note_refusal(self, answers: Iterable[Reply]) -> None:
        refusal = next((answer for answer in answers if answer.status in (401, 403)), None)
        if refusal and not self._is_locked_out:
            log.warning("the balancer will not know of this router's queue: %s", refusal.problem())
        self._is_locked_out |= refusal is not None

    def _pass_on_switches(self, replies: Mapping[str, DemandReply]) -> None:
        """Each registry is told once. A repeat would begin a switch again that it has given up."""
        wanted = {
            _Notice(source, url, worker_id, request.role): request
            for source, reply in replies.items()
            for worker_id, request in reply.switches.items()
            for url in self._replicas.urls
        }
        self._told = {each for each in self._told if each in wanted or each.source not in replies}
        for notice, request in wanted.items():
            reply = replies.get(notice.target)
            has_begun_it = reply is not None and notice.worker_id in reply.switches
            if notice not in self._told and not has_begun_it:
                self._tasks.start(self._pass_on(notice, request), f"a switch for {notice.target}")
            self._told.add(notice)

    async def _pass_on(self, notice: _Notice, request: RoleRequest) -> None:
        path, body = f"/workers/{notice.worker_id}/role", request.model_dump_json().encode()
        if not is_good(await self._replicas.call(notice.target, "POST", path, body)):
            self._told.discard(notice)  # The next report tries again.


def _known_needs(balance: Balance) -> int:
    """How many cohorts' needs a registry knows. One that has just started knows none."""
    return sum(advice.prefill.needed is not None for advice in balance.advice)


def _read(answer: Reply) -> DemandReply | None:
    try:
        return DemandReply.model_validate_json(answer.body) if answer.status == 200 else None
    except ValidationError:
        return None
