"""`--state-file`: the workers that were posted by hand. Everything else is learnt again."""

import asyncio
import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from bootstrap.records import Record
from bootstrap.specs import WorkerSpec
from pdcore.bodies import parse_object
from pdcore.errors import ApiError, FatalError, first_problem

log = logging.getLogger(__name__)

VERSION = 1
WRITE_TIMEOUT_S = 10.0


class State(Record):
    """The contents of the file."""

    workers: tuple[WorkerSpec, ...] = ()
    drained: frozenset[str] = frozenset()
    """Ids of third-party workers, which cannot remember a drain themselves."""


class StateFile:
    """Reads the file at the start, and replaces it from a thread at each change."""

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path.expanduser()))
        # With one thread, a write that timed out cannot finish after a later one.
        self._writer = ThreadPoolExecutor(1)

    def load(self) -> State:
        """Raises FatalError for a file that cannot be used, and leaves that file as it is."""
        try:
            state = self._read()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._path.parent):  # This checks that we can write.
                return state
        except OSError as error:
            problem = error.strerror or str(error)
        except ValidationError as error:
            problem = ": ".join(first_problem(error))
        except (ApiError, ValueError) as error:
            problem = str(error).replace("the body", "it")
        raise FatalError(f"--state-file: cannot use {self._path}: {problem}")

    def _read(self) -> State:
        if not self._path.exists():
            return State()
        if (raw := self._path.read_bytes()).strip():
            return _parse(raw)
        # It may be a new file made by `touch`, but we never write an empty one.
        log.warning("--state-file %s is empty, so no posted worker is restored", self._path)
        return State()

    async def save(self, workers: Sequence[WorkerSpec], drained: set[str]) -> None:
        """Raises ApiError. The file is replaced whole or not at all."""
        state = {
            "version": VERSION,
            "workers": [spec.revealed() for spec in workers],
            "drained": sorted(drained),
        }
        written = self._writer.submit(self._write, json.dumps(state, indent=2) + "\n")
        try:
            await asyncio.wait_for(asyncio.wrap_future(written), WRITE_TIMEOUT_S)
        except OSError as error:
            why = error.strerror or "the disk does not answer"
            message = f"nothing was changed, since {self._path} cannot be written: {why}"
            raise ApiError(507, "state_file_unwritable", message) from None

    def _write(self, text: str) -> None:
        # mkstemp makes it readable by its owner alone, which it must be: it holds engines' keys.
        handle, draft = tempfile.mkstemp(dir=self._path.parent, prefix=f".{self._path.name}.")
        try:
            with os.fdopen(handle, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(handle)
            os.replace(draft, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise


def _parse(raw: bytes) -> State:
    fields = parse_object(raw)
    if (version := fields.get("version")) is None:
        raise ValueError('it has no "version", so it is not a state file of ours')
    if str(version) != str(VERSION):
        raise ValueError(f"it is of version {str(version)[:20]}, and this release reads {VERSION}")
    return State.model_validate(
        {name: value for name, value in fields.items() if value is not None}
    )
