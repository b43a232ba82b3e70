"""`GET /watch`: the table's changes since a cursor, for routers that follow this registry."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable

from bootstrap.records import Changes, Worker
from bootstrap.state.table import Table

BATCH_S = 0.25
"""Loads change with every heartbeat, so they are sent together, at most this often."""
MAX_REMOVALS = 1000


def standing(worker: Worker | None) -> tuple[object, ...]:
    """The fields whose change is sent to routers at once."""
    if worker is None:
        return ()
    links = tuple(link.standing for link in worker.links)
    return worker.state, worker.boot_id, worker.role, links, worker.incident, worker.unheard


class Feed:
    """Numbers each change. A cursor is a place in that order, for one start of the registry."""

    def __init__(self, table: Callable[[], Table]) -> None:
        self._table = table
        self._epoch = os.urandom(4).hex()
        self._version = self._urgent_version = self._oldest = 0
        self._changed: OrderedDict[str, int] = OrderedDict()
        """The version of each id's last change, oldest first."""
        self._standings: dict[str, tuple[object, ...]] = {}
        self._removed: dict[str, None] = {}
        self._news = asyncio.Event()

    def note(self, worker_id: str, worker: Worker | None) -> None:
        self._version += 1
        self._changed[worker_id] = self._version
        self._changed.move_to_end(worker_id)
        if self._standings.pop(worker_id, None) != (new := standing(worker)):
            self.wake()
        self._removed.pop(worker_id, None)
        if worker:
            self._standings[worker_id] = new
            return
        self._removed[worker_id] = None
        if len(self._removed) > MAX_REMOVALS:
            del self._removed[forgotten := next(iter(self._removed))]
            self._oldest = self._changed.pop(forgotten)

    def wake(self) -> None:
        self._urgent_version = self._version = self._version + 1
        self._news.set()
        self._news = asyncio.Event()

    async def wait(self, cursor: str, longest: float) -> None:
        """Wait until something has changed since this cursor, or `longest` has passed."""
        since, _ = self._read(cursor)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + longest
        while since is not None and self._urgent_version <= since and loop.time() < deadline:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(BATCH_S, deadline - loop.time())):
                    await self._news.wait()
            if self._version > since:
                return

    def changes(self, cursor: str, *, settled: bool, keys: bool) -> Changes:
        table = self._table()
        since, incidents_seen = self._read(cursor)
        ids = []
        for worker_id, version in reversed(self._changed.items()):
            if since is not None and version <= since:
                break
            ids.append(worker_id)
        workers = tuple(table.workers[key] for key in reversed(ids) if key in table.workers)
        incidents = table.incidents
        return Changes(
            cursor=f"{self._epoch}.{self._version}.{incidents.version}",
            settled=settled,
            whole=since is None,
            workers=workers,
            removed=tuple(key for key in ids if key in self._removed),
            incidents=None if incidents_seen == incidents.version else incidents.newest_first(),
            keys={w.id: w.api_key.get_secret_value() for w in workers if keys and w.api_key},
            lost=table.lost.workers(),
        )

    def is_recent(self, cursor: str) -> bool:
        """Whether the changes since this cursor are known, so that the whole table is not sent."""
        return self._read(cursor)[0] is not None

    def _read(self, cursor: str) -> tuple[int, int] | tuple[None, None]:
        """None for a cursor of another start of the registry, or one that is too old."""
        with contextlib.suppress(ValueError):
            epoch, version, incidents = cursor.split(".")
            if epoch == self._epoch and self._oldest <= int(version) <= self._version:
                return int(version), int(incidents)
        return None, None
