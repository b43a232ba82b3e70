"""Typed reading of a client's body, at a cost that is bounded whatever the body holds.

Texts are never decoded. They stay the JSON that the client wrote, and are copied into the chat
request as they are. The rest of the work is done once for each entry of a list, and the entries
are counted before it starts.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw

from pdcore.errors import ApiError, bad_request
from router.request.bodies import Body

T = TypeVar("T")

MAX_ENTRIES = 2**14
"""The messages, content parts and tools of one request, counted together."""
MAX_OPTION_BYTES = 2**16
"""The size of a field that is decoded whole, such as the stop sequences."""

Text = bytes | memoryview
"""What stands between the quotes of a JSON string, with its escapes."""
Name = Annotated[str, Meta(max_length=512)]
NULL = Raw(b"null")

_QUOTE, _BRACKET, _BRACE = b'"[{'


def invalid(where: str, problem: str) -> ApiError:
    return bad_request(f"{where}: {problem}", where)


def unsupported(where: str, problem: str) -> ApiError:
    return bad_request(f"{where}: {problem}", where, "unsupported_parameter")


def required(value: T | None, where: str) -> T:
    if value is None or value == "" or (isinstance(value, Raw) and value == NULL):
        raise invalid(where, "this field is required")
    return value


def is_string(raw: Raw) -> bool:
    return memoryview(raw)[0] == _QUOTE


def text_of(raw: Raw, where: str) -> Text:
    if not is_string(raw):
        raise invalid(where, "this field is required" if raw == NULL else "must be a string")
    return memoryview(raw)[1:-1]


def optional_text(raw: Raw, where: str) -> Text:
    return b"" if raw == NULL else text_of(raw, where)


def escaped(text: str) -> Text:
    return msgspec.json.encode(text)[1:-1]


def as_string(*texts: Text) -> Raw:
    """One JSON string that holds these texts, one straight after another."""
    return Raw(b"".join([b'"', *texts, b'"']))


def paragraphs(texts: Iterable[Text]) -> Raw:
    """One JSON string that holds these texts, with a blank line between each two."""
    spaced = [piece for text in texts if text for piece in (b"\\n\\n", text)]
    return as_string(*spaced[1:])


def json_object(raw: Raw, where: str) -> Raw:
    if memoryview(raw)[0] != _BRACE:
        raise invalid(where, "this field is required" if raw == NULL else "must be an object")
    return raw


@functools.cache
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)


def decode(raw: Raw, kind: Any, where: str) -> Any:
    """Raises ApiError, which names the innermost field that is at fault."""
    try:
        return _decoder(kind).decode(raw)
    except UnicodeError:
        raise invalid(where, "is not valid UTF-8") from None
    except ValueError as error:
        problem, found, path = str(error).rpartition(" - at `$")
        if not found:
            problem, path = path, ""
        problem = problem[:200].replace(" | null", "")
        raise invalid(where + path.rstrip("`")[:200], problem) from None


class Reader:
    """Reads one request. Every method raises ApiError, and takes null for "left out"."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self._entries_left = MAX_ENTRIES

    def raw(self, name: str) -> Raw:
        return self.body.fields.get(name, NULL)

    def field(self, name: str, kind: Any, default: T) -> T:
        """A top-level field whose type keeps its large parts as Raw."""
        raw = self.raw(name)
        value: T = default if raw == NULL else decode(raw, kind, name)
        return value

    def option(self, name: str, kind: Any, default: T) -> T:
        """A top-level field that is decoded whole, and so must be small."""
        if len(self.raw(name)) > MAX_OPTION_BYTES:
            raise invalid(name, f"is over the limit of {MAX_OPTION_BYTES} bytes")
        return self.field(name, kind, default)

    def entries(self, raw: Raw, kind: type[T], where: str) -> Iterator[tuple[T, str]]:
        """The objects in a list, each with its path.

        `Body` has limited the brackets, and so the objects that the decoder can meet here.
        """
        found: list[T] = [] if raw == NULL else decode(raw, list[kind], where)  # type: ignore[valid-type]
        self._entries_left -= len(found)
        if self._entries_left < 0:
            limit = f"{MAX_ENTRIES} messages, content parts and tools"
            raise invalid(where, f"the request is over the limit of {limit}")
        return ((entry, f"{where}[{index}]") for index, entry in enumerate(found))

    def content(self, raw: Raw, kind: type[T], where: str) -> Iterator[tuple[T, str]]:
        """Like `entries`, for a field that may also be a string. The caller handles that case."""
        if raw != NULL and memoryview(raw)[0] != _BRACKET:
            raise invalid(where, "must be a string or a list")
        return self.entries(raw, kind, where)

    def refuse(self, reasons: dict[str, str]) -> None:
        """Refuse the request if it uses any of these fields."""
        for name, reason in reasons.items():
            if self.body.asks_for(name):
                raise unsupported(name, reason)
