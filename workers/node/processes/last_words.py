"""What a rank wrote to stderr just before it died, cut down to what explains the death."""

import re
from collections import deque

RECENT_S = 10.0
"""An older line, such as a warning from start-up, would be quoted as if it were the cause."""
_MAX_LINE = 1000
_CPP_FRAME = re.compile(r"frame #\d+|Extension modules:")
_STACK_DUMP = "Fatal Python error:"
_ERROR_SIGNS = [re.compile(sign, re.I) for sign in (r"what\(\):", r"error|exception|assert|fatal")]


class LastWords:
    """The recent lines of one rank's stderr."""

    def __init__(self) -> None:
        self._lines: deque[tuple[float, str]] = deque(maxlen=200)
        self._partial = b""

    def add(self, data: bytes, now: float) -> list[str]:
        """Add more of the stream, and return the lines completed. Empty data means its end."""
        *whole, partial = (self._partial + (data or b"\n")).split(b"\n")
        self._partial = partial[:_MAX_LINE]
        lines = [line[:_MAX_LINE].decode(errors="replace").rstrip() for line in whole]
        lines = [line for line in lines if line]
        self._lines.extend((now, line) for line in lines if not _CPP_FRAME.match(line))
        return lines

    def quote(self, now: float) -> tuple[str, str]:
        """Return the line most likely to explain a death, and all the recent lines."""
        lines = [line for at, line in self._lines if now - at <= RECENT_S]
        dump = next((i for i, line in enumerate(lines) if line.startswith(_STACK_DUMP)), None)
        own = lines[:dump][::-1]
        errors = (line for sign in _ERROR_SIGNS for line in own if sign.search(line))
        return next(errors, own[0] if own else "").strip(), "\n".join(lines)
