"""Relays one attempt's stream to the client in whole events, starting at its first token."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from router.metrics import Histogram
from router.request.calls import Sink
from router.stream.events import (
    MAX_EVENT_BYTES,
    MalformedReply,
    Splitter,
    Usage,
    as_event,
    content_of,
    data_of,
    outcomes_of,
)
from router.stream.progress import PILE_BYTES, Progress

Amend = Callable[[bytes], bytes]
"""Rewrites the JSON of a reply or an event. It drops an event by returning nothing."""

_UNFINISHED = (b'"finish_reason":null', b'"finish_reason": null')
"""Markers of an event that can pass unread. Text cannot fake one, since its quotes are escaped."""

_TOOL_CALL = re.compile(rb'"(?:tool_calls":\s*\[\s*|function_call":\s*)\{')


def _count_unfinished(data: bytes, marker: bytes) -> int:
    """The number of events in `data` if all are whole and have the marker, and otherwise 0."""
    events = data.split(b"\n\n")
    if events.pop():
        return 0
    for event in events:
        if event.rfind(marker) < 0:  # it is near the end, and `in` takes twice as long
            return 0
    return len(events)


class Watcher(Protocol):
    """The relay tells this object how the stream goes."""

    def on_first_token(self) -> None: ...

    def on_slow_reader(self) -> None: ...

    def on_done(self) -> None: ...

    def on_error_event(self, data: bytes) -> None: ...

    def on_malformed(self, why: str) -> None: ...


class Relay:
    """Events that say they are unfinished pass unread. Only the others are parsed.

    The events before the first token are held back, so that a failure is still a status or an
    unseen retry. So are those after a finish, until `[DONE]` proves the answer whole.
    """

    __slots__ = (
        *("_gaps", "_held", "_in_call", "_marker", "_owed", "_spelling", "_splitter", "_watcher"),
        *("accepts_abort", "amends", "flowing", "heard_at", "holds_calls", "is_shut", "on_quiet"),
        *("_ready", "progress", "sink", "usage"),
    )

    def __init__(
        self, watcher: Watcher, sink: Sink, progress: Progress, gaps: Histogram, choices: int
    ) -> None:
        self._watcher: Watcher | None = watcher
        self.sink, self.progress, self._gaps = sink, progress, gaps
        self._owed = choices  # the number of choices that have yet to finish
        self._splitter = Splitter()
        self._held = bytearray()
        self._ready: list[bytes] = []  # the tokens of this read, which go out in one write
        # This engine's entry in _UNFINISHED. It is empty while every event must be parsed.
        self._spelling = b""
        # The fast path's marker. It equals `_spelling`, but is empty while an event is partial.
        self._marker = b""
        self.amends: list[Amend] = []
        self.is_shut = False
        """While true, even tokens are held back."""
        self.holds_calls = self._in_call = False
        """If true, a tool call and all that follows it are held until the answer is whole."""
        self.on_quiet: Callable[[], None] | None = None
        """This is called when the worker is busy with the answer, but nothing can be sent yet."""
        self.accepts_abort: Callable[[bytes], bool] | None = None
        """It says whether a failed event is a deliberate abort, which ends the answer."""
        self.flowing = False
        self.heard_at = 0.0
        self.usage: Usage | None = None

    def feed(self, data: bytes, checked: int = 0) -> None:
        """The hot path, where a read is nearly always whole events that say they are unfinished.

        `checked` is the number of tokens in `data`, if it is known to be fit to send.
        Calls are much of a token's cost, so the histogram and the progress are updated in place.
        """
        if not (count := checked):
            marker = self._marker
            if marker and data.find(b"\n\n") == len(data) - 2 and data.rfind(marker) > 0:
                count = 1
            elif not (marker and (count := _count_unfinished(data, marker))):
                self._split(data)
                return
        try:
            keeps_up = self.sink.send(data)
        except MalformedReply as problem:
            self._refused(problem, count)
            return
        now, gaps, progress = monotonic(), self._gaps, self.progress
        if self.heard_at:  # the first token follows no other
            gap = now - self.heard_at
            gaps.counts[bisect_left(gaps.bounds, gap)] += 1
            gaps.total += gap
        self.heard_at = now
        if count > 1:
            gaps.counts[0] += count - 1
        progress.events += count
        progress.pile += data
        if len(progress.pile) > PILE_BYTES:
            progress.pack()
        if not keeps_up and self._watcher:
            self._watcher.on_slow_reader()

    def stop(self) -> None:
        """Ignore whatever else arrives."""
        self._watcher, self._marker, self._spelling = None, b"", b""
        self.accepts_abort = None  # it refers to the watcher, and would keep it from being freed

    def tail(self) -> bytes:
        """What is still to be sent of a stream that is done."""
        held, self._held = bytes(self._held), bytearray()
        if not self.amends:
            return held
        return b"".join(map(self._amended, Splitter().feed(held)))

    def _split(self, data: bytes) -> None:
        try:
            for event in self._splitter.feed(data):
                if self._watcher is None:
                    break
                is_unfinished = self._spelling and event.rfind(self._spelling) >= 0
                if is_unfinished and not (self.holds_calls and self._starts_call(event)):
                    self._ready.append(event)
                else:
                    self._read(event, self._watcher)
        except MalformedReply as problem:
            self._send_ready()
            self._give_up(problem)
        self._send_ready()
        self._marker = b"" if self._splitter.partial or self.holds_calls else self._spelling

    def _send_ready(self) -> bool:
        """Call this before anything that must follow the tokens. False if the relay has stopped."""
        if ready := self._ready:
            self._ready = []
            self.feed(b"".join(ready), len(ready))
        return self._watcher is not None

    def _hold_ready(self) -> None:
        """The last read's tokens go out with the end of the stream, which saves a write."""
        ready, self._ready, now = self._ready, [], monotonic()
        self._held[:0] = b"".join(ready)
        self.progress.events += len(ready)
        if self.heard_at:
            self._gaps.observe(now - self.heard_at)
        self._gaps.counts[0] += len(ready) - 1
        self.heard_at = now

    def _refused(self, problem: MalformedReply, count: int) -> None:
        if count > 1:  # the sink may have taken some of them, which a resume would then repeat
            self.progress.events += 1
            self.progress.usable = False
        self._give_up(problem)

    def _starts_call(self, event: bytes) -> bool:
        return self.holds_calls and _TOOL_CALL.search(event) is not None

    def _give_up(self, problem: MalformedReply) -> None:
        if self._watcher:
            self._watcher.on_malformed(str(problem))

    def _read(self, event: bytes, watcher: Watcher) -> None:
        data = data_of(event := event.removeprefix(codecs.BOM_UTF8))
        if data == b"[DONE]":
            if self._owed > 0:
                raise MalformedReply("its stream ended without a finish reason")
            if self._ready and not self.amends:
                self._hold_ready()
            if self._send_ready():
                watcher.on_done()
            return
        if not data:  # a comment keeps a connection alive, but is no progress
            if not self.flowing and self.on_quiet:
                self.on_quiet()
            elif self.flowing and self._send_ready() and not self.sink.send(event):
                watcher.on_slow_reader()
            return
        for outcome in outcomes_of(data):
            finishes = outcome.finishes
            if outcome.is_failure(finishes):
                if not (self.accepts_abort and self.accepts_abort(data)):
                    if self._send_ready():
                        watcher.on_error_event(data)
                    return
                if self._in_call:  # the held call may be unfinished
                    self._held.clear()
            self._owed -= len(finishes)
            self.usage = outcome.usage or outcome.meta_info or self.usage
        self._held += event
        self._spelling = b""
        if len(self._held) > 2 * MAX_EVENT_BYTES:
            raise MalformedReply("it sent too much data without a token")
        if self._in_call or self._starts_call(event):
            self._hold_call(watcher)
        elif self._owed > 0 and not self.is_shut and (self.flowing or content_of(data).has_token):
            self._release(event, watcher)

    def _hold_call(self, watcher: Watcher) -> None:
        """A held call counts as progress, so the deadline between tokens still applies."""
        self._in_call, self.heard_at = True, monotonic()
        if not self.flowing:
            self.flowing = True
            watcher.on_first_token()
        if self.on_quiet:
            self.on_quiet()

    def _release(self, event: bytes, watcher: Watcher) -> None:
        events = self.tail()
        if not self.flowing:
            self.flowing = True
            watcher.on_first_token()
        if events:
            self._ready.append(events)
        else:
            self.heard_at = monotonic()
        if not self.amends:
            self._spelling = next((words for words in _UNFINISHED if words in event), b"")

    def _amended(self, event: bytes) -> bytes:
        data = data_of(event)
        for amend in self.amends:
            data = data and amend(data)
        return data and as_event(data)
