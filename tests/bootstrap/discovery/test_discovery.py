"""Kubernetes discovery against a scripted API server. `tests/operations` has the real one."""

import json

import pytest

from bootstrap.discovery import kubernetes
from bootstrap.discovery.pods import BOOTSTRAP_PORT, Pod, listings_of
from pdcore.errors import FatalError
from testing.waiting import until
from tests.bootstrap.pods import member, pod
from tests.bootstrap.servers import HANG, RegistryServer, Scripted, sglang

SELECTORS = {"prefill": ["role=prefill"], "decode": ["role=decode"], None: []}


def listed(*pods):
    return {each.spec.url: each for each in listings_of(map(Pod.read, pods), SELECTORS, 80)}


def deleting(pod):
    pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    return pod


def test_only_matching_pods_that_still_own_an_address_are_listed():
    listings = listed(
        pod("p", "fd00::1", "prefill", annotations={BOOTSTRAP_PORT: " 9001"}),
        pod("typo", "192.0.2.2", "prefill", annotations={BOOTSTRAP_PORT: "high"}),
        pod("other", "192.0.2.3", "web"),
        pod("unscheduled", phase="Pending"),
        pod("evicted", "192.0.2.4", phase="Failed"),
    )
    assert {url: each.spec.bootstrap_port for url, each in listings.items()} == {
        "http://[fd00::1]:80": 9001,
        "http://192.0.2.2:80": None,
    }


def test_a_pod_that_is_not_ready_or_is_leaving_is_held_back():
    listings = listed(pod("a", "192.0.2.1", ready=False), deleting(pod("b", "192.0.2.2")))
    assert [(each.hold, each.reason) for each in listings.values()] == [
        ("draining", "pod b is being deleted"),
        ("starting", "pod a is not Ready"),
    ]


def test_a_new_pod_wins_the_address_of_one_that_is_leaving():
    [listing] = listed(pod("a", "192.0.2.1", "prefill"), deleting(pod("z", "192.0.2.1"))).values()
    assert (listing.spec.worker_type, listing.hold) == ("prefill", None)


def test_a_leader_worker_set_is_grouped_and_a_leader_waits_for_its_whole_group():
    listings = listed(
        member("d", 0, 0, "192.0.2.1"),
        member("d", 0, 1, "192.0.2.2", role=None),
        member("d", 1, 0, "192.0.2.3", size=3),
        member("d", 1, 2, None, size=3, phase="Pending"),
        member("d", 2, 1, "192.0.2.5"),
    )
    whole, follower, short = listings.values()
    assert (whole.hold, follower.spec.leader, follower.spec.node_rank) == (None, whole.spec.url, 1)
    assert short.reason == "waiting for node 1 (it has no pod), node 2 (pod d-1-2 is Pending)"
    assert short.missing_nodes == (1, 2)


async def test_a_missed_event_heals_and_a_failing_api_server_takes_nothing_away(
    start, tmp_path, monkeypatch
):
    def answer(request):
        if "watch" in request.query:
            return HANG
        page = int(request.query.get("continue", 0))
        more = {"continue": str(page + 1)} if page + 1 < len(pods) else {}
        return {"metadata": more, "items": pods[page : page + 1]}

    monkeypatch.setattr(kubernetes, "RETRY_S", 0.05)
    engine, path = await start(Scripted(sglang())), "/api/v1/namespaces/llm/pods"
    pods, api = [pod("unscheduled"), pod("d", "127.0.0.1")], await start(Scripted({path: 500}))
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": api.url}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    flags = f"""--service-discovery --service-discovery-namespace llm --decode-selector role=decode
        --service-discovery-port {engine.port} --service-discovery-resync-secs 0.1""".split()
    server = await start(RegistryServer(*flags, "--kubeconfig", tmp_path / "config"))
    await until(lambda: len(api.requests) > 8)
    assert not server.registry.settled
    api.routes[path] = answer
    await server.shows(engine.url, "ready")
    api.routes[path] = 403
    assert "answers 403" in (await until(server.registry.problems))[0]
    assert server.find(engine.url).state == "ready"
    pods[1], api.routes[path] = pod("d"), answer
    await server.shows(engine.url, None)
    assert server.registry.problems() == []


async def test_an_exec_plugins_token_is_loaded_again_when_it_expires(start, tmp_path):
    def answer(request):
        if request.headers.get("Authorization") != f"Bearer {valid}":
            return 401
        return HANG if "watch" in request.query else {"metadata": {}, "items": pods}

    def issue(token, server):
        version, issued = "client.authentication.k8s.io/v1", tmp_path / "credential"
        told = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        issued.write_text(json.dumps(told))
        plugin = {"apiVersion": version, "command": "cat", "args": [str(issued)]}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "me"}}],
            "clusters": [{"name": "test", "cluster": {"server": server.url}}],
            "users": [{"name": "me", "user": {"exec": plugin}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return token

    engine, api = await start(Scripted(sglang())), await start(Scripted({"/api/v1/pods": answer}))
    pods, valid = [], issue("first", api)
    flags = f"""--service-discovery --decode-selector role=decode
        --service-discovery-port {engine.port} --service-discovery-resync-secs 0.1""".split()
    server = await start(RegistryServer(*flags, "--kubeconfig", tmp_path / "config"))
    await until(lambda: server.registry.settled)
    pods, valid = [pod("d", "127.0.0.1")], issue("second", api)
    await server.shows(engine.url, "ready")
    assert server.registry.problems() == []
    elsewhere = await start(Scripted({}))
    valid = issue("third", elsewhere)
    assert "names another cluster" in (await until(server.registry.problems))[0]
    assert (elsewhere.requests, server.find(engine.url).state) == ([], "ready")


async def test_a_broken_kubeconfig_stops_the_start_and_is_not_quoted(start, tmp_path):
    (tmp_path / "config").write_text("users: [{token: hunter2")
    flags = ("--service-discovery", "--selector", "a=b", "--kubeconfig", tmp_path / "config")
    with pytest.raises(FatalError, match="no usable kubeconfig") as raised:
        await start(RegistryServer(*flags))
    assert "hunter2" not in str(raised.value)
