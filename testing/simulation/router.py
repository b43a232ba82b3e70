"""The router's real scheduler, placement, attempts and recovery, on simulated wires."""

import functools
import itertools
import json
import math
from dataclasses import dataclass, field

from pdcore.addresses import Endpoint
from pdcore.errors import ApiError
from router.attempt.dispatch import SWEEP_S
from router.attempt.holding import SHORTEST_TIMER_S
from router.attempt.recovery import Recovery, RetryBudget, RetryRules, workers_to_probe
from router.attempt.state import AttemptState, Deadlines, Stage
from router.dialects.errors import read_failure
from router.failures import Failure, broken_leg
from router.placement.breaker import BreakerRules
from router.placement.fleet import Fleet
from router.placement.placer import Placer
from router.placement.policies import least_work
from router.placement.prefixes import Prompt
from router.placement.requests import PlacementRequest
from router.scheduler.scheduler import Scheduler
from router.scheduler.shares import ANYONE, Share
from testing.simulation.world import Pipe, Process
from workers.engine.jobs import Job, RoomAddress

DEADLINES = Deadlines(total_s=1800, first_token_s=300, between_tokens_s=120)
_NO_WORKER = ApiError(503, "no_worker_available", "no worker can serve")


@functools.cache
def host_of(url):
    return Endpoint.parse(url).host


@dataclass(eq=False)
class Request:
    name: str
    prompt: list
    max_tokens: int
    share: Share = ANYONE
    ticket: int | None = None
    sent: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    """How it ended: "finished", "cancelled" or an ApiError. There must be exactly one."""
    failures: list = field(default_factory=list)
    found_no_worker: bool = False
    attempt: "Attempt | None" = None
    recovery: Recovery | None = None

    @property
    def placement_request(self):
        return PlacementRequest("toy", Prompt.of(bytes(self.prompt) * 64, len(self.prompt)))


class Leg:
    """A request to one worker over a simulated wire, which carries tokens in place of HTTP."""

    def __init__(self, attempt, role, url, job):
        self.attempt, self.role, self.url, self.job, self.open = attempt, role, url, job, True
        self.worker = attempt.router.cluster.current[host_of(url)]
        self._out, self._back = Pipe(self.worker), Pipe(attempt.router)
        attempt.state.leg_sent(role)
        if self.worker.alive:
            self._out.send(self.worker.submit, self)
        else:
            self.lose("unreachable")

    def reply(self, result):
        if isinstance(result, ApiError):
            body = json.dumps(result.body()).encode()
            result = read_failure(self.role, self.url, result.status, body)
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
    """Feeds the real state machine, as `router.attempt.runner` does from sockets."""

    def __init__(self, router, request, booking):
        self.router, self.request, self.booking = router, request, booking
        self.prefill, self.decode = router.fleet.workers_of(booking)
        self.last_token_at = now = router.world.now
        self.state = AttemptState(self.prefill, self.decode, DEADLINES, True, math.inf, now)
        urls, room = {"decode": self.decode.url}, None
        if booking.prefill_id:
            urls = {"prefill": self.prefill.url} | urls
            address = host_of(self.prefill.url), self.prefill.bootstrap_port
            room = RoomAddress(*address, next(router.rooms))
        job = Job(
            request.prompt, request.max_tokens, output=request.sent[:], room=room, rid=request.name
        )
        self.legs = {role: Leg(self, role, url, job) for role, url in urls.items()}

    def heard(self, leg, result):
        now = self.router.world.now
        if isinstance(result, Failure):
            self.state.leg_failed(leg.role, result, now)
        elif leg.role == "prefill":
            self.state.prefill_succeeded()
            self.router.placer.prefilled(self.booking, now)
        else:
            if not self.state.has_token:
                self.state.first_token()
                self.router.placer.prefilled(self.booking, now)
            self.last_token_at = now
            self.request.sent.append(result.token.id)
            if result.finish:
                self.state.answered()
        self.follow_state()
        self.router.advance()

    def follow_state(self):
        router = self.router
        if self.state.stage is Stage.ANSWERED:
            router.placer.judge(self.booking, None, router.world.now)
            router.end(self.request, "finished")
        elif self.state.stage is Stage.FAILED:
            router.cluster.checker.blamed(self, self.state.failure)
            router.recover(self.request, self.booking, self.state.failure)


class Router(Process):
    def __init__(self, cluster):
        super().__init__(cluster.world)
        self.cluster, self.rooms = cluster, itertools.count(1)
        self.fleet, self._budget = Fleet(BreakerRules()), RetryBudget()
        self.placer = Placer(self.fleet, least_work, least_work)
        self.scheduler, self._wake_at = Scheduler(self.placer), math.inf
        self.requests = []
        self.every(SWEEP_S, self._sweep)

    def attempts(self):
        return [request.attempt for request in self.requests if request.attempt]

    def _sweep(self):
        for attempt in self.attempts():
            decode = self.fleet.worker(attempt.decode.id)
            attempt.state.check(self.world.now, attempt.last_token_at, decode)
            attempt.follow_state()
        self.placer.review(self.world.now)
        self.advance()

    def advance(self):
        """Start the held requests whose turn has come, as `router.attempt.holding` does."""
        if not self.scheduler.waiting:
            return
        for ticket, booking in self.scheduler.decide(self.world.now):
            [request] = [request for request in self.requests if request.ticket == ticket]
            self.cluster.checker.let_go(request)
            self._attempt(request, booking, _NO_WORKER)
        if self.scheduler.wake_at < self._wake_at:
            self._wake_at = self.scheduler.wake_at
            self.later(max(self._wake_at - self.world.now, SHORTEST_TIMER_S), self._wake)

    def _wake(self):
        self._wake_at = math.inf
        self.advance()

    def worker_changed(self, worker_id, worker):
        if worker is None:
            self.fleet.remove(worker_id)
            return
        old = self.fleet.worker(worker_id) or worker
        self.fleet.update(worker, self.world.now)
        if old.state != "dead" and (worker.state == "dead" or old.boot_id != worker.boot_id):
            self.world.note(f"the router learns that {worker.url} is gone")
            for attempt in self.attempts():
                if worker_id in (attempt.prefill.id, attempt.decode.id):
                    attempt.state.worker_died(worker)
                    attempt.follow_state()

    def serve(self, request):
        self.requests.append(request)
        self._budget.earn()
        now = self.world.now
        booking = self.scheduler.submit(request.placement_request, request.share, now, now)
        if isinstance(booking, int):
            self.world.note(f"{request.name} is held")
            request.ticket = booking
            self.advance()
        else:
            self._attempt(request, booking, _NO_WORKER)

    def _attempt(self, request, booking, refusal):
        if booking is None:
            request.found_no_worker = True
            self.end(request, refusal)
            return
        self.world.note(f"{request.name} goes to {booking.prefill} and {booking.decode}")
        self.cluster.checker.booked(booking)
        request.attempt = Attempt(self, request, booking)

    def recover(self, request, booking, failure):
        self.world.note(f"{request.name} failed: {failure}")
        self._close_attempt(request)
        request.failures.append(failure)
        for worker_id, incident in workers_to_probe(booking, failure, self.placer):
            self.cluster.registry.suspect(worker_id, incident)
        recovery = request.recovery = request.recovery or Recovery(
            RetryRules(), self._budget, self.placer
        )
        try:
            recovery.failed(booking, failure, self.world.now, can_repeat=True)
        except ApiError as error:
            self.end(request, error)
            return
        if booking := recovery.place(request.placement_request, self.world.now):
            self._attempt(request, booking, None)
        else:
            self.later(recovery.backoff(self.world.rng.random()), self._try_again, request)

    def _try_again(self, request):
        if not request.ends:
            booking = request.recovery.place(request.placement_request, self.world.now, again=True)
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
        if request.ticket:
            self.scheduler.cancel(request.ticket)
        request.ends.append(how)
        if request.recovery:
            request.recovery.settle(how == "finished", self.world.now)

    def worker_exited(self, worker):
        for attempt in self.attempts():
            for leg in attempt.legs.values():
                if leg.worker is worker:
                    leg.lose("lost")
