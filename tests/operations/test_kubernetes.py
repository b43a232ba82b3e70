"""Discovery against a real API server. Pods are given loopback addresses, where engines listen."""

import asyncio

import pytest
import yaml

from testing.waiting import free_port, until
from tests.bootstrap.pods import member, pod
from tests.bootstrap.servers import RegistryServer, Scripted, sglang
from tests.engines.fleet import MODEL, Engine, Fleet
from tests.operations.kubernetes import ADMIN_TOKEN, Wire
from tests.operations.programs import CHART

pytestmark = pytest.mark.programs


def discovery(namespace, port, kubeconfig, resync):
    return f"""--service-discovery --service-discovery-namespace {namespace}
        --service-discovery-port {port} --service-discovery-resync-secs {resync}
        --prefill-selector role=prefill --decode-selector role=decode
        --kubeconfig {kubeconfig}""".split()


async def engines_at(start, port, count):
    return [await start(Scripted(sglang(), f"127.0.0.{2 + n}", port)) for n in range(count)]


async def test_pods_come_and_go_as_the_watch_tells(api, start):
    api.add_namespace("watched")
    [engine] = await engines_at(start, port := free_port(), 1)
    registry = await start(RegistryServer(*discovery("watched", port, api.admin_config, 3600)))
    await until(lambda: registry.registry.settled)
    scheduled = pod("d", engine.host, ready=False)
    scheduled["spec"]["nodeName"] = "somewhere"  # else a deletion would not wait for a kubelet
    api.add_pod("watched", scheduled)
    assert (await registry.shows(engine.url, "starting")).reason == "pod d is not Ready"
    api.set_status("watched", pod("d", engine.host))
    await registry.shows(engine.url, "ready")
    api.delete_pod("watched", "d", grace=3600)
    await registry.shows(engine.url, "draining")
    api.delete_pod("watched", "d")
    await registry.shows(engine.url, None)


async def test_pods_that_vanish_during_a_broken_watch_are_dropped(api, start, monkeypatch):
    """Their engines go on answering, so no probe could find this out."""
    monkeypatch.setattr("bootstrap.discovery.kubernetes.LIST_TIMEOUT_S", 3)
    api.add_namespace("gaps")
    stays, deleted, evicted, new = await engines_at(start, port := free_port(), 4)
    for name, engine in ("stays", stays), ("deleted", deleted), ("evicted", evicted):
        api.add_pod("gaps", pod(name, engine.host))
    async with Wire(api.port) as wire:
        config = api.kubeconfig("wired", ADMIN_TOKEN, wire.port)
        registry = await start(RegistryServer(*discovery("gaps", port, config, 1)))
        for engine in stays, deleted, evicted:
            await registry.shows(engine.url, "ready")
        wire.refusing = True
        wire.go_silent()
        api.delete_pod("gaps", "deleted")
        api.set_status("gaps", {"metadata": {"name": "evicted"}, "status": {"phase": "Failed"}})
        api.add_pod("gaps", pod("new", new.host))
        await until(registry.registry.problems)
        assert [worker.state for worker in registry.workers.values()] == ["ready"] * 3
        wire.refusing = False
        await registry.shows(new.url, "ready")
        assert {worker.url for worker in registry.workers.values()} == {stays.url, new.url}
        await registry.stop()


class PodEngine(Engine):
    def __init__(self, fleet, role, host, port, *flags):
        super().__init__(fleet, role, *flags)
        self.host, self.port, self.url = host, port, f"http://{host}:{port}"
        self._prepare.args[1].extend(["--host", host, "--port", str(port)])
        fleet.engines.append(self.start())


async def test_only_the_leaders_of_leader_worker_sets_get_traffic(api, services, tmp_path):
    """Two prefills and a decode of two nodes each, with selectors that match all six pods."""
    api.add_namespace("sets")
    port, groups = free_port(), []
    with Fleet(tmp_path, "sglang") as fleet:
        for group, role in enumerate(["prefill", "prefill", "decode"]):
            shape = ["--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
            groups.append([])
            for index in range(2):
                host = f"127.0.0.{2 + 2 * group + index}"
                groups[-1].append(PodEngine(fleet, role, host, port, *shape, "--node-rank", index))
                api.add_pod("sets", member(role, group, index, host, role=role))
        flags = discovery("sets", port, api.admin_config, 30)
        router = await services.start("router", "--policy", "round_robin", *flags).answers()

        async def listed(states):
            workers = {
                each["url"]: each for each in (await router.get("/workers")).json()["workers"]
            }
            nodes = [workers.get(node.url, {}) for group in groups for node in group]
            return [node.get("state") for node in nodes] == states and nodes

        async def prefills_used():
            body = {"model": MODEL, "prompt": "Hello", "max_tokens": 4, "temperature": 0}
            replies = await asyncio.gather(
                *(router.post("/v1/completions", body) for _ in range(8))
            )
            for reply in replies:
                assert reply.json()["choices"][0]["text"] == fleet.reference.text("Hello", 4)
                assert reply.headers["x-pdgate-decode"] == groups[2][0].url
            return {reply.headers["x-pdgate-prefill"] for reply in replies}

        nodes = await until(lambda: listed(["ready", "follower"] * 3))
        for leader, follower in zip(nodes[::2], nodes[1::2], strict=True):
            assert [node["url"] for node in leader["nodes"]] == [leader["url"], follower["url"]]
        assert await prefills_used() == {groups[0][0].url, groups[1][0].url}
        assert await router.metric("pdgate_router_attempt_failures_total") == 0

        groups[0][1].kill()
        await until(lambda: listed(["dead", "dead", "ready", "follower", "ready", "follower"]))
        assert await prefills_used() == {groups[1][0].url}

        api.delete_pod("sets", "prefill-1-1")
        nodes = await until(lambda: listed(["dead", "dead", "starting", None, "ready", "follower"]))
        assert nodes[2]["reason"] == "waiting for node 1 (it has no pod)"


async def test_the_charts_account_can_find_pods_and_do_no_more(api, start):
    for name in "front", "sglang":
        api.add_namespace(name)
    values = ("-f", CHART / "examples" / "sglang.yaml")
    api.run("helm", "install", "llm", CHART, "-n", "front", *values)
    token = api.run("kubectl", "create", "token", "llm-pdgate-registry", "-n", "front").strip()
    config = api.kubeconfig("account", token)
    registry = yaml.safe_load(api.run("kubectl", "get", "sts", "-n", "front", "-o", "yaml"))
    [container] = registry["items"][0]["spec"]["template"]["spec"]["containers"]
    [engine] = await engines_at(start, port := free_port(), 1)
    ours = ("--kubeconfig", config, "--service-discovery-port", port)
    # With listings so rare, only a permitted watch can bring the news.
    ours += ("--service-discovery-resync-secs", 3600)
    server = await start(RegistryServer(*container["args"][1:], *ours))
    await until(lambda: server.registry.settled)
    api.add_pod("sglang", pod("d", engine.host, app="sglang"))
    await server.shows(engine.url, "ready")
    may = ("kubectl", "--kubeconfig", config, "auth", "can-i")
    api.run(*may, "watch", "pods", "-n", "sglang")
    for denied in ("list pods -n front", "delete pods -n sglang", "list secrets -n sglang"):
        api.run(*may, *denied.split(), check=False)
