"""A request that is open at the router, and how it is ended from outside."""

import asyncio
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from pdcore.errors import ApiError
from router.request.bodies import Body
from router.request.calls import Call
from router.request.meter import Tokens
from router.tenants.aliases import Alias
from router.tenants.table import Tenant

LONGEST_KEY = 1024
"""The most characters that are kept of a name from a body, which may go to another process."""

Usage = tuple[Tokens, float | None]
"""What a request has used, and the seconds to its first token if it was streamed."""


class Paid(NamedTuple):
    """What a request took from its tenant's limits when it started."""

    samples: int
    tokens: int


@dataclass(slots=True)
class OpenCall(Call):
    """A call, with what only the server needs to know about it."""

    task: asyncio.Task[object] | None = None
    route: str = ""
    rid: str = ""
    """The name that SGLang's clients give a request in its body, by which they can abort it."""
    tenant: Tenant | None = None
    """None unless the config file lists tenants."""
    paid: Paid | None = None
    alias: Alias | None = None
    hides_usage: bool = False
    """The router asked for the stream's usage, and the client did not."""
    held_bytes: int = 0
    places: int = 0
    """The running places that admission has given it."""
    is_answered: bool = False
    """Its whole reply has been written, although the client may not have read it yet."""
    ending: ApiError | None = None
    """Why its task was cancelled, if the router did that."""

    def end(self, why: ApiError) -> None:
        if self.task and not (self.ending or self.is_answered):
            self.ending = why
            self.task.cancel()

    def usage(self) -> Usage | None:
        return (self.meter.total(), self.meter.first_token) if self.meter else None


def rid_of(body: Body) -> str:
    """The body's `rid`, or "" if /abort_request could not name it. The body keeps it either way."""
    raw = body.fields.get("rid")
    # JSON spells a character in at most 12 bytes, so anything longer need not be decoded.
    if raw is None or len(raw) > 12 * LONGEST_KEY + 2 or memoryview(raw)[0] != ord('"'):
        return ""
    rid = body.get("rid", str, "")
    return rid if len(rid) <= LONGEST_KEY else ""


def routing_key_of(conversation: str) -> str:
    """A long id is hashed and not cut, so that ids which start alike still spread."""
    if len(conversation) <= LONGEST_KEY:
        return conversation
    return sha256(conversation.encode(errors="replace")).hexdigest()
