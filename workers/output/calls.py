"""The tools that a request offers, and the calls that an answer makes to them."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workers.output.reader import MalformedCall


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    """The JSON schema of its arguments."""
    strict: bool = False
    """Whether the arguments must follow the whole schema."""


class Call(NamedTuple):
    """A finished call. Its arguments are the text of a JSON object."""

    id: str
    name: str
    arguments: str


class CallDelta(NamedTuple):
    """A piece of a call in a stream. Only a call's first piece has its id and name."""

    position: int
    arguments: str
    id: str = ""
    name: str = ""


class CallWriter:
    """Collects the calls that a format reads, both whole and as pieces for a stream."""

    def __init__(self, tools: Mapping[str, Tool], seed: str, on_end: Callable[[], None]) -> None:
        """The calls' ids follow from `seed`, so that a resume gives the same ones."""
        self.tools = tools
        self.finished: list[Call] = []
        self._seed, self._on_end = seed, on_end
        self._position = -1
        self._id = self._name = ""
        self._arguments: list[str] = []
        self._deltas: list[CallDelta] = []

    def begin(self, name: str) -> None:
        """Raises MalformedCall if the request has no such tool."""
        if name not in self.tools:
            raise MalformedCall
        self._position += 1
        digest = hashlib.sha256(f"{self._seed} {self._position}".encode()).hexdigest()
        self._id, self._name, self._arguments = f"call_{digest[:24]}", name, []
        self._deltas.append(CallDelta(self._position, "", self._id, name))

    def add(self, arguments: str) -> None:
        """Add text to the arguments. Their closing brace is left to `end`."""
        if not arguments:
            return
        self._arguments.append(arguments)
        if self._deltas and (last := self._deltas[-1]).position == self._position:
            self._deltas[-1] = last._replace(arguments=last.arguments + arguments)
        else:
            self._deltas.append(CallDelta(self._position, arguments))

    def end(self) -> None:
        """Close the arguments. Until now they were not JSON, so no client runs a broken call."""
        self.add("}")
        self.finished.append(Call(self._id, self._name, "".join(self._arguments)))
        self._on_end()

    def take(self) -> list[CallDelta]:
        """The pieces since the last time, at most one for each call."""
        deltas, self._deltas = self._deltas, []
        return deltas
