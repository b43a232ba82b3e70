"""Why a worker cannot be asked to change its role."""

from bootstrap.records import CHANGING, Role, Worker
from pdcore.errors import ApiError

_ENGINES = {"vllm": "vLLM", "trtllm": "TensorRT-LLM"}


def check_change(worker: Worker, role: Role) -> None:
    """Raises ApiError, unless the worker has this role or can take it."""
    if worker.node_rank != 0:
        raise ApiError(409, "worker_is_follower", f"{worker.url} is a follower: ask its leader")
    if worker.shown_state == CHANGING:
        if worker.next_role != role:
            message = f"{worker.url} is still becoming a {worker.next_role}; ask again after that"
            raise ApiError(409, "role_changing", message)
    elif worker.dialect and worker.role != role and not worker.can_change_role:
        raise ApiError(409, "role_fixed", f"{worker.url} cannot change its role: {_why(worker)}")
    elif not worker.routable:
        message = f"{worker.url} is {worker.shown_state}, and only a ready worker can change"
        raise ApiError(409, "worker_not_ready", message)


def _why(worker: Worker) -> str:
    engine = worker.metadata.get("engine", "unknown")
    if worker.role == "both":
        return "it was started with no --disaggregation-mode, and does both"
    if engine == "sglang":
        return "SGLang needs --enable-pd-role-switch for that, with Mooncake or MoRI"
    if worker.capabilities.sends_heartbeats:
        return f"this pdgate {worker.engine_version} worker does not offer that (see docs/roles.md)"
    return f"{_ENGINES.get(engine, 'its engine')} has no way to; restart it in the other role"
