"""The router's interface to the registry, whether it embeds one or follows standalone ones."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from aiohttp import web
from prometheus_client import CollectorRegistry
from pydantic import SecretStr

from bootstrap.api.app import Routes
from bootstrap.api.metrics import Collector
from bootstrap.records import Demand, Worker
from bootstrap.replication.following import Following
from bootstrap.running.journal import Journal
from bootstrap.running.registry import Registry
from bootstrap.settings import DirectorySettings
from bootstrap.state.roster import OnChange
from bootstrap.state.serving import Exclusions
from pdcore.errors import Incident

log = logging.getLogger(__name__)


class Directory:
    """The workers that a router may use. Use it in `async with`, which does not wait for any.

    `on_change(worker_id, worker)` is called on the loop whenever a record changes, its load
    included, and with None when a worker is gone. `api_key` is the router's key for clients:
    with no cluster token, the registry's routes want it from other machines. `exclusions` gives
    what the router cannot use, which `/status` and the metrics take into account. `demand` gives
    the load that only this router knows, for the balancer; it is called about once a second.
    """

    def __init__(
        self,
        settings: DirectorySettings,
        on_change: OnChange,
        api_key: SecretStr | None = None,
        exclusions: Callable[[], Exclusions] = Exclusions,
        demand: Callable[[], Demand] = dict,
    ) -> None:
        self._exclusions = exclusions
        self._settings, self._on_change, self._api_key = settings, on_change, api_key
        self._journal = Journal()
        kind = Following if settings.registry else Registry
        self._source = kind(settings, self._changed, demand)

    async def __aenter__(self) -> Self:
        await self._source.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._source.__aexit__()

    @property
    def workers(self) -> Mapping[str, Worker]:
        """By id, in every state. Only those that are `routable` may get traffic."""
        return self._source.workers

    @property
    def lost(self) -> Sequence[Worker]:
        """For each model that has no worker listed, its last worker, if that one crashed."""
        return self._source.lost

    @property
    def settled(self) -> bool:
        """False at first, while a worker that is not listed yet may well exist."""
        return self._source.settled

    def suspect(self, worker_id: str, incident: Incident | None = None) -> None:
        """A request failed on this worker: probe it now. This is cheap enough for every failure.

        `incident` comes from a native worker's error, and marks that boot id dead at once.
        """
        self._source.suspect(worker_id, incident)

    def mount(self, app: web.Application, metrics: CollectorRegistry) -> None:
        """Add the registry's routes, which guard themselves, its page and its metrics."""
        token, read_only = self._settings.cluster_token, self._settings.read_only_token
        Routes(self._source, token, self._api_key, self._exclusions, read_only).add_to(app)
        metrics.register(Collector(self._source, self._exclusions))

    def _changed(self, worker_id: str, worker: Worker | None) -> None:
        self._journal.note(worker_id, worker)
        try:
            self._on_change(worker_id, worker)
        except Exception:  # A fault in the router must not leave the table half changed.
            log.exception("the router failed to take in a change of worker %s", worker_id)
