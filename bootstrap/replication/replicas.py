"""A router's calls to the registries that it was given."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError

from bootstrap.calls import Caller, CallError, Reply
from bootstrap.records import Changes
from bootstrap.settings import DirectorySettings
from pdcore.auth import bearer
from pdcore.errors import ApiError
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

WAIT_S = 1.0
"""How long a registry may hold a poll."""
TIMEOUT_S = 2.0
STRAGGLER_S = 0.1
RETRY_S = 0.5
OWED_S = 600.0
"""How long a change is kept for a registry that has missed it."""
MAX_OWED = 10_000
MAX_TABLE_BYTES = 2**28


@dataclass(frozen=True, slots=True)
class _Change:
    method: str
    path: str
    body: bytes | None
    expires: float
    outdated: Callable[[], bool]


class Replicas:
    """Sends each change to every registry, and keeps it for those that miss it."""

    def __init__(self, settings: DirectorySettings) -> None:
        self.urls: Sequence[str] = list(dict.fromkeys(settings.registry))
        self._token = settings.cluster_token
        self._owed: dict[str, list[_Change]] = {url: [] for url in self.urls}
        self._caller, self._tasks = Caller(settings.worker_tls, keep_alive=True), Tasks()

    async def __aenter__(self) -> Self:
        await self._caller.__aenter__()
        for url in self.urls:
            self._tasks.start(self._catch_up(url), f"changes owed to {url}")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        await self._caller.__aexit__()

    @property
    def _headers(self) -> dict[str, str]:
        """They are made for each call, since a reload can change the token."""
        return bearer(self._token) | {"Content-Type": "application/json"}

    def owes(self, url: str) -> bool:
        return bool(self._owed[url])

    async def poll(self, url: str, cursor: str) -> Changes:
        """Raises CallError."""
        path = f"/watch?cursor={cursor}&wait={WAIT_S:g}&keys=true"
        reply = await self._caller.call(
            "GET", url + path, WAIT_S + TIMEOUT_S, self._headers, limit=MAX_TABLE_BYTES
        )
        if reply.status != 200:
            raise CallError("failing", reply.problem())
        try:
            return Changes.model_validate_json(reply.body)
        except ValidationError:
            raise CallError("failing", "its reply is not a registry's") from None

    async def tell(
        self, method: str, path: str, body: bytes | None
    ) -> dict[str, Reply | CallError]:
        """Call every registry once."""
        replies = await asyncio.gather(*(self.call(url, method, path, body) for url in self.urls))
        return dict(zip(self.urls, replies, strict=True))

    async def relay(self, method: str, path: str, body: bytes) -> dict[str, Reply | CallError]:
        """Like `tell`, but once one registry has accepted, a silent one is not waited for.

        A node sends no heartbeat until its last is answered, so a long wait would end its lease.
        """
        outcomes: dict[str, Reply | CallError] = {}

        async def call(url: str) -> None:
            outcomes[url] = await self.call(url, method, path, body)

        calls = {self._tasks.start(call(url), f"{method} {url}{path}") for url in self.urls}
        while calls and not any(map(is_good, outcomes.values())):
            _, calls = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        if calls:
            await asyncio.wait(calls, timeout=STRAGGLER_S)
        return dict(outcomes)

    async def change(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        outdated: Callable[[], bool] = lambda: False,
    ) -> list[str]:
        """Make an operator's change everywhere. Raises ApiError if no registry took it.

        Returns the registries that missed it. They get it later, unless it is `outdated` by then.
        """
        # A registry that has missed earlier changes must get those first.
        urls = [url for url in self.urls if not self._owed[url]] or self.urls
        replies = await asyncio.gather(*(self.call(url, method, path, body) for url in urls))
        outcomes = dict(zip(urls, replies, strict=True))
        accepted(outcomes)
        behind = [url for url in self.urls if self._owed[url] or not _answered(outcomes.get(url))]
        for url in behind:
            self._owed[url].append(_Change(method, path, body, time.monotonic() + OWED_S, outdated))
            del self._owed[url][:-MAX_OWED]
        return behind

    async def call(self, url: str, method: str, path: str, body: bytes | None) -> Reply | CallError:
        """Call one registry once."""
        try:
            return await self._caller.call(method, url + path, TIMEOUT_S, self._headers, body)
        except CallError as error:
            return error

    async def _catch_up(self, url: str) -> None:
        owed = self._owed[url]
        while True:
            owed[:] = [change for change in owed if not change.outdated()]
            while owed:
                change = owed[0]
                if time.monotonic() > change.expires:
                    log.error("registry %s never got %s %s", url, change.method, change.path)
                elif not _answered(await self.call(url, change.method, change.path, change.body)):
                    break
                if owed[0] is change:
                    del owed[0]
            await asyncio.sleep(RETRY_S)


def is_good(outcome: Reply | CallError) -> bool:
    return isinstance(outcome, Reply) and outcome.status < 300


def _answered(outcome: Reply | CallError | None) -> bool:
    return isinstance(outcome, Reply) and outcome.status < 500


def accepted(outcomes: dict[str, Reply | CallError]) -> list[Reply]:
    """The good replies. With none, raises a registry's own refusal, or says that all are down."""
    replies = [outcome for outcome in outcomes.values() if isinstance(outcome, Reply)]
    if good := [reply for reply in replies if is_good(reply)]:
        return good
    for reply in replies:
        error = reply.json().get("error")
        if isinstance(error, dict) and reply.status not in (401, 403):
            raise ApiError(reply.status, str(error.get("code")), str(error.get("message")))
    why = "; ".join(
        f"{url}: {outcome.problem() if isinstance(outcome, Reply) else outcome}"
        for url, outcome in outcomes.items()
    )
    raise ApiError(503, "registry_unavailable", f"no registry confirmed the change ({why})")
