"""Takes an SGLang worker through a change of role: drain it, switch it, and see the new role."""

import asyncio
from collections.abc import Callable

from bootstrap.probing import switching
from bootstrap.probing.probe_client import ProbeClient
from bootstrap.probing.switching import SwitchError
from bootstrap.records import CHANGING, Worker
from bootstrap.state.entries import RoleSwitch
from bootstrap.state.table import Table

DRAIN_S = 900.0
"""The longest wait for SGLang's requests to end. After that it serves on in its old role."""
SHOW_S = 60.0
"""The longest wait for a probe to find it in its new role."""
LONGEST_POLL_S = 1.0


class SwitchRunner:
    """Carries out a switch that is already in the table, which keeps traffic from the worker."""

    def __init__(
        self,
        worker: Worker,
        switch: RoleSwitch,
        table: Table,
        clock: Callable[[], float],
        poll_s: float,
    ) -> None:
        self._worker, self._switch, self._table, self._clock = worker, switch, table, clock
        self._poll_s = min(poll_s, LONGEST_POLL_S)

    @property
    def is_under_way(self) -> bool:
        """False once the worker has its new role, or has died, restarted or been drained."""
        latest = self._table.workers.get(self._worker.id)
        if latest is None or latest.boot_id != self._worker.boot_id:
            return False
        return latest.shown_state == CHANGING and self._table.switch_of(latest.id) is self._switch

    async def run(self, client: ProbeClient) -> None:
        """Returns once the switch is no longer under way. Raises SwitchError if it fails."""
        worker, switch, deadline = self._worker, self._switch, self._clock() + DRAIN_S
        graph_gb = switching.graph_gb_for(worker, self._table.workers.values())
        had_peer = self._has_peer()
        # The first pause lets routers hear of the drain, and their last requests arrive.
        while await self._is_under_way_after_pause():
            if had_peer and not self._has_peer():
                raise SwitchError(f"it has since become the last {worker.role}", is_safe=True)
            if await switching.is_idle_or_switched(client, switch.role):
                switch.is_called = True
                if await switching.switch_sglang(client, switch.role, graph_gb):
                    await self._await_new_role()
                    return
                switch.is_called = False
            if self._clock() > deadline:
                raise SwitchError(f"it still held requests after {DRAIN_S:g} s", is_safe=True)

    def _has_peer(self) -> bool:
        """Whether another ready worker can do this one's present job."""
        worker = self._worker
        others = (w for w in self._table.workers.values() if w.routable and w.id != worker.id)
        return any(
            (w.model, w.role) == (worker.model, worker.role) and w.pairs_with(worker)
            for w in others
        )

    async def _await_new_role(self) -> None:
        self._table.identify_again(self._worker.id, self._clock())
        deadline = self._clock() + SHOW_S
        while await self._is_under_way_after_pause():
            if self._clock() > deadline:
                raise SwitchError("it was told to switch, but shows no new role", is_safe=False)

    async def _is_under_way_after_pause(self) -> bool:
        await asyncio.sleep(self._poll_s)
        return self.is_under_way
