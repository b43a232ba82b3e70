"""Finding out which engine is at an address, and what it serves."""

from pydantic import ValidationError

from bootstrap.calls import Reply
from bootstrap.probing import engines
from bootstrap.probing.engines import Engine, Json
from bootstrap.probing.probe_client import ABSENT, EarlyResult, ProbeClient
from bootstrap.records import Heartbeat, Worker
from pdcore.errors import first_problem

_POOLING_ROUTES = ("/v1/embeddings", "/v1/rerank", "/pooling")


async def identify(client: ProbeClient) -> Worker | None:
    """None if the address has no route that an engine has. A native node raises EarlyResult."""
    server = await client.get_first("/server_info", "/get_server_info")
    info = _object(server)
    if "pdgate" in info:
        raise _native(info["pdgate"])
    if info.get("router_manager"):  # A router that listed itself would pass requests in a circle.
        raise EarlyResult("misconfigured", "it is a router, not a worker; check the URL")
    if client.probe.native:
        raise EarlyResult("failing", f"GET /server_info: {server.problem()}, with no heartbeat")
    replies = [server, await client.get_first("/v1/models")]
    card = engines.first_card(models := _object(replies[-1]))
    if not info and engines.engine_of({}, card) in ("sglang", "unknown"):
        replies.append(await client.get_first("/model_info", "/get_model_info"))
        info = _object(replies[-1])
    if all(reply.status in ABSENT for reply in replies):
        return None
    engine = engines.engine_of(info, card)
    if not (info or card) or (engine == "sglang" and server.status >= 500):
        status = max(reply.status for reply in replies if reply.status not in ABSENT)
        raise EarlyResult("failing", f"it does not say what it serves (status {status})")
    metrics = (await client.get("/metrics")).text() if engine == "vllm" else ""
    if engine in ("vllm", "trtllm"):
        info |= {"version": _object(await client.get("/version")).get("version")}
    spec = client.probe.spec
    worker = engines.describe(spec, engine, info, card, metrics, client.settings.dialect)
    generates = spec.generates
    if generates is None:
        generates = worker.role != "both" or await _generates(client, engine, info)
    return worker.model_copy(
        update={"served_names": engines.served_names(models), "generates": generates}
    )


async def _generates(client: ProbeClient, engine: Engine, info: Json) -> bool:
    """False only if the engine shows that it embeds or reranks. No model is run to find out."""
    if engine == "sglang":
        # SGLang knows some embedding models by their architecture, and then sets no flag.
        model = _object(await client.get_first("/model_info", "/get_model_info"))
        return not info.get("is_embedding") and model.get("is_generation") is not False
    if engine == "vllm" and (await client.get("/v1/completions")).status == 404:
        # vLLM has only the routes that its model can serve, and a GET of one gives 405.
        return 405 not in [(await client.get(path)).status for path in _POOLING_ROUTES]
    return True


def _object(reply: Reply) -> Json:
    return reply.json() if reply.status == 200 else {}


def _native(told: object) -> EarlyResult:
    if told is None:
        return EarlyResult("unready", "it is a follower that has not joined its leader yet")
    try:
        return EarlyResult("healthy", beat=Heartbeat.model_validate(told))
    except ValidationError as error:
        problem = ": ".join(first_problem(error))
        return EarlyResult("misconfigured", f"its heartbeat cannot be read ({problem})")
