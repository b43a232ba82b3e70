"""Reads a trace's dates, and refuses those that could mean two different days."""

import contextlib
import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime

from dateutil import parser

_EXAMPLE = "like 2023-11-16 18:15:46.68"
_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)[-/. ]+(\d\d?)[-/. ]+\d{4}", re.ASCII)
_TIME = re.compile(r"\d:\d\d:\d\d([.,]\d+)?( ?[+-]\d{4})?", re.ASCII)
_YEAR = re.compile(r"\d{4}", re.ASCII)
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)


def find_day_order(dates: Iterable[str]) -> bool | None:
    """Whether dates like 01/02/2024 have the day first, or None if none of them shows it."""
    for text in dates:
        if not (numbers := _YEAR_LAST.search(text)):
            break
        if (day_first := _own_order(numbers)) is not None:
            return day_first
    return None


def _own_order(numbers: re.Match[str]) -> bool | None:
    first, second = map(int, numbers.groups())
    return first > 12 if max(first, second) > 12 else None


def parse_date(text: str, day_first: bool | None = None) -> float:
    """Seconds since 1970. A time with no zone is in UTC. Raises ValueError, with the problem."""
    if numbers := _YEAR_LAST.search(text):
        own = _own_order(numbers)
        if own is None and day_first is None and int(numbers[1]) != int(numbers[2]):
            raise ValueError(f"could have the day or the month first; write it {_EXAMPLE}")
        if None not in (own, day_first) and own != day_first:
            raise ValueError("has its day and month in another order than an earlier row")
    date, times = _TIME.subn("", text)
    if times and _YEAR.search(date):  # A spreadsheet may have cut off the seconds or the century.
        with contextlib.suppress(ValueError, OverflowError, Warning):
            moment = _parse(text, bool(numbers and day_first))
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    raise ValueError(f"must be a date and time {_EXAMPLE}")


def _parse(text: str, day_first: bool) -> datetime:
    with contextlib.suppress(ValueError):  # This is far faster, and traces have millions of rows.
        return datetime.fromisoformat(text)
    with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone that it ignores.
        one, other = (parser.parse(text, default=d, dayfirst=day_first) for d in _DEFAULTS)
    if one != other:
        raise ValueError("dateutil filled in a missing part from its default")
    return one
