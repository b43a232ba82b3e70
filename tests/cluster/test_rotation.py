"""The cluster token is rotated under traffic, by the steps of docs/guides.md."""

from testing.traffic import Traffic
from testing.waiting import until

STEPS = ("old\nnew\n", "new\nold\n", "new\n")
OLD, NEW, READER = ({"Authorization": f"Bearer {token}"} for token in ("old", "new", "reader"))


def _look_often():
    from pdcore.config import reloading

    reloading.POLL_S = reloading.SETTLE_S = 0.02


def _token_file(path, text):
    (draft := path.with_suffix(".draft")).write_text(text)
    draft.replace(path)
    return "--cluster-token-file", path


async def _give(service, path, text):
    def applied():
        return service.log.count("changed: cluster_token")

    before = applied()
    _token_file(path, text)
    await until(lambda: applied() > before, f"{service.url} to reload")


async def _replace_prefill(cluster, old, folder):
    """The new one sends no heartbeats, and its leader has the new token only as its second.

    So a join, a probe, a link and a leg are each made anew, and need both halves of the rotation.
    """
    flags = _token_file(folder / "leader", "unused\nnew\n")
    late = cluster.add_worker("prefill", *flags, tp=2, nnodes=2, register=False, start=False)
    late.nodes[1].arguments[-2:] = ["--cluster-token", "new"]
    await late.start().ready()
    await cluster.router.post("/workers", {"url": late.url}, headers=NEW)
    await cluster.listed(late, "ready", headers=READER)
    reply = await cluster.router.post(f"/workers/{old.id}/drain", headers=NEW)
    assert reply.status_code == 202
    assert await old.leader.exited() == 0
    return late


async def test_the_cluster_token_is_rotated_with_no_failed_request(cluster, tmp_path):
    paths = [tmp_path / name for name in ("registry", "router", "prefill", "decode")]
    flags = [_token_file(path, "old\n") for path in paths]
    registry = cluster.add_registry(*flags[0], "--read-only-token", "reader", prepare=_look_often)
    router = cluster.add_router(*flags[1], "--read-only-token", "reader", prepare=_look_often)
    prefill = cluster.add_worker("prefill", *flags[2], prepare=_look_often)
    decode = cluster.add_worker("decode", *flags[3], prepare=_look_often)
    services = [registry, router, prefill.leader, decode.leader]
    for worker in (prefill, decode):
        await cluster.listed(worker, "ready", headers=READER)

    async with Traffic(cluster, clients=2, max_tokens=4).running() as traffic:
        for text in STEPS:
            for service, path in zip(services, paths, strict=True):
                await _give(service, path, text)
                await traffic.goes_on(3)
        for service in services:
            route = "/workers" if service in (registry, router) else "/server_info"
            assert (await service.get(route, headers=OLD)).status_code == 401
            assert (await service.get(route, headers=NEW)).status_code == 200
            assert await service.metric("pdgate_config_reloads_total", result="applied") == 3
        assert await router.metric("pdgate_router_retries_total") == 0
        late = await _replace_prefill(cluster, prefill, tmp_path)
        await traffic.goes_on()

    assert await late.metric("pdgate_kv_handoff_tokens_total") > 0
    assert (await registry.get("/incidents", headers=READER)).json()["incidents"] == []
    assert await registry.metric("pdgate_registry_heartbeats_refused_total") == 0
