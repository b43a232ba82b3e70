"""Runs the balancer, and carries out the changes of role that it or an operator asks for."""

import asyncio
import logging
import time
from collections.abc import Callable

from bootstrap.calls import Caller
from bootstrap.probing import switching
from bootstrap.probing.switching import SwitchError
from bootstrap.probing.visit import Visit
from bootstrap.records import CHANGING, Demand, RoleRequest, Worker, new_boot_id
from bootstrap.roles.advice import Balance, DemandReply, DemandReport, RoleChange
from bootstrap.roles.balancer import Balancer, Change
from bootstrap.roles.history import History
from bootstrap.roles.refusals import check_change
from bootstrap.settings import TableSettings
from bootstrap.state.entries import Switch
from bootstrap.state.probe_results import Probe
from bootstrap.state.table import Table
from pdcore.errors import ApiError
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

MAX_ROUTERS = 1000
REPORT_S = 3.0
"""A router's report stands for this long, or for three of the balancer's steps."""
DRAIN_S = 900.0
"""The longest wait for SGLang's requests to end. After that it serves on in its old role."""
SHOW_S = 60.0
"""The longest wait for a probe to find it in its new role."""
LONGEST_POLL_S = 1.0
ADVICE_WINDOWS = 20
"""A model's advice is logged at most once in this time."""


class Roles:
    """The registry's part in roles. Its work runs in `tasks`, which the registry closes."""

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
                await switching.ask_native(self._visit(worker), request)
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
        switch = Switch(request.role, request.reason)
        self._table.set_switch(worker.id, switch, self._clock())
        self._tasks.start(self._switch(change, switch), f"the role of {worker.url}")

    async def _switch(self, change: Change, switch: Switch) -> None:
        """SGLang can switch only while it is idle, so it gets no traffic until it has."""
        worker_id, table = change.worker.id, self._table
        try:
            await self._drain_and_switch(change.worker, switch)
        except SwitchError as error:
            kept_out = "" if error.is_safe else "; it gets no traffic until it restarts"
            if self._is_changing(change.worker, switch):  # Otherwise its record has said why.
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

    async def _drain_and_switch(self, worker: Worker, switch: Switch) -> None:
        """Returns early if the worker dies, restarts or is drained for good. Raises SwitchError."""
        visit, deadline = self._visit(worker), self._clock() + DRAIN_S
        graph_gb = switching.graph_gb_for(worker, self._table.workers.values())
        had_peer = self._has_peer(worker)
        # The first pause lets routers hear of the drain, and their last requests arrive.
        while await self._is_still_changing(worker, switch):
            if had_peer and not self._has_peer(worker):
                raise SwitchError(f"it has since become the last {worker.role}", is_safe=True)
            if await switching.is_idle_or_switched(visit, switch.role):
                switch.is_called = True
                if await switching.switch_sglang(visit, switch.role, graph_gb):
                    await self._await_new_role(worker, switch)
                    return
                switch.is_called = False
            if self._clock() > deadline:
                raise SwitchError(f"it still held requests after {DRAIN_S:g} s", is_safe=True)

    def _has_peer(self, worker: Worker) -> bool:
        """Whether another ready worker can do its present job."""
        others = (w for w in self._table.workers.values() if w.routable and w.id != worker.id)
        return any(
            (w.model, w.role) == (worker.model, worker.role) and w.pairs_with(worker)
            for w in others
        )

    async def _await_new_role(self, worker: Worker, switch: Switch) -> None:
        self._table.identify_again(worker.id, self._clock())
        deadline = self._clock() + SHOW_S
        while await self._is_still_changing(worker, switch):
            if self._clock() > deadline:
                raise SwitchError("it was told to switch, but shows no new role", is_safe=False)

    async def _is_still_changing(self, worker: Worker, switch: Switch) -> bool:
        """Pauses first."""
        await asyncio.sleep(min(self.balancer.rules.step, LONGEST_POLL_S))
        return self._is_changing(worker, switch)

    def _is_changing(self, worker: Worker, switch: Switch) -> bool:
        now = self._table.workers.get(worker.id)
        is_same = now and now.boot_id == worker.boot_id and now.shown_state == CHANGING
        return bool(is_same) and self._table.switch_of(worker.id) is switch

    def _fail(self, change: Change, problem: str) -> None:
        worker, request = change
        self.balancer.refused(change, self._clock())
        _log(self.history.fail(worker, request.role, request.reason, problem, time.time()))

    def _visit(self, worker: Worker) -> Visit:
        spec, timeout = self._table.spec_of(worker.id), self._settings.health_check_timeout_secs
        native = worker.capabilities.takes_cluster_token
        probe = Probe(worker.id, spec, self._clock(), timeout, native=native)
        return Visit(probe, self._settings, self._caller, timeout)


def _log(change: RoleChange) -> None:
    log.log(logging.WARNING if change.problem else logging.INFO, "%s", change)
