"""A client's JSON body: scanned once, and sent on as slices of the bytes that came in."""

import functools
import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from pdcore.bodies import as_utf8
from pdcore.errors import ApiError, bad_request

T = TypeVar("T")
Parts = list[bytes | memoryview]
"""Buffers that are written one after another, so that a large body is never copied."""

MAX_DEPTH = 64
MAX_FIELDS = 1024
MAX_BRACKETS = 2**20
"""The most opening brackets in a body's arrays and objects. Checking each takes time."""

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

_NULL = Raw(b"null")
_NOTHING: Mapping[str, object] = {}
_split_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_QUOTED = re.compile(rb'"[^"]*"')
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class Route(StrEnum):
    """The routes on which workers generate."""

    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    GENERATE = "/generate"


class Body:
    """The top-level fields of a request, each still the JSON that the client wrote."""

    __slots__ = ("_opening", "fields", "route", "stream")

    def __init__(
        self, route: Route, fields: dict[str, Raw], opening: memoryview | None = None
    ) -> None:
        self.route, self.fields = route, fields
        self._opening = opening  # the client's bytes up to the last brace, if they can be reused
        self.stream = self.get("stream", bool, False)

    @classmethod
    def parse(cls, route: Route, raw: bytes) -> "Body":
        """Raises ApiError. Reserved fields, and optional ones that are null, are left out."""
        raw = as_utf8(raw)
        fields = _scan(raw)
        if _EDITED.isdisjoint(fields) and _NULL not in fields.values():
            return cls(route, fields, memoryview(raw)[: raw.rindex(b"}")] if fields else None)
        kept = {
            name: value
            for name, value in fields.items()
            if name not in RESERVED and not (name in _OPTIONAL and value == _NULL)
        }
        body = cls(route, kept)
        extras: dict[str, Raw] = body.get(_EXTRAS, dict[str, Raw], {})
        if RESERVED.isdisjoint(extras):
            return body
        return body.edited({_EXTRAS: {k: v for k, v in extras.items() if k not in RESERVED}})

    def get(self, name: str, kind: Any, default: T) -> T:
        """One field, read as leniently as engines do: "2" is a number. Raises ApiError."""
        if (raw := self.fields.get(name)) is None:
            return default
        try:
            value: T | None = _decoder(kind).decode(raw)
        except ValueError as error:
            raise bad_request(f"{name}: {str(error).replace(' | null', '')}", name) from None
        return default if value is None else value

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
        return Body(self.route, fields)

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


def _scan(raw: bytes) -> dict[str, Raw]:
    try:
        fields = _split_fields(raw)
    except msgspec.ValidationError:
        raise bad_request("the body must be a JSON object", code="invalid_json") from None
    except ValueError as error:
        raise bad_request(f"the body is not valid JSON: {error}", code="invalid_json") from None
    except RecursionError:
        raise _too_deep() from None
    if len(fields) > MAX_FIELDS:
        raise bad_request(f"the body is over the limit of {MAX_FIELDS} fields")
    brackets = 0
    for value in fields.values():
        if len(value) >= 2 * MAX_DEPTH and memoryview(value)[0] in _STEPS:
            text = bytes(value)
            brackets += (own := text.count(b"[") + text.count(b"{"))
            if brackets > MAX_BRACKETS:
                raise bad_request(f"the body is over the limit of {MAX_BRACKETS} opening brackets")
            if own >= MAX_DEPTH and _depth(text) >= MAX_DEPTH:
                raise _too_deep()
    return fields


def _too_deep() -> ApiError:
    message = f"the body's JSON is nested beyond the limit of {MAX_DEPTH} levels"
    return bad_request(message, code="invalid_json")


def _depth(text: bytes) -> int:
    """The depth of nesting in a valid JSON array or object."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    steps = map(_STEPS.__getitem__, _QUOTED.sub(b"", structure))
    return max(accumulate(steps))
