"""What all of a router's requests share: tenants' limits, admission, and the count of usage."""

from time import monotonic
from typing import Protocol

from pdcore.errors import ApiError
from router.request.calls import CLIENT_LEFT
from router.request.meter import Tokens
from router.server.admission import Admission, Resource, over_share
from router.server.open_calls import OpenCall, Paid
from router.tenants.table import NamedShares, Tenant


class Quotas(Protocol):
    """The steps of a request, in order. `close` may come after any of them, or alone.

    A step that is refused raises ApiError. If the quotas are kept in another process, the step
    returns, and the refusal comes later through `OpenCall.end`, before any worker is booked.
    """

    def open(self, call: OpenCall, name: str) -> None:
        """The request's key is good. `name` is a tenant that only a header gives, or ""."""

    async def confirm(self, call: OpenCall) -> None:
        """Wait until the steps so far have been granted. Call this before costly work."""

    def hold(self, call: OpenCall, size: int) -> None:
        """Count `size` more bytes of the body, which have just arrived."""

    def pay(self, call: OpenCall, paid: Paid) -> None:
        """Take the request's cost from its tenant's limits."""

    def enter(self, call: OpenCall, weight: int) -> bool:
        """Take running places for `weight` samples. If it returns False, call `wait`."""

    async def wait(self, call: OpenCall, weight: int) -> None: ...

    def leave(self, call: OpenCall) -> None:
        """Give the places back."""

    def pass_over(self, call: OpenCall, status: int) -> None:
        """The alias's present model has failed, and its next one is to be tried."""

    def close(self, call: OpenCall, status: int, owner: str, now: float) -> None:
        """Give back all that the request holds, and count it."""


class LocalQuotas:
    """The quotas themselves, with every request that is open in any of the router's processes."""

    def __init__(self, admission: Admission, longest_wait_s: float) -> None:
        self.calls: dict[int, OpenCall] = {}
        """By `id`, in order of arrival."""
        self.admission, self._longest_wait_s = admission, longest_wait_s
        self._named = NamedShares()
        admission.evict = self._evict

    def open(self, call: OpenCall, name: str) -> None:
        self.calls[id(call)] = call
        if call.tenant:
            call.tenant.limits.check(1, 0, monotonic())
        elif name:
            call.share = self._named.take(name)

    async def confirm(self, call: OpenCall) -> None:
        pass

    def hold(self, call: OpenCall, size: int) -> None:
        self.admission.hold(size, call.held_bytes, call.share)
        call.held_bytes += size

    def pay(self, call: OpenCall, paid: Paid) -> None:
        if call.tenant:
            call.tenant.limits.start(*paid, monotonic())
            call.paid = paid

    def enter(self, call: OpenCall, weight: int) -> bool:
        if not self.admission.enter(weight, call.share):
            return False
        call.places = weight
        call.tally.queue.counts[0] += 1  # it waited for no time
        return True

    async def wait(self, call: OpenCall, weight: int) -> None:
        queued = monotonic()
        await self.admission.wait(weight, self._longest_wait_s, call.share)
        call.places = weight
        call.tally.queue.observe(monotonic() - queued)

    def leave(self, call: OpenCall) -> None:
        if places := call.places:
            call.places = 0
            self.admission.leave(places, call.share)

    def pass_over(self, call: OpenCall, status: int) -> None:
        if call.alias:
            call.alias.ledger.account(call.model).requests[status] += 1

    def close(self, call: OpenCall, status: int, owner: str, now: float) -> None:
        self.calls.pop(id(call), None)
        self.admission.let_go(call.held_bytes, call.share)
        call.tally.counts["requests", call.route, status, owner] += 1
        call.tally.duration.observe(now - call.arrived)
        if call.tenant or call.alias:
            self._account(call, status, now)
        if call.share.name and not call.tenant:
            self._named.release(call.share)

    def abort(self, name: str | None, tenant: Tenant | None = None) -> int:
        """End the requests with this id or `rid`, or all, and return how many there were.

        With a tenant, the requests of others are left alone.
        """
        calls = [
            call
            for call in self.calls.values()
            if name in (None, call.id, call.rid) and not call.is_answered
            if not tenant or call.share.name == tenant.name
        ]
        for call in calls:
            call.end(ApiError(CLIENT_LEFT, "aborted", "the request was ended by /abort_request"))
        return len(calls)

    def _account(self, call: OpenCall, status: int, now: float) -> None:
        tokens, first_token = call.usage() or (Tokens(), None)
        if call.tenant and (paid := call.paid):
            more = tokens.prompt + tokens.completion - paid.tokens
            call.tenant.limits.end(paid.samples, more, monotonic())
        for owner in (call.tenant, call.alias):
            if owner:
                account = owner.ledger.account(call.model)
                account.add(status, tokens, now - call.arrived, first_token)

    def _evict(self, name: str, resource: Resource) -> bool:
        """Refuse this tenant's newest request that holds the resource and has reached no worker."""
        for call in reversed(self.calls.values()):
            if call.share.name != name or call.room or call.ending:
                continue
            if call.held_bytes if resource == "bytes" else call.places:
                self.admission.let_go(call.held_bytes, call.share)
                call.held_bytes = 0
                call.end(over_share())
                return True
        return False
