"""`/status`, `/workers` and the metrics tell the same truth."""

import pytest

from bootstrap.state.serving import Exclusions
from testing.waiting import until
from tests.bootstrap.api.test_routes import live_node, nowhere, put
from tests.bootstrap.servers import RegistryServer, RouterSide, Scripted, sglang
from tests.bootstrap.virtual import beat, id_of, incident


async def serves(server):
    status = (await server.call("GET", "/status")).json()
    metrics = (await server.call("GET", "/metrics")).text
    assert f'model_serving{{model="m"}} {float(status["serving"])}' in metrics
    return status["serving"]


async def test_what_a_router_cannot_reach_counts(start):
    engine = await start(Scripted(sglang("null")))
    router = await start(RouterSide("--worker-urls", engine.url))
    await router.shows(engine.url, "ready")
    assert await serves(router)
    router.excluded = Exclusions({id_of(engine.url)})
    assert not await serves(router)
    assert "router cannot reach it" in (await router.call("GET", f"/workers/{engine.url}")).text


async def test_a_crashed_model_outlasts_its_workers_at_a_router_that_follows(start):
    registry, url = await start(RegistryServer("--forget-dead-secs", 0.1)), nowhere()
    router = await start(RouterSide("--registry", registry.url))
    await put(registry, beat(url, role="both", state="failed", incident=incident(0, url=url)))
    await until(lambda: router.directory.lost and not router.workers)
    assert [await serves(each) for each in (registry, router)] == [False, False]
    assert (await router.call("DELETE", f"/workers/{url}")).status_code == 202
    await until(lambda: not router.directory.lost)
    assert (await router.call("GET", "/status")).json()["models"] == []


async def test_a_clean_stop_is_stopped_to_people_and_dead_on_the_wire(start):
    registry = await start(RegistryServer())
    node = await live_node(start, registry)
    await put(registry, beat(node.url, state="stopped"))
    [watched] = (await registry.call("GET", "/watch")).json()["workers"]
    [listed] = (await registry.call("GET", "/workers")).json()["workers"]
    assert (watched["state"], listed["shown_state"]) == ("dead", "stopped")
    metrics = (await registry.call("GET", "/metrics")).text
    assert 'workers{role="prefill",state="stopped"} 1.0' in metrics
    assert 'workers{role="prefill",state="dead"} 0.0' in metrics


@pytest.mark.parametrize("path", ["/workers", "/status"])
async def test_a_worker_that_fits_no_peer_says_so(start, path):
    registry = await start(RegistryServer())
    await live_node(start, registry, kv_format="old")
    new = await live_node(start, registry, role="decode", kv_format="new")
    reasons = {w["url"]: w["reason"] for w in (await registry.call("GET", path)).json()["workers"]}
    assert reasons[new.url].startswith("no prefill can exchange KV with it")
    assert f'unpaired{{worker="{new.url}"}} 1.0' in (await registry.call("GET", "/metrics")).text
