"""A request that is open at the router, and how it is ended from outside."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from pdcore.errors import ApiError
from router.request.calls import Call
from router.request.meter import Tokens
from router.tenants.aliases import Alias
from router.tenants.table import Tenant

UsageReport = tuple[Tokens, float | None]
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

    def usage(self) -> UsageReport | None:
        return (self.meter.total(), self.meter.first_token) if self.meter else None
