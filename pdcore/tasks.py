"""Background tasks with an owner, and a clock that stops while the process is frozen."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self

log = logging.getLogger(__name__)


class Tasks:
    """Owns background tasks. It logs their exceptions, and cancels them when its block ends.

    Unlike in a `TaskGroup`, one task's failure does not cancel the others. `on_error` is called
    with the exception.
    """

    def __init__(self, on_error: Callable[[BaseException], object] | None = None) -> None:
        self._live: set[asyncio.Task[Any]] = set()
        self._on_error = on_error

    def __len__(self) -> int:
        return len(self._live)

    def start(self, work: Coroutine[Any, Any, object], name: str) -> asyncio.Task[Any]:
        task = asyncio.create_task(work, name=name)
        self._live.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._live.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("task %r failed", task.get_name(), exc_info=error)
            if self._on_error:
                self._on_error(error)

    async def close(self, timeout: float = 5.0) -> None:
        for task in self._live:
            task.cancel()
        if self._live:
            await asyncio.wait(self._live, timeout=timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AwakeClock:
    """Monotonic seconds, less the time for which this process was frozen or its loop blocked.

    Timeouts use it, so that a process that wakes does not blame its peers. A gap between two
    readings counts for at most `longest_gap`, so read it more often than that.
    """

    def __init__(self, longest_gap: float = 0.5, source: Callable[[], float] = time.monotonic):
        self._longest_gap, self._source = longest_gap, source
        self._last_reading, self._now = source(), 0.0

    def __call__(self) -> float:
        reading = self._source()
        self._now += min(reading - self._last_reading, self._longest_gap)
        self._last_reading = reading
        return self._now
