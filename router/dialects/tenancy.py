"""A tenant's priority and cache salt, in the fields and the sense that each engine has for them."""

from bootstrap.records import Worker
from router.request.bodies import Body

_VLLM_TAKES_PRIORITY = (0, 11, 0)
"""Earlier releases may refuse a request that has one."""


def engine_fields(body: Body, priority: int, worker: Worker) -> dict[str, object]:
    """The fields to add for this worker. At the router, a higher priority is served first."""
    match worker.dialect:
        case "native":
            return {"priority": priority} if priority else {}
        case "sglang":
            # With priority scheduling, it serves a request that has no priority last, so 0 is sent.
            is_reversed = "low_priority_first" in worker.metadata
            fields: dict[str, object] = {"priority": -priority if is_reversed else priority}
            if salt := body.fields.get("cache_salt"):  # an older /generate knows only this name
                fields["extra_key"] = salt
            return fields
        case "vllm-nixl" | "vllm-mooncake":
            takes_priority = (worker.release or _VLLM_TAKES_PRIORITY) >= _VLLM_TAKES_PRIORITY
            return {"priority": -priority} if priority and takes_priority else {}
    return {}  # other engines may refuse a field that they do not know
