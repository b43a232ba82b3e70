"""One probe of an address: is it healthy, and has it restarted? The table judges the result."""

import asyncio
import time
from dataclasses import replace

from bootstrap.calls import Caller, CallError, Reply
from bootstrap.probing import engines, versions
from bootstrap.probing.engines import Vitals
from bootstrap.probing.identify import identify
from bootstrap.probing.probe_client import ABSENT, EarlyResult, ProbeClient
from bootstrap.records import Worker
from bootstrap.route_table import CURRENT_FORM, OLDER_FORM
from bootstrap.settings import TableSettings
from bootstrap.state.probe_results import Probe, ProbeResult, Verdict
from pdcore.addresses import Endpoint, join_host_port

HEALTH_ROUTES = ("/health_generate", "/health", "/v1/models")
"""The first that an engine has is used. Only the first goes through its scheduler."""
SIDE_TIMEOUT_S = 2.0
"""The deadline of a probe's extra calls, such as for the load. Their failure is no fault."""
GENERATION_S = 0.9
"""SGLang's check takes a second, so a 503 that comes sooner means that it did not try."""
RESTART_SAMPLES = 12
"""How often a new start time must be seen in a row before it counts as a restart."""
_START_TIME_ERROR_S = 2.0
"""Linux gives a process's start time, and HTTP its `Date`, only to about a second."""
_GENERATE, _COMPLETE = "/health_generate", "/v1/completions"


async def run_probe(probe: Probe, settings: TableSettings, caller: Caller) -> ProbeResult:
    client = ProbeClient(probe, settings, caller, min(SIDE_TIMEOUT_S, probe.timeout / 2))
    try:
        return await _run(client)
    except EarlyResult as early:
        return early.result
    except CallError as error:
        return ProbeResult(error.verdict, str(error))


async def _run(client: ProbeClient) -> ProbeResult:
    probe, known = client.probe, client.probe.known
    if probe.drain:
        await client.post("/drain")
    if known is None:
        return await _identify_and_check(client)
    if known.node_rank == 0:
        return await _check_again(client, known)
    if probe.refresh or known.capabilities.sends_heartbeats:
        return await _identify_and_check(client)
    return await _check_stub(client, None)


async def _identify_and_check(client: ProbeClient, boot_id: str = "") -> ProbeResult:
    """If `boot_id` is empty, the engine's start time is used as its boot id."""
    worker = await identify(client)
    if worker is None:
        return await _check_non_engine(client)
    if worker.dialect is None or worker.capabilities.sends_heartbeats:
        reason = 'its engine is not one that we know: post it with "dialect", or set --dialect'
        return ProbeResult("misconfigured", reason)
    # A plain worker needs nothing but the OpenAI API, so an old one only gets a warning.
    if (too_old := versions.too_old(worker)) and worker.role != "both":
        return ProbeResult("misconfigured", too_old, described=worker)
    result, vitals, route = await _check(client, worker)
    if result.verdict in ("healthy", "busy") and (ranks := await _check_bootstrap(client, worker)):
        result = replace(result, verdict=ranks.verdict, reason=ranks.reason)
    notes = {"health_route": route} if route else {}
    if result.verdict == "healthy" and (warning := result.reason or too_old):
        result, notes["warning"] = replace(result, reason=warning), warning
    changes = {"boot_id": boot_id or vitals.boot_id, "metadata": worker.metadata | notes}
    return replace(result, described=worker.model_copy(update=changes))


async def _check_again(client: ProbeClient, known: Worker) -> ProbeResult:
    """Check an engine that is up, and identify it again if it may have changed."""
    result, vitals, _ = await _check(client, known)
    restarted = await _has_restarted(client, known, vitals.boot_id)
    healthy = result.verdict == "healthy"
    has_switched = known.can_change_role and vitals.role not in (None, known.role)
    if restarted or has_switched or (client.probe.refresh and healthy):
        try:
            return await _identify_and_check(client, vitals.boot_id if restarted else known.boot_id)
        except CallError:
            pass  # Its health check has just answered, and that result stands.
        except EarlyResult as early:
            if early.result.verdict != "failing":
                raise
    if healthy and not result.reason:
        result = replace(result, reason=known.metadata.get("warning", ""))
    if restarted:  # The next probe would no longer see that this start time is new.
        result = replace(result, described=known.model_copy(update={"boot_id": vitals.boot_id}))
    elif result.verdict in ("healthy", "busy"):
        result = replace(result, served_names=await _served_names(client))
    return result


async def _served_names(client: ProbeClient) -> tuple[str, ...] | None:
    """Adapters come and go while an engine runs. None if it does not list its names now."""
    reply = await client.try_get("/v1/models")
    return engines.served_names(reply.json()) or None if reply and reply.status == 200 else None


async def _has_restarted(client: ProbeClient, known: Worker, boot_id: str) -> bool:
    """A new start time may only be that of another pod behind the same URL.

    A restarted process began after the last answer of the old one, and it alone answers now.
    """
    if not boot_id or boot_id == known.boot_id:
        return False
    if not known.boot_id:
        return True
    if float(boot_id) < client.probe.last_answer - _START_TIME_ERROR_S:
        return False
    for _ in range(RESTART_SAMPLES):  # Each takes a new connection, and so may reach any pod.
        if (vitals := await _vitals(client, known)) is None:
            break
        if vitals.boot_id not in ("", boot_id):
            return False
    return True


async def _check_non_engine(client: ProbeClient) -> ProbeResult:
    if await client.status("/route") not in (None, *ABSENT):
        return ProbeResult("misconfigured", "it is a bootstrap port; list the worker's --port")
    spec = client.probe.spec
    role = spec.worker_type or "both"
    stub = Worker(id=spec.id, url=spec.url, role=role, state="follower", node_rank=None)
    return await _check_stub(client, stub)


async def _check_stub(client: ProbeClient, stub: Worker | None) -> ProbeResult:
    reply = await client.get("/health")
    if reply.status == 200:
        return ProbeResult("follower", described=stub)
    if reply.status in ABSENT:
        return ProbeResult("misconfigured", "it has no route that an engine has; check the URL")
    return ProbeResult("failing", f"GET /health: {reply.problem()}")


async def _check(client: ProbeClient, worker: Worker) -> tuple[ProbeResult, Vitals, str]:
    """The verdict, the engine's vitals, and the health route if that is known."""
    started = time.monotonic()
    check = asyncio.create_task(_call_health(client, worker))
    try:
        if slow := await _wait_for(check, client, worker):
            return *slow, worker.metadata.get("health_route", "")
        route, reply = check.result()
    finally:
        check.cancel()
        await asyncio.gather(check, return_exceptions=True)
    quick = time.monotonic() - started < GENERATION_S
    vitals = await _vitals(client, worker) or Vitals()
    verdict: Verdict = "healthy" if reply.status == 200 else "failing"
    method = "POST" if route == _COMPLETE else "GET"
    reason = "" if reply.status == 200 else f"{method} {route}: {reply.problem()}"
    if reply.status == 503 and quick and await client.status("/ready") == 503:
        verdict = "unready"
    running = vitals.load is not None and vitals.load.running > 0
    if verdict == "healthy" and running and _proves_nothing(route, worker):
        verdict = "busy"
    result = ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done)
    return (
        replace(result, engine_time=client.engine_time if vitals.boot_id else None),
        vitals,
        route,
    )


def _health_routes(client: ProbeClient, worker: Worker) -> tuple[str, ...]:
    """The routes to try, in order. One that would harm the engine is left out, even if asked."""
    chosen = client.settings.health_check_endpoint or worker.metadata.get("health_route")
    if chosen and chosen != _GENERATE:
        return (chosen,)
    if versions.dies_of_health_generate(worker):
        return "/get_server_info", *HEALTH_ROUTES[1:]  # Its scheduler answers that route.
    if not worker.generates:
        return HEALTH_ROUTES[1:]
    return (chosen,) if chosen else HEALTH_ROUTES


async def _call_health(client: ProbeClient, worker: Worker) -> tuple[str, Reply]:
    longest = client.probe.timeout * 2 + client.settings.health_busy_timeout_secs
    one_token = {"model": worker.model, "prompt": "Hi", "max_tokens": 1}
    routes = _health_routes(client, worker)
    if routes == (_COMPLETE,):
        return _COMPLETE, await client.post(_COMPLETE, one_token, longest)
    for route in routes:
        if (reply := await client.get(route, longest)).status not in ABSENT:
            break
    if (_engine(worker), route, reply.status) == ("trtllm", _GENERATE, 500) and len(routes) > 1:
        # TensorRT-LLM's check is a chat, which fails for a model that has no chat template.
        completion = await client.post(_COMPLETE, one_token, longest)
        if completion.status == 200:
            return _COMPLETE, completion
    return route, reply


async def _wait_for(
    check: asyncio.Task[tuple[str, Reply]], client: ProbeClient, worker: Worker
) -> tuple[ProbeResult, Vitals] | None:
    """Wait for the health check. Returns None if it ends in time, and otherwise a verdict.

    Other signs of life are read meanwhile, so a stuck engine costs only one timeout.
    """
    timeout, started = client.probe.timeout, time.monotonic()
    reason = f"its health check got no answer within {timeout:g} s"
    while True:
        deadline = time.monotonic() + timeout
        if (await asyncio.wait([check], timeout=timeout - client.side_timeout))[0]:
            return None
        vitals, alive = await asyncio.gather(_vitals(client, worker), _shows_life(client, worker))
        if (await asyncio.wait([check], timeout=max(0, deadline - time.monotonic())))[0]:
            return None
        verdict: Verdict = "busy" if alive else "failing" if vitals else "silent"
        vitals = vitals or Vitals()
        if verdict == "failing" and vitals.work_done is None and _engine(worker) != "sglang":
            verdict = "busy"
        # If an engine has no counters, only the end of this same check shows that it progresses.
        lingers = verdict == "busy" and vitals.work_done is None and client.probe.known
        if not lingers or time.monotonic() - started >= client.settings.health_busy_timeout_secs:
            result = ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done)
            return result, vitals


async def _vitals(client: ProbeClient, worker: Worker) -> Vitals | None:
    """None if it does not answer. TensorRT-LLM's metrics are not read, as that consumes them."""
    if _engine(worker) == "sglang":
        reply = await client.try_get("/v1/loads")
        return engines.sglang_vitals(reply.json()) if reply else None
    if _engine(worker) == "vllm":
        reply = await client.try_get("/metrics")
        return engines.vllm_vitals(reply.text()) if reply else None
    return Vitals() if await client.try_get("/v1/models") else None


async def _shows_life(client: ProbeClient, worker: Worker) -> bool:
    """SGLang's scheduler answers `/server_info` between steps, however long its queue."""
    if _engine(worker) != "sglang":
        return False
    status = await client.status("/server_info")
    return (await client.status("/get_server_info") if status == 404 else status) == 200


async def _check_bootstrap(client: ProbeClient, worker: Worker) -> ProbeResult | None:
    """Reads an SGLang prefill's rank table. Decodes may reach that port even if we cannot."""
    if not (worker.dialect == "sglang" and worker.role == "prefill" and worker.bootstrap_port):
        return None
    address = join_host_port(Endpoint.parse(worker.url).host, worker.bootstrap_port)
    try:
        for form in (CURRENT_FORM, OLDER_FORM):
            url = f"http://{address}/route?" + "&".join(f"{name}=-1" for name in form)
            reply = await client.caller.call("GET", url, client.side_timeout, {})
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
