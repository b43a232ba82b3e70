"""One probe of an address: is it healthy, and has it restarted? The table judges the result."""

import asyncio
import time
from dataclasses import replace

from bootstrap.calls import Caller, CallError, Reply
from bootstrap.probing import engines, versions
from bootstrap.probing.engines import Vitals
from bootstrap.probing.identify import identify
from bootstrap.probing.visit import ABSENT, Concluded, Visit
from bootstrap.records import Worker
from bootstrap.route_table import CURRENT_FORM, OLDER_FORM
from bootstrap.settings import TableSettings
from bootstrap.state.probe_results import Probe, ProbeResult, Verdict
from pdcore.addresses import Endpoint, join_host_port

HEALTH_ROUTES = ("/health_generate", "/health", "/v1/models")
"""The first that an engine has is used. Only the first goes through its scheduler."""
SIDE_TIMEOUT_S = 2.0
"""The deadline of calls that add to a verdict but cannot fail it."""
GENERATION_S = 0.9
"""SGLang's check takes a second, so a 503 that comes sooner means that it did not try."""
RESTART_SAMPLES = 12
"""How often a new start time must be seen in a row before it counts as a restart."""
_START_TIME_ERROR_S = 2.0
"""Linux gives a process's start time, and HTTP its `Date`, only to about a second."""
_GENERATE, _COMPLETE = "/health_generate", "/v1/completions"


async def run_probe(probe: Probe, settings: TableSettings, caller: Caller) -> ProbeResult:
    visit = Visit(probe, settings, caller, min(SIDE_TIMEOUT_S, probe.timeout / 2))
    try:
        return await _run(visit)
    except Concluded as early:
        return early.result
    except CallError as error:
        return ProbeResult(error.verdict, str(error))


async def _run(visit: Visit) -> ProbeResult:
    probe, known = visit.probe, visit.probe.known
    if probe.drain:
        await visit.post("/drain")
    if known is None:
        return await _identify_and_check(visit)
    if known.node_rank == 0:
        return await _check_again(visit, known)
    if probe.refresh or known.capabilities.sends_heartbeats:
        return await _identify_and_check(visit)
    return await _check_stub(visit, None)


async def _identify_and_check(visit: Visit, boot_id: str = "") -> ProbeResult:
    """With no `boot_id`, the engine's start time becomes it."""
    worker = await identify(visit)
    if worker is None:
        return await _check_non_engine(visit)
    if worker.dialect is None or worker.capabilities.sends_heartbeats:
        reason = 'its engine is not one that we know: post it with "dialect", or set --dialect'
        return ProbeResult("misconfigured", reason)
    # A plain worker needs nothing but the OpenAI API, so an old one only gets a warning.
    if (too_old := versions.too_old(worker)) and worker.role != "both":
        return ProbeResult("misconfigured", too_old, described=worker)
    result, vitals, route = await _check(visit, worker)
    if result.verdict in ("healthy", "busy") and (ranks := await _check_bootstrap(visit, worker)):
        result = replace(result, verdict=ranks.verdict, reason=ranks.reason)
    notes = {"health_route": route} if route else {}
    if result.verdict == "healthy" and (warning := result.reason or too_old):
        result, notes["warning"] = replace(result, reason=warning), warning
    changes = {"boot_id": boot_id or vitals.boot_id, "metadata": worker.metadata | notes}
    return replace(result, described=worker.model_copy(update=changes))


async def _check_again(visit: Visit, known: Worker) -> ProbeResult:
    """Check an engine that is up, and identify it again if it may have changed."""
    result, vitals, _ = await _check(visit, known)
    restarted = await _has_restarted(visit, known, vitals.boot_id)
    healthy = result.verdict == "healthy"
    has_switched = known.can_change_role and vitals.role not in (None, known.role)
    if restarted or has_switched or (visit.probe.refresh and healthy):
        try:
            return await _identify_and_check(visit, vitals.boot_id if restarted else known.boot_id)
        except CallError:
            pass  # Its health check has just answered, and that result stands.
        except Concluded as early:
            if early.result.verdict != "failing":
                raise
    if healthy and not result.reason:
        result = replace(result, reason=known.metadata.get("warning", ""))
    if restarted:  # The next probe would no longer see that this start time is new.
        result = replace(result, described=known.model_copy(update={"boot_id": vitals.boot_id}))
    elif result.verdict in ("healthy", "busy"):
        result = replace(result, served_names=await _served_names(visit))
    return result


async def _served_names(visit: Visit) -> tuple[str, ...] | None:
    """Adapters come and go while an engine runs. None if it does not list its names now."""
    reply = await visit.try_get("/v1/models")
    return engines.served_names(reply.json()) or None if reply and reply.status == 200 else None


async def _has_restarted(visit: Visit, known: Worker, boot_id: str) -> bool:
    """A new start time may only be that of another pod behind the same URL.

    A restarted process began after the last answer of the old one, and it alone answers now.
    """
    if not boot_id or boot_id == known.boot_id:
        return False
    if not known.boot_id:
        return True
    if float(boot_id) < visit.probe.last_answer - _START_TIME_ERROR_S:
        return False
    for _ in range(RESTART_SAMPLES):  # Each takes a new connection, and so may reach any pod.
        if (vitals := await _vitals(visit, known)) is None:
            break
        if vitals.boot_id not in ("", boot_id):
            return False
    return True


async def _check_non_engine(visit: Visit) -> ProbeResult:
    if await visit.status("/route") not in (None, *ABSENT):
        return ProbeResult("misconfigured", "it is a bootstrap port; list the worker's --port")
    spec = visit.probe.spec
    role = spec.worker_type or "both"
    stub = Worker(id=spec.id, url=spec.url, role=role, state="follower", node_rank=None)
    return await _check_stub(visit, stub)


async def _check_stub(visit: Visit, stub: Worker | None) -> ProbeResult:
    reply = await visit.get("/health")
    if reply.status == 200:
        return ProbeResult("follower", described=stub)
    if reply.status in ABSENT:
        return ProbeResult("misconfigured", "it has no route that an engine has; check the URL")
    return ProbeResult("failing", f"GET /health: {reply.problem()}")


async def _check(visit: Visit, worker: Worker) -> tuple[ProbeResult, Vitals, str]:
    """The verdict, the engine's vitals, and the health route if that is known."""
    started = time.monotonic()
    check = asyncio.create_task(_call_health(visit, worker))
    try:
        if slow := await _wait_for(check, visit, worker):
            return *slow, worker.metadata.get("health_route", "")
        route, reply = check.result()
    finally:
        check.cancel()
        await asyncio.gather(check, return_exceptions=True)
    quick = time.monotonic() - started < GENERATION_S
    vitals = await _vitals(visit, worker) or Vitals()
    verdict: Verdict = "healthy" if reply.status == 200 else "failing"
    method = "POST" if route == _COMPLETE else "GET"
    reason = "" if reply.status == 200 else f"{method} {route}: {reply.problem()}"
    if reply.status == 503 and quick and await visit.status("/ready") == 503:
        verdict = "unready"
    running = vitals.load is not None and vitals.load.running > 0
    if verdict == "healthy" and running and _proves_nothing(route, worker):
        verdict = "busy"
    result = ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done)
    return replace(result, engine_time=visit.engine_time if vitals.boot_id else None), vitals, route


def _health_routes(visit: Visit, worker: Worker) -> tuple[str, ...]:
    """The routes to try, in order. One that would harm the engine is left out, even if asked."""
    chosen = visit.settings.health_check_endpoint or worker.metadata.get("health_route")
    if chosen and chosen != _GENERATE:
        return (chosen,)
    if versions.dies_of_health_generate(worker):
        return "/get_server_info", *HEALTH_ROUTES[1:]  # Its scheduler answers that route.
    if not worker.generates:
        return HEALTH_ROUTES[1:]
    return (chosen,) if chosen else HEALTH_ROUTES


async def _call_health(visit: Visit, worker: Worker) -> tuple[str, Reply]:
    longest = visit.probe.timeout * 2 + visit.settings.health_busy_timeout_secs
    one_token = {"model": worker.model, "prompt": "Hi", "max_tokens": 1}
    routes = _health_routes(visit, worker)
    if routes == (_COMPLETE,):
        return _COMPLETE, await visit.post(_COMPLETE, one_token, longest)
    for route in routes:
        if (reply := await visit.get(route, longest)).status not in ABSENT:
            break
    if (_engine(worker), route, reply.status) == ("trtllm", _GENERATE, 500) and len(routes) > 1:
        # TensorRT-LLM's check is a chat, which fails for a model that has no chat template.
        completion = await visit.post(_COMPLETE, one_token, longest)
        if completion.status == 200:
            return _COMPLETE, completion
    return route, reply


async def _wait_for(
    check: asyncio.Task[tuple[str, Reply]], visit: Visit, worker: Worker
) -> tuple[ProbeResult, Vitals] | None:
    """None once the check has ended; otherwise what its slowness means.

    Other signs of life are read while it runs, so a stuck engine costs one timeout.
    """
    timeout, started = visit.probe.timeout, time.monotonic()
    reason = f"its health check got no answer within {timeout:g} s"
    while True:
        deadline = time.monotonic() + timeout
        if (await asyncio.wait([check], timeout=timeout - visit.side_timeout))[0]:
            return None
        vitals, alive = await asyncio.gather(_vitals(visit, worker), _shows_life(visit, worker))
        if (await asyncio.wait([check], timeout=max(0, deadline - time.monotonic())))[0]:
            return None
        verdict: Verdict = "busy" if alive else "failing" if vitals else "silent"
        vitals = vitals or Vitals()
        if verdict == "failing" and vitals.work_done is None and _engine(worker) != "sglang":
            verdict = "busy"
        # If an engine has no counters, only the end of this same check shows that it progresses.
        lingers = verdict == "busy" and vitals.work_done is None and visit.probe.known
        if not lingers or time.monotonic() - started >= visit.settings.health_busy_timeout_secs:
            result = ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done)
            return result, vitals


async def _vitals(visit: Visit, worker: Worker) -> Vitals | None:
    """None if it does not answer. TensorRT-LLM's metrics are not read, as that consumes them."""
    if _engine(worker) == "sglang":
        reply = await visit.try_get("/v1/loads")
        return engines.sglang_vitals(reply.json()) if reply else None
    if _engine(worker) == "vllm":
        reply = await visit.try_get("/metrics")
        return engines.vllm_vitals(reply.text()) if reply else None
    return Vitals() if await visit.try_get("/v1/models") else None


async def _shows_life(visit: Visit, worker: Worker) -> bool:
    """SGLang's scheduler answers `/server_info` between steps, however long its queue."""
    if _engine(worker) != "sglang":
        return False
    status = await visit.status("/server_info")
    return (await visit.status("/get_server_info") if status == 404 else status) == 200


async def _check_bootstrap(visit: Visit, worker: Worker) -> ProbeResult | None:
    """Reads an SGLang prefill's rank table. Decodes may reach that port even if we cannot."""
    if not (worker.dialect == "sglang" and worker.role == "prefill" and worker.bootstrap_port):
        return None
    address = join_host_port(Endpoint.parse(worker.url).host, worker.bootstrap_port)
    try:
        for form in (CURRENT_FORM, OLDER_FORM):
            url = f"http://{address}/route?" + "&".join(f"{name}=-1" for name in form)
            reply = await visit.caller.call("GET", url, visit.side_timeout, {})
            if reply.status != 400:
                break
    except CallError as error:
        return ProbeResult("healthy", f"its bootstrap port, {address}, is not reached: {error}")
    if reply.status == 503:
        return ProbeResult("unready", f"not all of its ranks have registered at {address}")
    if reply.status != 200:
        return ProbeResult("healthy", f"GET /route at {address}: status {reply.status}")
    return None


def _engine(worker: Worker) -> str:
    return worker.metadata.get("engine", "unknown")


def _proves_nothing(route: str, worker: Worker) -> bool:
    """vLLM's `/health` stays green with its core frozen, so its counters must be seen to move."""
    return _engine(worker) == "vllm" and route != _GENERATE
