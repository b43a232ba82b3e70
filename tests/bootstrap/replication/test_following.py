"""A router's directory and standalone registries, over real sockets."""

import signal

import httpx
import pytest
from pydantic import SecretStr

from bootstrap.calls import CallError
from bootstrap.client import Heartbeats
from bootstrap.replication.replicas import Replicas
from testing.waiting import until
from tests.bootstrap.servers import HANG, RegistryServer, RouterSide, Scripted, sglang
from tests.bootstrap.virtual import beat, id_of, incident

FAST = ("--health-check-interval-secs", 0.1, "--worker-startup-check-interval", 0.1)


async def problems(router):
    return " ".join((await router.call("GET", "/status")).json()["problems"])


async def test_changes_by_hand_go_to_every_registry_also_one_that_is_down(start):
    first, second = await start(RegistryServer()), RegistryServer()
    router = await start(RouterSide("--registry", first.url, second.url))
    kept, removed = [await start(Scripted(sglang())) for _ in range(2)]
    for engine in (kept, removed):
        reply = await router.call("POST", "/workers", json={"url": engine.url, "api_key": "sesame"})
        assert (reply.status_code, reply.json()["registries_behind"]) == (202, [second.url])
    assert (await router.shows(kept.url, "ready")).api_key == SecretStr("sesame")
    assert (await router.call("DELETE", f"/workers/{id_of(removed.url)}")).status_code == 202
    assert router.find(removed.url) is None
    await router.call("POST", f"/workers/{id_of(kept.url)}/drain")
    await (await start(second)).shows(kept.url, "draining")
    assert [worker.url for worker in second.workers.values()] == [kept.url]
    reply = await router.call("DELETE", f"/workers/{id_of(removed.url)}")
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "worker_not_found")


@pytest.mark.parametrize(("method", "action"), [("POST", "/drain"), ("DELETE", "")])
async def test_a_change_that_a_registry_missed_spares_the_workers_next_start(start, method, action):
    first, second = await start(RegistryServer()), RegistryServer()
    router = await start(RouterSide("--registry", first.url, second.url))
    node, engine = await start(Scripted({})), await start(Scripted(sglang()))
    async with Heartbeats([first.url], None, lambda: beat(node.url), lambda: None):
        await router.shows(node.url, "ready")
        await router.call(method, f"/workers/{id_of(node.url)}{action}")
    async with Heartbeats([first.url], None, lambda: beat(node.url, "2"), lambda: None):
        await until(lambda: (shown := router.find(node.url)) and shown.boot_id == "2")
        await router.call("POST", "/workers", json={"url": engine.url})  # it is replayed last
        await start(second)
        second.registry.table.heartbeat(beat(node.url, "2"), second.registry.clock())
        await second.shows(engine.url, "ready")
    assert (kept := second.find(node.url)) and kept.state != "draining"


@pytest.mark.parametrize(
    ("method", "action"), [("POST", "/drain"), ("DELETE", ""), ("POST", "/role")]
)
async def test_a_change_that_the_network_delays_spares_the_workers_next_start(
    start, monkeypatch, method, action
):
    registry, node = await start(RegistryServer()), await start(Scripted({}))
    router, table = await start(RouterSide("--registry", registry.url)), registry.registry.table
    delayed = []

    async def lose(_, url, method, path, body):
        delayed.append((method, path, body))
        return CallError("silent", "no answer")

    async with Heartbeats([registry.url], None, lambda: beat(node.url), lambda: None):
        await router.shows(node.url, "ready")
        monkeypatch.setattr(Replicas, "call", lose)
        path = f"/workers/{id_of(node.url)}{action}"
        assert (await router.call(method, path, json={"role": "decode"})).status_code == 503
    table.heartbeat(beat(node.url, "2"), registry.registry.clock())

    [(_, path, body)] = [call for call in delayed if call[1].startswith(path) and call[0] == method]
    reply = await registry.call(method, path, content=body)

    assert (reply.status_code, reply.json()["error"]["code"]) == (409, "stale_boot")
    assert registry.find(node.url).state != "draining"


async def test_the_router_moves_to_the_next_registry_and_then_probes_by_itself(start):
    engine = await start(Scripted(sglang()))
    first, second = [await start(RegistryServer("--decode", engine.url)) for _ in range(2)]
    router = await start(RouterSide("--registry", first.url, second.url, *FAST))
    await router.shows(engine.url, "ready")
    router.history.clear()
    await first.stop()
    later = await start(Scripted(sglang()))
    await second.call("POST", "/workers", json={"url": later.url})
    await router.shows(later.url, "ready")
    await second.stop()

    async def knows_it():
        return "no registry answers" in await problems(router)

    await until(knows_it)
    assert all(worker.routable for worker in router.history if worker.url == engine.url)
    reply = await router.call("POST", "/workers", json={"url": later.url})
    assert (reply.status_code, first.url in reply.text) == (503, True)
    await engine.stop()
    await router.shows(engine.url, "dead")
    [told] = (await router.call("GET", "/incidents")).json()["incidents"]
    assert told["worker"] == engine.url
    await engine.start()
    await router.shows(engine.url, "ready")


async def test_a_registry_that_hangs_is_left_for_the_next(start, monkeypatch):
    monkeypatch.setattr("bootstrap.replication.replicas.TIMEOUT_S", 0.5)
    frozen, engine = await start(Scripted({"/watch": HANG})), await start(Scripted(sglang()))
    registry = await start(RegistryServer("--decode", engine.url))
    router = await start(RouterSide("--registry", frozen.url, registry.url))
    assert (await router.shows(engine.url, "ready")).model == "m"


async def test_a_registry_that_never_settles_is_left_for_the_next(start, monkeypatch):
    monkeypatch.setattr("bootstrap.replication.following.UNSETTLED_S", 0.2)
    stuck, engine = await start(RegistryServer()), await start(Scripted(sglang()))
    monkeypatch.setattr(stuck.registry, "_awaits_discovery", True)
    registry = await start(RegistryServer("--decode", engine.url))
    router = await start(RouterSide("--registry", stuck.url, registry.url))
    await router.shows(engine.url, "ready")
    await until(lambda: router.directory.settled)
    assert not stuck.registry.settled


async def test_a_wrong_token_is_named_and_the_routers_own_workers_still_serve(start):
    registry = await start(RegistryServer("--cluster-token", "theirs"))
    engine = await start(Scripted(sglang()))
    router = await start(RouterSide("--registry", registry.url, "--decode", engine.url))
    await router.shows(engine.url, "ready")
    await until(lambda: router.directory.settled)
    assert "--cluster-token" in await problems(router)


async def test_heartbeats_and_suspicions_are_passed_on(start):
    registries = [await start(RegistryServer()) for _ in range(2)]
    router = await start(RouterSide("--registry", *(registry.url for registry in registries)))
    node = await start(Scripted({}))
    node.routes["/server_info"] = lambda _: {"pdgate": beat(node.url).model_dump(mode="json")}
    async with Heartbeats([router.url], None, lambda: beat(node.url), lambda: None):
        await router.shows(node.url, "ready")
        router.directory.suspect(id_of(node.url))
        router.directory.suspect(id_of(node.url), cause := incident(0, url=node.url))
        for each in (*registries, router):
            assert (await each.shows(node.url, "dead")).incident == cause


async def test_a_relayed_heartbeat_gets_the_interval_and_waits_for_no_silent_registry(
    start, monkeypatch
):
    monkeypatch.setattr("bootstrap.state.table.RELAXED_FROM", 0)
    monkeypatch.setattr("bootstrap.replication.replicas.TIMEOUT_S", 600)
    registry, silent = await start(RegistryServer()), await start(Scripted({"/ranks": HANG}))
    router = await start(RouterSide("--registry", registry.url, silent.url))
    body = beat((await start(Scripted({}))).url).model_dump_json()
    reply = await router.call("PUT", "/ranks", content=body)
    assert reply.json() == {"drain": False, "interval": 1.0, "balancer": ""}


async def test_an_update_through_a_router_pins_nothing_that_was_detected(start):
    engine, flagged = [await start(Scripted(sglang("prefill"))) for _ in range(2)]
    registry = await start(RegistryServer())
    router = await start(RouterSide("--registry", registry.url, "--worker-urls", flagged.url))
    await router.call("POST", "/workers", json={"url": engine.url, "bootstrap_port": engine.port})
    await router.shows(engine.url, "ready")
    await router.shows(flagged.url, "misconfigured")
    changes = {"api_key": "new", "bootstrap_port": "none"}
    for each in engine, flagged:
        assert (await router.call("PUT", f"/workers/{each.url}", json=changes)).status_code == 202
    assert [
        each.spec.revealed() for each in registry.registry.table.listed_by("hand").values()
    ] == [
        {"url": engine.url, "api_key": "new"},
        {"url": flagged.url, "worker_type": "both", "api_key": "new"},
    ]


async def test_a_probe_that_times_out_while_the_registry_is_frozen_counts_for_nothing(
    services, start
):
    def freeze(_):
        registry.signal(signal.SIGSTOP)
        engine.routes = healthy
        return HANG

    engine = await start(Scripted(healthy := sglang()))
    strict = ("--health-failure-threshold", 1, "--health-check-timeout-secs", 3)
    registry = services.start("bootstrap", "--decode", engine.url, *FAST, *strict)
    await until(lambda: f"{engine.url} is ready" in registry.log)
    engine.routes = healthy | {"/health_generate": HANG, "/server_info": freeze}
    await until(lambda: engine.routes is healthy)
    with pytest.raises(httpx.TimeoutException):
        async with httpx.AsyncClient(trust_env=False, timeout=1.6) as http:
            await http.get(f"{registry.url}/health")
    registry.signal(signal.SIGCONT)
    await until(lambda: registry.metric("pdgate_registry_probes_total", verdict="void"))
    assert (await registry.get("/incidents")).json() == {"incidents": []}
