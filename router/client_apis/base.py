"""What the server needs from a client API. Nothing in a client API does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from pdcore.errors import ApiError
from router.request.bodies import Body


class ReplyTranslator(ABC):
    """Turns one request's chat reply into the client's API. Its methods raise MalformedReply.

    It never sees a retry or a resume, only the one stream that a chat client would get. An API
    that is never streamed needs only `whole`.
    """

    @abstractmethod
    def whole(self, reply: bytes) -> bytes:
        """The JSON for a reply that was not streamed."""

    def events(self, events: bytes) -> bytes:
        """What to send for one or more whole chat events. It may be nothing."""
        return b""

    def end(self) -> bytes:
        """The events that close a stream that has succeeded."""
        return b""

    def error(self, error: ApiError) -> bytes:
        """The events that close a stream that has failed after its status was sent."""
        return b""

    def keep_alive(self) -> bytes:
        """Something harmless to send while the stream is idle, even before its first event."""
        return b""

    def streams_error(self, error: ApiError) -> bool:
        """Whether to send this failure as a stream's events even if no status has been sent."""
        return False


@dataclass(slots=True)
class ClientRequest:
    """A client's request, in the form in which workers get it."""

    body: Body
    translator: ReplyTranslator | None = None
    """None if the worker's reply goes to the client as it is."""
    conversation: str = ""
    """The conversation's id, if the client gave one. It counts as a routing key."""


class ClientApi(ABC):
    path: str

    @abstractmethod
    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        """Raises ApiError."""

    def error_reply(self, error: ApiError) -> tuple[int, bytes]:
        """The status and the JSON for a failure that comes before anything has been sent."""
        return error.status, msgspec.json.encode(error.body())
