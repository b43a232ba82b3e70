"""Reads YAML into strings, lists and dicts, and remembers the line of each.

Values stay text, as on a command line, so a token `0123` or a tenant `no` means what it says.
The file holds secrets, so no error quotes a value.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from pdcore.errors import FatalError

MAX_DEPTH = 16
Place = tuple[str | int, ...]
"""The keys and list indexes that lead to a value."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("~", "null", "Null", "NULL")
_QUOTE = "put quotes around a value that starts with a sign such as # & * ! @ or %"
_STRAYS = (
    (yaml.reader.Reader.NON_PRINTABLE, "this line has a control character"),
    (re.compile(r"^```", re.M), "remove this code fence"),
    (re.compile(r"^ *(-|[\w-]+:?)?\xa0", re.M), "this line has a no-break space; use a plain one"),
)
"""What copying and pasting leaves behind, which YAML's own errors would not name."""


def text_of(path: Path, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FatalError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None


def shown(key: str | int) -> str:
    """A key for a message. One that is not a plain word may be a secret in the wrong place."""
    return str(key) if re.fullmatch(r"[A-Za-z_]{1,40}", str(key)) else "this key"


class Document:
    """A parsed file. Raises FatalError, with the line, if it is not a mapping in valid YAML."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        self._anchors: dict[str, object] = {}
        text = text_of(path, data)
        if not text.strip():  # A failed copy must not start a service with no secrets.
            raise FatalError(f"{path} is empty; if that is meant, write 'version: 1' in it")
        for pattern, problem in _STRAYS:
            if found := pattern.search(text):
                raise self._error(text.count("\n", 0, found.start()) + 1, problem)
        self._events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
        try:
            self.values = self._root()
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text.splitlines()) from None

    def line(self, place: Sequence[str | int]) -> int:
        """The line of a value, or of the nearest thing around it that the file has."""
        places = (tuple(place[:length]) for length in range(len(place), 0, -1))
        return next((self._lines[each] for each in places if each in self._lines), 1)

    def error(self, place: Sequence[str | int], problem: str) -> FatalError:
        return self._error(self.line(place), problem)

    def _error(self, line: int, problem: str) -> FatalError:
        return FatalError(f"{self.path}, line {line}: {problem}")

    def _syntax_error(self, error: yaml.MarkedYAMLError, lines: list[str]) -> FatalError:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark.line + 1 if error.context_mark else line
        if line <= len(lines) and re.match(r" *\t", lines[line - 1]):
            return self._error(line, "this line is indented with a tab, and YAML needs spaces")
        problem = f"this is not valid YAML: {error.problem}"
        if "simple key" in (error.context or ""):
            return self._error(start, f"{problem}; write 'name: value', with the space")
        if "cannot start any token" in problem:
            return self._error(line, f"{problem}; {_QUOTE}")
        inside = f" ({error.context} from line {start})" if start != line else ""
        return self._error(line, problem + inside)

    def _root(self) -> dict[str, object]:
        roots: list[dict[str, object]] = []
        for event in self._events:
            is_blank = isinstance(event, yaml.ScalarEvent) and not event.value
            if isinstance(event, yaml.NodeEvent) and not is_blank:
                if roots:
                    raise self._error(_line(event), "a second document starts here; remove '---'")
                if not isinstance(event, yaml.MappingStartEvent):
                    raise self._error(_line(event), "write each setting as 'name: value'")
                roots.append(self._mapping(()))
        return roots[0] if roots else {}

    def _value(self, event: yaml.Event, place: Place) -> object:
        assert isinstance(event, yaml.NodeEvent)
        if len(place) > MAX_DEPTH:
            raise self._error(_line(event), "this is nested too deeply")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(_line(event), f"this alias has no anchor; {_QUOTE}")
            return self._anchors[event.anchor]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise self._error(_line(event), f"YAML's tags are not supported; {_QUOTE}")
        value: object
        if isinstance(event, yaml.ScalarEvent):
            if not (event.value or event.style):
                raise self.error(place, f"{shown(place[-1])} has no value; remove it, or {_QUOTE}")
            value = None if event.value in _NULLS and event.implicit[0] else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(place)
        else:
            value = self._mapping(place)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _list(self, place: Place) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._lines[*place, len(items)] = _line(event)
            items.append(self._value(event, (*place, len(items))))
        return items

    def _mapping(self, place: Place) -> dict[str, object]:
        items: dict[str, object] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(_line(event), "a key must be plain text")
            if (key := event.value) in items:
                problem = f"{shown(key)} is repeated from line {self._lines[*place, key]}"
                raise self._error(_line(event), problem)
            self._lines[*place, key] = _line(event)
            items[key] = self._value(next(self._events), (*place, key))
        if not isinstance(merged := items.pop("<<", {}), dict):
            raise self.error((*place, "<<"), "<< takes one mapping")
        return merged | items


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
