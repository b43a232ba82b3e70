"""The two sockets between an edge and its parent: one for messages, and one for other sockets."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import Callable
from typing import Any, cast

import msgspec
from pydantic import BaseModel, SecretStr

from router.processes.messages import Message
from router.tenants.sections import HASHED, digest_of

log = logging.getLogger(__name__)

NOTE_BYTES = 256
"""The size of the note that goes with each socket, which is enough for two addresses."""
BACKED_UP_BYTES = 2**24


def _to_plain(value: object) -> object:
    if isinstance(value, SecretStr):  # only tenants' keys come here, and their hashes will do
        return HASHED + digest_of(value).hex()
    if isinstance(value, BaseModel):
        return value.model_dump()
    raise TypeError(f"a {type(value).__name__} cannot be sent to another process")


def _from_plain(kind: type[BaseModel], value: object) -> BaseModel:
    return kind.model_validate(value)


_encode = msgspec.json.Encoder(enc_hook=_to_plain).encode


class Channel(asyncio.Protocol):
    """Messages as lines of JSON, which, unlike MessagePack, holds any integer that a client sends.

    All the messages of one turn of the loop go out in one write. A message that cannot be decoded
    or handled is logged, and `on_lost` is called with it, or with None if it was not decoded.
    """

    def __init__(
        self,
        kinds: Any,
        on_message: Callable[[Any], object],
        on_close: Callable[[], object],
        on_lost: Callable[[Message | None], object] = lambda message: None,
    ) -> None:
        self._decode = msgspec.json.Decoder(kinds, dec_hook=_from_plain).decode
        self._on_message, self._on_close, self._on_lost = on_message, on_close, on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._partial = bytearray()
        self.is_backed_up = False
        """The other process is far behind, so nothing that can wait is to be sent."""

    async def connect(self, end: socket.socket) -> None:
        await self._loop.connect_accepted_socket(lambda: self, end)

    def send(self, message: Message) -> None:
        try:
            line = _encode(message)
        except UnicodeEncodeError:  # a header that is not UTF-8 is decoded to lone surrogates
            plain = msgspec.to_builtins(message, enc_hook=_to_plain)
            line = json.dumps(plain, ensure_ascii=False).encode(errors="replace")
        if not self._unsent:
            self._loop.call_soon(self.flush)
        self._unsent.append(line)

    def flush(self) -> None:
        if self._unsent and (transport := self._transport):
            lines, self._unsent = self._unsent, []
            if not transport.is_closing():
                transport.write(b"\n".join(lines) + b"\n")

    def close(self) -> None:
        self.flush()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BACKED_UP_BYTES)
        self.flush()

    def data_received(self, data: bytes) -> None:
        self._partial += data
        if b"\n" not in data:  # so that a long message is not searched again at each read
            return
        *lines, self._partial = self._partial.split(b"\n")
        for line in lines:
            message = None
            try:
                self._on_message(message := self._decode(line))
            except Exception:  # one request's fault must not cost the others their messages
                log.exception("a message from another of the router's processes was lost")
                self._on_lost(message)

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()


def send_socket(end: socket.socket, passed: socket.socket, note: bytes = b"") -> None:
    """Give the other process this socket, and close it here. Raises OSError, having kept it."""
    socket.send_fds(end, [note.ljust(NOTE_BYTES)], [passed.fileno()])
    passed.close()


def receive_socket(end: socket.socket) -> tuple[socket.socket, bytes]:
    """The next socket and its note. Raises BlockingIOError if there is none, or another OSError."""
    os.close(os.dup(end.fileno()))  # at the limit of open files, the kernel would drop the socket
    note, numbers, _, _ = socket.recv_fds(end, NOTE_BYTES, 1)
    if not numbers:
        raise ConnectionResetError("no socket came")
    return socket.socket(fileno=numbers[0]), note
