"""The requests that are open at the router, and how one of them is ended from outside."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from pdcore.errors import ApiError
from router.request.calls import Call
from router.server.admission import Admission, Resource, over_share
from router.server.replies import Reply
from router.tenants.aliases import Alias
from router.tenants.table import Tenant

CLIENT_LEFT = 499


class Paid(NamedTuple):
    """What a request took from its tenant's limits when it started."""

    samples: int
    tokens: int


@dataclass(slots=True)
class OpenCall(Call):
    """A call, with what only the server needs to know about it."""

    task: asyncio.Task[object] | None = None
    rid: str = ""
    """The name that SGLang's clients give a request in its body, by which they can abort it."""
    tenant: Tenant | None = None
    """None unless the config file lists tenants."""
    paid: Paid | None = None
    alias: Alias | None = None
    hides_usage: bool = False
    """The router asked for the stream's usage, and the client did not."""
    held_bytes: int = 0
    has_place: bool = False
    ending: ApiError | None = None
    """Why its task was cancelled, if the router did that."""

    def end(self, why: ApiError) -> None:
        if self.task and not self.ending:
            self.ending = why
            self.task.cancel()


class OpenCalls:
    """Every request from its arrival to its end."""

    def __init__(self, admission: Admission) -> None:
        self.by_reply: dict[Reply, OpenCall] = {}
        self._admission = admission

    def abort(self, name: str | None, tenant: Tenant | None = None) -> int:
        """End the requests with this id or `rid`, or all, and return how many there were.

        With a tenant, the requests of others are left alone.
        """
        calls = [
            call
            for reply, call in self.by_reply.items()
            if name in (None, call.id, call.rid) and not reply.ended
            if not tenant or call.share.name == tenant.name
        ]
        for call in calls:
            call.end(ApiError(CLIENT_LEFT, "aborted", "the request was ended by /abort_request"))
        return len(calls)

    def evict(self, name: str, resource: Resource) -> bool:
        """Refuse this tenant's newest request that holds the resource and has reached no worker."""
        for call in reversed(self.by_reply.values()):
            if call.share.name != name or call.room or call.ending:
                continue
            if call.held_bytes if resource == "bytes" else call.has_place:
                self.let_go(call)
                call.end(over_share())
                return True
        return False

    def let_go(self, call: OpenCall) -> None:
        self._admission.let_go(call.held_bytes, call.share)
        call.held_bytes = 0
