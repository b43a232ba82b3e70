"""One attempt at a request: a fresh room, and legs that share one deadline and one cancel."""

import asyncio
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
from pydantic import SecretStr

from bootstrap.records import Worker
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError, Owner
from router.attempt.failures import (
    Failure,
    Kind,
    LegRole,
    broken_leg,
    death,
    failure,
    hidden_failure,
    read_failure,
)
from router.placement.placer import Placer
from router.placement.targets import Booking
from router.request.bodies import Body, Parts, Route
from router.request.calls import Call, Sink
from router.server.replies import header_lines
from router.stream.events import MalformedReply, Usage, as_event, outcomes_of
from router.stream.progress import Progress
from router.stream.relay import Amend, Relay
from router.upstream import Leg, Origin, Upstreams, discard

if TYPE_CHECKING:
    from router.dialects.base import Dialect

DOUBT_S = 1.0
"""How long a leg's "the link broke" waits for the other leg to give the real cause."""
LAST_WORD_S = 1.0
"""An engine that probes found dead keeps a stream until that has been silent for so long."""
SIDE_CALL_S = 3.0
_OTHER: dict[LegRole, LegRole] = {"prefill": "decode", "decode": "prefill"}


@dataclass(frozen=True, slots=True)
class Deadlines:
    total_s: float
    first_token_s: float
    between_tokens_s: float


@dataclass(frozen=True, slots=True)
class AttemptDeps:
    """What every attempt uses."""

    upstreams: Upstreams
    placer: Placer
    deadlines: Deadlines


def new_room(dp_rank: int, dp_size: int) -> int:
    """Near 2^62, which every engine takes. SGLang reads its rank as room % size."""
    room = 2**62 + (int.from_bytes(os.urandom(8)) >> 3)
    return room - room % dp_size + dp_rank


class Attempt:
    """A dialect starts the legs. The rest is the same for every engine, and is done here.

    A dialect reads `body`, `prefill`, `decode`, `room` and `dp_rank`, and calls the
    methods in the first section. Any wait raises the attempt's `Failure` as soon as it has one.
    """

    def __init__(
        self, means: AttemptDeps, call: Call, body: Body, booking: Booking, dialect: "Dialect"
    ) -> None:
        self.call, self.body, self.booking, self.dialect = call, body, booking, dialect
        first = booking.prefill or booking.decode
        self.prefill, self.decode = first.worker, booking.decode.worker
        """With no hand-off, both are the one worker."""
        self.dp_rank = first.dp_rank
        self.room = call.room = new_room(first.dp_rank, first.worker.dp_size or 1)
        self.fresh = False
        """Whether its legs must have new connections."""
        self.amends: list[Amend] = []
        """Applied to the JSON of the decode's reply, or of each of its events."""
        self._means, self._started = means, monotonic()
        origins = means.upstreams.origins  # looked up now, since a worker may be removed
        self._origins = {"prefill": origins[self.prefill.id], "decode": origins[self.decode.id]}
        self._legs: dict[LegRole, Leg] = {}
        self._relay: Relay | None = None
        self._answer: bytes | None = None
        self._usage: Usage | None = None
        self._failure: Failure | None = None
        self._doubt: tuple[Failure, float] | None = None
        self._death: Failure | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._on_abandon: Callable[[], object] | None = None
        self._paused = self._waits_for_prefill = False

    # For dialects.

    @property
    def prefill_host(self) -> str:
        return self._origins["prefill"].endpoint.host

    @property
    def decode_key(self) -> SecretStr | None:
        return self._origins["decode"].key

    def send_prefill(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        """`headers` are named in lower case, and may replace `x-request-id`."""
        self._send("prefill", Leg(self._prefill_ended), parts, headers)

    def send_decode(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        """Its reply is the client's. No event goes out until the dialect's method has returned."""
        on_data = self._relay.feed if self._relay else None
        self._send("decode", Leg(self._decode_ended, on_data), parts, headers)

    async def prefill_reply(self) -> bytes:
        """The body of the prefill leg, which is a 200 with no failure hidden in it."""
        leg, self._waits_for_prefill = self._legs["prefill"], True
        while leg.is_open or self._failure or self._doubt:
            await self._wait()
        self._waits_for_prefill = False
        return leg.body

    def answer_with(self, *documents: bytes) -> None:
        """End without a decode leg: with one JSON reply, or with the JSON of each event."""
        if self._relay:
            self._relay.feed(b"".join(map(as_event, (*documents, b"[DONE]"))))
        else:
            self._take_reply(documents[0])

    def on_abandon(self, action: Callable[[], object]) -> None:
        """Called if the attempt ends in any other way than success, before its legs are closed."""
        self._on_abandon = action

    def leg(self, role: LegRole) -> Leg | None:
        """None if it was not sent."""
        return self._legs.get(role)

    @property
    def has_token(self) -> bool:
        """Whether the decode is known to have its KV."""
        return self._answer is not None or bool(self._relay and self._relay.flowing)

    def notify(self, role: LegRole, path: str, body: object) -> None:
        """POST this as JSON to one of the two workers, without waiting."""
        self._means.upstreams.notify(self._origins[role], path, msgspec.json.encode(body))

    def notify_spare(self, path: str, body: object) -> None:
        """As `notify`, to another decode that pairs with this prefill, if there is one."""
        upstreams, pool = self._means.upstreams, self._means.placer.fleet.pools.get(self.call.model)
        for seat in pool.partners_of(self.prefill) if pool else ():
            if seat.worker.id != self.decode.id:
                upstreams.notify(upstreams.origins[seat.worker.id], path, msgspec.json.encode(body))
                return

    async def fetch(self, where: LegRole | Endpoint, path: str, body: object = None) -> Leg:
        """GET, or POST `body` as JSON, within seconds. The leg's status is 0 if nothing came."""
        origin = Origin(where) if isinstance(where, Endpoint) else self._origins[where]
        data = None if body is None else msgspec.json.encode(body)
        leg = await self._means.upstreams.fetch(origin, path, data, timeout=SIDE_CALL_S)
        if self._failure:
            raise self._failure
        return leg

    # For the dispatcher.

    def stream_to(self, sink: Sink, progress: Progress) -> None:
        gaps, choices = self.call.tally.between_tokens, self.call.unsplit
        self._relay = Relay(self, sink, progress, gaps, choices)
        self._relay.amends, self._relay.is_shut = self.amends, True

    async def run(self) -> tuple[bytes, Usage | None]:
        """A whole reply or a stream's last events, and the usage. Raises Failure."""
        try:
            if self.booking.prefill:
                await self.dialect.hand_off(self)
            else:
                await self.dialect.alone(self)
            if self._relay:
                self._relay.is_shut = False
            while self._answer is None or self._failure:
                await self._wait()
            answer = self._result(self._answer)
        except MalformedReply as problem:
            role: LegRole = "decode" if "decode" in self._legs else "prefill"
            raise broken_leg(role, self._worker(role).url, "garbled", str(problem)) from None
        self._on_abandon = None
        return answer

    def close(self) -> list[Leg]:
        """Returns the legs that may finish in peace, and so leave a connection to use again."""
        succeeded = self._answer is not None and self._failure is None
        abandon, self._on_abandon = self._on_abandon, None
        if self._relay:
            self._relay.stop()
        if abandon:
            abandon()
        left = []
        for leg in self._legs.values():
            if leg.on_end and succeeded:
                leg.on_end = discard
                left.append(leg)
            elif leg.on_end:
                leg.close()
        return left

    def check(self, now: float) -> None:
        """Enforce the deadlines. One sweep calls this for all, so that none needs a timer."""
        limits, relay = self._means.deadlines, self._relay
        if self._death and self._decode_is_back():
            self._death = None
        if self._doubt and now > self._doubt[1]:
            self._end(self._doubt[0])
        elif self._death and relay and not self._paused and now - relay.heard_at > LAST_WORD_S:
            self._end(self._death)
        elif now > self.call.deadline:
            self._time_out(Kind.FINAL, "request_timeout", f"no end within {limits.total_s:g} s")
        elif relay and relay.flowing:
            if not self._paused and now - relay.heard_at > limits.between_tokens_s:
                why = f"no token for {limits.between_tokens_s:g} s"
                self._time_out(Kind.STALLED, "token_timeout", why)
        # A reply that is not streamed shows no first token, but its prefill leg must end.
        elif now - self._started > limits.first_token_s and (relay or self._is_open("prefill")):
            why = f"no first token within {limits.first_token_s:g} s"
            self._time_out(Kind.STALLED, "first_token_timeout", why)

    def worker_died(self, worker: Worker) -> None:
        role: LegRole = "decode" if worker.id == self.decode.id else "prefill"
        if role == "decode" and worker.dialect != "native" and self._relay and self._relay.flowing:
            self._death = death(role, worker, aboard=True)  # probes can be wrong; tokens cannot
        elif role == "decode" or (self._is_open("prefill") and self._needs_prefill):
            self._end(death(role, worker, aboard=role in self._legs))

    def cut_short(self, error: ApiError) -> None:
        self._end(Failure(Kind.FINAL, "router", error))

    # For the relay.

    def on_first_token(self) -> None:
        assert self._relay is not None
        call, now, self._doubt = self.call, monotonic(), None
        self._relay.progress.dialect = self.decode.dialect
        self._relay.sink.begin(self.booking)
        self._means.placer.prefilled(self.booking, now)
        if not call.has_token:
            call.has_token = True
            call.tally.first_token.observe(now - call.arrived)

    def on_slow_reader(self) -> None:
        if self._relay and not self._paused and (leg := self._legs.get("decode")):
            self._paused = True
            leg.pause()
            self._relay.sink.when_drained(self._resume)

    def on_done(self) -> None:
        assert self._relay is not None
        if not self._relay.flowing:
            self.on_first_token()
        self._relay.stop()
        self._answer = b""
        self._wake()

    def on_error_event(self, data: bytes) -> None:
        self._fail("decode", self._refusal("decode", 200, data))

    def on_malformed(self, why: str) -> None:
        self._end(broken_leg("decode", self.decode.url, "garbled", why))

    # The legs.

    def _send(self, role: LegRole, leg: Leg, parts: Parts, extra: Mapping[str, str] | None) -> None:
        if self._failure:
            raise self._failure
        call, origin = self.call, self._origins[role]
        if extra:
            headers = header_lines({"x-request-id": call.id, **extra}) + call.headers
        else:
            headers = b"x-request-id: %b\r\n%b" % (call.id.encode(), call.headers)
        if call.authorization and not origin.key:
            headers += call.authorization
        self._legs[role] = leg
        request = origin.request(b"POST", self.body.route.encode(), headers, parts)
        self._means.upstreams.send(origin, leg, request, self.fresh)

    def _prefill_ended(self, leg: Leg) -> None:
        if leg.broke or leg.status != 200:
            self._fail("prefill", self._failure_of("prefill", leg))
        elif hidden := hidden_failure(leg.body):
            self._fail("prefill", self._refusal("prefill", 200, hidden))
        elif self._doubt:
            self._end(self._doubt[0])
        else:
            now = monotonic()
            self.call.tally.prefill.observe(now - self._started)
            self._means.placer.prefilled(self.booking, now)
            if self._waits_for_prefill:
                self._wake()

    def _decode_ended(self, leg: Leg) -> None:
        if self._answer is not None:
            return
        if leg.broke or leg.status != 200:
            self._fail("decode", self._failure_of("decode", leg))
        elif self._relay is None:
            self._take_reply(leg.body)
        else:
            self.on_malformed("its stream ended before [DONE]")

    def _take_reply(self, reply: bytes) -> None:
        try:
            outcomes = outcomes_of(reply)
        except MalformedReply as problem:
            self.on_malformed(str(problem))
            return
        for outcome in outcomes:
            if outcome.is_failure(outcome.finishes):
                self.on_error_event(reply)
                return
            self._usage = outcome.usage or outcome.meta_info
        self._answer, self._doubt = reply, None
        self._wake()

    def _result(self, answer: bytes) -> tuple[bytes, Usage | None]:
        if self._relay:
            return self._relay.tail(), self._relay.usage
        for amend in self.amends:
            answer = amend(answer)
        return answer, self._usage

    def _resume(self) -> None:
        if self._relay:
            self._paused, self._relay.heard_at = False, monotonic()
            self._legs["decode"].resume()

    @property
    def _needs_prefill(self) -> bool:
        return self._waits_for_prefill or not self.has_token

    def _decode_is_back(self) -> bool:
        latest = self.booking.decode.worker
        return latest.routable and latest.boot_id == self.decode.boot_id

    def _is_open(self, role: LegRole) -> bool:
        return role in self._legs and self._legs[role].is_open

    def _worker(self, role: LegRole) -> Worker:
        return self.prefill if role == "prefill" else self.decode

    # Failing.

    def _failure_of(self, role: LegRole, leg: Leg) -> Failure:
        if leg.broke:
            return broken_leg(role, self._worker(role).url, leg.broke, leg.why)
        return self._refusal(role, leg.status, leg.body)

    def _refusal(self, role: LegRole, status: int, body: bytes) -> Failure:
        origin, worker = self._origins[role], self._worker(role)
        is_ours = origin.key or worker.dialect == "native"
        if status in (401, 403) and is_ours and b'"cross_site"' not in body:
            message = f"{role} {worker.url} refused the router's key or cluster token"
            return failure(Kind.FAILED, role, 502, "worker_refused_key", message)
        if status in (404, 405) and self.body.route is Route.GENERATE and b'"error"' not in body:
            message = f"{role} {worker.url} has no /generate: use /v1/completions"
            return failure(Kind.FINAL, "client", 404, "not_found", message)
        return read_failure(role, worker.url, status, origin.redact(body))

    def _fail(self, role: LegRole, failed: Failure) -> None:
        if role == "prefill" and not self._needs_prefill:
            return
        failed = self._death or self.dialect.blame(self, role, failed)
        if incident := failed.error.incident:  # a leg may be quoting its peer's crash
            for other in self._legs:
                if incident.worker == self._worker(other).url:
                    failed = Failure(Kind.CRASHED, other, failed.error)
        if self._doubt:
            first = self._doubt[0]
            self._end(first if failed.secondhand and first.error.code != "peer_left" else failed)
        elif failed.secondhand and not self.has_token and self._is_open(_OTHER[role]):
            self._doubt = failed, monotonic() + DOUBT_S
            if role == "decode" and self._relay:
                self._relay.stop()
                self._legs[role].close()
        else:
            self._end(failed)

    def _time_out(self, kind: Kind, code: str, why: str) -> None:
        prefill, decode = f"prefill {self.prefill.url}", f"decode {self.decode.url}"
        owner: Owner
        if self._paused:
            owner, who = "client", "the client reads too slowly"
        elif self.has_token or not self._is_open("prefill"):
            owner, who = "decode", decode
        elif "decode" in self._legs:
            owner, who = "link", f"{prefill} and {decode}"
        else:
            owner, who = "prefill", prefill
        self._end(failure(kind, owner, 504, code, f"{who}: {why}"))

    def _end(self, failed: Failure) -> None:
        whole = self._answer is not None and not self._waits_for_prefill
        if self._failure is None and not whole:
            self._failure, self._doubt = failed, None
            if self._relay:
                self._relay.stop()
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _wait(self) -> None:
        if self._failure:
            raise self._failure
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter
