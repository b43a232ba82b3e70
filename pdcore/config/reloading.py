"""Reads a service's config file and secret files again when they change, and on SIGHUP."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from pdcore.config.keyring import Keyring
from pdcore.config.sources import Contents, Reading, Sources
from pdcore.errors import FatalError

log = logging.getLogger(__name__)

POLL_S = 1.0
SETTLE_S = 1.0
"""How long the files must stay the same, so that one that is half written is not taken."""
_GUARDS = ("cluster_token", "api_key")
"""A reload may not remove these, since that would open the service to everyone."""


class Reloader(Collector):
    """Keeps a service's secrets and sections up to date while its `async with` block runs.

    A thread compares the files' bytes, which also sees a swapped symlink, and parses them. Only
    the result reaches the loop. A reload is applied whole or not at all.
    """

    def __init__(self, sources: Sources[Any], first: Reading[Any]) -> None:
        self._sources, self._first = sources, first
        self.keyrings = {name: Keyring(values) for name, values in first.secrets.items()}
        self.sections = first.sections
        self._listener: Callable[[Any], object] = lambda sections: None
        self._results = {"applied": 0, "rejected": 0}
        self._is_good, self._awaiting_restart = True, 0
        self._wake, self._stopped = threading.Event(), threading.Event()

    def subscribe(self, listener: Callable[[Any], object]) -> None:
        """Call `listener` with the sections now, and after each reload has changed the secrets.

        It rejects a reload by raising ValueError before it changes anything.
        """
        self._listener = listener
        listener(self.sections)

    def reload(self) -> None:
        """Read the files again, even if they have not changed."""
        self._wake.set()

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._warn(self._first)
        # It is a daemon, so that a read from a hung mount cannot keep the process from ending.
        threading.Thread(target=self._watch, args=(loop,), name="reload", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopped.set()
        self._wake.set()

    def collect(self) -> Iterator[Metric]:
        reloads = CounterMetricFamily(
            "pdgate_config_reloads", "Reloads of the config and secret files.", labels=["result"]
        )
        for result, count in self._results.items():
            reloads.add_metric([result], count)
        yield reloads
        yield GaugeMetricFamily(
            "pdgate_config_last_reload_successful",
            "0 while the files are bad and the last good ones stand.",
            self._is_good,
        )
        yield GaugeMetricFamily(
            "pdgate_config_settings_awaiting_restart",
            "Settings that have changed in the file and need a restart.",
            self._awaiting_restart,
        )

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        seen = self._first.contents
        while not self._stopped.is_set():
            is_asked = self._wake.wait(POLL_S)
            before = {path: self._sources.fetch(path) for path in seen}
            if before == seen and not is_asked:
                continue
            time.sleep(SETTLE_S)
            self._wake.clear()
            after: Contents = {}
            outcome = self._read(after)
            if any(before.get(path, data) != data for path, data in after.items()):
                self._wake.set()
            elif not self._stopped.is_set():
                seen = after
                with contextlib.suppress(RuntimeError):  # The loop has just closed.
                    loop.call_soon_threadsafe(self._finish, outcome)

    def _read(self, contents: Contents) -> Reading[Any] | str:
        """What the files say now, or what is wrong with them."""
        try:
            return self._sources.read(contents)
        except FatalError as error:
            return str(error)
        except Exception as error:  # Its text could quote a secret, and the thread must go on.
            return f"the files could not be read ({type(error).__name__})"

    def _finish(self, outcome: Reading[Any] | str) -> None:
        problem = outcome if isinstance(outcome, str) else self._apply(outcome)
        self._is_good = not problem
        self._results["rejected" if problem else "applied"] += 1
        if problem:
            log.error("the last good configuration stands: %s", problem)

    def _apply(self, new: Reading[Any]) -> str:
        """Returns why nothing was changed, or an empty string."""
        old = {name: keyring.values for name, keyring in self.keyrings.items()}
        for name in _GUARDS:
            if old.get(name) and not new.secrets[name]:
                return f"{self._sources.path}: {name} is gone, and only a restart can remove it"
        self._set_secrets(new.secrets)
        try:
            self._listener(new.sections)
        except ValueError as error:
            self._set_secrets(old)
            return f"{self._sources.path}: {error}"
        changed = [name for name in old if old[name] != new.secrets[name]]
        if self.sections and new.sections:
            changed += _differences(self.sections, new.sections)
        self.sections = new.sections
        log.info("reloaded the configuration; changed: %s", ", ".join(changed) or "nothing")
        self._warn(new)
        return ""

    def _set_secrets(self, secrets: Mapping[str, tuple[str, ...]]) -> None:
        for name, values in secrets.items():
            self.keyrings[name].values = values

    def _warn(self, reading: Reading[Any]) -> None:
        path = self._sources.path
        for name in reading.overridden:
            log.warning("%s: %s has no effect, since a flag or a variable sets it", path, name)
        changed = _differences(self._first.settings, reading.settings)
        stale = [name for name in changed if name.removesuffix("_file") not in self.keyrings]
        self._awaiting_restart = len(stale)
        if stale:
            log.warning("%s: a restart is needed to change %s", path, ", ".join(stale))


def _differences(old: BaseModel, new: BaseModel) -> list[str]:
    return [name for name, value in new if value != getattr(old, name)]
