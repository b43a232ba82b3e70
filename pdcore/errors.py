"""Typed errors: whose fault a failure is, its first cause, and its shape on the wire."""

import errno
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Owner = Literal["client", "router", "prefill", "decode", "link"]
"""Whose failure an outcome is. A worker that does both roles counts as a decode."""

OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)
"""The errors of this process's own limits, which show nothing about the other side."""

CauseKind = Literal["exception", "exit", "silent", "stuck", "unreachable"]


class Cause(BaseModel):
    """What went wrong in one place."""

    model_config = ConfigDict(frozen=True)

    kind: CauseKind
    rank: int | None = None
    node_rank: int | None = None
    phase: str = Field(default="", max_length=200)
    error: str = Field(max_length=2000)
    last_words: str = Field(default="", max_length=4000)
    """The tail of the rank's stderr, or its traceback."""

    def __str__(self) -> str:
        node = "" if self.node_rank is None else f"node {self.node_rank}"
        where = node if self.rank is None else f"rank {self.rank}" + (node and f" on {node}")
        during = self.phase and f" in {self.phase}"
        return f"{where or 'the worker'} failed{during}: {self.error}"


class Incident(BaseModel):
    """The first cause of one worker's end. Written once, then only passed on."""

    model_config = ConfigDict(frozen=True)

    worker: str = Field(max_length=500)
    """The URL of the worker's leader."""
    boot_id: str = Field(default="", max_length=64)
    at: float = Field(allow_inf_nan=False)
    """Seconds since the Unix epoch."""
    cause: Cause
    consequences: tuple[Cause, ...] = Field(default=(), max_length=256, fail_fast=True)

    def __str__(self) -> str:
        return f"worker {self.worker}: {self.cause}"


class ApiError(Exception):
    """A failure that a client is told about, in OpenAI's error shape."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        owner: Owner | None = None,
        incident: Incident | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.owner = owner or ("client" if status < 500 else None)
        self.incident = incident
        self.headers = headers or {}

    def body(self) -> dict[str, Any]:
        """The JSON reply. It holds the status too, for an error that comes in mid-stream."""
        error: dict[str, Any] = {
            "message": self.message,
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param,
            "code": self.code,
            "status": self.status,
        }
        if self.owner:
            error["owner"] = self.owner
        if self.incident:
            error["incident"] = self.incident.model_dump(mode="json")
        return {"error": error}


def bad_request(message: str, param: str | None = None, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param=param)


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field at fault and what is wrong with it. Never the value, which may be a secret."""
    problem = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(part) for part in problem["loc"])
    return field[:200], problem["msg"].removeprefix("Value error, ")


def invalid_body(error: ValidationError) -> ApiError:
    field, problem = first_problem(error)
    return bad_request(f"{field}: {problem}" if field else problem, field or None)


class FatalError(Exception):
    """A service cannot start or go on. The command prints this one line and exits non-zero."""


def describe(error: BaseException) -> str:
    """An exception as one bounded line that names its type."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}"[:1000] if text else type(error).__name__
