"""Probes of engines as fleets run them: old releases, adapters, embedders and shared URLs."""

import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bootstrap.probing import engines
from bootstrap.records import MAX_SERVED_NAMES
from testing.waiting import until
from tests.bootstrap.probing.test_probes import probe, trtllm, vllm
from tests.bootstrap.servers import RegistryServer, RouterSide, Scripted, sglang

FAST = ("--health-check-interval-secs", 0.1, "--worker-startup-check-interval", 0.1)


def calls(server, path):
    return sum(asked == path for asked, _ in server.requests)


def of_version(engine, version):
    if engine == "SGLang":
        return sglang("null", version=version) | {"/v1/loads": {}}
    return {"vLLM": vllm(), "TensorRT-LLM": trtllm()}[engine] | {"/version": {"version": version}}


@pytest.mark.parametrize(
    ("engine", "version", "needed"),
    [
        ("SGLang", "0.4.5.post3", "0.4.6"),
        ("SGLang", "0.4.6", None),
        ("SGLang", "0.4.10", None),
        ("SGLang", "0.0.0.dev1", None),
        ("vLLM", "0.8.5+cu124", "0.9.0"),
        ("vLLM", "0.10.1", None),
        ("vLLM", "0.1.dev8012+gabc", None),
        ("TensorRT-LLM", "0.21.0", "1.0.0"),
        ("TensorRT-LLM", "1.0.0rc4", None),
    ],
)
async def test_a_release_that_is_too_old_is_named(start, engine, version, needed):
    server = await start(Scripted(of_version(engine, version)))
    said = f"{engine} {version} is too old: pdgate supports {needed} and later" if needed else ""
    plain = await probe(server.url)
    assert (plain.verdict, plain.reason, plain.described.engine_version) == (
        "healthy",
        said,
        version,
    )
    server.requests.clear()
    if engine == "SGLang":
        server.routes["/server_info"]["disaggregation_mode"] = "decode"
    paired = await probe(server.url, worker_type="decode")
    assert (paired.verdict, paired.reason) == ("misconfigured" if needed else "healthy", said)
    assert calls(server, "/health_generate") == (0 if needed else 1)


@pytest.mark.parametrize("flags", [{}, {"health_check_endpoint": "/health_generate"}])
@pytest.mark.parametrize(
    ("version", "dp_size", "safe"),
    [
        ("0.4.6", 2, False),
        ("0.4.9.post6", 2, False),
        (None, 2, False),
        ("0.4.9", 1, True),
        ("0.4.10", 2, True),
    ],
)
async def test_no_probe_kills_an_older_data_parallel_sglang(start, flags, version, dp_size, safe):
    routes = sglang(version=version, dp_size=dp_size)
    routes["/get_server_info"] = routes.pop("/server_info")
    server = await start(Scripted(routes))
    first = await probe(server.url, flags=flags)
    second = await probe(server.url, first.described, flags=flags)
    assert (first.verdict, second.verdict) == ("healthy", "healthy")
    assert calls(server, "/health_generate") == (2 if safe else 0)


async def test_a_trtllm_with_no_chat_template_is_checked_by_a_completion(start):
    async def complete(request):
        return 200 if (await request.json())["max_tokens"] == 1 else 400

    server = await start(
        Scripted(trtllm() | {"/health_generate": 500, "/v1/completions": complete})
    )
    first = await probe(server.url)
    assert (first.verdict, (await probe(server.url, first.described)).verdict) == ("healthy",) * 2
    assert calls(server, "/health_generate") == 1
    server.routes["/v1/completions"] = 400
    assert (await probe(server.url, first.described)).reason == "POST /v1/completions: status 400"
    assert (await probe(server.url)).verdict == "failing"


@pytest.mark.parametrize(
    ("routes", "told", "generates"),
    [
        (sglang("null", is_embedding=True), {}, False),
        (sglang("null") | {"/model_info": {"is_generation": False}}, {}, False),
        (sglang("null") | {"/model_info": {"is_generation": True}}, {}, True),
        (vllm() | {"/v1/rerank": 405}, {}, False),
        (vllm() | {"/v1/embeddings": 405, "/v1/completions": 405}, {}, True),
        (vllm() | {"/v1/completions": 405}, {"generates": False}, False),
        (vllm(), {}, True),
    ],
)
async def test_an_embedder_is_marked_and_never_asked_to_generate(start, routes, told, generates):
    server = await start(Scripted(routes))
    result = await probe(server.url, **told)
    assert (result.verdict, result.described.generates) == ("healthy", generates)
    assert calls(server, "/health_generate") == generates


async def test_every_listed_name_reaches_the_router_as_adapters_come_and_go(start):
    names = ["base", "nick"]
    listing = lambda _: {"data": [{"id": name, "owned_by": "vllm"} for name in names]}  # noqa: E731
    engine = await start(Scripted(vllm() | {"/v1/models": listing}))
    registry = await start(RegistryServer("--worker-urls", engine.url, *FAST))
    router = await start(RouterSide("--registry", registry.url))
    assert (await router.shows(engine.url, "ready")).names == ("base", "nick")
    names[1] = "poet-lora"
    await until(lambda: router.find(engine.url).names == ("base", "poet-lora"))


def test_the_names_of_one_worker_are_bounded():
    cards = [{"id": name} for name in ("x" * 501, "", 5, "a", "a", *map(str, range(10_000)))]
    names = engines.served_names({"data": cards})
    assert (names[:2], len(names) <= MAX_SERVED_NAMES) == (("a", "0"), True)


def pods(*start_times):
    """The routes of vLLM pods behind one URL, which take turns to answer."""
    turns = itertools.cycle(start_times)

    def metrics(_):
        return f"process_start_time_seconds {next(turns)}\nvllm:num_requests_running 0\n"

    return vllm() | {"/metrics": metrics}


async def test_pods_behind_one_url_are_no_restart_but_a_restart_is(start, monkeypatch):
    async def after_more_probes(routes):
        engine.routes, before = routes, calls(engine, "/health_generate")
        await until(lambda: calls(engine, "/health_generate") > before + 4)
        return {worker.boot_id for worker in router.history if worker.boot_id}

    monkeypatch.setattr("bootstrap.state.probe_health.REFRESH_S", 0.2)
    old = round(time.time()) - 600
    engine = await start(Scripted(pods(old)))
    router = await start(RouterSide("--worker-urls", engine.url, *FAST))
    first = (await router.shows(engine.url, "ready")).boot_id
    assert await after_more_probes(pods(old + 60, old, old + 60)) == {first}
    # In a rolling update, the old pod still finishes its requests after it has left the URL.
    assert await after_more_probes(pods(old + 500)) == {first}
    # The clock of a second pod is ahead.
    assert await after_more_probes(pods(old + 9000, old + 9000, old)) == {first}
    assert len(await after_more_probes(pods(time.time()))) == 2


LINES = st.sampled_from(
    ["vllm:num_requests_running", "vllm:cache_config_info", "process_start_time_seconds"]
)
PIECES = st.sampled_from(
    ["{", "}", '"', "=", ",", " ", "\\", "\n", "#", "1", "NaN", "9" * 400, "block_size"]
)


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(LINES, st.lists(PIECES, max_size=12))
def test_a_broken_line_of_metrics_spoils_no_other(name, pieces):
    metrics = f"{name}{''.join(pieces)}\nvllm:num_requests_running 1\nvllm:num_requests_waiting 7\n"
    assert engines.vllm_vitals(metrics).load.waiting == 7
