"""Logging as text or JSON lines. Fields given as `extra` appear in both."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
_SENDERS_FAULTS = (HttpProcessingError, RequestPayloadError)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Text that cannot start a new line or steer a terminal."""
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


def _not_a_bad_request(record: logging.LogRecord) -> bool:
    # Some routers try gRPC on every port; the 400 that they get is not worth a traceback.
    return not (record.exc_info and isinstance(record.exc_info[1], _SENDERS_FAULTS))


def configure(service: str, level: str = "info", log_format: str = "text") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.getLogger("aiohttp.server").addFilter(_not_a_bad_request)
    for chatty in ("httpx", "httpcore", "asyncio", "filelock", "urllib3"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
