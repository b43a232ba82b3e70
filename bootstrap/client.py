"""How a worker's node sends its heartbeats."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self

from pydantic import SecretStr

from bootstrap.calls import Caller, CallError
from bootstrap.records import HEARTBEAT_INTERVAL_S, Heartbeat, HeartbeatReply
from pdcore.auth import bearer
from pdcore.tasks import Tasks

log = logging.getLogger(__name__)

SEND_TIMEOUT_S = 2.0
LONGEST_INTERVAL_S = 2.0

HeartbeatProblem = Literal["unreachable", "refused"]


class Heartbeats:
    """Sends to each registry from its own task, so that a frozen one delays no other.

    `current` gives the node's heartbeat with a new `sequence`, or None while it has none.
    The connection stays open, so that a registry sees it close as soon as the node is killed.
    """

    def __init__(
        self,
        registries: Sequence[str],
        token: SecretStr | None,
        current: Callable[[], Heartbeat | None],
        on_drain: Callable[[], object],
    ) -> None:
        self._token = token
        self._current, self._on_drain = current, on_drain
        self._wakes = {url: asyncio.Event() for url in registries}
        self._problems: dict[str, HeartbeatProblem] = {}
        self._statuses: dict[str, int | None] = dict.fromkeys(registries, 0)
        """Each registry's last answer: None if it gave none, and 0 before the first heartbeat.

        The keys never change, so another thread may read it.
        """
        self._intervals: dict[str, float] = {}
        self._balancers: dict[str, str] = {}
        """By URL, the id of each registry that answers and offers to choose roles."""
        self._draining = False
        self._caller, self._tasks = Caller(keep_alive=True), Tasks()

    async def __aenter__(self) -> Self:
        await self._caller.__aenter__()
        for url in self._wakes:
            self._tasks.start(self._keep_sending(url), f"heartbeats to {url}")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        await self._caller.__aexit__()

    @property
    def problems(self) -> Mapping[str, HeartbeatProblem]:
        """The registries whose last heartbeat failed, by URL."""
        return self._problems

    def accepted_by(self, url: str) -> bool:
        return self._statuses.get(url) == 200

    @property
    def locked_out(self) -> str:
        """Says so if a registry refuses our token and none accepts us. Otherwise it is empty."""
        refusing = [url for url, status in self._statuses.items() if status in (401, 403)]
        if not refusing or 200 in self._statuses.values():
            return ""
        return f"registry {refusing[0]} refuses our heartbeats: give both the same --cluster-token"

    def wake(self) -> None:
        """Send now: the node's state has changed."""
        for wake in self._wakes.values():
            wake.set()

    async def flush(self, timeout: float = 1.0) -> None:
        """Send one more heartbeat and wait for the replies, as before an exit."""
        await asyncio.gather(*(self._send(url, timeout) for url in self._wakes))

    async def _keep_sending(self, url: str) -> None:
        wake = self._wakes[url]
        while True:
            wake.clear()
            try:
                await self._send(url, SEND_TIMEOUT_S)
            except Exception:  # If this loop ended, a working node would look dead.
                log.exception("could not send a heartbeat")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._intervals.get(url, HEARTBEAT_INTERVAL_S)):
                    await wake.wait()

    async def _send(self, url: str, timeout: float) -> None:
        if (beat := self._current()) is None:
            return
        if self._balancers:
            beat = beat.model_copy(update={"balancer": min(self._balancers.values())})
        body = beat.model_dump_json().encode()
        headers = bearer(self._token) | {"Content-Type": "application/json"}
        try:
            reply = await self._caller.call("PUT", f"{url}/ranks", timeout, headers, body)
        except CallError as error:
            self._note(url, None, f"cannot be reached ({error})")
            return
        if reply.status != 200:
            self._note(url, reply.status, f"refuses our heartbeats ({reply.problem()})")
            return
        self._note(url, 200)
        answer = HeartbeatReply.model_validate(reply.json())
        self._intervals[url] = min(max(answer.interval, HEARTBEAT_INTERVAL_S), LONGEST_INTERVAL_S)
        if answer.balancer:
            self._balancers[url] = answer.balancer
        if answer.drain and not self._draining:
            self._draining = True
            self._on_drain()

    def _note(self, url: str, status: int | None, problem: str = "") -> None:
        self._balancers.pop(url, None)
        if self._statuses[url] == status:
            return
        self._statuses[url] = status
        if status == 200:
            self._problems.pop(url, None)
            log.info("registered with %s", url)
        else:
            self._problems[url] = "refused" if status else "unreachable"
            log.warning("registry %s %s; will keep trying", url, problem)
