"""Whether one of a model's workers is about to need a prompt. If unsure, the answer is yes."""

import math

from router.placement.targets import Pool, Target
from router.placement.timing import FEWEST_SAMPLES, LARGEST_GROUP

SHORTEST_PATIENCE_S = 0.25
LONG_QUEUE = 2
"""With this many typical prompts waiting for each worker, throughput matters more than order."""


def wait_for_room(pool: Pool, targets: list[Target], tokens: int, behind: int, now: float) -> float:
    """The seconds until a prompt with so many uncached tokens may be due; 0 means that it is.

    `targets` are those that it can use, and `behind` is the work of the model's other waiting
    requests. The worker that has room is left in `pool.vacant`.
    """
    timing, soonest, busy, allowed = pool.timing, math.inf, 0, 0.0
    if timing.samples < FEWEST_SAMPLES or not pool.rate:
        return 0.0
    lanes = int(timing.lanes)
    may_probe = timing.probes and behind > LONG_QUEUE * len(targets) * timing.typical
    slow: Target | None = None
    probed: Target | None = None
    for target in targets:
        if target.breaker.open_until > now:
            continue
        next_end_s = target.pass_estimated(now) if target.estimates else math.inf
        if target.is_slow:
            slow = target if len(target.line) < lanes else slow
            continue
        if len(target.line) >= lanes:
            allowed = allowed or timing.allowance(tokens, pool.rate)
            if (wait := _wait_at(target, pool, allowed, now)) > 0:
                soonest, busy = min(wait, next_end_s, soonest), busy + 1
                if may_probe and target.lane_for(tokens, now, timing) == lanes + 1:
                    probed = target
                continue
        pool.vacant = target
        return 0.0
    if probed:
        timing.probes -= 1
        probed.is_invited, pool.vacant = True, probed
        return 0.0
    # A slow worker gets a prompt if it would finish it before the healthy ones empty the queue.
    if slow and busy and behind >= busy * max(tokens, timing.typical) * slow.lag:
        slow.is_invited, pool.vacant = True, slow
        return 0.0
    return soonest if busy else 0.0


def _wait_at(target: Target, pool: Pool, allowed: float, now: float) -> float:
    """The seconds until the target may have no more than `allowed` tokens left.

    If no prefill of the model has ended for longer than is usual, the estimates are in doubt. What
    a worker may hold then doubles with each further such period, so nothing waits on a stuck one.
    """
    patience = max(2 * pool.timing.longest_s, SHORTEST_PATIENCE_S)
    if periods := int((now - max(pool.timing.ended_at, target.busy_since)) / patience):
        allowed += LARGEST_GROUP * (2.0 ** min(periods, 40) - 1)
    unseen = target.queued - target.in_line
    excess = target.backlog(now, pool.rate) - unseen - allowed
    if excess <= 0:
        return 0.0
    # Waking a little later lets several short prompts go at once, which saves CPU.
    return min((excess + allowed / 3) / (pool.rate * target.speed), patience)
