"""Merges flags, variables, the config file and secret files into a command's settings."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel, SecretStr, ValidationError

from pdcore.config.document import Document, text_of
from pdcore.config.fields import flag_name, secret_fields, variable_name
from pdcore.config.file import ConfigFile
from pdcore.config.keyring import check_secret
from pdcore.errors import FatalError, first_problem

MAX_FILE_BYTES = 2**24
MAX_SECRET_VALUES = 16

M = TypeVar("M", bound=BaseModel)
Contents = dict[Path, bytes | str]
"""The bytes of each file, or why it could not be read."""


@dataclass(frozen=True, repr=False)
class Reading(Generic[M]):
    """What the sources said at one moment."""

    settings: M
    secrets: dict[str, tuple[str, ...]]
    """The valid values of every secret. `settings` has only the first of each."""
    sections: BaseModel | None
    overridden: list[str]
    """The secrets in the file that a flag or a variable beats."""
    contents: Contents


class Sources(Generic[M]):
    """Flags and variables, which are fixed, and the files that they name, which can change."""

    def __init__(
        self,
        model: type[M],
        sections: type[BaseModel] | None,
        flags: Mapping[str, object],
        variables: Mapping[str, object],
    ) -> None:
        self._model, self._sections = model, sections
        self._flags, self._variables = dict(flags), dict(variables)
        path = flags.get("config", variables.get("config"))
        self.path = Path(str(path)) if path else None
        self._piped: Contents = {}

    def fetch(self, path: Path) -> bytes | str:
        """A file's bytes, or why it cannot be read. A pipe can be read only once, so it is kept."""
        if path in self._piped:
            return self._piped[path]
        try:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if stat.S_ISFIFO(path.stat().st_mode):
                self._piped[path] = data
        except (OSError, ValueError) as error:
            return getattr(error, "strerror", None) or "that is not a path"
        return data if len(data) <= MAX_FILE_BYTES else f"it is over {MAX_FILE_BYTES >> 20} MiB"

    def read(self, contents: Contents) -> Reading[M]:
        """Raises FatalError. Each file that it reads is added to `contents`, even then."""
        file = None
        if self.path:
            data = contents[self.path] = self.fetch(self.path)
            if isinstance(data, str):
                raise FatalError(f"--config: cannot read {self.path}: {data}")
            file = ConfigFile(Document(self.path, data), self._model, self._sections)
        values = (file.flags if file else {}) | self._variables | self._flags
        secrets = {name: self._secret(name, file, contents) for name in secret_fields(self._model)}
        _check_read_only(secrets)
        try:
            settings = self._model.model_validate(
                values | {name: valid[0] for name, valid in secrets.items() if valid}
            )
        except ValidationError as error:
            location, problem = first_problem(error)
            if location:
                raise self._error(location.partition(".")[0], problem, file) from None
            raise FatalError(f"{problem} (with {self.path})" if file else problem) from None
        overridden = [
            name
            for name in secrets
            if file and _gives(file.flags, name) and _gives(self._variables | self._flags, name)
        ]
        return Reading(settings, secrets, file.sections if file else None, overridden, contents)

    def _error(self, name: str, problem: str, file: ConfigFile | None) -> FatalError:
        """Blame the source whose value counts."""
        if name not in self._flags:
            if name in self._variables:
                return FatalError(f"{variable_name(name)}: {problem}")
            if file and name in file.flags:
                return file.error([name], problem)
        return FatalError(f"{flag_name(name)}: {problem}")

    def _secret(self, name: str, file: ConfigFile | None, contents: Contents) -> tuple[str, ...]:
        """A secret and its file are one setting, so the strongest source of either counts."""
        layers = (self._flags, self._variables, file.flags if file else {})
        if not (layer := next((layer for layer in layers if _gives(layer, name)), None)):
            return ()
        source = name if name in layer else f"{name}_file"
        try:
            if source != name:
                return _secret_values(self._secret_text(layer[source], contents))
            if f"{name}_file" in layer:
                raise ValueError("give this secret or its file, not both")
            return _secret_values([layer[name]] if layer is self._flags else layer[name])
        except ValueError as error:
            raise self._error(source, str(error), file) from None

    def _secret_text(self, given: object, contents: Contents) -> str:
        if not isinstance(given, str | Path):
            raise ValueError("must be one path")
        data = contents[Path(given)] = self.fetch(Path(given))
        if isinstance(data, str):  # The path is not quoted: it may be the secret, given by mistake.
            raise ValueError(f"cannot read that file: {data}")
        return text_of(Path(given), data)


def _gives(layer: Mapping[str, object], secret: str) -> bool:
    return secret in layer or f"{secret}_file" in layer


def _secret_values(given: object) -> tuple[str, ...]:
    """Several values come as a list, or as text with one on each line."""
    if isinstance(given, str):
        given = [line for line in given.splitlines() if line.strip()] or [""]
    if not (isinstance(given, list) and all(isinstance(item, str) for item in given)):
        raise ValueError("must be text, or a list of texts; put quotes around it")
    if len(given) > MAX_SECRET_VALUES:
        raise ValueError(f"has over {MAX_SECRET_VALUES} values")
    if len(given) > 1 and any(item.lstrip().startswith("#") and " " in item for item in given):
        raise ValueError("has a comment, which would count as a valid secret")
    return tuple(check_secret(SecretStr(item)).get_secret_value() for item in given)


def _check_read_only(secrets: Mapping[str, tuple[str, ...]]) -> None:
    stronger = {*secrets.get("cluster_token", ()), *secrets.get("api_key", ())}
    if stronger.intersection(secrets.get("read_only_token", ())):
        raise FatalError("--read-only-token must differ from --cluster-token and --api-key")
