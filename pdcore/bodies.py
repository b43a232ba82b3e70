"""Reading a request's body: within stated limits, and however its JSON was saved."""

import asyncio
import codecs
import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel, ValidationError

from pdcore.errors import ApiError, bad_request, invalid_body

READ_TIMEOUT_S = 60.0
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
    """JSON text as plain UTF-8: Windows tools add a byte-order mark, or write UTF-16."""
    if raw[:1] == b"{" and raw[1:2] != b"\0":
        return raw
    encoding = json.detect_encoding(raw)
    if encoding.startswith("utf-8"):
        return raw.removeprefix(codecs.BOM_UTF8)
    try:
        return raw.decode(encoding).encode()
    except UnicodeError:
        raise bad_request("the body is not valid UTF-8", code="invalid_json") from None


def parse_object(raw: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(as_utf8(raw))
    except (ValueError, msgspec.DecodeError) as error:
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
