"""Errors in the words by which the clients of Responses decide to retry or to compact."""

from typing import Any

from pdcore.errors import ApiError
from router.client_apis.translation.context import overflow_in

CONTEXT_EXCEEDED = "context_length_exceeded"


def error_object(error: ApiError) -> dict[str, Any]:
    """Chat's error. Engines word a prompt that is too long in many ways, so it gets one code."""
    fields: dict[str, Any] = error.body()["error"]
    if overflow_in(error):
        fields |= {"code": CONTEXT_EXCEEDED, "param": "input"}
    return fields


def failure_code(error: ApiError) -> str:
    """The code in a failed response. Codex retries on `server_error` and `rate_limit_exceeded`."""
    if overflow_in(error):
        return CONTEXT_EXCEEDED
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status == 400 else "server_error"
