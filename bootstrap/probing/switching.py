"""The calls that make a worker change its role."""

from collections.abc import Iterable

from bootstrap.calls import CallError, Reply
from bootstrap.probing import engines
from bootstrap.probing.probe_client import ABSENT, ProbeClient
from bootstrap.records import Role, RoleRequest, Worker
from pdcore.errors import ApiError

ASK_TIMEOUT_S = 1.5
"""This is shorter than a router's wait for a registry, so the router gets the real error."""
SWITCH_TIMEOUT_S = 300.0
"""SGLang answers only once it has captured its decode graphs."""
_TRY_AGAIN = ("not idle", "holds requests")
_PROXY_FAILURES = (502, 503, 504)
"""The statuses with which a proxy says that the engine behind it gave no answer."""


class SwitchError(Exception):
    """SGLang did not switch. Unless `is_safe`, it may be left in neither role."""

    def __init__(self, message: str, *, is_safe: bool) -> None:
        super().__init__(message)
        self.is_safe = is_safe


async def ask_native(client: ProbeClient, request: RoleRequest) -> None:
    """Raises ApiError unless the worker has begun the change, or has that role already."""
    url = client.probe.spec.url
    try:
        reply = await client.post("/role", request.model_dump(), ASK_TIMEOUT_S)
    except CallError as error:
        message = f"{url} did not answer, so it may or may not be changing: {error}"
        raise ApiError(502, "worker_unreachable", message) from None
    if reply.status >= 300:
        refusal, message = reply.json().get("error"), f"{url} refused ({reply.problem()})"
        if reply.status == 409 and isinstance(refusal, dict):
            raise ApiError(409, str(refusal.get("code"))[:50], message)
        raise ApiError(502, "role_refused", message)


async def is_idle_or_switched(client: ProbeClient, role: Role) -> bool:
    """Whether to try the switch now. SGLang itself refuses it if a request is still open.

    An engine that does not answer is not idle, since another registry may be switching it.
    """
    reply = await client.try_get("/v1/loads")
    if reply is None or reply.status in _PROXY_FAILURES:
        return False
    vitals = engines.sglang_vitals(reply.json())
    return vitals.role == role or not (vitals.load and vitals.load.running + vitals.load.waiting)


async def switch_sglang(client: ProbeClient, role: Role, graph_gb: float) -> bool:
    """False if it still holds requests. Raises SwitchError if it refuses.

    True means that it has switched, or that its answer was lost, so a probe must show its role.
    """
    fields = {"new_role": role, "decode_cuda_graph_memory_gb": graph_gb}
    try:
        reply = await client.post("/pd_role_switch", fields, SWITCH_TIMEOUT_S)
    except CallError as error:
        if error.verdict in ("refused", "misconfigured", "void"):  # The call never reached it.
            raise SwitchError(str(error), is_safe=True) from None
        return True
    return _has_switched(reply)


def _has_switched(reply: Reply) -> bool:
    answer = reply.json()
    if reply.status == 200 and answer.get("success") is True:
        return True
    if reply.status in _PROXY_FAILURES and "success" not in answer:
        return True
    if reply.status in (401, 403):
        fix = "start it with --admin-api-key, and give the same key as --worker-api-key"
        raise SwitchError(f"SGLang wants its admin key: {fix}", is_safe=True)
    message = str(answer.get("message") or reply.problem())[:500]
    is_safe = answer.get("safe_to_restore") is True or reply.status in (422, *ABSENT)
    if is_safe and any(words in message for words in _TRY_AGAIN):
        return False
    raise SwitchError(f"SGLang says: {message}", is_safe=is_safe)


def graph_gb_for(worker: Worker, others: Iterable[Worker]) -> float:
    """The memory that decode graphs take on workers like this one, which SGLang checks is free.

    With no such worker it is 0. If the graphs then do not fit, SGLang decodes without them.
    """
    alike = (w for w in others if (w.model, w.tp_size) == (worker.model, worker.tp_size))
    return max((float(w.metadata.get(engines.GRAPH_GB, 0)) for w in alike), default=0.0)
