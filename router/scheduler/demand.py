"""The figures that a router gives the registry's balancer."""

from collections.abc import Mapping

from bootstrap.records import Demand, ModelDemand
from router.placement.fleet import Fleet
from router.placement.slowness import FEWEST_TO_COMPARE
from router.placement.targets import Pool


def demand_of(
    fleet: Fleet, held_requests: Mapping[str, int], held_tokens: Mapping[str, int], now: float
) -> Demand:
    """`held_requests` and `held_tokens` give what waits in the scheduler, by model."""
    return {
        name: _of_pool(fleet.pools[name], held_requests.get(name, 0), held_tokens.get(name, 0), now)
        for name in fleet.base_models
        if name in fleet.pools
    }


def _of_pool(pool: Pool, held_requests: int, held_tokens: int, now: float) -> ModelDemand:
    computing: dict[str, int] = {}
    for target in pool.prefills:
        if (tokens := target.in_hand(now, pool.rate)) > 0:
            computing[target.worker.id] = computing.get(target.worker.id, 0) + tokens
    # The pool's rate is that of one data-parallel rank.
    ranks_each = len(pool.prefills) / max(1, len({target.worker.id for target in pool.prefills}))
    return ModelDemand(
        held_requests=held_requests,
        held_tokens=held_tokens,
        computing=computing,
        prefill_rate=min(pool.rate * max(1.0, ranks_each), 1e12),
        token_gaps={
            target.worker.id: target.gap_s
            for target in pool.decodes
            if target.bookings and target.gap_samples >= FEWEST_TO_COMPARE and not target.is_slow
        },
    )
