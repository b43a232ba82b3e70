"""The router's real placement and recovery, around simulated attempts."""

import itertools
import json
from dataclasses import dataclass, field

from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from router.attempt.failures import Failure, Kind, broken_leg, read_failure
from router.attempt.recovery import Recovery, RetryBudget, RetryRules
from router.placement.breaker import BreakerRules
from router.placement.fleet import Fleet
from router.placement.placer import Placer
from router.placement.policies import least_work
from router.placement.prefixes import Prompt
from router.placement.targets import PlacementRequest
from testing.simulation.world import Pipe, Process
from workers.engine.jobs import Job, RoomAddress

DOUBT_S = 1.0


@dataclass(eq=False)
class Request:
    name: str
    prompt: list
    max_tokens: int
    sent: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    """How it ended: "finished", "cancelled" or an ApiError. There must be exactly one."""
    failures: list = field(default_factory=list)
    attempt: "Attempt | None" = None
    recovery: Recovery | None = None

    @property
    def facts(self):
        return PlacementRequest("toy", Prompt.of(bytes(self.prompt) * 64, len(self.prompt)))


class Leg:
    def __init__(self, attempt, role, seat, job):
        self.attempt, self.role, self.job, self.open = attempt, role, job, True
        self.url = seat.worker.url
        self.worker = attempt.router.cluster.current[Endpoint.parse(self.url).host]
        self._out, self._back = Pipe(self.worker), Pipe(attempt.router)
        if self.worker.alive:
            self._out.send(self.worker.submit, self)
        else:
            self.lose("unreachable")

    def reply(self, result):
        if isinstance(result, ApiError):
            result = read_failure(
                self.role, self.url, result.status, json.dumps(result.body()).encode()
            )
        self._back.send(self._heard, result)

    def lose(self, how):
        self._back.send(self._heard, broken_leg(self.role, self.url, how, how))

    def _heard(self, result):
        if self.open:
            self.open = not (isinstance(result, Failure) or result.finish)
            self.attempt.heard(self, result)

    def close(self):
        self.open = False
        self._out.send(self.worker.cancel, self)


class Attempt:
    def __init__(self, router, request, booking):
        self.router, self.request, self.booking = router, request, booking
        room = None
        if booking.prefill:
            host = Endpoint.parse(booking.prefill.worker.url).host
            room = RoomAddress(host, 8998, next(router.rooms))
        job = Job(
            request.prompt, request.max_tokens, output=request.sent[:], room=room, rid=request.name
        )
        seats = {"prefill": booking.prefill, "decode": booking.decode}
        self.legs = {role: Leg(self, role, seat, job) for role, seat in seats.items() if seat}
        self.has_token, self._doubt = False, None

    def heard(self, leg, result):
        router = self.router
        if isinstance(result, Failure):
            if leg.role == "decode" or not self.has_token:
                self._failed(result)
        elif leg.role == "decode":
            self.has_token, self._doubt = True, None
            router.placer.prefilled(self.booking, router.world.now)
            self.request.sent.append(result.token.id)
            if result.finish:
                router.placer.judge(self.booking, None, router.world.now)
                router.end(self.request, "finished")

    def _failed(self, failure):
        for role, leg in self.legs.items():  # a leg may be quoting its peer's crash
            if failure.error.incident and failure.error.incident.worker == leg.url:
                failure = Failure(Kind.CRASHED, role, failure.error)
        if failure.secondhand and not self._doubt and any(leg.open for leg in self.legs.values()):
            self._doubt = failure
            self.router.later(DOUBT_S, lambda: self._doubt and self.fail(failure))
        else:
            self.fail(failure)

    def worker_died(self, worker):
        for role, leg in self.legs.items():
            if leg.url == worker.url and leg.open and (role == "decode" or not self.has_token):
                error = ApiError(503, "worker_crashed", worker.reason, incident=worker.incident)
                self.fail(Failure(Kind.CRASHED, role, error))

    def fail(self, failure):
        if self.request.attempt is self:
            self.router.recover(self.request, self.booking, failure)


class Router(Process):
    def __init__(self, cluster):
        super().__init__(cluster.world)
        self.cluster, self.rooms = cluster, itertools.count(1)
        self.fleet, self._budget = Fleet(BreakerRules()), RetryBudget()
        self.placer = Placer(self.fleet, least_work, least_work)
        self.requests = []

    def attempts(self):
        return [request.attempt for request in self.requests if request.attempt]

    def record_of(self, worker_id):
        return self.fleet.seats[worker_id][0].worker if worker_id in self.fleet.seats else None

    def worker_changed(self, worker_id, worker):
        if worker is None:
            self.fleet.remove(worker_id)
            return
        old = self.record_of(worker_id) or worker
        self.fleet.update(worker, self.world.now)
        if old.state != "dead" and (worker.state == "dead" or old.boot_id != worker.boot_id):
            self.world.note(f"the router learns that {worker.url} is gone")
            for attempt in self.attempts():
                attempt.worker_died(worker)

    def serve(self, request):
        self.requests.append(request)
        self._budget.earn()
        refusal = ApiError(503, "no_worker_available", "no worker can serve")
        self._attempt(request, self.placer.place(request.facts, self.world.now), refusal)

    def _attempt(self, request, booking, refusal):
        if booking is None:
            self.end(request, refusal)
            return
        self.world.note(f"{request.name} goes to {booking.prefill} and {booking.decode}")
        self.cluster.checker.booked(booking)
        request.attempt = Attempt(self, request, booking)

    def recover(self, request, booking, failure):
        self.world.note(f"{request.name} failed: {failure}")
        self._close_attempt(request)
        request.failures.append(failure)
        if (seat := booking.seat_of(failure.owner)) and seat.worker.state != "dead":
            self.cluster.registry.suspect(seat.worker.id, failure.error.incident)
        recovery = request.recovery = request.recovery or Recovery(
            RetryRules(), self._budget, self.placer
        )
        try:
            recovery.failed(booking, failure, self.world.now, can_repeat=True)
        except ApiError as error:
            self.end(request, error)
            return
        if booking := recovery.place(request.facts, self.world.now):
            self._attempt(request, booking, None)
        else:
            self.later(recovery.backoff(self.world.rng.random()), self._try_again, request)

    def _try_again(self, request):
        if not request.ends:
            booking = request.recovery.place(request.facts, self.world.now, again=True)
            self._attempt(request, booking, request.recovery.cause)

    def _close_attempt(self, request):
        attempt, request.attempt = request.attempt, None
        if attempt:
            self.placer.release(attempt.booking)
            for leg in attempt.legs.values():
                leg.close()

    def end(self, request, how):
        self.world.note(f"{request.name} ends: {how}")
        self._close_attempt(request)
        request.ends.append(how)

    def worker_exited(self, worker):
        for attempt in self.attempts():
            for leg in attempt.legs.values():
                if leg.worker is worker:
                    leg.lose("lost")
