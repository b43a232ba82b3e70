"""A client's JSON body: scanned once, and sent on as slices of the bytes that came in."""

import functools
from collections import deque
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from pdcore.bodies import as_utf8, mend_surrogates
from pdcore.errors import ApiError, bad_request
from router.request.scanning import (
    MAX_DEPTH,
    MAX_FIELDS,
    SLICE_BYTES,
    Scanned,
    scan,
    too_deep,
    too_many_fields,
)

T = TypeVar("T")
Parts = list[bytes | memoryview]
"""Buffers that are written one after another, so that a large body is never copied."""

MAX_DECODED_ENTRIES = 2**18
"""The most entries in an array or object that the router itself has to decode."""
_LONGEST_SCALAR = 1024

RESERVED = frozenset(
    {
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "resume"),
        *("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank", "decode_tp_size"),
        *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
        *("encoder_urls", "encoder_handoff", "http_worker_ipc"),
    }
)
"""Only the router sets these fields. They could make a worker dial out, or crash it."""

_EXTRAS = "vllm_xargs"
"""vLLM reads reserved fields from inside this one too."""
_EDITED = RESERVED | {_EXTRAS}

_OPTIONAL = frozenset(
    {
        *("model", "stream", "stream_options", "n", "best_of", "user", "seed", "stop", "suffix"),
        *("max_tokens", "max_completion_tokens", "min_tokens", "temperature", "top_p", "top_k"),
        *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
        *("echo", "logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"),
        *("response_format", "reasoning_effort", "ignore_eos", "skip_special_tokens"),
        *("stop_token_ids", "sampling_params", "return_logprob", "text", "input_ids", "rid"),
    }
)
"""Fields for which null means "left out", though some engines refuse a null."""

_NO_NAMES: frozenset[str] = frozenset()
_NULL = Raw(b"null")
_NOTHING: Mapping[str, object] = {}
_split_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class Route(StrEnum):
    """The routes of workers to which the router sends requests."""

    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    GENERATE = "/generate"
    EMBEDDINGS = "/v1/embeddings"
    RERANK = "/v1/rerank"
    TOKENIZE = "/tokenize"


class Body:
    """The top-level fields of a request, each still the JSON that the client wrote."""

    __slots__ = ("_opening", "fields", "nulls", "route", "stream")

    def __init__(
        self, route: Route, fields: dict[str, Raw], opening: memoryview | None = None
    ) -> None:
        self.route, self.fields = route, fields
        self._opening = opening  # the client's bytes up to the last brace, if they can be reused
        self.nulls = _NO_NAMES
        """The optional fields that were left out because they were null."""
        self.stream = self.get("stream", bool, False)

    @classmethod
    def parse(cls, route: Route, raw: bytes) -> "Body":
        """Raises ApiError. Reserved fields, and optional ones that are null, are left out."""
        raw, fields = _checked_fields(as_utf8(raw))
        if _EDITED.isdisjoint(fields) and _NULL not in fields.values():
            return cls(route, fields, memoryview(raw)[: raw.rindex(b"}")] if fields else None)
        kept = {
            name: value
            for name, value in fields.items()
            if name not in RESERVED and not (name in _OPTIONAL and value == _NULL)
        }
        body = cls(route, kept)
        body.nulls = _OPTIONAL.intersection(fields).difference(kept)
        extras: dict[str, Raw] = body.get(_EXTRAS, dict[str, Raw], {})
        if RESERVED.isdisjoint(extras):
            return body
        return body.edited({_EXTRAS: {k: v for k, v in extras.items() if k not in RESERVED}})

    def get(self, name: str, kind: Any, default: T) -> T:
        """One field, read as leniently as engines do: "2" is a number. Raises ApiError."""
        if (raw := self.fields.get(name)) is None:
            return default
        if len(raw) > _LONGEST_SCALAR:
            _check_size(name, raw, kind)
        try:
            value: T | None = _decoder(kind).decode(raw)
        except ValueError as error:
            raise bad_request(f"{name}: {str(error).replace(' | null', '')}", name) from None
        return default if value is None else value

    def entries(self, name: str, most: int) -> list[Raw]:
        """An array's entries. Those after `most` + 1 are skipped unread. Raises ApiError."""
        try:
            found = _first_entries(most + 1).decode(self.fields[name])
        except ValueError:
            raise bad_request(f"{name}: expected an array", name) from None
        return [entry for entry in msgspec.structs.astuple(found) if entry]

    @property
    def size(self) -> int:
        """About how many bytes a worker is sent."""
        return sum(map(len, self.fields)) + sum(map(len, self.fields.values()))

    def asks_for(self, name: str) -> bool:
        """Whether a field is there and is not null, false or empty."""
        raw = self.fields.get(name)
        return raw is not None and (
            len(raw) > 5 or bytes(raw) not in (b"null", b"false", b"[]", b"{}", b'""')
        )

    def edited(self, put: Mapping[str, object], drop: Collection[str] = ()) -> "Body":
        """A copy with other fields. The rest keep their order and their bytes."""
        fields = {name: value for name, value in self.fields.items() if name not in drop}
        for name, value in put.items():
            fields[name] = value if isinstance(value, Raw) else Raw(_encode(value))
        body = Body(self.route, fields)
        body.nulls = self.nulls
        return body

    def parts(self, put: Mapping[str, object] = _NOTHING, drop: Collection[str] = ()) -> Parts:
        """The JSON to send, with these fields set and those removed."""
        if self._opening and self.fields.keys().isdisjoint([*put, *drop]):
            return [self._opening, b"," + _encode(put)[1:] if put else b"}"]
        parts: Parts = [b"{"]
        for name, value in self.edited(put, drop).fields.items():
            parts += (b"," * (len(parts) > 1) + _encode(name) + b":", memoryview(value))
        return [*parts, b"}"]


@functools.cache
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind | None, strict=False)


@functools.cache
def _first_entries(count: int) -> "msgspec.json.Decoder[Any]":
    """A struct that is read from an array skips the entries for which it has no field."""
    fields = [(f"entry{number}", Raw, Raw()) for number in range(count)]
    return msgspec.json.Decoder(msgspec.defstruct("Entries", fields, array_like=True))


def _check_size(name: str, raw: Raw, kind: Any) -> None:
    if kind in (int, bool):
        raise bad_request(f"{name}: the value is over {_LONGEST_SCALAR} characters long", name)
    is_large = len(raw) > MAX_DECODED_ENTRIES and memoryview(raw)[0] in b"[{"
    if is_large and bytes(raw).count(b",") > MAX_DECODED_ENTRIES:
        raise bad_request(f"{name}: it is over the limit of {MAX_DECODED_ENTRIES} entries", name)


def _fields_of(raw: bytes) -> dict[str, Raw]:
    try:
        return _split_fields(raw)
    except msgspec.ValidationError:
        raise bad_request("the body must be a JSON object", code="invalid_json") from None
    except ValueError as error:
        raise bad_request(f"the body is not valid JSON: {error}", code="invalid_json") from None
    except RecursionError:
        raise too_deep() from None


def _checked_fields(raw: bytes) -> tuple[bytes, dict[str, Raw]]:
    """The body's fields, with its text, which is new if it had to be mended."""
    is_scanned = isinstance(raw, Scanned)
    if len(raw) > SLICE_BYTES and not is_scanned:
        deque(scan(raw), maxlen=0)
    try:
        fields = _fields_of(raw)
    except ApiError:
        if is_scanned:
            raise
        fields = _fields_of(raw := mend_surrogates(raw))
    if len(fields) > MAX_FIELDS:
        raise too_many_fields()
    if len(raw) <= SLICE_BYTES:  # such a body can only be too deep, which is seldom possible
        for value in fields.values():
            if len(value) >= 2 * MAX_DEPTH and memoryview(value)[0] in b"[{":
                text = bytes(value)
                if text.count(b"[") + text.count(b"{") >= MAX_DEPTH:
                    deque(scan(raw), maxlen=0)
                    break
    return raw, fields
