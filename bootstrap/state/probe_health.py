"""The health of an address that sends no heartbeats, judged by probes."""

import math

from bootstrap.records import STOPPED, Load, Worker, WorkerState
from bootstrap.state.leases import unheard_cause
from bootstrap.state.probe_results import ProbeResult
from bootstrap.state.rules import ProbeRules
from pdcore.errors import Cause

REFRESH_S = 30.0
"""How often a healthy engine is asked again what it is."""
RECHECK_S = 1.0
"""How soon a failed check is repeated, and how often a follower's stub is looked at."""


class ProbeHealth:
    """The health of a third-party engine, or of an address that is not identified yet."""

    def __init__(self, rules: ProbeRules, now: float) -> None:
        self.state: WorkerState = "starting"
        self.reason = "not probed yet"
        self.described: Worker | None = None
        self.load = Load()
        self.cause: Cause | None = None
        """Why it died. None if it never came up, or left as planned."""
        self.unheard = False
        self.lost_followers: set[str] = set()
        """Dead followers. The engine stays dead until they return or it restarts."""
        self.last_answer = 0.0
        """When the engine last reported its start time, by its own clock."""
        self._rules = rules
        self._streak = 0
        """Failed probes in a row while it is up; good ones in a row while it is dead."""
        self._work_done: float | None = None
        self._progressed = self._described_at = now
        self._come_up_by = now + rules.startup_timeout

    @property
    def up(self) -> bool:
        return self.state in ("ready", "follower", "draining")

    def assume(self, worker: Worker, *, doubted: bool) -> None:
        """Start from a registry's record. If that is `doubted`, one failed probe means death."""
        self.state, self.reason, self.load = worker.state, worker.reason, worker.load
        if worker.dialect or worker.node_rank != 0:
            self.described = worker.model_copy(update={"incident": None, "unheard": False})
        if doubted and self.up:
            self._streak = self._rules.failure_threshold - 1

    def relist(self) -> None:
        """The listing has changed, so the next probe must identify the engine again."""
        self._described_at = -math.inf

    def interval(self) -> float:
        rules = self._rules
        if not self.up:
            return rules.retry_interval
        if self.state == "draining" or self._streak:
            return min(rules.check_interval, RECHECK_S)
        if self.state == "follower" and rules.check_interval < math.inf:
            return min(rules.check_interval, RECHECK_S)
        return rules.check_interval

    def wants_refresh(self, now: float) -> bool:
        return now - self._described_at >= REFRESH_S

    def take(self, result: ProbeResult, now: float, *, leaving: bool) -> bool:
        """Apply a probe's result. Returns whether the engine has restarted or has exited."""
        restarted = self._learn(result, now)
        if restarted:
            self.lost_followers.clear()
        progressed = self._note_progress(result, now)
        verdict = result.verdict
        if verdict in ("busy", "unready", "failing") and not self._is_an_engine():
            verdict, progressed = "failing", False
            result = ProbeResult(verdict, result.reason)
        if verdict == "misconfigured":
            self.state, self.reason, self.cause, self._streak = verdict, result.reason, None, 0
        elif verdict in ("healthy", "follower"):
            self._pass(result)
        elif not self.up:
            self._stay_down(result, now)
        elif verdict == "refused":
            planned = leaving or self.state == "draining"
            self.die(None if planned else unheard_cause(result), unheard=not planned)
        elif verdict in ("busy", "unready") or progressed:
            self._wait_for_progress(result, now)
        else:
            self._fail(result)
        return restarted

    def die(self, cause: Cause | None, *, unheard: bool = False) -> None:
        self.state, self.reason = "dead", str(cause) if cause else STOPPED
        self.cause, self.unheard, self._streak = cause, unheard, 0

    def _is_an_engine(self) -> bool:
        return self.described is not None and self.described.node_rank == 0

    def _learn(self, result: ProbeResult, now: float) -> bool:
        self.load = result.load or self.load
        self.last_answer = result.engine_time or self.last_answer
        if self.described and result.served_names not in (None, self.described.served_names):
            self.described = self.described.model_copy(update={"served_names": result.served_names})
        if (new := result.described) is None:
            return result.verdict == "refused"
        old, self.described, self._described_at = self.described, new, now
        return bool(old and old.boot_id and new.boot_id and old.boot_id != new.boot_id)

    def _note_progress(self, result: ProbeResult, now: float) -> bool:
        before, after = self._work_done, result.work_done
        progressed = None not in (before, after) and before != after
        if after is not None:
            self._work_done = after
        if progressed or result.verdict == "healthy":
            self._progressed = now
        return progressed

    def _pass(self, result: ProbeResult) -> None:
        if self.state == "dead":
            self._streak += 1
            if self.lost_followers or self._streak < self._rules.success_threshold:
                return
        self.state = "follower" if result.verdict == "follower" else "ready"
        self.reason, self.cause, self.unheard, self._streak = result.reason, None, False, 0

    def _stay_down(self, result: ProbeResult, now: float) -> None:
        """A dead engine keeps the first cause as its reason."""
        was_stuck = self.cause is not None and self.cause.kind == "stuck"
        if result.verdict == "busy" and (not was_stuck or self._progressed == now):
            self._progressed = now
            self._pass(ProbeResult("healthy"))
            return
        self._streak = 0
        if self.state == "dead":
            return
        self.state, self.reason = "starting", result.reason
        if now >= self._come_up_by:
            waited = f"{self._rules.startup_timeout:g} s"
            self.state, self.reason = "dead", f"not up after {waited}: {result.reason}"

    def _wait_for_progress(self, result: ProbeResult, now: float) -> None:
        self._streak = 0
        if now - self._progressed >= self._rules.busy_timeout:
            stalled = f"it has finished no work for {self._rules.busy_timeout:g} s"
            error = "; ".join(filter(None, (stalled, result.reason)))
            self.die(Cause(kind="stuck", error=error[:2000]))
        elif result.verdict == "unready":
            self.state, self.reason = "draining", result.reason
        else:
            self.state, self.reason = "ready", result.reason and f"busy: {result.reason}"

    def _fail(self, result: ProbeResult) -> None:
        self._streak += 1
        if self._streak < self._rules.failure_threshold:
            return
        if result.verdict == "silent":
            self.die(unheard_cause(result), unheard=True)
        else:
            self.die(Cause(kind="stuck", error=result.reason[:2000]))
