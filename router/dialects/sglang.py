"""SGLang, and native workers: both legs get the same body at once, and meet in a room."""

import contextlib
from collections import deque
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from bootstrap.records import Worker
from pdcore.errors import ApiError
from router.client_apis.relayed import api_of
from router.dialects.base import Dialect, Legs, are_at_least, link_failure, message_of
from router.dialects.request_names import AFTER_STREAM_S, EARLY_ABORT_S, RequestNames
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body
from router.request.ids import LONGEST_ID_BYTES
from router.stream.events import Splitter, data_of, fields_of, outcomes_of, value_of

Scores = dict[str, list[object]]

_TRANSFER_FAILURES = (
    "Prefill bootstrap failed",
    "Prefill transfer failed",
    "Decode handshake failed",
    "Decode transfer failed",
)
_BARE_ABORT = "the engine aborted the request"
"""`errors.read_failure` gives this message to an `abort` finish that names no cause."""

# Each of these is the first release in which the behaviour has been seen.
_STATES_CAUSES = (0, 5, 10)
"""Before this, a chat or a completion can end with a bare `abort` whatever the cause."""
_TAKES_BARE_IPV6 = (1, 0, 0)
_CONTINUES_REASONING = (1, 0, 1)


def _room_fields(attempt: Legs) -> dict[str, object]:
    return {
        "bootstrap_host": attempt.prefill_host,
        "bootstrap_port": attempt.prefill.bootstrap_port,
        "bootstrap_room": attempt.room,
    }


class Native(Dialect):
    """pdgate's own workers. They need no abort, since closing a leg cancels it at once."""

    async def hand_off(self, attempt: Legs) -> None:
        parts = attempt.body.parts(_room_fields(attempt))
        attempt.send_prefill(parts)
        attempt.send_decode(parts)


class SGLang(Dialect):
    """SGLang notices a closed leg only after seconds, so its legs are aborted by name."""

    misread_by_tokenize = ("add_generation_prompt", "add_special_tokens")

    def __init__(self) -> None:
        self._names = RequestNames()
        self._aborted_once: deque[tuple[str, float]] = deque(maxlen=1024)

    async def alone(self, attempt: Legs) -> None:
        if attempt.call.unsplit == 1:
            names = self._name_legs(attempt, {"decode": attempt.decode})
            attempt.send_decode(attempt.body.parts({"rid": names["decode"]}))
        else:  # the engine names each part of a batch itself, so one abort cannot end them all
            attempt.send_decode(attempt.body.parts(drop=["rid"]))

    async def hand_off(self, attempt: Legs) -> None:
        body, fields, host = attempt.body, _room_fields(attempt), attempt.prefill_host
        if ":" in host and not are_at_least(_TAKES_BARE_IPV6, attempt.prefill, attempt.decode):
            fields["bootstrap_host"] = f"[{host}]"
        names = self._name_legs(attempt, {"decode": attempt.decode, "prefill": attempt.prefill})
        parts = body.parts(fields | {"rid": names["prefill"]})
        attempt.send_prefill(parts)
        if names["decode"] != names["prefill"]:
            parts = body.parts(fields | {"rid": names["decode"]})
        attempt.send_decode(parts)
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
        if message == _BARE_ABORT and not attempt.has_token and _has_grammar(attempt.body):
            return self._blame_grammar(attempt, failed)
        return failed

    def is_deliberate_abort(self, attempt: Legs, data: bytes) -> bool:
        """An abort for a failure has a status, or comes as an error. A deliberate one does not."""
        outcomes = outcomes_of(data)
        for outcome in outcomes:
            if outcome.error or outcome.object == "error" or "error" in outcome.finishes:
                return False
        if outcomes[0].meta_info:
            documents = value_of(data)
            return not any(map(_has_status, documents if type(documents) is list else [documents]))
        if not attempt.body.stream and not outcomes[0].usage:  # an orderly reply always has it
            return False
        if are_at_least(_STATES_CAUSES, attempt.prefill, attempt.decode):
            return True
        # A failed hand-off comes before the decode's tokens, though after the prefill's one.
        made = (outcomes[0].usage and outcomes[0].usage.completion_tokens) or 0
        return attempt.has_token or made > 1

    def continues_reasoning(self, attempt: Legs) -> bool:
        return are_at_least(_CONTINUES_REASONING, attempt.decode)

    def appends_final_message(self, body: Body) -> bool:
        """SGLang appends the text after the template, so the prompt stays as it was.

        The exception is a chat that ends with an assistant message which is not to be continued.
        SGLang made that a user message at first, and would not do so in the longer chat.
        """
        if body.asks_for("continue_final_message"):
            return True
        last: list[msgspec.Raw] = body.get("messages", list[msgspec.Raw], [])[-1:]
        return not any(bytes(fields_of(each).get("role", b"")) == b'"assistant"' for each in last)

    def _blame_grammar(self, attempt: Legs, failed: Failure) -> Failure:
        """An older release reports an invalid grammar and a failed transfer alike.

        Unless the transfer is known to have succeeded, the request is tried once more.
        """
        prefill, request = attempt.leg("prefill"), (attempt.call.id, attempt.call.arrived)
        in_doubt = prefill and (prefill.is_open or failed.owner == "prefill")
        if in_doubt and request not in self._aborted_once:
            self._aborted_once.append(request)
            return Failure(Kind.BUSY, failed.owner, failed.error)
        why = "the engine aborted the request at its start, as it does if a grammar is invalid"
        return failure(Kind.FINAL, "client", 400, "invalid_request", why)

    def _name_legs(self, attempt: Legs, workers: dict[LegRole, Worker]) -> dict[LegRole, str]:
        """Each leg gets the client's `rid` if that is safe, so that an abort at the engine hits it.

        Otherwise it gets a name that is new for this attempt, and the router writes the `rid` into
        each event of the reply. A very long `rid` is ignored, since that would stall other streams.
        """
        names = dict.fromkeys(workers, f"{attempt.room:032x}")
        claimed: dict[LegRole, tuple[str, str]] = {}
        if attempt.body.asks_for("rid") and len(attempt.body.fields["rid"]) <= LONGEST_ID_BYTES:
            with contextlib.suppress(ApiError):  # a rid that is no string is only echoed
                rid = attempt.body.get("rid", str, "")
                for role, worker in workers.items():
                    # An edge process cannot know which names the other edges have given out.
                    if not attempt.call.number and self._names.claim(worker.id, rid, monotonic()):
                        names[role], claimed[role] = rid, (worker.id, rid)
            if len(claimed) < len(workers):
                attempt.amends.append(partial(_with_id, attempt.body.fields["rid"]))
            attempt.on_close(partial(self._release, claimed, attempt.body.stream))
        attempt.on_abandon(partial(self._abort, attempt, names, claimed))
        return names

    def _abort(
        self, attempt: Legs, names: dict[LegRole, str], claimed: dict[LegRole, tuple[str, str]]
    ) -> None:
        for role, name in names.items():
            leg = attempt.leg(role)
            if leg and leg.is_open:
                attempt.notify(role, "/abort_request", {"rid": name})
            if leg and (leg.is_open or leg.broke) and role in claimed:
                self._names.release(*claimed.pop(role), monotonic() + EARLY_ABORT_S)

    def _release(self, claimed: dict[LegRole, tuple[str, str]], streamed: bool) -> None:
        while claimed:
            self._names.release(*claimed.popitem()[1], monotonic() + AFTER_STREAM_S * streamed)


def _has_grammar(body: Body) -> bool:
    match value_of(body.fields.get("response_format", b"null")):
        case {"type": kind} if kind != "text":
            return True
    return any(map(body.asks_for, ("json_schema", "regex", "ebnf")))


def _has_status(document: dict[str, Any]) -> bool:
    reason = (document.get("meta_info") or {}).get("finish_reason")
    return isinstance(reason, dict) and bool(reason.get("status_code"))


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
