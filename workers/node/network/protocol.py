"""The messages between a worker's leader and its followers, as MessagePack on a WebSocket."""

from typing import Annotated, TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from pdcore.errors import first_problem
from workers.messages import Order, Report, Setup

VERSION = 1
PING_INTERVAL_S = 0.5
_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=BaseModel)


class NodeMessageError(ValueError):
    """Another node sent something that is not a message of this protocol."""


class Message(msgspec.Struct, frozen=True, tag=True):
    """The base of every message between nodes."""


# From a follower


class Join(Message, frozen=True):
    """A follower's first message. `terms` are the settings on which all nodes must agree."""

    node_rank: int
    url: Annotated[str, msgspec.Meta(max_length=500)]
    terms: dict[str, str]
    pids: list[int]


class Ping(Message, frozen=True):
    pass


class Reported(Message, frozen=True):
    rank: int
    report: Report


class Lost(Message, frozen=True):
    """A rank's process has ended."""

    rank: int
    error: str
    last_words: str


class Drain(Message, frozen=True):
    pass


class Quit(Message, frozen=True):
    """Why the follower is ending, so that a leader that was frozen does not blame the follower."""

    cause: str
    """A `Cause` in JSON."""


# From the leader


class Refuse(Message, frozen=True):
    reason: str


class Status(Message, frozen=True):
    heartbeat: str
    """The leader's `Heartbeat` in JSON."""


class Start(Message, frozen=True):
    """Every node has joined. From here on, the loss of one ends them all."""

    setup: Setup


class Ordered(Message, frozen=True):
    order: Order


FromFollower = Join | Ping | Reported | Lost | Drain | Quit
FromLeader = Refuse | Status | Start | Ordered

encode = msgspec.msgpack.encode
from_follower: msgspec.msgpack.Decoder[FromFollower] = msgspec.msgpack.Decoder(FromFollower)
from_leader: msgspec.msgpack.Decoder[FromLeader] = msgspec.msgpack.Decoder(FromLeader)


def decode(decoder: "msgspec.msgpack.Decoder[_T]", data: bytes) -> _T:
    """Read one frame with `from_follower` or `from_leader`. Raises NodeMessageError."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise NodeMessageError(str(error)[:500]) from None


def parse(model: type[_Model], text: str) -> _Model:
    """Read the JSON inside a message. Raises NodeMessageError."""
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise NodeMessageError(f"{model.__name__} {field}: {problem}"[:500]) from None
