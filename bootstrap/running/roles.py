"""Runs the balancer, and carries out the changes of role that it or an operator asks for."""

import asyncio
import logging
import time
from collections.abc import Callable

from bootstrap.calls import Caller
from bootstrap.probing import switching
from bootstrap.probing.probe_client import ProbeClient
from bootstrap.probing.switching import SwitchError
from bootstrap.records import Demand, RoleRequest, Worker, new_boot_id
from bootstrap.roles.balancer import Balancer, Change
from bootstrap.roles.history import History
from bootstrap.roles.refusals import check_change
from bootstrap.roles.reports import Balance, DemandReply, DemandReport, RoleChange
from bootstrap.running.switch_runner import SwitchRunner
from bootstrap.settings import TableSettings
from bootstrap.state.entries import RoleSwitch
from bootstrap.state.probe_results import Probe
from bootstrap.state.table import Table
from pdcore.errors import ApiError
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

MAX_ROUTERS = 1000
REPORT_S = 3.0
"""A router's report counts for this long, or for three of the balancer's steps if that is more."""
ADVICE_WINDOWS = 20
"""A model's advice is logged at most once in this many windows."""


class RoleController:
    """One registry's balancer and history. Its work runs in `tasks`, which the registry closes."""

    def __init__(
        self,
        settings: TableSettings,
        table: Table,
        clock: Callable[[], float],
        caller: Caller,
        tasks: Tasks,
    ) -> None:
        # Ids sort by the time of the start, so workers keep to the oldest registry that they reach.
        self.balancer, self.history = Balancer(settings.balance_rules(), new_boot_id()), History()
        self._settings, self._table, self._clock = settings, table, clock
        self._caller, self._tasks = caller, tasks
        self._reports: dict[str, tuple[float, Demand]] = {}
        self._own_switches: dict[str, RoleRequest] = {}
        self._quiet_until: dict[str, float] = {}

    @property
    def balance(self) -> Balance:
        return Balance(advice=self.balancer.advice, changes=self.history.newest_first())

    def note(self, worker_id: str, worker: Worker | None) -> None:
        """Call this with each new record."""
        for change in self.history.note(worker_id, worker, time.time()):
            _log(change)

    def report(self, report: DemandReport) -> DemandReply:
        """Take the figures of a router that follows this registry."""
        now, step = self._clock(), self.balancer.rules.step
        self._reports.pop(report.router, None)
        self._reports[report.router] = now + max(REPORT_S, 3 * step), report.models
        if len(self._reports) > MAX_ROUTERS:
            del self._reports[next(iter(self._reports))]
        return DemandReply(balance=self.balance, interval=step, switches=self._own_switches)

    async def change(self, worker: Worker, request: RoleRequest) -> None:
        """Begin a change, unless the worker has this role or is taking it. Raises ApiError."""
        check_change(worker, request.role)
        if worker.capabilities.sends_heartbeats:
            # Its record may be a moment old, so the worker itself says what role it has.
            if worker.can_change_role:
                await switching.ask_native(self._client_for(worker), request)
        elif request.role not in (worker.role, worker.next_role):
            self._begin_switch(Change(worker, request))

    async def keep_balancing(self, demand: Callable[[], Demand]) -> None:
        """`demand` gives the figures of the router that embeds this registry."""
        while True:
            try:
                self._step(demand())
            except Exception:  # If this loop ended, a lost role would never be replaced.
                log.exception("the balancer failed")
            await asyncio.sleep(self.balancer.rules.step)

    def _step(self, own_demand: Demand) -> None:
        now = self._clock()
        self._reports = {key: report for key, report in self._reports.items() if report[0] > now}
        demands = [own_demand, *(demand for _, demand in self._reports.values())]
        for change in self.balancer.step(self._table.workers, demands, now):
            if change.worker.capabilities.sends_heartbeats:
                self._tasks.start(self._ask(change), f"the role of {change.worker.url}")
            else:
                self._own_switches[change.worker.id] = change.request
                self._begin_switch(change)
        self._log_advice(now)

    def _log_advice(self, now: float) -> None:
        self._quiet_until = {model: at for model, at in self._quiet_until.items() if at > now}
        for advice in self.balancer.advice:
            if advice.is_for_operator and advice.model not in self._quiet_until:
                self._quiet_until[advice.model] = now + ADVICE_WINDOWS * self.balancer.rules.window
                log.info("advice on the roles of %s: %s", advice.model, advice.text)

    async def _ask(self, change: Change) -> None:
        try:
            await self.change(*change)
        except ApiError as error:
            if error.code not in ("role_changed", "role_changing"):  # Someone else was first.
                self._fail(change, error.message)

    def _begin_switch(self, change: Change) -> None:
        worker, request = change
        switch = RoleSwitch(request.role, request.reason)
        self._table.set_switch(worker.id, switch, self._clock())
        self._tasks.start(self._switch(change, switch), f"the role of {worker.url}")

    async def _switch(self, change: Change, switch: RoleSwitch) -> None:
        """SGLang can switch only while it is idle, so it gets no traffic until it has."""
        worker_id, table = change.worker.id, self._table
        runner = SwitchRunner(change.worker, switch, table, self._clock, self.balancer.rules.step)
        try:
            await runner.run(self._client_for(change.worker))
        except SwitchError as error:
            kept_out = "" if error.is_safe else "; it gets no traffic until it restarts"
            if runner.is_under_way:  # Otherwise the worker's record already shows why it ended.
                self._fail(change, f"{error}{kept_out}")
                if kept_out:
                    table.drain(worker_id, self._clock())
        finally:
            if table.switch_of(worker_id) is switch:
                table.set_switch(worker_id, None, self._clock())
            if self._own_switches.get(worker_id) is change.request:
                del self._own_switches[worker_id]
        if (worker := table.workers.get(worker_id)) is None or worker.role != switch.role:
            self.balancer.refused(change, self._clock())

    def _fail(self, change: Change, problem: str) -> None:
        worker, request = change
        self.balancer.refused(change, self._clock())
        _log(self.history.fail(worker, request.role, request.reason, problem, time.time()))

    def _client_for(self, worker: Worker) -> ProbeClient:
        spec, timeout = self._table.spec_of(worker.id), self._settings.health_check_timeout_secs
        native = worker.capabilities.takes_cluster_token
        probe = Probe(worker.id, spec, self._clock(), timeout, native=native)
        return ProbeClient(probe, self._settings, self._caller, timeout)


def _log(change: RoleChange) -> None:
    log.log(logging.WARNING if change.problem else logging.INFO, "%s", change)
