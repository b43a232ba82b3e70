"""SGLang, and native workers: both legs get the same body at once, and meet in a room."""

from functools import partial
from typing import Any

import msgspec

from router.client_apis.relayed import api_of
from router.dialects.base import Dialect, Legs, link_failure, message_of
from router.failures import Failure, Kind, LegRole
from router.stream.events import Splitter, data_of, fields_of, value_of

Scores = dict[str, list[object]]

_TRANSFER_FAILURES = (
    "Prefill bootstrap failed",
    "Prefill transfer failed",
    "Decode handshake failed",
    "Decode transfer failed",
)


def _room_fields(attempt: Legs) -> dict[str, object]:
    return {
        "bootstrap_host": attempt.prefill_host,
        "bootstrap_port": attempt.prefill.bootstrap_port,
        "bootstrap_room": attempt.room,
    }


def _send_both(attempt: Legs, fields: dict[str, object]) -> None:
    parts = attempt.body.parts(fields)
    attempt.send_prefill(parts)
    attempt.send_decode(parts)


class Native(Dialect):
    """pdgate's own workers. They need no abort, since closing a leg cancels it at once."""

    async def hand_off(self, attempt: Legs) -> None:
        _send_both(attempt, _room_fields(attempt))


class SGLang(Dialect):
    """SGLang, whose legs must be aborted by name."""

    async def alone(self, attempt: Legs) -> None:
        if attempt.call.unsplit == 1:
            attempt.send_decode(attempt.body.parts(_name(attempt)))
        else:  # the engine names each part of a batch itself, so one abort cannot end them all
            attempt.send_decode(attempt.body.parts(drop=["rid"]))

    async def hand_off(self, attempt: Legs) -> None:
        body = attempt.body
        _send_both(attempt, _room_fields(attempt) | _name(attempt))
        # A decode never has the prompt's logprobs: they are in the prefill's reply.
        if (api := api_of(body)).scores_prompt(body):
            first = await _first_prefill_document(attempt)
            if api.has_choices:
                attempt.amends.append(partial(_with_echo_scores, _echo_scores(first)))
            else:
                attempt.amends.append(partial(_with_input_scores, _input_scores(first)))

    def blame(self, attempt: Legs, role: LegRole, failed: Failure) -> Failure:
        message = message_of(attempt, role, failed)
        if failed.kind == Kind.FAILED and message.startswith(_TRANSFER_FAILURES):
            return link_failure(attempt, message)
        return failed


def _name(attempt: Legs) -> dict[str, object]:
    """An engine notices a closed leg only after seconds, so legs are aborted by name.

    The name is new for each attempt, as an early abort hits the next request of that name. It is
    never the client's, as an abort hits every name that starts with it.
    """
    rid = f"{attempt.room:032x}"
    attempt.on_abandon(partial(_abort, attempt, rid))
    if attempt.body.asks_for("rid"):
        attempt.amends.append(partial(_with_id, attempt.body.fields["rid"]))
    return {"rid": rid}


def _abort(attempt: Legs, rid: str) -> None:
    for role in ("decode", "prefill"):
        if (leg := attempt.leg(role)) and leg.is_open:
            attempt.notify(role, "/abort_request", {"rid": rid})


def _with_id(rid: msgspec.Raw, data: bytes) -> bytes:
    fields = fields_of(data)
    if "meta_info" in fields:
        return msgspec.json.encode(
            fields | {"meta_info": fields_of(fields["meta_info"]) | {"id": rid}}
        )
    return msgspec.json.encode(fields | {"id": rid})


async def _first_prefill_document(attempt: Legs) -> dict[str, Any]:
    reply = await attempt.prefill_reply()
    return fields_of(data_of(Splitter().feed(reply + b"\n\n")[0]) if attempt.body.stream else reply)


def _input_scores(reply: dict[str, Any]) -> Scores:
    meta = fields_of(reply.get("meta_info", b"{}"))
    found = {name: value_of(raw) for name, raw in meta.items() if name.startswith("input_")}
    return {name: value for name, value in found.items() if isinstance(value, list)}


def _with_input_scores(scores: Scores, data: bytes) -> bytes:
    fields = fields_of(data)
    meta = fields_of(fields.get("meta_info", b"{}"))
    for name, listed in scores.items():
        own = value_of(meta.get(name, b"[]"))
        meta[name] = listed + own if isinstance(own, list) else listed
    return msgspec.json.encode(fields | {"meta_info": meta})


def _echo_scores(reply: dict[str, Any]) -> Scores:
    """The prompt's logprobs, without those of the first new token, which the decode reports."""
    match value_of(reply.get("choices", b"null")):
        case [{"logprobs": dict(columns)}]:
            return {
                name: column[:-1] for name, column in columns.items() if isinstance(column, list)
            }
    return {}


def _with_echo_scores(scores: Scores, data: bytes) -> bytes:
    """This empties `scores`, since only a stream's first event holds the echo."""
    fields = fields_of(data)
    match value_of(fields.get("choices", b"null")):
        case [{"logprobs": dict(columns)} as choice] if scores:
            for name in list(scores):
                columns[name] = scores.pop(name) + (columns.get(name) or [])
            choice["logprobs"] = columns
            return msgspec.json.encode(fields | {"choices": [choice]})
    return data
