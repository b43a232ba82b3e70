"""Logging as text or JSON lines. Fields given as `extra` appear in both.

Logging never waits for stderr: see `pdcore.output`.
"""

import json
import logging
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TextIO

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from pdcore import output

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
_BAD_REQUEST_ERRORS = (HttpProcessingError, RequestPayloadError)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot start a line or steer a terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            k: v for k, v in vars(record).items() if k not in _STANDARD and v not in (None, "")
        }
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "service": self._service}
            tail = {"exception": trace} if trace else {}
            return json.dumps(head | {"message": record.getMessage()} | fields | tail, default=str)
        words = [time[:-6] + "Z", record.levelname, self._service, record.getMessage()]
        line = printable(" ".join(words + [f"{key}={value}" for key, value in fields.items()]))
        return "\n    ".join([line, *map(printable, trace.splitlines())])


class _Handler(logging.StreamHandler[TextIO]):
    """Marks a gap in the log, once stderr takes lines again."""

    _reported = 0

    def emit(self, record: logging.LogRecord) -> None:
        stream = self.stream
        if isinstance(stream, output.QueuedStream) and stream.caught_up:
            missed = stream.dropped - self._reported
            self._reported += missed
            if missed > 0:
                message = f"{missed} earlier log lines were dropped, as stderr did not take them"
                super().emit(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (), None))
        super().emit(record)


class DroppedLines(Collector):
    """The metric for log lines that were lost. Each service registers one."""

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily(
            "pdgate_log_lines_dropped",
            "Log lines that were dropped because stderr was not read or could not be written.",
            value=output.dropped_lines(),
        )


def _not_a_bad_request(record: logging.LogRecord) -> bool:
    # Some routers try gRPC on every port; the 400 that they get is not worth a traceback.
    return not (record.exc_info and isinstance(record.exc_info[1], _BAD_REQUEST_ERRORS))


def configure(service: str, level: str = "info", log_format: str = "text") -> None:
    """Send this process's log records to stderr, each labelled with `service`."""
    handler = _Handler(output.queued(sys.stderr))
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger("aiohttp.server").addFilter(_not_a_bad_request)
    for chatty in ("httpx", "httpcore", "asyncio", "filelock", "urllib3"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
