"""Reading a failure from what a worker replied, in any engine's shape."""

import contextlib
import re
from typing import Any

import msgspec
from pydantic import ValidationError

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident
from router.client_apis.relayed import api_of
from router.failures import Failure, Kind, LegRole, failure
from router.request.bodies import Body
from router.stream.events import MalformedReply, Splitter, data_of, outcomes_of
from router.upstream import Origin

_MOST_CHARACTERS = 4000
_FULL = re.compile(r"queue is full|overloaded|too many|at capacity|busy|higher priority", re.I)
"""SGLang and others answer 503 when they are full, and only their words tell that from a fault."""
_NO_ROOM = re.compile(
    r"context length|maximum (?:model|allowed) length|max_model_len|max_num_tokens|KV pool"
    r"|exceeds the maximum number of tokens"
)
_NO_TOOLS = re.compile(
    r"--tool-call-parser|--enable-auto-tool-choice"
    r"|\btool(?:s|_choice)\W+(?:is |are |this parameter is )?not supported|not support tool"
)
"""These match a worker that takes no tools at all, and not a mistake in one of them."""


def refusal(
    role: LegRole, worker: Worker, origin: Origin, sent: Body, status: int, reply: bytes
) -> Failure:
    """Like `read_failure`, but it also knows what the router sent, and with which key."""
    key_is_ours = origin.key or worker.capabilities.takes_cluster_token
    if status in (401, 403) and key_is_ours and b'"cross_site"' not in reply:
        message = f"{role} {worker.url} refused the router's key or cluster token"
        return failure(Kind.FAILED, role, 502, "worker_refused_key", message)
    lacks_route = status == 501 or (
        status in (404, 405) and (b'"error"' not in reply or b'"not_found"' in reply)
    )
    if lacks_route and not api_of(sent).is_everywhere:
        message = f"{role} {worker.url} has no {sent.route}"
        if api_of(sent).task == "generate":
            return failure(
                Kind.FINAL, "client", 404, "not_found", f"{message}: use /v1/completions"
            )
        return failure(Kind.UNFIT, "client", 404, "not_found", message)
    failed = read_failure(role, worker.url, status, origin.redact(reply))
    if failed.owner == "client" and api_of(sent).task == "generate":
        error = failed.error
        if error.code == "context_length_exceeded" or _NO_ROOM.search(error.message):
            failed.lack = role, "room"
        elif "tools" in sent.fields and _NO_TOOLS.search(error.message):
            failed.lack = role, "tools"
    return failed


def hidden_failure(body: bytes) -> bytes | None:
    """The reply or event that reports a failure inside a 200, if there is one."""
    if b'"error"' not in body and b'"abort"' not in body:
        return None
    events = [] if body.lstrip()[:1] in b"[{" else Splitter().feed(body + b"\n\n")
    for data in map(data_of, events) if events else [body]:
        with contextlib.suppress(MalformedReply):
            if any(outcome.is_failure(outcome.finishes) for outcome in outcomes_of(data)):
                return data
    return None


_KINDS = {
    "worker_crashed": Kind.CRASHED,
    "draining": Kind.BUSY,
    "not_ready": Kind.BUSY,
    "overloaded": Kind.BUSY,
    "peer_left": Kind.BUSY,
    "resume_too_long": Kind.BUSY,
    "aborted": Kind.FINAL,
}


def read_failure(role: LegRole, url: str, status: int, body: bytes) -> Failure:
    """The failure in an error reply or, with status 200, in an event or reply that hides one."""
    fields, is_api = _error_fields(body)
    if status == 200:
        stated = (fields.get(key) for key in ("status", "status_code", "code"))
        status = next((s for s in stated if isinstance(s, int) and 400 <= s < 600), 502)
    message = str(fields.get("message") or f"HTTP {status}")[:_MOST_CHARACTERS]
    code, param = (v if isinstance(v := fields.get(k), str) else "" for k in ("code", "param"))
    if code == "prompt_mismatch":  # both legs had one body, so the workers read it differently
        why = "their chat templates or tokenizer settings differ"
        return failure(Kind.FAILED, "link", 502, code, f"{role} {url}: {message}: {why}")
    if 400 <= status < 500 and status not in (408, 421, 429) and (is_api or status != 404):
        error = ApiError(status, code or "invalid_request", message, param=param or None)
        return Failure(Kind.FINAL, "client", error)
    is_full = status == 429 or (status == 503 and _FULL.search(message[:200]))
    kind = _KINDS.get(code, Kind.BUSY if is_full else Kind.FAILED)
    # The worker that reports an expired room did get its leg, so it is not to blame.
    owner: Any = "link" if code == "room_expired" else fields.get("owner")
    error = ApiError(
        status if status == 429 or 500 <= status < 600 else 502,
        code or ("overloaded" if status == 429 else f"{role}_failed"),
        message if url in message else f"{role} {url}: {message}",
        incident=_incident(fields.get("incident")),
    )
    return Failure(kind, owner if owner in ("prefill", "decode", "link") else role, error)


def _error_fields(body: bytes) -> tuple[dict[str, Any], bool]:
    """An error's fields in any engine's shape, and whether a model's API wrote them."""
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {"message": body[:200].decode(errors="replace").strip()}, False
    if not isinstance(value, dict):
        return {}, False
    if inner := value.get("error"):
        return inner if isinstance(inner, dict) else {"message": inner}, True
    if isinstance(meta := value.get("meta_info"), dict):
        reason = meta.get("finish_reason")
        return {"message": "aborted", **(reason if isinstance(reason, dict) else {})}, True
    if "choices" in value:
        return {"message": "the engine aborted the request"}, True
    return {"message": value.get("detail"), **value}, "detail" not in value


def _incident(value: object) -> Incident | None:
    try:
        return Incident.model_validate(value) if value else None
    except ValidationError:
        return None
