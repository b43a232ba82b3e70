"""Finds the workers that are much slower than their peers, and has them tried now and then."""

from statistics import median_high, median_low

from router.placement.targets import Pool, Target

SLOW, RECOVERED = 2.0, 1.5
"""A worker is slow once it takes twice as long as its median peer, and until it takes under 1.5."""
FEWEST_TO_COMPARE = 3
FEWEST_GAPS = 4
"""The tokens over which a stream's pace is measured."""
SHORTEST_GAP_S = 0.002
"""Shorter gaps than this say more about the router than about the worker."""
TRIAL_S, TRIAL_TURNS = 5.0, 32
"""An avoided worker is tried once it has been passed over for this long, and this many times."""


def note_gap(target: Target, seconds: float) -> None:
    """Record one stream's recent time between tokens.

    A step is bounded, so a client that stops reading does not make its worker look slow.
    """
    seconds = max(seconds, SHORTEST_GAP_S)
    gap = target.gap_s or seconds
    target.gap_s = gap * max(0.5, min(seconds / gap, 2.0)) ** 0.25
    target.gap_samples += 1


def review(pool: Pool, now: float, turn: int) -> None:
    """Compare each worker with the others of its role. `turn` counts the placements so far."""
    for peers in (pool.prefills, pool.decodes, pool.wholes):
        speeds = [t.speed for t in peers if t.prefill_samples >= FEWEST_TO_COMPARE]
        gaps = [t.gap_s for t in peers if t.gap_samples >= FEWEST_TO_COMPARE]
        usual_speed = median_high(speeds) if speeds else 0.0
        usual_gap = median_low(gaps) if gaps else 0.0
        for target in peers:
            if target.prefill_samples >= FEWEST_TO_COMPARE:
                ratio = usual_speed / target.speed if target.speed < 1 else 1.0
                target.prefill_lag = _lag(ratio, target.prefill_lag)
            if target.gap_samples >= FEWEST_TO_COMPARE:
                target.decode_lag = _lag(target.gap_s / usual_gap, target.decode_lag)
            is_avoided = target.speed < 1 or target.is_slow
            is_overdue = now - target.booked_at > TRIAL_S and turn - target.turn > TRIAL_TURNS
            target.is_invited = is_avoided and is_overdue and not target.bookings


def _lag(ratio: float, before: float) -> float:
    return ratio if ratio >= (RECOVERED if before > 1 else SLOW) else 1.0


def describe(targets: list[Target]) -> str:
    """How slow a worker is, in words."""
    lags = {
        "prefills": max(target.prefill_lag for target in targets),
        "decodes": targets[0].decode_lag,
    }
    parts = [f"{verb} {lag:.1f} times" for verb, lag in lags.items() if lag > 1]
    return f"it {' and '.join(parts)} slower than its peers"
