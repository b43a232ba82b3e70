"""Bounds on what one request may cost the loop that also has to receive heartbeats."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web

from pdcore.bodies import parse_object, read_body
from pdcore.errors import ApiError

MAX_WAITING = 64
FREE_S = 0.002
"""Work that takes no longer than this earns no pause."""
PAUSE_PER_SECOND_OF_WORK = 3
SMALL_BODY_BYTES = 2**16
"""A body up to this size, such as a usual heartbeat, is parsed at once."""
T = TypeVar("T")


class Pacer:
    """Runs costly work one piece at a time, and leaves the loop free for a while after each.

    A flood of such requests then gets a quarter of the loop's time, instead of all of it.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._resume_at = 0.0

    async def run(self, work: Callable[[], T]) -> T:
        """Raises ApiError if too many are waiting."""
        if self._waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} costly requests of this kind are waiting; try again"
            raise ApiError(503, "registry_busy", message, headers={"Retry-After": "1"})
        self._waiting += 1
        try:
            async with self._turn:
                if (pause := self._resume_at - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                return self._timed(work)
        finally:
            self._waiting -= 1

    def _timed(self, work: Callable[[], T]) -> T:
        started = time.thread_time()  # Time lost to other processes must not lengthen the pause.
        try:
            return work()
        finally:
            if (cost := time.thread_time() - started) > FREE_S:
                self._resume_at = time.monotonic() + cost * PAUSE_PER_SECOND_OF_WORK


class BodyReader:
    """Reads JSON objects of one kind, and checks their size before it parses them."""

    def __init__(self, max_bytes: int, max_values: int) -> None:
        self._max_bytes, self._max_values = max_bytes, max_values
        self._pacer = Pacer()

    async def read(
        self, request: web.Request, build: Callable[[dict[str, Any]], T], *, optional: bool = False
    ) -> T:
        """Raises ApiError. With `optional`, a blank body counts as an empty object."""
        raw = await read_body(request, self._max_bytes)

        def parse() -> T:
            # Each JSON value follows one of these. Those inside strings only raise the count.
            if sum(map(raw.count, (b",", b"[", b"{"))) > self._max_values:
                message = f"the body is over the limit of {self._max_values} JSON values"
                raise ApiError(413, "body_too_large", message)
            return build({} if optional and not raw.strip() else parse_object(raw))

        return parse() if len(raw) <= SMALL_BODY_BYTES else await self._pacer.run(parse)
