"""Requests that overflow the model's context, as told by the engines' refusals.

Agents ask for tens of thousands of output tokens whatever the model, and most engines refuse a
limit that the context cannot hold. The router has no tokenizer with which to work out the room
that is left. It needs none: a chat request with no limit runs to the end of the context, so a
limit that lies beyond that end is lowered by leaving it out.
"""

import re
from typing import NamedTuple

from pdcore.errors import ApiError
from router.request.bodies import Body

_LIMIT = "max_tokens"
_LIMIT_REFUSED = re.compile(
    r"tokens for the completion"  # SGLang
    r"|tokens'? is too large: \d"  # SGLang, and older vLLM
    r"|tokens=\d+ cannot be greater than max_"  # vLLM
    r"|you requested \d+ output tokens|\d+ in the completion\)"  # older vLLM
    r"|; ask for at most \d"  # native workers
)
_PROMPT_REFUSED = re.compile(
    r"maximum context length|model's context length|maximum model length|maximum allowed length"
)
_PROMPT_TOKENS = re.compile(
    r"(?:[Ii]nput(?: length)? \(|\(length |contains (?:at least )?|request has |^messages: )"
    r"(\d{1,12})(?:\)| tokens| input tokens)"
)
_CONTEXT_TOKENS = re.compile(r"(?:context length|model length|KV pool) (?:is |of |\()(\d{1,12})")


def within_context(body: Body, longest: int | None) -> Body:
    """Leave out a limit that no worker could reach. `longest` is the longest of their contexts."""
    if longest and body.get(_LIMIT, int, 0) >= longest:
        return body.edited({}, [_LIMIT])
    return body


def without_refused_limit(body: Body, error: ApiError) -> Body | None:
    """The request to send instead, if an engine refused this one for its output limit."""
    if error.status == 400 and _LIMIT in body.fields and _LIMIT_REFUSED.search(error.message):
        return body.edited({}, [_LIMIT])
    return None


class Overflow(NamedTuple):
    """A prompt that is too long, with the numbers that the engine gave."""

    prompt_tokens: int | None
    context_tokens: int | None


def overflow_in(error: ApiError) -> Overflow | None:
    if error.status != 400:
        return None
    if error.code != "context_length_exceeded" and not _PROMPT_REFUSED.search(error.message):
        return None
    prompt, context = _PROMPT_TOKENS.search(error.message), _CONTEXT_TOKENS.search(error.message)
    return Overflow(int(prompt[1]) if prompt else None, int(context[1]) if context else None)
