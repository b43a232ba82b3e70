"""Which of a model's workers could start a given request."""

from router.placement.fit import may_not_fit, unfit
from router.placement.fleet import Fleet
from router.placement.requests import PlacementRequest
from router.placement.targets import Pool, Target


def reach(fleet: Fleet, pool: Pool, request: PlacementRequest, now: float) -> list[Target]:
    """The targets that could compute the prompt. If none suits it, placement tries them all."""
    too_small = unfit(pool, request, now) if may_not_fit(pool, request, now) else None
    is_mixed = len(pool.partners) > 1 or (pool.wholes and pool.prefills)
    if not (too_small or is_mixed or fleet.links):
        return pool.computers
    cut = {link for link, breaker in fleet.links.items() if breaker.is_open(now)}
    avoid, usable = too_small or (), []
    for target in pool.computers:
        worker = target.worker
        if worker.id in avoid:
            continue
        if worker.role == "both":
            usable.append(target)
            continue
        for decode in pool.partners_of(worker) if request.pairs else ():
            other = decode.worker.id
            is_open = decode.breaker.open_until > now
            if not (is_open or other in avoid or (worker.id, other) in cut):
                usable.append(target)
                break
    return usable if 0 < len(usable) < len(pool.computers) else pool.computers
