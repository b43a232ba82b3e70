"""Workers of several nodes: joining, what a follower answers, and the loss of a whole node."""

import signal

import psutil
import pytest

from testing.cluster import complete, is_running
from testing.models import tiny_model
from testing.waiting import until
from tests.cluster.checks import expected, fresh_prompt

WHOLE_LAYOUT = {
    "current": "prefill_dp_rank=-1&prefill_cp_rank=-1&target_tp_rank=-1&target_pp_rank=-1",
    "older": "engine_rank=-1&target_dp_group=-1&target_pp_rank=-1",
}


async def route(worker, query=WHOLE_LAYOUT["current"]):
    return await worker.leader.get(f"/route?{query}", port=worker.bootstrap_port)


async def test_a_worker_says_which_rank_it_waits_for_and_services_start_in_any_order(cluster):
    registry = cluster.make("bootstrap")
    cluster.registries.append(registry)
    worker = cluster.add_worker("prefill", tp=2, nnodes=2, start=False)
    leader, follower = worker.nodes
    leader.start()
    await until(lambda: "cannot be reached" in leader.log, "a heartbeat to find no registry")
    registry.start()

    async def names_the_rank():
        return "rank 1 on node 1 (missing)" in (await cluster.listed(worker, "starting"))["reason"]

    await until(names_the_rank)
    for reply in (
        await route(worker),
        await leader.get("/health"),
        await registry.get("/route", params={"worker": worker.id}),
        await leader.post("/v1/completions", {"prompt": "Hi"}),
    ):
        assert reply.status_code == 503
        assert "rank 1 on node 1 (missing)" in reply.json()["error"]["message"]

    follower.start()

    entry = await cluster.listed(worker, "ready")
    assert [(r["rank"], r["node_rank"], r["state"]) for r in entry["ranks"]] == [
        (0, 0, "ready"),
        (1, 1, "ready"),
    ]
    for query in WHOLE_LAYOUT.values():
        assert (await route(worker, query)).json()["attn_tp_size"] == 2


async def test_a_follower_may_start_first_and_serves_no_requests_itself(cluster):
    worker = cluster.add_worker("null", pp=2, nnodes=2, start=False)
    leader, follower = worker.nodes
    follower.start()
    await until(lambda: "cannot join the leader" in follower.log)
    assert (await follower.get("/health")).status_code == 503

    leader.start()

    await worker.ready()
    prompt = fresh_prompt()
    assert (await complete(leader.url, prompt)).tokens == expected(prompt, 8)
    refusal = await complete(follower.url, prompt)
    assert refusal.status == 421 and leader.url in refusal.error["message"]
    info = (await follower.get("/server_info")).json()
    assert (info["node_rank"], info["leader"]) == (1, leader.url)
    assert await follower.metric("pdgate_node_rank_ready", rank="1") == 1
    assert f"node 1 of worker {leader.url}, and serves no requests itself" in follower.log


def claim_another_version():
    from workers.node import model

    model.VERSION = "9.9"


async def test_nodes_that_disagree_are_refused_and_told_how(cluster):
    worker = cluster.add_worker("null", tp=2, nnodes=2, start=False)
    leader, follower = worker.nodes
    leader.start()
    flags = follower.arguments[5:]
    strangers = {
        "--tp-size is 2 on the leader and 4 on node 1": ("--tp-size", 4),
        "--dtype is float32 on the leader and bfloat16 on node 1": ("--dtype", "bfloat16"),
        "the model's fingerprint is": ("--model-path", tiny_model(seed=1)),
    }
    nodes = {how: cluster.start("worker", *flags, *own) for how, own in strangers.items()}
    nodes["and 9.9 on node 1"] = cluster.start("worker", *flags, prepare=claim_another_version)

    for how, node in nodes.items():
        assert await node.exited() == 1
        assert how in node.log.splitlines()[-1] and how in leader.log

    follower.start()
    await worker.ready()


async def test_a_follower_that_fails_before_the_start_may_come_again(cluster):
    cluster.add_registry()
    worker = cluster.add_worker("null", pp=3, nnodes=3, start=False)
    leader, first, second = worker.nodes
    leader.start(), first.start()
    await until(lambda: "node 1 has joined" in leader.log)

    [rank] = psutil.Process(first.pid).children()
    rank.kill()

    assert await first.exited() == 1
    await until(lambda: "waiting for it again" in leader.log)
    first.start(), second.start()
    await cluster.listed(worker, "ready")


async def test_a_node_that_never_comes_ends_the_wait_by_name(cluster):
    worker = cluster.add_worker("null", pp=3, nnodes=3, start=False)
    leader, follower, _ = worker.nodes
    follower.start()
    await until(lambda: "cannot join the leader" in follower.log)
    leader.arguments += ["--dist-timeout", "3"]

    leader.start()

    for node in (leader, follower):
        assert await node.exited() == 1
        last_line = node.log.splitlines()[-1]
        assert "rank 2 on node 2 (missing)" in last_line and "--dist-timeout" in last_line


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("lost", [0, 1], ids=["leader", "follower"])
async def test_the_loss_of_a_node_process_ends_the_rest_and_blames_that_node(cluster, lost, number):
    registry = cluster.add_registry()
    worker = cluster.add_worker("null", tp=2, nnodes=2)
    await cluster.ready()
    await cluster.listed(worker, "ready")
    victim, other, pids = worker.nodes[lost], worker.nodes[1 - lost], await worker.rank_pids()

    victim.signal(number)

    assert await other.exited() == 1
    assert f"on node {lost} failed" in other.log.splitlines()[-1]
    entry = await cluster.listed(worker, "dead")
    assert [rank["state"] == "failed" for rank in entry["ranks"]] == [lost == 0, lost == 1]
    if number == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
        assert await victim.exited() == 1
        assert f"on node {lost} failed" in victim.log.splitlines()[-1]
    await until(lambda: not any(map(is_running, pids)), "the ranks to end")
    incidents = (await registry.get("/incidents")).json()["incidents"]
    assert [incident["cause"]["node_rank"] for incident in incidents] == [lost]
