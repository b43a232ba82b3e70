"""How an attempt can fail, and reading that from what a worker said."""

import contextlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import msgspec
from pydantic import ValidationError

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident, Owner
from router.stream.events import MalformedReply, Splitter, data_of, outcomes_of

LegRole = Literal["prefill", "decode"]
_MOST_CHARACTERS = 4000


class Kind(StrEnum):
    FINAL = "final"
    """Another attempt would not help: a bad request, a slow reader, the last deadline."""
    STALE = "stale"
    """An idle connection was closed just as it was reused."""
    BUSY = "busy"
    """The worker is well, but takes no more for now."""
    UNREACHABLE = "unreachable"
    """The request never reached the worker."""
    LOST = "lost"
    """The connection broke with the request aboard. The worker may or may not have died."""
    CRASHED = "crashed"
    """The worker died with the request aboard."""
    STALLED = "stalled"
    """No token came in time."""
    FAILED = "failed"


@dataclass(slots=True, eq=False)
class Failure(Exception):
    kind: Kind
    owner: Owner
    error: ApiError
    """What the client is told, if it comes to that."""

    def __post_init__(self) -> None:
        self.error.owner = self.owner

    def __str__(self) -> str:
        return self.error.message

    @property
    def blames(self) -> bool:
        """Whether this counts against its owner's breaker."""
        return self.kind not in (Kind.FINAL, Kind.STALE, Kind.BUSY)

    @property
    def secondhand(self) -> bool:
        """Whether the other leg may be about to give the real cause."""
        return self.owner == "link" or self.error.code == "peer_left"


def failure(kind: Kind, owner: Owner, status: int, code: str, message: str) -> Failure:
    return Failure(kind, owner, ApiError(status, code, message))


_BREAKS = {
    "unreachable": (Kind.UNREACHABLE, "unreachable"),
    "stale": (Kind.STALE, "connection_lost"),
    "lost": (Kind.LOST, "connection_lost"),
    "garbled": (Kind.FAILED, "bad_reply"),
}


def broken_leg(role: LegRole, url: str, broke: str, why: str) -> Failure:
    """The failure of a leg that got no whole reply."""
    if broke not in _BREAKS:
        return failure(Kind.BUSY, "router", 503, "router_failed", f"calling {role} {url}: {why}")
    kind, code = _BREAKS[broke]
    return failure(kind, role, 502, f"{role}_{code}", f"{role} {url}: {why}")


def death(role: LegRole, worker: Worker, aboard: bool) -> Failure:
    """The failure of an attempt whose worker the registry found dead, or started anew."""
    why = str(worker.incident.cause) if worker.incident else worker.reason
    news = f"is dead: {why}" if worker.state == "dead" else "was restarted"
    error = ApiError(503, "worker_crashed", f"{role} {worker.url} {news}", incident=worker.incident)
    return Failure(Kind.CRASHED if aboard else Kind.UNREACHABLE, role, error)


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
    kind = _KINDS.get(code, Kind.BUSY if status == 429 else Kind.FAILED)
    owner = fields.get("owner")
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
