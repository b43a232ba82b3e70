"""The state machine of one attempt: its stage, its deadlines, and who is to blame when it fails.

It does no I/O and reads no clock. `runner.py` connects it to sockets, and the simulation connects
it to virtual time.
"""

from dataclasses import dataclass
from enum import Enum, auto

from bootstrap.records import Worker
from pdcore.errors import Owner
from router.failures import Failure, Kind, LegRole, death, failure

CONFIRM_S = 1.0
"""When one leg only says that the hand-off broke, the other has this long to give the cause."""
SILENT_AFTER_DEATH_S = 1.0
"""A stream from an engine that probes found dead is kept until it has been silent this long."""


@dataclass(frozen=True, slots=True)
class Deadlines:
    total_s: float
    first_token_s: float
    between_tokens_s: float


class Stage(Enum):
    WAITING = auto()
    """The decode has produced nothing yet."""
    CONFIRMING = auto()
    """One leg has failed without knowing why, and the other may still name the cause."""
    STREAMING = auto()
    """Tokens are arriving, so the decode has its KV."""
    ANSWERED = auto()
    """The decode's reply is whole."""
    FAILED = auto()


# Looking up an enum's member is slow, and these are read many times for each request.
WAITING, CONFIRMING, STREAMING, ANSWERED, FAILED = Stage

_NEXT_STAGES = {
    WAITING: (CONFIRMING, STREAMING, ANSWERED, FAILED),
    CONFIRMING: (STREAMING, ANSWERED, FAILED),
    STREAMING: (ANSWERED, FAILED),
    ANSWERED: (FAILED,),  # only while the answer lacks something from the prefill's reply
    FAILED: (),
}


class AttemptState:
    """Each method reports one event. After it, the caller acts on `stage` and `failure`."""

    __slots__ = (
        *("_confirm_by", "_deadline", "_deadlines", "_legs", "_streamed", "_unproven_death"),
        *("_workers", "failure", "is_paused", "needs_prefill_reply", "stage", "started"),
    )

    def __init__(
        self,
        prefill: Worker,
        decode: Worker,
        deadlines: Deadlines,
        streamed: bool,
        deadline: float,
        now: float,
    ) -> None:
        """`deadline` is that of the whole request. With no hand-off, both workers are the same."""
        self.stage, self.started = WAITING, now
        self.failure: Failure | None = None
        """Why it failed. While the stage is CONFIRMING, this is the failure to be confirmed."""
        self.is_paused = False
        """The client reads too slowly, so the decode's silence is not the decode's fault."""
        self.needs_prefill_reply = False
        self._workers: dict[LegRole, Worker] = {"prefill": prefill, "decode": decode}
        self._deadlines, self._deadline, self._streamed = deadlines, deadline, streamed
        self._legs: dict[LegRole, bool] = {}  # each leg that was sent, and whether it is open
        self._confirm_by = 0.0
        self._unproven_death: Failure | None = None

    @property
    def has_token(self) -> bool:
        return self.stage is STREAMING or self.stage is ANSWERED

    def is_open(self, role: LegRole) -> bool:
        return self._legs.get(role, False)

    def leg_sent(self, role: LegRole) -> None:
        self._legs[role] = True

    def prefill_succeeded(self) -> None:
        self._legs["prefill"] = False
        if self.stage is CONFIRMING:  # the prefill knows no better cause
            self._move(FAILED)

    def first_token(self) -> None:
        if self.stage is not FAILED:
            self._move(STREAMING)
            self.failure = None

    def answered(self) -> None:
        if self.stage is not FAILED:
            self._move(ANSWERED)
            self.failure = None

    def leg_failed(self, role: LegRole, failed: Failure, now: float) -> None:
        self._legs[role] = False
        if role == "prefill" and not self._depends_on_prefill:
            return
        failed = self._traced_to_crash(self._unproven_death or failed)
        if self.stage is CONFIRMING and (first := self.failure):
            says_more = not failed.secondhand or first.error.code == "peer_left"
            self.fail(failed if says_more else first)
        elif self.stage is WAITING and failed.secondhand and any(self._legs.values()):
            self._move(CONFIRMING)
            self.failure, self._confirm_by = failed, now + CONFIRM_S
        else:
            self.fail(failed)

    def worker_died(self, worker: Worker) -> None:
        """The registry has found one of the two workers dead, or restarted."""
        role: LegRole = "decode" if worker.id == self._workers["decode"].id else "prefill"
        failed = death(role, worker, aboard=role in self._legs)
        if role == "prefill":
            if self.is_open("prefill") and self._depends_on_prefill:
                self.fail(failed)
        elif self.stage is STREAMING and not worker.capabilities.sends_heartbeats:
            self._unproven_death = failed  # a probe can be wrong, and more tokens would prove it
        else:
            self.fail(failed)

    def check(self, now: float, last_token_at: float, decode: Worker | None) -> None:
        """Enforce the deadlines. `decode` is the registry's latest record of that worker."""
        if self._unproven_death and decode and self._is_back(decode):
            self._unproven_death = None
        limits = self._deadlines
        silent_s = now - last_token_at if self.stage is STREAMING and not self.is_paused else 0
        if self.stage is CONFIRMING and now > self._confirm_by:
            self._move(FAILED)
        elif self._unproven_death and silent_s > SILENT_AFTER_DEATH_S:
            self.fail(self._unproven_death)
        elif now > self._deadline:
            self._time_out(Kind.FINAL, "request_timeout", f"no end within {limits.total_s:g} s")
        elif silent_s > limits.between_tokens_s:
            why = f"no token for {limits.between_tokens_s:g} s"
            self._time_out(Kind.STALLED, "token_timeout", why)
        elif now - self.started > limits.first_token_s and self._awaits_first_token:
            why = f"no first token within {limits.first_token_s:g} s"
            self._time_out(Kind.STALLED, "first_token_timeout", why)

    def fail(self, failed: Failure) -> None:
        """The first failure stands, and none undoes a whole answer."""
        if self.stage is not FAILED and (self.stage is not ANSWERED or self.needs_prefill_reply):
            self._move(FAILED)
            self.failure = failed

    def _move(self, stage: Stage) -> None:
        if stage not in _NEXT_STAGES[self.stage]:
            raise RuntimeError(f"an attempt cannot go from {self.stage.name} to {stage.name}")
        self.stage = stage

    @property
    def _depends_on_prefill(self) -> bool:
        return self.needs_prefill_reply or not self.has_token

    @property
    def _awaits_first_token(self) -> bool:
        """A reply that is not streamed shows no first token, so its prefill leg stands for one."""
        return not self.has_token if self._streamed else self.is_open("prefill")

    def _is_back(self, decode: Worker) -> bool:
        return decode.routable and decode.boot_id == self._workers["decode"].boot_id

    def _traced_to_crash(self, failed: Failure) -> Failure:
        """A leg's error may quote its peer's crash. The worker that crashed is then to blame."""
        if incident := failed.error.incident:
            for role in self._legs:
                if incident.worker == self._workers[role].url:
                    return Failure(Kind.CRASHED, role, failed.error)
        return failed

    def _time_out(self, kind: Kind, code: str, why: str) -> None:
        prefill, decode = (f"{role} {worker.url}" for role, worker in self._workers.items())
        owner: Owner
        if self.is_paused:
            owner, who = "client", "the client reads too slowly"
        elif self.has_token or not self.is_open("prefill"):
            owner, who = "decode", decode
        elif "decode" in self._legs:
            owner, who = "link", f"{prefill} and {decode}"
        else:
            owner, who = "prefill", prefill
        self.fail(failure(kind, owner, 504, code, f"{who}: {why}"))
