"""The keys that other ranks have put in a group's store, as the node passes them on."""

import threading
import time
from collections.abc import Callable

from workers.messages import Disconnect, Op, Scatter, StorePut, Transfer

_MAX_UNOPENED = 32
_MAX_KEYS = 4096


class Mailbox:
    """The keys of one link, or of the worker's own groups."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._on_close: Callable[[], None] | None = None
        self.on_preview: Callable[[Scatter | Transfer], None] | None = None
        """This is called with the link's ops as they arrive, perhaps long before their turn."""

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def put(self, key: str, value: bytes) -> None:
        with self._changed:
            if len(self._values) < _MAX_KEYS:
                self._values[key] = value
                self._changed.notify_all()

    def get(self, key: str, deadline: float) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or key in self, deadline - time.monotonic())
            if self._closed:
                raise ConnectionAbortedError("the link was closed")
            if key not in self:
                raise TimeoutError(f"another rank did not join in time (no {key!r} came)")
            return self._values[key]

    def when_closed(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, from the thread that closes the mailbox, or now if it is closed."""
        with self._changed:
            self._on_close = callback
            if self._closed:
                self.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            callback, self._on_close, self.on_preview = self._on_close, None, None
            if callback:
                callback()


class Mailboxes:
    """A rank's mailboxes. Keys for a link that is not open are kept, for the latest few links."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, Mailbox] = {}
        self._unopened: dict[int, Mailbox] = {}

    def deliver(self, put: StorePut) -> None:
        with self._lock:
            self._find(put.link).put(put.key, put.value)

    def preview(self, ops: list[Op]) -> None:
        """Show the links a plan that has just arrived, while earlier plans may still be running."""
        for op in ops:
            if isinstance(op, Disconnect):  # A stuck transfer can block the earlier plans.
                self.close(op.link)
            elif isinstance(op, Scatter | Transfer):
                mailbox = self._open.get(op.link)
                if on_preview := mailbox and mailbox.on_preview:
                    on_preview(op)

    def open(self, link: int) -> Mailbox:
        with self._lock:
            self._open[link] = self._find(link)
            self._unopened.pop(link, None)
            return self._open[link]

    def close(self, link: int) -> None:
        """Fail every wait for the link's keys, now or later."""
        with self._lock:
            self._find(link).close()
            self._open.pop(link, None)

    def _find(self, link: int) -> Mailbox:
        if link in self._open:
            return self._open[link]
        if link not in self._unopened and len(self._unopened) == _MAX_UNOPENED:
            del self._unopened[next(iter(self._unopened))]
        return self._unopened.setdefault(link, Mailbox())
