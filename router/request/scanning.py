"""Limits on the shape of a JSON body, checked before any parser builds objects from it.

A few bytes of JSON can cost a parser a whole object, so the size of a body does not bound its
cost. The scan works in slices, so that a caller can let other work run between them.
"""

from collections.abc import Iterator
from itertools import accumulate

from pdcore.errors import ApiError, bad_request

MAX_DEPTH = 64
MAX_FIELDS = 1024
"""The most fields at the top level."""
MAX_BRACKETS = 2**20
"""The most opening brackets in a body's arrays and objects."""
MAX_KEYS = 2**22
"""The most fields in all of a body's objects together."""
SLICE_BYTES = 2**17
"""The worst slice takes a few milliseconds."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}:"'))
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord(":"): 0}


class Scanned(bytes):
    """A body that `scan` has accepted."""


def scan(text: bytes) -> Iterator[None]:
    """Yields after each slice. Raises ApiError if the body is over a limit."""
    depth = brackets = keys = at_top_level = 0
    for structure in _structure(text):
        brackets += structure.count(b"[") + structure.count(b"{")
        keys += structure.count(b":")
        depths = list(accumulate(map(_DEPTH_STEPS.__getitem__, structure), initial=depth))
        depth = depths[-1]
        # A top-level field reaches depth 1 at its colon, and again if its value has brackets.
        at_top_level += depths[1:].count(1)
        if max(depths) > MAX_DEPTH:
            raise too_deep()
        if at_top_level > 2 * MAX_FIELDS + 1:
            raise too_many_fields()
        if brackets > MAX_BRACKETS + 1:
            raise bad_request(f"the body is over the limit of {MAX_BRACKETS} opening brackets")
        if keys > MAX_KEYS:
            raise bad_request(f"the body is over the limit of {MAX_KEYS} fields in all its objects")
        yield


def _structure(text: bytes) -> Iterator[bytes]:
    """For each slice, the brackets and colons that are outside strings."""
    in_string, escape = False, b""
    for start in range(0, len(text), SLICE_BYTES):
        piece = escape + text[start : start + SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        yield b"".join(between_quotes[in_string::2])
        in_string ^= len(between_quotes) % 2 == 0


def too_deep() -> ApiError:
    message = f"the body's JSON is nested beyond the limit of {MAX_DEPTH} levels"
    return bad_request(message, code="invalid_json")


def too_many_fields() -> ApiError:
    return bad_request(f"the body is over the limit of {MAX_FIELDS} fields")
