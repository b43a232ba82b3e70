"""Errors in Anthropic's shape, and in the words by which its clients decide to compact."""

from pdcore.errors import ApiError
from router.client_apis.translation.context import overflow_in

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_object(error: ApiError) -> dict[str, object]:
    """It keeps chat's other fields, which tell an operator whose failure this was."""
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    fields: dict[str, object] = error.body()["error"]
    return fields | {"type": _TYPES.get(error.status, usual), "message": _message(error)}


def _message(error: ApiError) -> str:
    """Claude Code compacts on these words, and reads from the numbers how much must go."""
    overflow = overflow_in(error)
    if overflow is None:
        return error.message
    prompt, context = overflow
    if prompt and context and prompt > context:
        return f"prompt is too long: {prompt} tokens > {context} maximum"
    return f"prompt is too long: {error.message}"
