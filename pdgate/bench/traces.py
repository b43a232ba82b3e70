"""What the rows of Mooncake's and Azure's request traces mean."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from pdcore.errors import FatalError
from pdgate.bench.rows import BadLine, Row, plain_name, read_rows
from pdgate.bench.settings import MAX_REQUESTS, MAX_TOKENS

BLOCK_TOKENS = 512
"""What one of Mooncake's `hash_ids` stands for."""

_COLUMNS = {
    "timestamp": "timestamp",
    "inputlength": "input",
    "contexttokens": "input",
    "outputlength": "output",
    "generatedtokens": "output",
    "hashids": "blocks",
}
_REQUIRED = {
    "timestamp": "timestamp",
    "input": "ContextTokens or input_length",
    "output": "GeneratedTokens or output_length",
}
_LONGEST_SPAN_S = 366 * 86_400
# A spreadsheet may write 374 as 374.0 or 374,00. In 1.000 the point may part thousands.
_WHOLE = re.compile(r"(\d{1,18})(?:[.,]00?)?", re.ASCII)
_DECIMAL = re.compile(r"\d{1,18}(\.\d+)?(e\+?\d{1,2})?", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ]\s*(\d\d?)(:\d\d:\d\d.*)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Request:
    at: float
    """Seconds after the first request."""
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Prompts with equal blocks start with equal tokens."""


def read_trace(path: Path) -> list[Request]:
    """In the order of arrival. Raises FatalError with the line and the cause."""
    try:
        rows = read_rows(path.expanduser(), _COLUMNS, _REQUIRED)
        requests = sorted(_requests(rows), key=lambda request: request.at)
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror or error}") from None
    except BadLine as error:
        raise FatalError(f"{path}, line {error.line}: {error}") from None
    if not requests:
        raise FatalError(f"{path} holds no requests")
    return [replace(request, at=request.at - requests[0].at) for request in requests]


def _requests(rows: Iterable[Row]) -> list[Request]:
    requests: list[Request] = []
    for row in rows:
        request = Request(_seconds(row), _count(row, "input"), _count(row, "output"), _blocks(row))
        if requests and abs(request.at - requests[0].at) > _LONGEST_SPAN_S:
            raise _bad(row, "timestamp", "is over a year away from the first row's")
        if len(requests) == MAX_REQUESTS:
            raise BadLine(row.line, f"a trace may hold {MAX_REQUESTS:,} requests; cut it here")
        requests.append(request)
    return requests


def _bad(row: Row, column: str, problem: str) -> BadLine:
    name, value = row.cells[column]
    return BadLine(row.line, f"{name} {str(value)[:60]!r} {problem}")


def _text(row: Row, column: str) -> str:
    return str(row.cells[column].value).strip()


def _count(row: Row, column: str) -> int:
    whole = _WHOLE.fullmatch(_text(row, column))
    if not whole or int(whole[1]) > MAX_TOKENS:
        raise _bad(row, column, f"must be a count from 0 to {MAX_TOKENS}, in plain digits")
    return int(whole[1])


def _seconds(row: Row) -> float:
    """Azure gives a date, and Mooncake milliseconds. A number among Azure's has no known unit."""
    text = _text(row, "timestamp")
    if date := _DATE.fullmatch(text):
        year, month, day, hour, rest = date.groups()
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(f"{year}-{month}-{day}T{hour:0>2}{rest}")
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if plain_name(row.cells["input"].name) == "contexttokens":
        raise _bad(row, "timestamp", "must be a date and time like 2023-11-16 18:15:46.68")
    if not _DECIMAL.fullmatch(text):
        raise _bad(row, "timestamp", "must be milliseconds, in plain digits")
    return float(text) / 1000


def _blocks(row: Row) -> tuple[int, ...]:
    if "blocks" not in row.cells:
        return ()
    listed = _text(row, "blocks").removeprefix("[").removesuffix("]")
    ids = [_WHOLE.fullmatch(word.strip("'\"")) for word in listed.replace(",", " ").split()]
    if None in ids:
        raise _bad(row, "blocks", "must be a list of whole numbers")
    return tuple(int(whole[1]) for whole in ids if whole)
