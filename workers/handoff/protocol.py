"""The link protocol: the control messages between a prefill's leader and a decode's.

Each travels as MessagePack in a WebSocket frame, in an envelope with the link's epoch.
"""

from typing import Annotated, Any, Self

import msgspec

from pdcore.errors import ApiError, Incident, Owner
from workers.engine.pages import digest
from workers.handoff.layout import Layout
from workers.handoff.stalls import NOT_BEGUN
from workers.messages import Token

VERSION = 1
Count = Annotated[int, msgspec.Meta(ge=0)]


class LinkError(Exception):
    """The peer broke the protocol. The link is closed, and the worker carries on."""


class Message(msgspec.Struct, frozen=True, tag=True):
    """Peers ignore unknown fields, so a new field with a default needs no new version."""


class Fault(msgspec.Struct, frozen=True):
    """An error on its way to the other leg, with its owner and first cause."""

    status: Annotated[int, msgspec.Meta(ge=400, le=599)]
    code: str
    message: str
    owner: Owner | None = None
    incident: dict[str, Any] | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: ApiError) -> Self:
        incident = error.incident.model_dump(mode="json") if error.incident else None
        return cls(error.status, error.code, error.message, error.owner, incident, error.param)

    def error(self) -> ApiError:
        try:
            incident = Incident.model_validate(self.incident) if self.incident else None
        except ValueError:
            raise LinkError("the peer sent a malformed incident") from None
        # Closed rooms remember their errors, so a peer must not choose their size.
        code, text, param = self.code[:100], self.message[:8000], self.param and self.param[:200]
        return ApiError(self.status, code, text, param=param, owner=self.owner, incident=incident)


# Building and ending a link


class Hello(Message, frozen=True):
    """The decode's first message, and the prefill's answer."""

    url: Annotated[str, msgspec.Meta(max_length=500)]
    worker_id: Annotated[str, msgspec.Meta(max_length=64)]
    boot_id: Annotated[str, msgspec.Meta(max_length=64)]
    kv_format: Annotated[str, msgspec.Meta(max_length=500)]
    layout: Layout
    piece_tokens: Annotated[int, msgspec.Meta(ge=1)]
    serial: bool | None = None
    """Whether a link's work can block the sender's ranks. See `Loaded.serial`."""
    template_fingerprint: Annotated[str, msgspec.Meta(max_length=64)] = ""
    """A peer of release 0.1.0 sends none, and then the templates are not compared."""
    piece_states: Count = 0
    """How many fixed states a transfer may carry. Zero for a model with no recurrent layer."""

    def __post_init__(self) -> None:
        if self.serial is None:  # Release 0.1.0 only named its backend.
            msgspec.structs.force_setattr(self, "serial", "nccl" in self.kv_format)

    def keeps_state_as(self, peer: "Hello") -> bool:
        same_shape = (self.kv_format, self.layout.shape) == (peer.kv_format, peer.layout.shape)
        return same_shape and bool(self.piece_states) == bool(peer.piece_states)


class Ask(Message, frozen=True):
    """The decode is building no other link, and asks when the prefill can build this one."""


class Grant(Message, frozen=True):
    """Both ends now build their pair groups."""


class Key(Message, frozen=True):
    """A key of the pair groups' store."""

    key: Annotated[str, msgspec.Meta(max_length=500)]
    value: Annotated[bytes, msgspec.Meta(max_length=2**16)]


class Built(Message, frozen=True):
    """All of the sender's ranks have their groups."""

    transport: Annotated[str, msgspec.Meta(max_length=16)] = ""
    """What the sender's ranks found the groups to use. On NCCL only a prefill is sure to know."""


class Ping(Message, frozen=True):
    queued: bool = False
    """The link's work needs more time: it has moved since the last ping, or waits for a step."""
    begun: int = NOT_BEGUN
    """The latest build or transfer that all of the sender's ranks have begun."""


class Trouble(Message, frozen=True):
    """The link's groups have failed. `Bye` follows, and names a dead rank if there is one."""

    text: Annotated[str, msgspec.Meta(max_length=2000)]


class Bye(Message, frozen=True):
    """The last message on a link."""

    fault: Fault


# Rooms


class Join(Message, frozen=True):
    """The decode has this room's leg, and holds nothing for it yet."""

    room: int
    prompt_digest: Annotated[bytes, msgspec.Meta(max_length=64)]


class Meet(Message, frozen=True):
    """The prefill has the other leg, with the same prompt."""

    room: int


class Claim(Message, frozen=True):
    """The decode holds pages for the whole prompt, and has the KV before `start` already."""

    room: int
    start: Count


class Commit(Message, frozen=True):
    """The decode has all of the room's KV and its first token."""

    room: int


class Leave(Message, frozen=True):
    """The sender has closed the room without a commit."""

    room: int
    fault: Fault


# Transfers


class First(msgspec.Struct, frozen=True):
    """The first token, and the prefill's other results that are not KV."""

    token: Token
    cached_tokens: Count
    scores: list[Token]
    times: tuple[float, float, float] | None = None
    """The seconds that the prefill's leg spent until the claim, in the queue and computing."""


class Piece(msgspec.Struct, frozen=True):
    """A range of one room's prompt, which may be empty. The room's last one has `first`.

    If the model has recurrent layers, the last one also brings their state after the whole prompt.
    """

    room: int
    start: Count
    end: Count
    first: First | None = None


class Offer(Message, frozen=True):
    """As many pieces as fit the staging buffer, to be moved in one transfer."""

    sequence: int
    pieces: list[Piece]

    @property
    def tokens(self) -> int:
        return sum(piece.end - piece.start for piece in self.pieces)

    @property
    def manifest(self) -> int:
        ranges = msgspec.msgpack.encode([(p.room, p.start, p.end) for p in self.pieces])
        return int.from_bytes(digest(ranges, ())[:8]) >> 1


class Accept(Message, frozen=True):
    """The decode's staging buffers are free, so both ends post the offered transfer."""

    sequence: int


LinkMessage = (
    Hello | Ask | Grant | Key | Built | Ping | Trouble | Bye
    | Join | Meet | Claim | Commit | Leave
    | Offer | Accept
)  # fmt: skip

_decoder = msgspec.msgpack.Decoder(tuple[int, LinkMessage])


def encode(epoch: int, message: LinkMessage) -> bytes:
    return msgspec.msgpack.encode((epoch, message))


def decode(data: bytes) -> tuple[int, LinkMessage]:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise LinkError(f"the peer sent a malformed message: {str(error)[:500]}") from None
