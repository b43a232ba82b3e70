"""Reads the rows of a CSV or JSON file, and refuses anything ambiguous with its line number."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20
"""How far down a table's header is looked for."""
_MAX_BYTES = 2**30
_COMMENT = re.compile(r"^ *(# |// |```).*", re.MULTILINE)
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")


class BadLine(Exception):
    """A problem on one line of the file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Cell(NamedTuple):
    """One value of a row."""

    name: str
    """The column's name as the file spells it."""
    value: object


class Row(NamedTuple):
    """One record of the file, with its line number."""

    line: int
    cells: dict[str, Cell]
    """The cells by column. Empty ones are left out."""


Record = tuple[int, Iterable[tuple[str, object]]]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def read_rows(path: Path, columns: Mapping[str, str], required: Mapping[str, str]) -> Iterator[Row]:
    """`columns` maps plain names to columns; `required` says how to name a missing one."""
    text = _COMMENT.sub("", _read_text(path))
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", text)
    records = _json_records(text) if is_json else _table_records(text, columns, required)
    for line, pairs in records:
        cells: dict[str, Cell] = {}
        for name, value in pairs:
            column = columns.get(plain_name(name))
            if column and value is not None and str(value).strip():
                if column in cells:
                    raise BadLine(line, f"{name} is given twice")
                cells[column] = Cell(name.strip(), value)
        if missing := [name for column, name in required.items() if column not in cells]:
            raise BadLine(line, f"it has no value for {missing[0]}")
        yield Row(line, cells)


def _read_text(path: Path) -> str:
    """The file's text, with every kind of line end turned into a newline."""
    with path.open("rb") as file:
        try:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            raw = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(_MAX_BYTES + 1)
        except (EOFError, zlib.error):
            raise OSError("its gzip data is cut short or damaged") from None
    if len(raw) > _MAX_BYTES:
        raise OSError("it is over the limit of 1 GiB")
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise OSError("it is a workbook or an archive; save it as CSV")
    # The columns that we read are ASCII, so a legacy code page can only garble a title or a note.
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()
    return text.removesuffix("\x1a")


def _json_records(text: str) -> Iterator[Record]:
    """Read JSON objects that follow one another, or that form one array."""
    text = text.rstrip()
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise BadLine(text.count("\n") + 1, "the JSON array is cut short")
        text = text.replace("[", " ", 1).removesuffix("]")
    # Objects are read as tuples of pairs, so that a repeated name is noticed.
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            pairs, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadLine(line, f"it is not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(pairs, tuple):
            raise BadLine(line, "it is not a JSON object")
        yield line, pairs


def _table_records(
    text: str, columns: Mapping[str, str], required: Mapping[str, str]
) -> Iterator[Record]:
    if not text.strip():
        return
    lines = text.split("\n")
    above, separator, header = _find_header(lines, columns, required)
    below = (line + "\n" for line in lines[above:])
    reader = csv.reader(below, delimiter=separator, skipinitialspace=True)
    try:
        for values in reader:
            line = above + reader.line_num
            if not "".join(values).strip():
                continue
            if [*map(plain_name, values)] == [*map(plain_name, header)]:
                continue  # The header repeats where two files were joined.
            if "".join(values[len(header) :]).strip():
                raise BadLine(line, f"it has {len(values)} fields, and the header {len(header)}")
            yield line, zip(header, values, strict=False)
    except csv.Error as error:
        raise BadLine(above + reader.line_num, str(error)) from None


def _find_header(
    lines: list[str], columns: Mapping[str, str], required: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """The header's line, the separator that gives it every required column, and its names."""
    nearest, lacking = 1, list(required)
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for separator in _SEPARATORS:
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            found = {columns.get(plain_name(name)) for name in header}
            if not (missing := [column for column in required if column not in found]):
                return number, separator, header
            if len(missing) < len(lacking):
                nearest, lacking = number, missing
    raise BadLine(nearest, f"the header has no column {required[lacking[0]]}")
