"""Sends a node's heartbeats from a thread, so that a busy event loop cannot make it look dead."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Self

from bootstrap.client import Heartbeats
from bootstrap.records import Heartbeat
from workers.settings import WorkerSettings

ANSWER_WAIT_S = 0.2
"""How long the thread waits for a fresh heartbeat before it repeats the last one."""


class ThreadedHeartbeats(Heartbeats):
    """Its methods are called on the node's loop, and so are `current` and `on_drain`.

    While that loop is busy, the last heartbeat is repeated with a new number from `sequence`.
    The repeats stop after --watchdog-timeout, so that a node that is stuck for good is found dead.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        current: Callable[[], Heartbeat | None],
        sequence: Iterator[int],
        on_drain: Callable[[], object],
    ) -> None:
        super().__init__(settings.registry, settings.cluster_token, self._fetch, self._pass_drain)
        self._make, self._sequence, self._drain = current, sequence, on_drain
        self._patience = settings.watchdog_timeout
        self._own_loop: asyncio.AbstractEventLoop | None = None
        self._request: Future[Heartbeat | None] | None = None
        self._latest: tuple[Heartbeat | None, float] = (None, -math.inf)

    async def __aenter__(self) -> Self:
        self._node_loop = asyncio.get_running_loop()
        self._own_loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(loop,), name="heartbeats", daemon=True).start()
        await self._on_thread(super().__aenter__())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._on_thread(super().__aexit__())
        loop, self._own_loop = self._own_loop, None
        assert loop is not None
        loop.call_soon_threadsafe(loop.stop)

    def wake(self) -> None:
        if self._own_loop:
            self._own_loop.call_soon_threadsafe(super().wake)

    async def flush(self, timeout: float = 1.0) -> None:
        await self._on_thread(super().flush(timeout))

    async def _on_thread(self, work: Coroutine[Any, Any, object]) -> None:
        assert self._own_loop is not None
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._own_loop))

    async def _refresh(self) -> Heartbeat | None:
        self._latest = (self._make(), time.monotonic())
        return self._latest[0]

    # These two run on the thread.

    def _fetch(self) -> Heartbeat | None:
        if self._request is None or self._request.done():
            self._request = asyncio.run_coroutine_threadsafe(self._refresh(), self._node_loop)
        try:
            return self._request.result(ANSWER_WAIT_S)
        except TimeoutError:
            beat, made_at = self._latest
        if beat is None or time.monotonic() - made_at >= self._patience:
            return None
        return beat.model_copy(update={"sequence": next(self._sequence)})

    def _pass_drain(self) -> None:
        self._node_loop.call_soon_threadsafe(self._drain)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
