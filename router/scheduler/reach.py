"""Which of a model's workers could start a given request."""

from router.placement.fit import may_not_fit, unfit
from router.placement.fleet import Fleet
from router.placement.requests import PlacementRequest
from router.placement.targets import Pool, Target

SPARE_STALLED = 2
"""A full decode is sent this many requests, and two for each prompt that its prefills can run."""
STALL_PATIENCE_S = 10.0
"""That number doubles with each such period in which the decode takes none of them."""


def usable_targets(fleet: Fleet, pool: Pool, request: PlacementRequest, now: float) -> list[Target]:
    """The targets that could compute the prompt. If none suits it, placement tries them all."""
    too_small = unfit(pool, request, now) if may_not_fit(pool, request, now) else None
    is_mixed = len(pool.partners) > 1 or (pool.wholes and pool.prefills)
    if not (too_small or is_mixed or fleet.links):
        return pool.computers
    cut = {link for link, breaker in fleet.links.items() if breaker.is_open(now)}
    if not (too_small or is_mixed or cut):
        return pool.computers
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


def not_backed_up(
    pool: Pool, targets: list[Target], request: PlacementRequest, now: float
) -> list[Target]:
    """Leave out the targets whose decodes are all full and have enough requests waiting."""
    too_small = unfit(pool, request, now) if may_not_fit(pool, request, now) else ()
    lanes, tokens = int(pool.base.timing.lanes), request.prompt.tokens

    def are_backed_up(decodes: list[Target], prefills_each: float) -> bool:
        allowed = SPARE_STALLED + 2 * lanes * prefills_each
        usable = [d for d in decodes if not (d.breaker.is_open(now) or d.worker.id in too_small)]
        return all(_is_backed_up(decode, tokens, allowed, now) for decode in usable or decodes)

    backed_up = {
        key: are_backed_up(decodes, len(pool.prefills) / len(decodes))
        for key, decodes in pool.partners.items()
        if decodes
    }
    return [
        target
        for target in targets
        if not (
            are_backed_up([target], 1)
            if target.worker.role == "both"
            else backed_up[target.worker.pairing_key]
        )
    ]


def _is_backed_up(decode: Target, tokens: int, allowed: float, now: float) -> bool:
    periods = min(int((now - decode.stalled_since) / STALL_PATIENCE_S), 40)
    return len(decode.stalled) >= allowed * 2.0**periods and decode.is_full(tokens)
