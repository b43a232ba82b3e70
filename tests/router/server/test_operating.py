"""Keys, TLS, addresses, and standing in for sglang-router."""

import asyncio
import resource
import ssl
import subprocess

import aiohttp
import httpx
import psutil
import pytest

from pdcore.errors import FatalError
from pdcore.settings import load
from router.settings import RouterSettings
from testing.waiting import free_port, until
from tests.router.puppets import COMPLETIONS

THEIR_COMMAND_LINE = """
    --pd-disaggregation --host 127.0.0.1 --policy cache_aware --prefill-policy bucket
    --decode-policy power_of_two --cache-threshold 0.5 --balance-abs-threshold 32
    --balance-rel-threshold 1.1 --eviction-interval-secs 60 --max-tree-size 67108864 --dp-aware
    --request-timeout-secs 1800 --worker-startup-timeout-secs 1800 --shutdown-grace-period-secs 180
    --retry-max-retries 5 --retry-initial-backoff-ms 50 --retry-max-backoff-ms 30000
    --retry-backoff-multiplier 1.5 --retry-jitter-factor 0.2 --health-check-endpoint /health
    --health-check-interval-secs 60 --health-check-timeout-secs 5 --health-failure-threshold 3
    --cb-failure-threshold 10 --cb-success-threshold 3 --cb-timeout-duration-secs 60
    --cb-window-duration-secs 120 --max-concurrent-requests -1 --queue-size 100
    --queue-timeout-secs 60 --rate-limit-tokens-per-second 512 --max-payload-size 536870912
    --log-level warn --request-id-headers x-trace-id x-correlation-id --backend sglang
    --prometheus-host 127.0.0.1 --prometheus-duration-buckets 0.5 7 --redis-url redis://u:hush@r
    --cors-allowed-origins https://app.example
""".split()  # noqa: SIM905


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_an_sglang_router_command_line_and_its_routes_work(stage):
    metrics_port = free_port()
    prefill, decode = await stage.start(*THEIR_COMMAND_LINE, "--prometheus-port", metrics_port)
    router = stage.router
    call = await stage.ask(headers={"x-correlation-id": "c-1", "Origin": "https://app.example"})
    assert (call.text, call.headers["x-request-id"]) == ("ok", "c-1")
    assert call.headers["Access-Control-Allow-Origin"] == "https://app.example"
    for origin, allowed in [("https://app.example", True), ("https://other.example", False)]:
        preflight = await router.request("OPTIONS", COMPLETIONS, headers={"Origin": origin})
        assert ("Access-Control-Allow-Origin" in preflight.headers) == allowed
    assert "--dp-aware has no meaning" in router.log and "hush" not in router.log

    ready = {"status": "ready", "healthy_workers": 2, "total_workers": 2}
    assert (await router.get("/readiness")).json() == ready
    for path in ("/health", "/liveness", "/health_generate", "/workers", "/v1/models/m"):
        assert (await router.get(path)).status_code == 200
    assert (await router.get("/get_model_info")).json() == prefill.routes["/model_info"]
    assert (await router.get("/get_server_info")).json()["workers_count"] == 2
    loads = (await router.get("/get_loads")).json()["workers"]
    assert {(w["worker"], w["load"]) for w in loads} == {(prefill.url, 0), (decode.url, 0)}
    assert (await router.post("/flush_cache")).json()["workers_flushed"] == 2
    del decode.routes["/flush_cache"]
    failed = (await router.post("/flush_cache")).json()["failed"]
    assert failed == [{"worker": decode.url, "error": "HTTP 404"}]
    async with stage.http.get(f"http://127.0.0.1:{metrics_port}/metrics") as reply:
        assert 'request_duration_seconds_bucket{le="7.0",model="m"}' in await reply.text()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--control-plane-api-keys id:name:admin:hush", "--cluster-token"),
        ("--jwt-issuer https://login.example", "--cluster-token"),
        ("--backend openai", "--backend"),
        ("--policy fastest", "--policy"),
        ("--tls-key-path key.pem", "needs --tls-cert-path"),
    ],
)
def test_a_flag_that_cannot_be_ignored_safely_is_refused(words, problem):
    with pytest.raises(FatalError, match=problem) as refusal:
        load(RouterSettings, "pdgate router", words.split(), {})
    assert "hush" not in str(refusal.value)


async def test_a_port_in_use_is_one_line_and_a_failure(stage):
    (worker,) = await stage.start(layout="B")
    second = stage.services.start("router", "--port", worker.port)
    assert await second.exited() == 1
    assert second.log.count("\n") == 1 and "already in use" in second.log


async def test_a_router_with_no_workers_is_alive_but_not_ready_and_says_why(stage):
    await stage.start(layout="P")
    assert (await stage.router.get("/health")).status_code == 200
    assert (await stage.router.get("/readiness")).status_code == 503
    call = await stage.ask()
    assert call.status == 503 and "no decode worker is registered" in call.error["message"]


async def test_each_key_goes_only_where_it_belongs_and_into_no_log_or_reply(stage):
    keys = ("--api-key", "hush-client", "--worker-api-key", "hush-engine")
    _, decode = await stage.start(*keys, "--cluster-token", "hush-token", "--log-level", "debug")
    for headers in (None, bearer("wrong"), bearer("hush-token")):
        assert (await stage.ask(headers=headers)).error["code"] == "invalid_api_key"
        assert (await stage.router.get("/v1/models", headers=headers)).status_code == 401
    client = bearer("hush-client")
    assert (await stage.router.post("/flush_cache", headers=client)).status_code == 401
    assert (await stage.router.post("/flush_cache", headers=bearer("hush-token"))).is_success
    assert not stage.legs and (await stage.ask(headers=client)).text == "ok"
    assert {leg.headers["authorization"] for leg in stage.legs} == {"Bearer hush-engine"}
    for status, expected in [(400, 400), (401, 502)]:
        decode.script = lambda leg, status=status: leg.refuse(status, str(leg.headers))
        call = await stage.ask(headers=client)
        assert call.status == expected and b"hush" not in call.raw
    assert "hush" not in stage.router.log
    assert f"decode: picked {decode.url}, the lowest of {decode.url} " in stage.router.log


async def test_without_keys_of_its_own_the_router_leaves_the_check_to_the_engine(stage):
    (worker,) = await stage.start(layout="B")
    worker.script = lambda leg: leg.refuse(401, leg.headers["authorization"])
    call = await stage.ask(headers=bearer("theirs"))
    assert (call.status, call.error["message"]) == (401, "Bearer theirs")
    page = {"Origin": "https://other.example"}
    assert (await stage.router.post("/flush_cache", headers=page)).status_code == 403


async def test_the_cluster_token_is_not_passed_on_to_an_engine(stage):
    (worker,) = await stage.start("--cluster-token", "hush", layout="B")
    assert (await stage.ask(headers=bearer("hush"))).text == "ok"
    assert "authorization" not in worker.legs[0].headers


async def test_tls_to_clients_and_mutual_tls_to_workers(stage, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    server.load_cert_chain(cert, key)
    server.verify_mode = ssl.CERT_REQUIRED
    for role in ("prefill", "decode"):
        await stage.add(role, tls=server)
    flags = ("--tls-cert-path", cert, "--tls-key-path", key, "--ca-cert-paths", cert)
    await stage.start(*flags, "--client-cert-path", cert, "--client-key-path", key, layout="")
    trusting = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cert))
    async with aiohttp.ClientSession(connector=trusting) as stage.http:
        stage.url = stage.url.replace("http", "https")
        await stage.healthy(2)
        for stream in (False, True, True):
            assert (await stage.ask(stream=stream)).text == "ok"
    # Clients that never begin a handshake give way at the limit of open files.
    psutil.Process(stage.router.pid).rlimit(resource.RLIMIT_NOFILE, (128, 128))
    mute = [await asyncio.open_connection("127.0.0.1", stage.router.port) for _ in range(300)]
    trusting = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cert))
    async with aiohttp.ClientSession(connector=trusting) as http, asyncio.timeout(40):
        assert (await http.get(stage.url + "/health")).status == 200
    for _, writer in mute:
        writer.close()
    with pytest.raises(httpx.TransportError):
        await stage.router.get("/health")


async def test_everything_on_ipv6(stage):
    try:
        for role in ("prefill", "decode"):
            await stage.add(role, host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    await stage.start(layout="", host="::1")
    await stage.serves()
    assert stage.legs[0].body["bootstrap_host"].strip("[]") == "::1"
    assert stage.legs[0].headers["host"].startswith("[::1]:")


async def test_prompts_keep_to_the_data_parallel_rank_that_has_their_prefix(stage):
    prefill = await stage.add("prefill", dp_size=4)
    await stage.start(layout="D")
    for _ in range(2):
        for topic in range(12):
            await stage.ask(prompt=f"topic {topic} " * 300, user=str(topic))
    await until(lambda: len(prefill.legs) == 24)
    places = {(leg.body["user"], leg.body["bootstrap_room"] % 4) for leg in prefill.legs}
    assert len(places) == 12 and len({rank for _, rank in places}) > 1


async def test_a_router_is_not_taken_for_a_worker(stage):
    await stage.start()
    await stage.router.post("/workers", {"url": stage.url})

    async def refused():
        worker = (await stage.router.get(f"/workers/{stage.url}")).json()
        return worker["state"] == "misconfigured" and "a router" in worker["reason"]

    await until(refused)


async def test_the_root_leads_to_the_dashboard(stage):
    await stage.start(layout="")
    async with stage.http.get(stage.url) as reply:
        assert (reply.status, reply.url.path) == (200, "/dashboard")
