"""The part of translating a reply that is the same for every API."""

from abc import abstractmethod

import msgspec

from pdcore.errors import ApiError
from router.client_apis.base import ReplyTranslator
from router.client_apis.translation.answer import Block, BlockWriter, ChatAnswer
from router.client_apis.translation.chunks import read_chunk, read_chunks
from router.request.calls import CLIENT_LEFT
from router.stream.events import MalformedReply

encode = msgspec.json.Encoder().encode


class BlockTranslator(ReplyTranslator, BlockWriter):
    """Reads chat into an `ChatAnswer`. A subclass writes the answer's blocks in its API's form."""

    def __init__(self, token: str) -> None:
        """`token` is unique to the request, and goes into the reply's ids."""
        self.token, self.answer = token, ChatAnswer(token)
        self.unsent: list[bytes] = []
        self._has_begun = False

    @abstractmethod
    def result(self) -> dict[str, object]:
        """The whole reply, once the answer has ended."""

    @abstractmethod
    def write_opening(self) -> None: ...

    @abstractmethod
    def write_ending(self) -> None: ...

    @abstractmethod
    def write_error(self, error: ApiError) -> None: ...

    @abstractmethod
    def write_keep_alive(self) -> None: ...

    def write(self, kind: str, **fields: object) -> None:
        """Line breaks can only be the layout of JSON that is echoed, and would end the event."""
        data = encode({"type": kind, **fields}).replace(b"\n", b" ").replace(b"\r", b" ")
        self.unsent.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def whole(self, reply: bytes) -> bytes:
        chunk, writer = read_chunk(reply), _Unstreamed(self)
        if not chunk.choices:
            raise MalformedReply("its reply has no choices")
        self.answer.take(chunk, writer)
        if self.answer.finish_reason == "abort":
            raise _aborted()
        self.answer.end(writer)
        return encode(self.result())

    def events(self, events: bytes) -> bytes:
        chunks, answer = read_chunks(events), self.answer
        if not chunks:
            return self.keep_alive() if events.startswith(b":") else b""
        if not self._has_begun:
            self._begin()
        for chunk in chunks:
            answer.take(chunk, self)
        if not answer.finish_reason:  # otherwise `end` gets the calls whole, and can mend them
            answer.stream_calls(self)
        return self._flush()

    def end(self) -> bytes:
        if self.answer.finish_reason == "abort":
            return self.error(_aborted())
        self._begin()
        self.answer.end(self)
        self.write_ending()
        return self._flush()

    def error(self, error: ApiError) -> bytes:
        self._begin()
        self.write_error(error)
        return self._flush()

    def keep_alive(self) -> bytes:
        self._begin()
        self.write_keep_alive()
        return self._flush()

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.write_opening()

    def _flush(self) -> bytes:
        events = b"".join(self.unsent)
        self.unsent.clear()
        return events


def _aborted() -> ApiError:
    """Neither API has a stop reason for this, and any other would pass the answer off as whole."""
    return ApiError(CLIENT_LEFT, "aborted", "the request was aborted at its worker")


class _Unstreamed(BlockWriter):
    """Writes no events, but mends a call's arguments as the stream's writer would."""

    def __init__(self, streamed: BlockWriter) -> None:
        self._streamed = streamed

    def whole_arguments(self, call: Block) -> str:
        return self._streamed.whole_arguments(call)
