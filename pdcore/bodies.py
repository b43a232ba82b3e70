"""Reading a request's body: within stated limits, and however its JSON was saved."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel, ValidationError

from pdcore.errors import ApiError, bad_request, invalid_body

READ_TIMEOUT_S = 60.0
MAX_LONE_SURROGATES = 2**16
_SURROGATES = re.compile(rb"\\u[dD](?:[89abAB]\w\w\\u[dD][c-fC-F]\w\w|([89a-fA-F]\w\w))")
"""It matches whole pairs too, but captures only a half that stands alone."""
M = TypeVar("M", bound=BaseModel)


def _too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"the body is over the limit of {limit} bytes")


async def read_body(
    request: web.BaseRequest, limit: int, count: Callable[[int], None] = lambda _: None
) -> bytes:
    """The whole body, whatever its content type. `count` gets each piece's size, and may raise."""
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    stream = request.content
    try:
        pieces = [stream.read_nowait()]
        count(size := len(pieces[0]))
        if not stream.at_eof():
            async with asyncio.timeout(READ_TIMEOUT_S):
                while size <= limit and (piece := await stream.readany()):
                    count(len(piece))
                    pieces.append(piece)
                    size += len(piece)
    except TimeoutError:
        message = f"the body did not arrive within {READ_TIMEOUT_S:g} s"
        raise ApiError(408, "body_timeout", message) from None
    except web.RequestPayloadError:
        raise bad_request("the body's encoding is broken", code="invalid_body") from None
    if size > limit:
        raise _too_large(limit)
    return b"".join(pieces)


def as_utf8(raw: bytes) -> bytes:
    """JSON text as plain UTF-8. Windows tools add a byte-order mark, or write UTF-16."""
    if raw[:2] == b'{"' or (encoding := json.detect_encoding(raw)) == "utf-8":
        return raw
    try:
        return raw.decode(encoding).encode()
    except UnicodeError:
        raise bad_request("the body is not valid UTF-8", code="invalid_json") from None


def lone_surrogates(raw: bytes) -> Iterator[list[int]]:
    """The positions of JSON escapes that are half of a character, a few at a time.

    JavaScript writes one when it cuts a string inside an emoji, and JSON parsers refuse it.
    """
    # Escaped backslashes are blanked, so that every backslash left starts an escape.
    escapes, found = _SURROGATES.finditer(raw.replace(b"\\\\", b"__")), 0
    while some := list(islice(escapes, 4096)):
        positions = [escape.start() for escape in some if escape[1]]
        if (found := found + len(positions)) > MAX_LONE_SURROGATES:
            raise bad_request(f"the body has over {MAX_LONE_SURROGATES} broken Unicode escapes")
        yield positions


def without_surrogates(raw: bytes, positions: list[int]) -> bytes:
    """Replace the escapes at these positions with U+FFFD, the replacement character."""
    starts, ends = [0, *(position + 6 for position in positions)], [*positions, len(raw)]
    return rb"\ufffd".join(raw[start:end] for start, end in zip(starts, ends, strict=True))


def mend_surrogates(raw: bytes) -> bytes:
    return without_surrogates(raw, [*chain.from_iterable(lone_surrogates(raw))])


def parse_object(raw: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(mend_surrogates(as_utf8(raw)))
    except ValueError as error:
        raise bad_request(f"the body is not valid JSON: {error}", code="invalid_json") from None
    except RecursionError:
        raise bad_request("the body's JSON is nested too deeply", code="invalid_json") from None
    if not isinstance(value, dict):
        raise bad_request("the body must be a JSON object", code="invalid_json")
    return value


def validate(model: type[M], fields: dict[str, Any]) -> M:
    """Check a body against its schema. A `null` field counts as left out."""
    try:
        return model.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        raise invalid_body(error) from None


async def read_model(request: web.BaseRequest, model: type[M], limit: int = 2**20) -> M:
    return validate(model, parse_object(await read_body(request, limit)))
