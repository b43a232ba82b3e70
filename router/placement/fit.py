"""Which of a model's workers cannot serve a request, because of limits of their own."""

from router.failures import Lack
from router.placement.requests import PlacementRequest
from router.placement.targets import NEARLY, Pool, Target

REFUSAL_KEPT_S = 60.0
"""How long a worker that refused `tools` is passed over by requests that have them."""


def may_not_fit(pool: Pool, request: PlacementRequest, now: float) -> bool:
    """A quick test for whether `unfit` may find any worker."""
    if pool.is_uneven and request.prompt.tokens + max(request.max_tokens, 0) >= pool.least_limit:
        return True
    return request.has_tools and now < pool.no_tools_until


def unfit(pool: Pool, request: PlacementRequest, now: float) -> set[str]:
    """The ids of the workers that would probably refuse the request, or cut its answer short.

    The router only estimates tokens, so the largest workers of each phase are always kept.
    """
    ids = set()
    tokens = request.prompt.tokens
    phases = (pool.prefills, tokens), (pool.decodes + pool.wholes, tokens + request.max_tokens)
    for targets, needed in phases:
        enough = min(needed + 1, NEARLY * max((target.limit for target in targets), default=0))
        for target in targets:
            if target.limit < enough or (request.has_tools and now < target.no_tools_until):
                ids.add(target.worker.id)
    return ids


def stand_ins(pool: Pool, refuser: Target) -> list[Target]:
    """The workers that could do the refuser's part of a request."""
    if refuser.worker.role != "prefill":
        return pool.decodes + pool.wholes
    able = [target for target in pool.decodes if target.worker.capabilities.prefills_for_itself]
    return pool.prefills + pool.wholes + able


def bound_to_refuse(pool: Pool, refuser: Target, lack: Lack, now: float) -> set[str]:
    """Take in a refusal. Returns the ids of the workers that would do the same, its own included.

    Workers that report no limit count as equal, so a plain mistake is not sent to each of them.
    """
    everyone = pool.prefills + pool.decodes + pool.wholes
    if lack == "tools":
        refuser.no_tools_until = pool.no_tools_until = now + REFUSAL_KEPT_S
        alike = [target for target in everyone if now < target.no_tools_until]
    else:
        alike = [target for target in stand_ins(pool, refuser) if target.limit <= refuser.limit]
    return {target.worker.id for target in (refuser, *alike)}
