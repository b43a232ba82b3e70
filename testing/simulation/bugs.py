"""Bugs to plant in the real code. The checker must catch each, or it proves nothing."""

from unittest.mock import patch

from bootstrap.roles.balancer import BalanceRules
from bootstrap.roles.shortage import Shortage
from bootstrap.state.table import Table
from router.attempt.state import AttemptState
from router.failures import Failure
from router.placement.placer import Placer
from router.scheduler import scheduler as router_scheduler
from testing.simulation.scenario import simulate
from testing.simulation.world import BALANCE, Broken
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Stage
from workers.engine.watchdog import Watchdog
from workers.handoff.decode import DecodeEnd
from workers.handoff.links import LinkEnd
from workers.handoff.prefill import PrefillEnd
from workers.handoff.protocol import First
from workers.messages import Failed, Token
from workers.roles import Roles


def _wrap(owner, name):
    """Makes `function(original, ...)` into a patch of that method."""

    def planter(function):
        original = getattr(owner, name)
        return lambda: patch.object(owner, name, lambda *args: function(original, *args))

    return planter


@_wrap(Scheduler, "close")
def skipped_release(close, scheduler, sequence, *error):
    """A leg that is cancelled while it waits for its KV keeps its pages."""
    if sequence.stage is Stage.RECEIVING:
        sequence.pages = []
    close(scheduler, sequence, *error)


@_wrap(Table, "heartbeat")
def ignored_boot_id(heartbeat, table, beat, now):
    """A restarted worker is taken for its earlier self."""
    if known := table.workers.get(beat.worker.id):
        same = beat.worker.model_copy(update={"boot_id": known.boot_id})
        beat = beat.model_copy(update={"worker": same})
    return heartbeat(table, beat, now)


@_wrap(DecodeEnd, "_transferred")
def early_commit(transferred, end, link, offer):
    """A room is committed after its first piece."""
    transferred(end, link, offer)
    for piece in offer.pieces:
        if room := end.rooms.on_link(piece.room, link.number):
            end._commit(link, room, First(Token(0), 0, []))


@_wrap(Placer, "release")
def kept_booking(release, placer, booking):
    """A request that ends before its first token stays booked."""
    if not booking.work:
        release(placer, booking)


@_wrap(Watchdog, "heard")
def blamed_bystander(heard, watchdog, rank, report, now):
    """The first error to arrive is taken for the cause."""
    if isinstance(report, Failed):
        report = Failed(report.phase, report.error, report.traceback, consequence=False)
    heard(watchdog, rank, report, now)


@_wrap(AttemptState, "leg_failed")
def blamed_messenger(leg_failed, state, role, failed, now):
    """A failure is blamed on the worker that reports it, even if it is the link's or the peer's."""
    leg_failed(state, role, Failure(failed.kind, role, failed.error), now)


@_wrap(PrefillEnd, "step")
def overlapping_transfers(step, end, now):
    """A prefill posts a transfer on each of its links at once, which NCCL cannot take."""
    step(end, now)
    while due := [room for room in end._due() if not end.links[room.link].offer]:
        end._offer(end.links[due[0].link], due, now)


@_wrap(router_scheduler.Scheduler, "cancel")
def ignored_cancel(cancel, scheduler, ticket):
    """A held request keeps its place when its client leaves."""


@_wrap(router_scheduler.Scheduler, "decide")
def lost_waiter(decide, scheduler, now):
    """When two held requests are placed at once, only the first is started."""
    return decide(scheduler, now)[:1]


@_wrap(BalanceRules, "may_move")
def moved_unmarked(may_move, rules, worker):
    """The balancer moves any worker that is able to change."""
    return worker.can_change_role


@_wrap(Shortage, "is_due")
def unreplaced_role(is_due, shortage, cohort, now):
    """The balancer sees no need in a role that has no worker to show its load."""
    return is_due(shortage, cohort, now) and bool(cohort.ready(shortage.role))


@_wrap(Roles, "check")
def stale_leg(check, roles, job, now):
    """After a change of role, a leg that was meant for the old role is taken for the new one's."""
    if roles.next:
        check(roles, job, now)


@_wrap(LinkEnd, "shut")
def kept_groups(shut, end, error, now):
    """The ranks are not told that the old role's links have closed."""
    waiting = end.ops[:]
    shut(end, error, now)
    end.ops[:] = waiting


BUGS = {
    "a skipped release": (skipped_release, 5),
    "an ignored boot id": (ignored_boot_id, 3),
    "an early commit": (early_commit, 4),
    "a kept booking": (kept_booking, 5),
    "a blamed bystander": (blamed_bystander, 6),
    "a blamed messenger": (blamed_messenger, 6),
    "overlapping transfers": (overlapping_transfers, 1),
    "an ignored cancel": (ignored_cancel, 5),
    "a lost waiter": (lost_waiter, 1),
    "an unmarked worker moved": (moved_unmarked, BALANCE),
    "an unreplaced role": (unreplaced_role, BALANCE),
    "a stale leg": (stale_leg, 7),
    "kept groups": (kept_groups, 5),
}
"""Each with the promise that it breaks."""


def first_seed_to_catch(name, seeds):
    plant, promise = BUGS[name]
    with plant():
        for seed in seeds:
            try:
                simulate(seed)
            except Broken as broken:
                if broken.promise == promise:
                    return seed
    return None
