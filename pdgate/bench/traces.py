"""Turns the rows of a Mooncake or Azure trace into requests."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pdcore.errors import FatalError
from pdgate.bench.dates import find_day_order, parse_date
from pdgate.bench.rows import BadLine, Row, plain_name, read_rows
from pdgate.bench.settings import MAX_REQUESTS, MAX_TOKENS

BLOCK_TOKENS = 512
"""The tokens that one of Mooncake's `hash_ids` stands for."""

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
# A spreadsheet may write 374 as 374.0 or 374,00. In 1.000 the point may separate thousands.
_WHOLE = re.compile(r"(\d{1,18})(?:[.,]00?)?", re.ASCII)
_DECIMAL = re.compile(r"\d{1,18}(\.\d+)?(e\+?\d{1,2})?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Request:
    """One request to send."""

    at: float
    """Seconds after the first request."""
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Prompts with equal blocks start with equal tokens."""


def read_trace(path: Path) -> list[Request]:
    """The requests, sorted by arrival. Raises FatalError with the line and the cause."""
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
    rows, ahead = itertools.tee(rows)
    day_first = find_day_order(_text(row, "timestamp") for row in ahead)
    del ahead  # Otherwise `tee` would keep every row for it.
    requests: list[Request] = []
    for row in rows:
        at = _seconds(row, day_first)
        request = Request(at, _count(row, "input"), _count(row, "output"), _blocks(row))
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


def _seconds(row: Row, day_first: bool | None) -> float:
    """Azure gives a date, and Mooncake milliseconds. A number in Azure's has no known unit."""
    text, is_azure = _text(row, "timestamp"), plain_name(row.cells["input"].name) == "contexttokens"
    if not is_azure and _DECIMAL.fullmatch(text):
        return float(text) / 1000
    try:
        return parse_date(text, day_first)
    except ValueError as error:
        problem = str(error) if is_azure or ":" in text else "must be milliseconds, in plain digits"
        raise _bad(row, "timestamp", problem) from None


def _blocks(row: Row) -> tuple[int, ...]:
    if "blocks" not in row.cells:
        return ()
    listed = _text(row, "blocks").removeprefix("[").removesuffix("]")
    ids = [_WHOLE.fullmatch(word.strip("'\"")) for word in listed.replace(",", " ").split()]
    if None in ids:
        raise _bad(row, "blocks", "must be a list of whole numbers")
    return tuple(int(whole[1]) for whole in ids if whole)
