"""SGLang, and native workers: both legs get the same body at once, and meet in a room."""

from functools import partial

import msgspec

from router.attempts import Attempt
from router.bodies import Route
from router.dialects.base import Dialect
from router.events import Splitter, data_of, fields_of, value_of
from router.failures import Failure, Kind, LegRole

_TRANSFER_FAILURES = (
    "Prefill bootstrap failed",
    "Prefill transfer failed",
    "Decode handshake failed",
    "Decode transfer failed",
)


def _room_fields(attempt: Attempt) -> dict[str, object]:
    return {
        "bootstrap_host": attempt.prefill_host,
        "bootstrap_port": attempt.prefill.bootstrap_port,
        "bootstrap_room": attempt.room,
    }


def _send_both(attempt: Attempt, fields: dict[str, object]) -> None:
    parts = attempt.body.parts(fields)
    attempt.send_prefill(parts)
    attempt.send_decode(parts)


class Native(Dialect):
    """Closing a leg cancels it at once, and the decode reports the prompt's logprobs itself."""

    async def hand_off(self, attempt: Attempt) -> None:
        _send_both(attempt, _room_fields(attempt))


class SGLang(Dialect):
    async def hand_off(self, attempt: Attempt) -> None:
        body, fields = attempt.body, _room_fields(attempt)
        if not (attempt.is_first and "rid" in body.fields):
            # An engine notices a closed leg only after seconds, so legs are aborted by name. The
            # name is new for each attempt, as an early abort would hit the next of that name.
            fields["rid"] = rid = f"{attempt.room:032x}"
            attempt.on_abandon(partial(_abort, attempt, rid))
        _send_both(attempt, fields)
        if body.route is Route.GENERATE and body.asks_for("return_logprob"):
            scores = _prompt_scores(await attempt.prefill_reply(), body.stream)
            attempt.amends.append(partial(_with_prompt_scores, scores))

    def blame(self, attempt: Attempt, role: LegRole, failed: Failure) -> Failure:
        if failed.kind == Kind.FAILED and any(words in str(failed) for words in _TRANSFER_FAILURES):
            return Failure(Kind.FAILED, "link", failed.error)
        return failed


def _abort(attempt: Attempt, rid: str) -> None:
    for role in ("decode", "prefill"):
        if (leg := attempt.leg(role)) and leg.is_open:
            attempt.notify(role, "/abort_request", {"rid": rid})


def _prompt_scores(reply: bytes, stream: bool) -> dict[str, list[object]]:
    """A decode never has the prompt's logprobs: they are in the prefill's reply."""
    first = data_of(Splitter().feed(reply + b"\n\n")[0]) if stream else reply
    meta = fields_of(fields_of(first).get("meta_info", b"{}"))
    found = {name: value_of(raw) for name, raw in meta.items() if name.startswith("input_")}
    return {name: value for name, value in found.items() if isinstance(value, list)}


def _with_prompt_scores(scores: dict[str, list[object]], data: bytes) -> bytes:
    fields = fields_of(data)
    meta = fields_of(fields.get("meta_info", b"{}"))
    for name, listed in scores.items():
        own = value_of(meta.get(name, b"[]"))
        meta[name] = listed + own if isinstance(own, list) else listed
    return msgspec.json.encode(fields | {"meta_info": meta})
