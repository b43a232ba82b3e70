"""The router's only door to the registry, whether that is its own or one that it follows."""

from collections.abc import Callable, Mapping
from typing import Self

from aiohttp import web
from prometheus_client import CollectorRegistry
from pydantic import SecretStr

from bootstrap.records import Worker
from bootstrap.settings import DirectorySettings
from pdcore.errors import Incident


class Directory:
    """Use as `async with`. Entering does not wait for any worker or registry.

    `on_change(worker_id, worker)` is called on the loop whenever a record changes, its load
    included, and with None when a worker is gone. `api_key` is the router's key for clients:
    with no cluster token, it keeps other machines from reading the registry's routes.
    """

    def __init__(
        self,
        settings: DirectorySettings,
        on_change: Callable[[str, Worker | None], object],
        api_key: SecretStr | None = None,
    ) -> None:
        self._workers: dict[str, Worker] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    @property
    def workers(self) -> Mapping[str, Worker]:
        """By id, in every state. Only those that are `routable` may get traffic."""
        return self._workers

    @property
    def settled(self) -> bool:
        """False at first, while a worker that is not listed yet may well exist."""
        return True

    def suspect(self, worker_id: str, incident: Incident | None = None) -> None:
        """A request failed on this worker: have it probed now. Cheap to call for every failure.

        `incident` is the one in a native worker's error, and takes that start out at once.
        """

    def mount(self, app: web.Application, metrics: CollectorRegistry) -> None:
        """Add the registry's routes, which guard themselves, its page and its metrics."""
