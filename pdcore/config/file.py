"""Checks a config file's keys against a command's settings, and says where a mistake is."""

import difflib
import os
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pdcore.config.document import Document, shown
from pdcore.config.fields import flag_of, from_text, is_list, key_name, secret_fields
from pdcore.errors import FatalError

VERSION = 1


class ConfigFile:
    """What a file gives for the flags of `model` and for `sections`. Raises FatalError."""

    def __init__(
        self, document: Document, model: type[BaseModel], sections: type[BaseModel] | None
    ) -> None:
        self._document = document
        self._keys: dict[str, str] = {}
        """How the file spells each setting."""
        if document.values.get("version", str(VERSION)) != str(VERSION):
            raise document.error(["version"], f"this pdgate reads only version {VERSION} files")
        fields = {name: field for name, field in model.model_fields.items() if name != "config"}
        names = {key_name(alias): n for n, f in fields.items() for alias in flag_of(f).aliases}
        names |= {n: n for n in (*fields, *(sections.model_fields if sections else ()), "version")}
        given = self._by_name(names)
        for name in secret_fields(model):
            if name in given and not given[name]:
                raise self.error([name], "has no value; give it one, or remove it")
        self.flags = {
            name: self._as_flag(fields[name], value)
            for name, value in given.items()
            if name in fields and value is not None
        }
        rest = {name: given[name] for name in given.keys() - fields.keys() - {"version"}}
        self.sections = self._validated(sections, rest) if sections else None

    def error(self, place: Sequence[str | int], problem: str) -> FatalError:
        """`place` starts with a setting's name."""
        words = [part for part in place if isinstance(part, str)]
        if len(words) > 1 and shown(words[-1]) != words[-1]:
            words.pop()
        return self._document.error(self._spelt(place), f"{'.'.join(words)[:200]}: {problem}")

    def _spelt(self, place: Sequence[str | int]) -> list[str | int]:
        return [self._keys.get(str(place[0]), place[0]), *place[1:]]

    def _by_name(self, names: dict[str, str]) -> dict[str, object]:
        document = self._document
        for key in document.values:
            if not (name := names.get(key_name(key))):
                raise document.error([key], _unknown(key, names))
            if (first := self._keys.setdefault(name, key)) != key:
                raise document.error([key], f"{key} is repeated from line {document.line([first])}")
        return {name: document.values[key] for name, key in self._keys.items()}

    def _as_flag(self, field: FieldInfo, value: object) -> object:
        has_paths = Path in typing.get_args(field.annotation)
        if isinstance(value, str) and is_list(field):
            value = [value] if has_paths else from_text(field, value)
        if isinstance(value, list) and flag_of(field).grouped:
            return [item.split() if isinstance(item, str) else item for item in value]
        if has_paths:
            return list(map(self._path, value)) if isinstance(value, list) else self._path(value)
        return value

    def _path(self, value: object) -> object:
        """A relative path starts at the file's folder, wherever the service was started."""
        if not isinstance(value, str):
            return value
        return self._document.path.parent / os.path.expanduser(value)

    def _validated(self, sections: type[BaseModel], values: dict[str, object]) -> BaseModel:
        try:
            return sections.model_validate(values)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
        # A misspelt key also leaves the right one missing, and the misspelling says more.
        for place in (each["loc"] for each in problems if each["type"] == "extra_forbidden"):
            problem = _unknown(str(place[-1]), _field_names(sections))
            raise self._document.error(self._spelt(place), problem)
        first = problems[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise self.error(first["loc"], re.sub(r" or instance of \w+", "", problem))


def _unknown(key: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(key_name(key)[:100].lower(), list(known), n=1)
    if not close:
        return f"{shown(key)} is not a setting of this command"
    name = key if re.fullmatch(r"[A-Za-z_-]{1,40}", key) else "this key"
    return f"{name} is not a setting here: did you mean {close[0]}?"


def _field_names(model: type[BaseModel]) -> set[str]:
    """The fields of the models inside `model`."""
    inner = model.model_json_schema().get("$defs", {}).values()
    return {name for schema in inner for name in schema.get("properties", ())}
