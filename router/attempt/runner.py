"""Runs one attempt over real connections. Every decision is left to `state.AttemptState`."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic

import msgspec
from pydantic import SecretStr

from bootstrap.records import Worker
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from pdcore.randomness import random_bytes
from pdcore.timing import TIMING_HEADER
from router.attempt.state import ANSWERED, CONFIRMING, FAILED, AttemptState, Deadlines
from router.dialects.base import Dialect
from router.dialects.errors import hidden_failure, refusal
from router.dialects.tenancy import engine_fields
from router.failures import Failure, Kind, LegRole, broken_leg
from router.placement.placer import Placer
from router.placement.requests import Placement
from router.request.bodies import Body, Parts
from router.request.calls import Call, Sink
from router.request.headers import header_lines, returned
from router.request.timeline import AttemptTimes, ErrorSummary
from router.stream.events import MalformedReply, Splitter, Usage, as_event, data_of, outcomes_of
from router.stream.progress import Progress
from router.stream.relay import Amend, Relay
from router.upstream import Leg, Origin, Upstreams, discard
from router.upstream.connections import USUAL_HEADERS

SIDE_CALL_S = 3.0
"""The deadline of a dialect's small calls, such as one that counts tokens."""
_TIMING = TIMING_HEADER.encode()


@dataclass(frozen=True, slots=True)
class AttemptDeps:
    """What every attempt uses."""

    upstreams: Upstreams
    placer: Placer
    deadlines: Deadlines
    holds_tool_calls: bool = True
    """Whether a call is held until it is whole, if its engine cannot resume inside one."""


def new_room(dp_rank: int, dp_size: int) -> int:
    """A random id near 2^62, which every engine accepts. SGLang reads its rank as room % size."""
    room = 2**62 + (int.from_bytes(random_bytes(8)) >> 3)
    return room - room % dp_size + dp_rank


def _usage_in(events: bytes) -> Usage | None:
    documents = filter(None, map(data_of, reversed(Splitter().feed(events))))
    return next(
        (each.usage for data in documents for each in outcomes_of(data) if each.usage), None
    )


class Attempt:
    """One try at a request, with a fresh room and legs that share one deadline and one cancel."""

    def __init__(
        self, deps: AttemptDeps, call: Call, body: Body, booking: Placement, dialect: Dialect
    ) -> None:
        self.call, self.body, self.booking, self.dialect = call, body, booking, dialect
        self.prefill, self.decode = deps.placer.fleet.workers_of(booking)
        if call.sends_priority and (put := engine_fields(body, call.share.priority, self.decode)):
            self.body = body.edited(put)
        self.dp_rank = booking.dp_rank
        self.room = call.room = new_room(booking.dp_rank, self.prefill.dp_size or 1)
        self.fresh = False
        """Whether its legs must use new connections."""
        self.amends: list[Amend] = []
        self.on_token: Callable[[], None] | None = None
        """This is called at a stream's first token."""
        self.on_prefilled: Callable[[Placement, float], None] = deps.placer.prefilled
        self._deps = deps
        now, timeline, sample = monotonic(), call.timeline, id(asyncio.current_task())
        self._state = AttemptState(
            self.prefill, self.decode, deps.deadlines, body.stream, call.deadline, now
        )
        self._times = AttemptTimes(sample, booking.prefill_url, booking.decode_url, now)
        timeline.attempts.append(self._times)
        self._headers = call.headers
        if timeline.trace_attempt:
            self._headers += timeline.trace_attempt(self._times)
        origins = deps.upstreams.origins  # looked up now, since a worker may be removed
        self._origins = {"prefill": origins[self.prefill.id], "decode": origins[self.decode.id]}
        self._legs: dict[LegRole, Leg] = {}
        self._relay: Relay | None = None
        self._reply: tuple[bytes, Usage | None] = b"", None
        self._events_before, self._was_cancelled = 0, False
        self._waiter: asyncio.Future[None] | None = None
        self._on_abandon: Callable[[], object] | None = None
        self._on_close: Callable[[], object] | None = None

    # What a dialect calls. `dialects.base.Legs` documents these.

    @property
    def prefill_host(self) -> str:
        return self._origins["prefill"].endpoint.host

    @property
    def decode_key(self) -> SecretStr | None:
        return self._origins["decode"].key

    @property
    def has_token(self) -> bool:
        return self._state.has_token

    def send_prefill(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        self._send("prefill", Leg(self._prefill_ended), parts, headers)

    def send_decode(self, parts: Parts, headers: Mapping[str, str] | None = None) -> None:
        on_data = self._relay.feed if self._relay else None
        self._times.is_sequential = self._times.prefilled > 0
        self._send("decode", Leg(self._decode_ended, on_data), parts, headers)

    async def prefill_reply(self) -> bytes:
        state = self._state
        state.needs_prefill_reply = True
        while state.is_open("prefill") or state.failure:
            await self._wait()
        state.needs_prefill_reply = False
        return self._legs["prefill"].body

    def answer_with(self, *documents: bytes) -> None:
        if self._relay:
            self._relay.feed(b"".join(map(as_event, (*documents, b"[DONE]"))))
        else:
            self._take_reply(documents[0])

    def on_abandon(self, action: Callable[[], object]) -> None:
        self._on_abandon = action

    def on_close(self, action: Callable[[], object]) -> None:
        self._on_close = action

    def leg(self, role: LegRole) -> Leg | None:
        return self._legs.get(role)

    def notify(
        self, role: LegRole, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        self._notify(self._origins[role], path, body, headers)

    def notify_spare(
        self, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> None:
        if spare := self._deps.placer.fleet.spare_decode(self.prefill, self.decode.id):
            self._notify(self._deps.upstreams.origins[spare], path, body, headers)

    async def fetch(self, where: LegRole | Endpoint, path: str, body: object = None) -> Leg:
        origin = Origin(where) if isinstance(where, Endpoint) else self._origins[where]
        data = None if body is None else msgspec.json.encode(body)
        key = b"" if isinstance(where, Endpoint) else self._clients_key(origin)
        leg = await self._deps.upstreams.fetch(origin, path, data, timeout=SIDE_CALL_S, headers=key)
        self._raise_if_failed()
        return leg

    # What the dispatcher calls.

    def stream_to(self, sink: Sink, progress: Progress) -> None:
        gaps, choices = self.call.tally.between_tokens, self.call.unsplit
        self._relay = Relay(self, sink, progress, gaps, choices)
        self._events_before = progress.events
        self._relay.amends, self._relay.is_shut = self.amends, True
        self._relay.on_quiet, self._relay.accepts_abort = sink.stay_open, self._is_abort
        if self._deps.holds_tool_calls and not self.decode.capabilities.resumes_from_ids:
            self._relay.holds_calls = "tools" in self.body.fields or "functions" in self.body.fields

    async def run(self) -> tuple[bytes, Usage | None]:
        """Returns a whole reply or a stream's last events, and the usage. Raises Failure."""
        try:
            if self.booking.prefill_id:
                await self.dialect.hand_off(self)
            else:
                await self.dialect.alone(self)
            if self._relay:
                self._relay.is_shut = False
            while self._state.stage is not ANSWERED:
                await self._wait()
            answer = self._result()
        except asyncio.CancelledError:
            self._was_cancelled = True
            raise
        except MalformedReply as problem:
            role: LegRole = "decode" if "decode" in self._legs else "prefill"
            failed = broken_leg(role, self._worker(role).url, "garbled", str(problem))
            self._times.error = ErrorSummary.of(failed.error)
            raise failed from None
        except Failure as raised:
            self._times.error = ErrorSummary.of(raised.error)
            raise
        self._on_abandon = None
        return answer

    def close(self) -> list[Leg]:
        """After a success, open legs are returned, so that they can finish and be used again."""
        if self._relay:
            self._relay.stop()
        self._count()
        if self._on_abandon:
            self._abandon()
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close()
        lingering = []
        for leg in self._legs.values():
            if leg.on_end and self._state.stage is ANSWERED:
                leg.on_end = discard
                lingering.append(leg)
            elif leg.on_end:
                leg.close()
        return lingering

    def check(self, now: float) -> None:
        """Enforce the deadlines. One sweep calls this for all attempts, so none needs a timer."""
        decode = self._deps.placer.fleet.worker(self.decode.id)
        self._state.check(now, self._relay.heard_at if self._relay else now, decode)
        self._follow_state()

    def worker_died(self, worker: Worker) -> None:
        self._state.worker_died(worker)
        self._follow_state()

    def cut_short(self, error: ApiError) -> None:
        self._state.fail(Failure(Kind.FINAL, "router", error))
        self._follow_state()

    # What the relay calls.

    def on_first_token(self) -> None:
        assert self._relay is not None
        call, now = self.call, monotonic()
        self._state.first_token()
        call.timeline.first_token_came(self._times, now)
        self._relay.progress.dialect = self.decode.dialect
        self._relay.sink.begin(self.booking)
        self._pass_on_headers()
        if self.on_token:
            self.on_token()
        self.on_prefilled(self.booking, now)
        if not call.has_token:
            call.has_token = True
            call.tally.first_token.observe(now - call.arrived)
            if call.meter:
                call.meter.first_token = now - call.arrived

    def on_slow_reader(self) -> None:
        if self._relay and not self._state.is_paused and (leg := self._legs.get("decode")):
            self._state.is_paused, self._times.paused_at = True, monotonic()
            leg.pause()
            self._relay.sink.when_drained(self._on_drained)

    def on_done(self) -> None:
        assert self._relay is not None
        if not self._relay.flowing:
            self.on_first_token()
        self._relay.stop()
        self._state.answered()
        self._wake()

    def on_error_event(self, data: bytes) -> None:
        self._leg_failed("decode", self._refusal("decode", 200, data))

    def on_malformed(self, why: str) -> None:
        self._state.fail(broken_leg("decode", self.decode.url, "garbled", why))
        self._follow_state()

    # The legs.

    def _send(self, role: LegRole, leg: Leg, parts: Parts, extra: Mapping[str, str] | None) -> None:
        self._raise_if_failed()
        call, origin = self.call, self._origins[role]
        if extra:
            headers = header_lines({"x-request-id": call.id, **extra}) + self._headers
        else:
            headers = b"x-request-id: %b\r\n%b" % (call.id.encode(), self._headers)
        if call.authorization:
            headers += self._clients_key(origin)
        self._legs[role] = leg
        self._state.leg_sent(role)
        request = origin.request(b"POST", self.body.route.encode(), headers, parts)
        self._deps.upstreams.send(origin, leg, request, self.fresh)

    def _notify(
        self, origin: Origin, path: str, body: object, headers: Mapping[str, str] | None
    ) -> None:
        lines = header_lines(headers or {}) + self._clients_key(origin)
        self._deps.upstreams.notify(origin, path, msgspec.json.encode(body), lines)

    def _clients_key(self, origin: Origin) -> bytes:
        """An engine whose key the router lacks wants the client's, on its side calls too."""
        return b"" if origin.key else self.call.authorization

    def _prefill_ended(self, leg: Leg) -> None:
        if leg.broke or leg.status != 200:
            self._leg_failed("prefill", self._failure_of("prefill", leg))
        elif (hidden := hidden_failure(leg.body)) and not self._is_abort(hidden):
            self._leg_failed("prefill", self._refusal("prefill", 200, hidden))
        else:
            if hidden and not self.has_token:  # the decode would wait in vain for its KV
                self._abandon()
                self.answer_with(hidden)
            state, now = self._state, monotonic()
            state.prefill_succeeded()
            self._times.prefilled = now
            if not state.failure:
                self.call.tally.prefill.observe(now - state.started)
                self.on_prefilled(self.booking, now)
            if state.failure or state.needs_prefill_reply:
                self._wake()

    def _decode_ended(self, leg: Leg) -> None:
        if self._state.stage is ANSWERED:
            return
        if leg.broke or leg.status != 200:
            self._leg_failed("decode", self._failure_of("decode", leg))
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
            if outcome.is_failure(outcome.finishes) and not self._is_abort(reply):
                self.on_error_event(reply)
                return
            self._reply = reply, outcome.usage or outcome.meta_info
        self._pass_on_headers()
        self._state.answered()
        self._wake()

    def _pass_on_headers(self) -> None:
        if (leg := self._legs.get("decode")) is None:
            return
        if timing := leg.headers.get(_TIMING):
            answered_at = 0.0 if self._relay else monotonic()
            self.call.timeline.read_worker_times(self._times, timing, answered_at)
        if not leg.headers.keys() <= USUAL_HEADERS:
            self.call.reply_headers = header_lines(returned(leg.headers))

    def _result(self) -> tuple[bytes, Usage | None]:
        if relay := self._relay:
            tail = relay.tail()
            if self.amends:  # after a resume from text, only the amended usage covers the answer
                relay.usage = _usage_in(tail) or relay.usage
            return tail, relay.usage
        reply, usage = self._reply
        for amend in self.amends:
            reply = amend(reply)
        return reply, usage

    def _count(self) -> None:
        """An attempt that failed before it sent the client anything costs the tenant nothing."""
        relay, before, meter, times = self._relay, self._events_before, self.call.meter, self._times
        usage, events = (
            (relay.usage, relay.progress.events - before) if relay else (self._reply[1], 0)
        )
        is_answered = self._state.stage is ANSWERED
        if self._state.stage is FAILED and self._state.failure and not times.error:
            times.error = ErrorSummary.of(self._state.failure.error)  # it failed before `run`
        times.end(monotonic(), relay.heard_at if relay else 0.0, resumes=before > 0)
        last_event = is_answered and relay is not None
        self.call.timeline.count(times, usage if is_answered else None, before, events + last_event)
        if meter is None:
            return
        if is_answered and usage:
            meter.add_reported(usage, before)
        elif is_answered or events or self._was_cancelled:
            prefill = self._legs.get("prefill")
            meter.add_unreported(events + last_event, before, prefill.body if prefill else b"")

    def _on_drained(self) -> None:
        if self._relay:
            self._state.is_paused, self._relay.heard_at = False, monotonic()
            self._times.unpause(self._relay.heard_at)
            self._legs["decode"].resume()

    def _is_abort(self, data: bytes) -> bool:
        return self.dialect.is_deliberate_abort(self, data)

    def _abandon(self) -> None:
        abandon, self._on_abandon = self._on_abandon, None
        if abandon:
            abandon()

    def _worker(self, role: LegRole) -> Worker:
        return self.prefill if role == "prefill" else self.decode

    def _failure_of(self, role: LegRole, leg: Leg) -> Failure:
        if leg.broke:
            return broken_leg(role, self._worker(role).url, leg.broke, leg.why)
        failed = self._refusal(role, leg.status, leg.body)
        if not leg.headers.keys() <= USUAL_HEADERS:
            failed.error.headers |= returned(leg.headers)
        return failed

    def _refusal(self, role: LegRole, status: int, body: bytes) -> Failure:
        return refusal(role, self._worker(role), self._origins[role], self.body, status, body)

    def _leg_failed(self, role: LegRole, failed: Failure) -> None:
        self._state.leg_failed(role, self.dialect.blame(self, role, failed), monotonic())
        if self._state.stage is CONFIRMING and role == "decode" and self._relay:
            self._relay.stop()
            self._legs[role].close()
        self._follow_state()

    # Waiting for the state to change.

    def _follow_state(self) -> None:
        if self._state.stage is FAILED:
            if self._relay:
                self._relay.stop()
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        self._raise_if_failed()
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _raise_if_failed(self) -> None:
        if self._state.stage is FAILED and self._state.failure:
            raise self._state.failure
