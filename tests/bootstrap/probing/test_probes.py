"""Probes over real sockets, against servers that answer as engines do when in trouble."""

import asyncio
import socket

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from bootstrap.calls import MAX_REPLY_BYTES, Caller, CallError
from bootstrap.probing import engines, probes
from bootstrap.probing.probes import run_probe
from bootstrap.settings import TableSettings
from bootstrap.specs import WorkerSpec
from bootstrap.state.probe_results import Probe
from pdcore.auth import CLUSTER_CHALLENGE
from testing.waiting import free_port
from tests.bootstrap.servers import HANG, Scripted, sglang
from tests.bootstrap.virtual import beat

SHORT_S = 0.6
"""A probe's timeout where something hangs on purpose."""


async def probe(url, known=None, timeout=30, flags=None, **spec):
    asked = Probe("", WorkerSpec(url=url, **spec), 0, timeout, known=known)
    async with Caller() as caller:
        return await run_probe(asked, TableSettings(**flags or {}), caller)


async def in_trouble(server, routes, expected, **options):
    """The result once a healthy engine answers so. A busy machine can add silence of its own."""
    known = (await probe(server.url)).described
    server.routes |= routes
    for timeout in (SHORT_S, 4 * SHORT_S):
        if (result := await probe(server.url, known, timeout, **options)).verdict == expected:
            break
    assert result.verdict == expected
    return result


def loads(used):
    return {"process_start_time": 12.5, "loads": [{"num_running_reqs": 1, "num_used_tokens": used}]}


def vllm(connector="nixl", running=0):
    metrics = f"""process_start_time_seconds 1.7e+09
vllm:{connector}_bytes_total 0.0
vllm:num_requests_running{{engine="0",model_name="a}} b"}} {running}.0
vllm:generation_tokens_total{{engine="0"}} 40.0
vllm:kv_cache_usage_perc{{engine="0"}} 0.25
vllm:cache_config_info{{block_size="32",num_gpu_blocks="10"}} 1.0
"""
    models = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 99}]}
    return {"/v1/models": models, "/metrics": metrics, "/health": 200, "/health_generate": 200}


def trtllm():
    models = {"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}
    return {"/v1/models": models, "/server_info": {"a": 1}, "/health_generate": 200}


async def test_sglang_tells_its_role_layout_load_and_start(start):
    layout = {"tp_size": 4, "dp_size": 2, "nnodes": 2, "page_size": 64, "kv_cache_dtype": "fp8"}
    routes = sglang(**layout, disaggregation_transfer_backend="nixl") | {"/v1/loads": loads(7)}
    routes["/get_server_info"] = routes.pop("/server_info")
    result = await probe((await start(Scripted(routes))).url)
    worker = result.described
    assert (result.verdict, result.load.used_tokens, worker.boot_id) == ("healthy", 7, "12.50")
    assert (worker.dialect, worker.role, worker.model) == ("sglang", "decode", "m")
    assert (worker.tp_size, worker.dp_size, worker.nnodes) == (4, 2, 2)
    assert worker.kv_format == "nixl, page size 64, KV dtype fp8"


@pytest.mark.parametrize(
    ("routes", "told", "dialect"),
    [
        (vllm("nixl"), {}, "vllm-nixl"),
        (vllm("mooncake"), {}, "vllm-mooncake"),
        (vllm("other"), {}, "vllm-nixl"),
        (vllm("nixl"), {"dialect": "vllm-mooncake"}, "vllm-mooncake"),
        (vllm("nixl"), {"flags": {"dialect": "vllm-mooncake"}}, "vllm-mooncake"),
        (trtllm(), {}, "trtllm"),
    ],
)
async def test_the_dialect_is_detected_unless_it_is_given(start, routes, told, dialect):
    server = await start(Scripted(routes))
    result = await probe(server.url, worker_type="prefill", **told)
    assert (result.verdict, result.described.dialect) == ("healthy", dialect)
    assert (dialect == "trtllm") == (("/metrics", None) not in server.requests)


async def test_an_unknown_engine_serves_plainly_but_needs_a_dialect_to_be_paired(start):
    server = await start(Scripted({"/v1/models": {"data": [{"id": "m", "owned_by": "someone"}]}}))
    assert (await probe(server.url)).verdict == "healthy"
    result = await probe(server.url, worker_type="decode")
    assert result.verdict == "misconfigured"
    assert "--dialect" in result.reason


@pytest.mark.parametrize(
    ("routes", "verdict"),
    [
        ({"/health": 200, "/health_generate": 200}, "follower"),
        ({}, "misconfigured"),
        ({"/health": 200, "/route": 400}, "misconfigured"),
        ({"/health": 200, "/v1/models": 503}, "failing"),
        (sglang() | {"/server_info": 500}, "failing"),
        (sglang() | {"/health_generate": 500}, "failing"),
        ({"/server_info": "<html>", "/v1/models": "<html>", "/health": 200}, "failing"),
        ({"/server_info": "x" * (MAX_REPLY_BYTES + 1)}, "failing"),
        ({"/server_info": {"pdgate": None}}, "unready"),
        ({"/server_info": {"pdgate": {"state": 5}}}, "misconfigured"),
    ],
)
async def test_what_is_no_working_engine_is_not_taken_for_one(start, routes, verdict):
    assert (await probe((await start(Scripted(routes))).url)).verdict == verdict


async def test_a_closed_port_is_refused():
    result = await probe(f"http://127.0.0.1:{free_port()}")
    assert (result.verdict, result.reason) == ("refused", "GET /server_info: connection refused")


@pytest.mark.parametrize("trouble", [socket.EAI_AGAIN, socket.EAI_NONAME, HANG])
async def test_a_name_keeps_its_address_unless_dns_says_it_is_gone(start, monkeypatch, trouble):
    async def look_up(*_, **__):
        if trouble is HANG:
            await asyncio.Event().wait()
        raise socket.gaierror(trouble, "no address")

    url = f"http://localhost:{(await start(Scripted(sglang()))).port}/health"
    async with Caller() as caller:
        await caller.call("GET", url, 30, {})
        monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
        if trouble == socket.EAI_NONAME:
            with pytest.raises(CallError, match="no address"):
                await caller.call("GET", url, 30, {})
        else:
            assert (await caller.call("GET", url, 30, {})).status == 200


async def test_a_green_check_stands_when_the_engine_cannot_say_again_what_it_is(start):
    server = await start(Scripted(sglang()))
    known = (await probe(server.url)).described
    server.routes["/server_info"] = 500
    asked = Probe("", WorkerSpec(url=server.url), 0, 30, known=known, refresh=True)
    async with Caller() as caller:
        assert (await run_probe(asked, TableSettings(), caller)).verdict == "healthy"


async def test_a_redirect_is_not_followed(start):
    elsewhere = await start(Scripted(sglang()))
    moved = lambda _: web.Response(status=307, headers={"Location": f"{elsewhere.url}/server_info"})  # noqa: E731
    server = await start(Scripted({"/server_info": moved}))
    assert ((await probe(server.url)).verdict, elsewhere.requests) == ("failing", [])


@pytest.mark.parametrize(
    ("engine", "trouble", "verdict"),
    [
        (sglang(), {}, "busy"),
        (sglang(), {"/server_info": HANG}, "failing"),
        (sglang(), {"/server_info": HANG, "/v1/loads": HANG}, "silent"),
        (vllm(running=1), {}, "failing"),
        (trtllm(), {"/v1/models": HANG}, "silent"),
    ],
)
async def test_a_slow_check_is_judged_by_other_signs_of_life(start, engine, trouble, verdict):
    server = await start(Scripted({"/v1/loads": loads(7)} | engine))
    result = await in_trouble(server, {"/health_generate": HANG} | trouble, verdict)
    assert (result.work_done is None) == (verdict == "silent")


async def test_an_engine_with_no_counters_is_waited_for_while_it_shows_life(start):
    async def queued(_):
        await asyncio.sleep(2.5 * SHORT_S)
        return 200

    await in_trouble(await start(Scripted(trtllm())), {"/health_generate": queued}, "healthy")


async def test_an_older_vllms_green_health_counts_only_while_it_holds_no_work(start):
    server = await start(Scripted(vllm() | {"/health_generate": 404}))
    result = await in_trouble(server, {"/metrics": vllm(running=2)["/metrics"]}, "busy")
    assert (result.work_done, result.load.used_tokens, result.load.running) == (40.25, 80, 2)
    assert server.requests.count(("/health_generate", None)) == 1


@pytest.mark.parametrize(("patience", "verdict"), [(60, "unready"), (0, "failing")])
async def test_only_a_prompt_503_is_a_shutdown(start, monkeypatch, patience, verdict):
    monkeypatch.setattr(probes, "GENERATION_S", patience)
    server = await start(Scripted(sglang()))
    await in_trouble(server, {"/health_generate": 503, "/ready": 503}, verdict)


async def test_a_restart_between_two_probes_is_noticed_with_the_new_role(start):
    server = await start(Scripted(sglang("decode") | {"/v1/loads": loads(0)}))
    restarted = sglang("null") | {"/v1/loads": loads(0) | {"process_start_time": 99}}
    worker = (await in_trouble(server, restarted, "healthy")).described
    assert (worker.role, worker.boot_id) == ("both", "99.00")


@pytest.mark.parametrize(
    ("route", "verdict", "warned"),
    [
        (lambda request: 200 if "prefill_dp_rank" in request.query else 400, "healthy", False),
        (lambda request: 200 if "engine_rank" in request.query else 400, "healthy", False),
        (503, "unready", True),
        (404, "healthy", True),
        (None, "healthy", True),
    ],
)
async def test_only_a_503_on_the_bootstrap_port_keeps_a_prefill_out(start, route, verdict, warned):
    port = (await start(Scripted({"/route": route}))).port if route else free_port()
    server = await start(Scripted(sglang("prefill", disaggregation_bootstrap_port=port)))
    result = await probe(server.url)
    assert (result.verdict, result.described.bootstrap_port) == (verdict, port)
    assert (f"127.0.0.1:{port}" in result.reason) == warned


async def test_an_engine_gets_its_key_and_never_the_cluster_token(start):
    routes = sglang()
    info = routes["/server_info"]
    routes["/server_info"] = lambda r: (
        info if "right" in r.headers.get("Authorization", "") else 401
    )
    server, flags = await start(Scripted(routes)), {"cluster_token": "ours"}
    assert "--worker-api-key" in (await probe(server.url, flags=flags)).reason
    assert (await probe(server.url, flags=flags | {"worker_api_key": "right"})).verdict == "healthy"
    flags |= {"worker_api_key": "shared"}
    assert (await probe(server.url, flags=flags, api_key="right")).verdict == "healthy"
    assert {key for _, key in server.requests} == {None, "Bearer right"}


async def test_a_native_worker_gets_the_cluster_token_when_it_asks(start):
    def guarded(request):
        if request.headers.get("Authorization") == "Bearer ours":
            return {"pdgate": beat().model_dump(mode="json")}
        return web.Response(status=401, headers={"WWW-Authenticate": CLUSTER_CHALLENGE})

    server = await start(Scripted({"/server_info": guarded}))
    assert (await probe(server.url, flags={"cluster_token": "ours"})).heartbeat.state == "ready"
    assert "--cluster-token" in (await probe(server.url, flags={"cluster_token": "x"})).reason


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just([{}])
KEYS = [
    "disaggregation_mode",
    "disaggregation_bootstrap_port",
    "served_model_name",
    "model_path",
    "tp_size",
    "pp_size",
    "dp_size",
    "attn_dp_size",
    "nnodes",
    "page_size",
    "kv_cache_dtype",
    "id",
    "owned_by",
    "max_model_len",
    "disaggregation_transfer_backend",
    "num_used_tokens",
    "process_start_time",
    "data",
]


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES))
def test_any_answer_gives_a_record_of_bounded_size(told):
    engine = engines.engine_of(told, engines.first_card(told))
    worker = engines.describe(WorkerSpec(url="engine:1"), engine, told, told, "", None)
    assert 1 <= worker.tp_size * worker.pp_size <= 256
    assert 0 < len(worker.model) <= 500
    assert engines.sglang_vitals(told | {"loads": [told]}).load.used_tokens >= 0


@pytest.mark.parametrize(
    "second", ['kv_cache_usage_perc{engine="1"} 0.75', 'gpu_cache_usage_perc{engine="0"} 0.75']
)
def test_vllms_shares_of_kv_are_averaged_over_its_engines_and_both_names_of_the_gauge(second):
    load = engines.vllm_vitals(vllm()["/metrics"] + f"vllm:{second}\n").load
    assert (load.used_tokens, load.total_tokens) == (160, 320)
