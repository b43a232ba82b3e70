"""An operator's own path: each service started by hand, in any order."""

from types import SimpleNamespace

from pdcore.addresses import Endpoint
from testing.cluster import complete
from testing.models import reference, tiny_model

PROMPT = "Each service is started by hand."


async def test_posted_workers_serve_and_show_in_the_metrics(cluster):
    router = await cluster.add_router().answers("/health")
    assert (await router.get("/readiness")).status_code == 503
    prefill = cluster.add_worker("prefill", register=False)
    decode = cluster.add_worker("decode", register=False)
    for listing in (
        {"url": prefill.url, "worker_type": "prefill", "bootstrap_port": prefill.bootstrap_port},
        {"url": decode.url, "worker_type": "decode"},
    ):
        assert (await router.post("/workers", listing)).status_code == 202
    await cluster.ready()
    await router.answers("/readiness")

    model = reference(cluster.model)
    for _ in range(3):
        answer = await cluster.complete(PROMPT, 8)
        assert answer.tokens == model.greedy(PROMPT, 8, ignore_eos=True)
        legs = answer.headers["x-pdgate-prefill"], answer.headers["x-pdgate-decode"]
        assert legs == (prefill.url, decode.url)
    assert await router.metric("pdgate_router_requests_total", status="200") == 3
    assert await router.metric("pdgate_router_time_to_first_token_seconds_count") == 3
    assert await decode.metric("pdgate_kv_handoffs_total") == 3


async def test_a_bootstrap_port_posted_as_a_worker_is_named_as_the_mistake(cluster):
    router = await cluster.add_router().answers("/health")
    prefill = cluster.add_worker("prefill", register=False)
    mistake = Endpoint("127.0.0.1", prefill.bootstrap_port)
    assert (await router.post("/workers", {"url": mistake.url})).status_code == 202

    posted = SimpleNamespace(id=mistake.worker_id, url=mistake.url)
    assert "bootstrap port" in (await cluster.listed(posted, "misconfigured"))["reason"]


async def test_workers_then_a_router_then_their_registry(cluster):
    registry = cluster.make("bootstrap")
    cluster.registries.append(registry)
    workers = cluster.add_worker("decode"), cluster.add_worker("prefill")
    for worker in workers:
        await worker.ready()
    router = await cluster.add_router().answers("/liveness")
    registry.start()
    await cluster.ready()
    await router.answers("/readiness")
    answer = await cluster.complete(PROMPT, 8)
    assert answer.tokens == reference(cluster.model).greedy(PROMPT, 8, ignore_eos=True)


async def test_models_side_by_side_pair_only_with_their_own(cluster):
    router = cluster.add_router()
    folders = {"org/first": tiny_model(), "second": tiny_model(seed=1)}
    pairs = {
        name: [
            cluster.add_worker(role, "--model-path", folder, "--served-model-name", name)
            for role in ("prefill", "decode")
        ]
        for name, folder in folders.items()
    }
    await cluster.ready()
    assert {card["id"] for card in (await router.get("/v1/models")).json()["data"]} == set(folders)

    expected = {
        name: reference(f).greedy(PROMPT, 8, ignore_eos=True) for name, f in folders.items()
    }
    assert expected["org/first"] != expected["second"]
    for name in [*folders] * 4:
        answer = await complete(router.url, PROMPT, 8, model=name)
        assert answer.tokens == expected[name]
        legs = [answer.headers[f"x-pdgate-{role}"] for role in ("prefill", "decode")]
        assert legs == [worker.url for worker in pairs[name]]
    unnamed = await complete(router.url, PROMPT, 8, model=None)
    assert (unnamed.status, unnamed.error["param"]) == (400, "model")
