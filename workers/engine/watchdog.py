"""Watches the ranks' progress, and finds the rank that is the first cause of a failure."""

import math
from dataclasses import dataclass
from typing import Protocol

from bootstrap.records import RankState, RankStatus
from pdcore.errors import Cause, CauseKind
from workers.messages import Beat, Done, Failed, Ready, Report
from workers.settings import WorkerSettings

_NO_BEAT = Beat("start-up", 0, 0, 0, False)


class Demands(Protocol):
    """What the engine has asked of the ranks."""

    @property
    def plans_sent(self) -> int: ...

    @property
    def link_may_block(self) -> bool: ...


@dataclass(slots=True)
class _Rank:
    number: int
    state: RankState = "missing"
    pid: int | None = None
    beat: Beat = _NO_BEAT
    done: int = 0
    heard_at: float = 0.0
    moved_at: float = 0.0


class Watchdog:
    """Reads every rank's reports, and says when the worker has failed and why.

    An error in a collective usually follows from another rank's failure, so it is blamed only if
    no better cause appears.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._ranks = [_Rank(number) for number in range(settings.tp_size * settings.pp_size)]
        self._moved_at = 0.0
        self._primary: Cause | None = None
        self._secondary: dict[int, Cause] = {}
        self._secondary_at = 0.0
        self._held_up_at = -math.inf

    def started(self, rank: int, pid: int | None) -> None:
        """Record that a rank's node has joined, or, with no `pid`, that it left during start-up."""
        self._ranks[rank] = _Rank(rank, "missing" if pid is None else "starting", pid)

    def heard(self, number: int, report: Report, now: float) -> None:
        rank = self._ranks[number]
        rank.heard_at = now
        match report:
            case Beat() if report != rank.beat:
                rank.beat = report
                rank.moved_at = self._moved_at = now
            case Done():
                rank.done = report.plan
                rank.moved_at = self._moved_at = now
            case Ready():
                rank.state = "ready"
                rank.moved_at = self._moved_at = now
            case Failed():
                cause = self._cause(rank, "exception", report.error, report.traceback, report.phase)
                if not report.consequence:
                    self.blame(cause)
                    return
                self._secondary_at = self._secondary_at if self._secondary else now
                self._secondary.setdefault(number, cause)

    def lost(self, number: int, kind: CauseKind, error: str, last_words: str = "") -> None:
        """Record that a rank's process or node is gone."""
        self.blame(self._cause(self._ranks[number], kind, error, last_words))

    def blame(self, cause: Cause) -> None:
        if self._primary is None:
            self._primary = cause
        elif cause.rank is not None:
            self._secondary.setdefault(cause.rank, cause)

    def verdict(self, demands: Demands | None, now: float) -> Cause | None:
        """The first cause, once there is one. It never changes."""
        if self._primary is None:
            if demands and demands.link_may_block:
                self._held_up_at = now
            plans_sent = demands.plans_sent if demands else 0
            self._primary = self._silent(now) or self._stuck(plans_sent, now) or self._behind(now)
        if self._primary and self._primary.rank is not None:
            self._ranks[self._primary.rank].state = "failed"
        return self._primary

    def oldest_report(self) -> float:
        return min(rank.heard_at for rank in self._ranks)

    def consequences(self) -> tuple[Cause, ...]:
        first = self._primary.rank if self._primary else None
        return tuple(cause for rank, cause in sorted(self._secondary.items()) if rank != first)

    def _silent(self, now: float) -> Cause | None:
        # Loading can keep a rank's beat from running, and has its own deadline.
        ready = (rank for rank in self._ranks if rank.state == "ready")
        rank = min(ready, key=lambda rank: rank.heard_at, default=None)
        if rank is None or now - rank.heard_at < self._settings.rank_timeout:
            return None
        error = f"silent for {now - rank.heard_at:.1f} s: it or its node is frozen or cut off"
        return self._cause(rank, "silent", error)

    def _stuck(self, plans_sent: int, now: float) -> Cause | None:
        busy = [rank for rank in self._ranks if rank.done < plans_sent]
        for rank in self._ranks:
            if rank.done >= plans_sent or rank.beat.waiting:
                rank.moved_at = now
        if not busy:
            self._moved_at = now
            return None
        rank, limit = min(busy, key=lambda rank: rank.moved_at), self._settings.watchdog_timeout
        if self._held_up_at >= rank.moved_at:  # It was blocked on a link, which has a timeout.
            limit += self._settings.link_timeout
        if now - rank.moved_at < limit:
            if now - self._moved_at < limit:
                return None
            rank = min(busy, key=_progress)  # All are waiting, so blame the one furthest behind.
        where = f"plan {rank.done + 1}, layer {rank.beat.layer}"
        return self._cause(rank, "stuck", f"no progress for {limit:g} s at {where}")

    def _behind(self, now: float) -> Cause | None:
        """Blame the rank furthest behind, if only collectives have failed and none went silent."""
        if not self._secondary or now - self._secondary_at < self._settings.rank_timeout:
            return None
        others = [rank for rank in self._ranks if rank.number not in self._secondary]
        failed = min((self._ranks[number] for number in self._secondary), key=_progress)
        rank = min(others, key=_progress, default=failed)
        first = next(iter(self._secondary.values()))
        if _progress(rank) >= _progress(failed):
            return first
        return self._cause(rank, "stuck", f"it fell behind, and then {first}")

    def _cause(
        self, rank: _Rank, kind: CauseKind, error: str, last_words: str = "", phase: str = ""
    ) -> Cause:
        return Cause(
            kind=kind,
            rank=rank.number,
            node_rank=rank.number // self._settings.ranks_per_node,
            phase=(phase or rank.beat.phase)[:200],
            error=error[:2000],
            last_words=last_words[-4000:],
        )

    def statuses(self) -> tuple[RankStatus, ...]:
        settings = self._settings
        return tuple(
            RankStatus(
                rank=rank.number,
                node_rank=rank.number // settings.ranks_per_node,
                tp_rank=rank.number % settings.tp_size,
                pp_rank=rank.number // settings.tp_size,
                pid=rank.pid,
                state=rank.state,
                plan=rank.done,
            )
            for rank in self._ranks
        )


def _progress(rank: _Rank) -> tuple[int, int, int]:
    """How far a rank has come. Ranks in one layer share a stage, so their counts compare."""
    return rank.done, rank.beat.layer, rank.beat.collectives
