"""Asking an address what it is and how it is. The table judges what is found."""

import asyncio
import time
from dataclasses import replace

from pydantic import ValidationError

from bootstrap.calls import Caller, CallError, Reply
from bootstrap.probing import engines
from bootstrap.probing.engines import Vitals
from bootstrap.records import Heartbeat, Worker
from bootstrap.route_table import CURRENT_FORM, OLDER_FORM
from bootstrap.settings import TableSettings
from bootstrap.state.probe_results import Probe, ProbeResult, Verdict
from pdcore.addresses import Endpoint, join_host_port
from pdcore.auth import CLUSTER_CHALLENGE, bearer
from pdcore.errors import first_problem

HEALTH_ROUTES = ("/health_generate", "/health", "/v1/models")
"""The first that an engine has is used. Only the first goes through its scheduler."""
SIDE_TIMEOUT_S = 2.0
"""For calls that add to a verdict but cannot fail it."""
GENERATION_S = 0.9
"""SGLang's check takes a second, so a 503 that comes sooner was not the result of trying."""
_ABSENT = (404, 405, 501)


class _Concluded(Exception):
    def __init__(self, verdict: Verdict, reason: str = "", beat: Heartbeat | None = None) -> None:
        self.result = ProbeResult(verdict, reason, heartbeat=beat)


async def run_probe(probe: Probe, settings: TableSettings, caller: Caller) -> ProbeResult:
    try:
        return await _Visit(probe, settings, caller).run()
    except _Concluded as early:
        return early.result
    except CallError as error:
        return ProbeResult(error.verdict, str(error))


class _Visit:
    def __init__(self, probe: Probe, settings: TableSettings, caller: Caller) -> None:
        self._probe, self._spec, self._settings = probe, probe.spec, settings
        self._caller = caller
        self._side_timeout = min(SIDE_TIMEOUT_S, probe.timeout / 2)
        key = (
            settings.cluster_token if probe.native else self._spec.api_key or settings.engine_key()
        )
        self._headers = bearer(key)

    async def run(self) -> ProbeResult:
        probe, known = self._probe, self._probe.known
        if probe.drain:
            await self._caller.call("POST", f"{self._spec.url}/drain", probe.timeout, self._headers)
        if known and known.node_rank != 0 and not (probe.refresh or known.dialect == "native"):
            return await self._check_stub(None)
        if known is None or known.node_rank != 0:
            return await self._meet()
        result, vitals, _ = await self._check(known)
        restarted = bool(vitals.boot_id) and vitals.boot_id != known.boot_id
        if restarted or (probe.refresh and result.verdict == "healthy"):
            try:
                return await self._meet()
            except CallError:
                pass  # its check has just answered, and that stands
            except _Concluded as early:
                if early.result.verdict != "failing":
                    raise
        return result if result.reason else replace(result, reason=_warning(known, result))

    async def _get(self, path: str, timeout: float | None = None) -> Reply:
        url, timeout = self._spec.url + path, timeout or self._probe.timeout
        try:
            return await self._caller.call("GET", url, timeout, self._headers)
        except CallError as error:
            raise CallError(error.verdict, f"GET {path}: {error}") from None

    async def _ask(self, *paths: str) -> Reply:
        """The answer of the first of these routes that exists."""
        for path in paths:
            reply = await self._get(path)
            if reply.headers.get("WWW-Authenticate") == CLUSTER_CHALLENGE:
                reply = await self._get_with_token(path)
            if reply.status in (401, 403):
                fix = 'post it with "api_key", or set --worker-api-key'
                raise _Concluded("misconfigured", f"GET {path}: status {reply.status}; {fix}")
            if reply.status not in _ABSENT:
                break
        return reply

    async def _get_with_token(self, path: str) -> Reply:
        """Only a server that asks for the cluster token by name is shown it."""
        self._headers = bearer(self._settings.cluster_token)
        reply = await self._get(path)
        if reply.status == 401:
            raise _Concluded("misconfigured", "it wants another --cluster-token than ours")
        return reply

    async def _meet(self) -> ProbeResult:
        """Find out what is there, and then how it is."""
        worker = await self._describe()
        if worker is None:
            if await self._status("/route") not in (None, *_ABSENT):
                return ProbeResult(
                    "misconfigured", "it is a bootstrap port; list the worker's --port"
                )
            stub = Worker(
                id=self._spec.id,
                url=self._spec.url,
                role=self._spec.worker_type or "both",
                state="follower",
                node_rank=None,
            )
            return await self._check_stub(stub)
        if worker.dialect in (None, "native"):
            reason = 'its engine is not one that we know: post it with "dialect", or set --dialect'
            return ProbeResult("misconfigured", reason)
        result, vitals, route = await self._check(worker)
        if result.verdict in ("healthy", "busy") and (bootstrap := await self._bootstrap(worker)):
            result = replace(result, verdict=bootstrap.verdict, reason=bootstrap.reason)
        known = self._probe.known
        notes = {"health_route": route} if route else {}
        if result.verdict == "healthy" and result.reason:
            notes["warning"] = result.reason
        boot_id = vitals.boot_id or (known.boot_id if known else "")
        changes = {"boot_id": boot_id, "metadata": worker.metadata | notes}
        return replace(result, described=worker.model_copy(update=changes))

    async def _describe(self) -> Worker | None:
        """None if it has no route that an engine has."""
        server = await self._ask("/server_info", "/get_server_info")
        info = server.json() if server.status == 200 else {}
        if "pdgate" in info:
            raise _native(info["pdgate"])
        if info.get("router_manager"):  # as a worker of itself, it would pass requests in a circle
            raise _Concluded("misconfigured", "it is a router, not a worker; check the URL")
        if self._probe.native:
            raise _Concluded("failing", f"GET /server_info: {server.problem()}, with no heartbeat")
        models = await self._ask("/v1/models")
        card = engines.first_card(models.json()) if models.status == 200 else {}
        replies = [server, models]
        if not info and engines.engine_of({}, card) in ("sglang", "unknown"):
            replies.append(await self._ask("/model_info", "/get_model_info"))
            info = replies[-1].json() if replies[-1].status == 200 else {}
        if all(reply.status in _ABSENT for reply in replies):
            return None
        engine = engines.engine_of(info, card)
        if not (info or card) or (engine == "sglang" and server.status >= 500):
            status = max(reply.status for reply in replies if reply.status not in _ABSENT)
            raise _Concluded("failing", f"it does not say what it serves (status {status})")
        metrics = (await self._get("/metrics")).text() if engine == "vllm" else ""
        return engines.describe(self._spec, engine, info, card, metrics, self._settings.dialect)

    async def _check_stub(self, stub: Worker | None) -> ProbeResult:
        reply = await self._get("/health")
        if reply.status == 200:
            return ProbeResult("follower", described=stub)
        if reply.status in _ABSENT:
            return ProbeResult("misconfigured", "it has no route that an engine has; check the URL")
        return ProbeResult("failing", f"GET /health: {reply.problem()}")

    async def _check(self, worker: Worker) -> tuple[ProbeResult, Vitals, str]:
        """The verdict, the engine's vitals, and the health route if that was learnt."""
        route, started = worker.metadata.get("health_route", ""), time.monotonic()
        check = asyncio.create_task(self._call_health(route))
        try:
            if slow := await self._wait_for(check, worker):
                return *slow, route
            route, reply = check.result()
        finally:
            check.cancel()
            await asyncio.gather(check, return_exceptions=True)
        quick = time.monotonic() - started < GENERATION_S
        vitals = await self._vitals(worker) or Vitals()
        verdict: Verdict = "healthy" if reply.status == 200 else "failing"
        reason = "" if reply.status == 200 else f"GET {route}: {reply.problem()}"
        if reply.status == 503 and quick and await self._status("/ready") == 503:
            verdict = "unready"
        running = vitals.load is not None and vitals.load.running > 0
        if verdict == "healthy" and running and _proves_nothing(route, worker):
            verdict = "busy"
        return (
            ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done),
            vitals,
            route,
        )

    async def _call_health(self, known_route: str) -> tuple[str, Reply]:
        chosen = self._settings.health_check_endpoint or known_route
        longest = self._probe.timeout * 2 + self._settings.health_busy_timeout_secs
        for route in (chosen,) if chosen else HEALTH_ROUTES:
            if (reply := await self._get(route, longest)).status not in _ABSENT:
                break
        return route, reply

    async def _wait_for(
        self, check: asyncio.Task[tuple[str, Reply]], worker: Worker
    ) -> tuple[ProbeResult, Vitals] | None:
        """None once the check has ended; else what its slowness means.

        Other signs of life are read while it runs, so a stuck engine costs one timeout.
        """
        timeout, started = self._probe.timeout, time.monotonic()
        reason = f"its health check got no answer within {timeout:g} s"
        while True:
            deadline = time.monotonic() + timeout
            if (await asyncio.wait([check], timeout=timeout - self._side_timeout))[0]:
                return None
            vitals, alive = await asyncio.gather(self._vitals(worker), self._shows_life(worker))
            if (await asyncio.wait([check], timeout=max(0, deadline - time.monotonic())))[0]:
                return None
            verdict: Verdict = "busy" if alive else "failing" if vitals else "silent"
            vitals = vitals or Vitals()
            if verdict == "failing" and vitals.work_done is None and _engine(worker) != "sglang":
                verdict = "busy"
            # With no count of its work, only the end of this very check can clear a busy engine.
            lingers = verdict == "busy" and vitals.work_done is None and self._probe.known
            if not lingers or time.monotonic() - started >= self._settings.health_busy_timeout_secs:
                result = ProbeResult(verdict, reason, load=vitals.load, work_done=vitals.work_done)
                return result, vitals

    async def _vitals(self, worker: Worker) -> Vitals | None:
        """None if it does not answer. TensorRT-LLM's metrics are consumed by reading them."""
        try:
            if _engine(worker) == "sglang":
                return engines.sglang_vitals(
                    (await self._get("/v1/loads", self._side_timeout)).json()
                )
            if _engine(worker) == "vllm":
                return engines.vllm_vitals((await self._get("/metrics", self._side_timeout)).text())
            await self._get("/v1/models", self._side_timeout)
        except CallError:
            return None
        return Vitals()

    async def _shows_life(self, worker: Worker) -> bool:
        """SGLang's scheduler answers `/server_info` between steps, however long its queue."""
        if _engine(worker) != "sglang":
            return False
        status = await self._status("/server_info")
        return (await self._status("/get_server_info") if status == 404 else status) == 200

    async def _status(self, path: str) -> int | None:
        try:
            return (await self._get(path, self._side_timeout)).status
        except CallError:
            return None

    async def _bootstrap(self, worker: Worker) -> ProbeResult | None:
        """What a prefill's rank table adds. Decodes may reach that port though we cannot."""
        if not (worker.dialect == "sglang" and worker.role == "prefill" and worker.bootstrap_port):
            return None
        address = join_host_port(Endpoint.parse(worker.url).host, worker.bootstrap_port)
        try:
            for form in (CURRENT_FORM, OLDER_FORM):
                url = f"http://{address}/route?" + "&".join(f"{name}=-1" for name in form)
                reply = await self._caller.call("GET", url, self._side_timeout, {})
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
    return _engine(worker) == "vllm" and route != "/health_generate"


def _warning(known: Worker, result: ProbeResult) -> str:
    return known.metadata.get("warning", "") if result.verdict == "healthy" else ""


def _native(told: object) -> _Concluded:
    if told is None:
        return _Concluded("unready", "it is a follower that has not joined its leader yet")
    try:
        return _Concluded("healthy", beat=Heartbeat.model_validate(told))
    except ValidationError as error:
        problem = ": ".join(first_problem(error))
        return _Concluded("misconfigured", f"its heartbeat cannot be read ({problem})")
