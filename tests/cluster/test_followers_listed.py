"""A prefill and a decode of two nodes each, with all four URLs given to the router."""

import asyncio
import socket

import pytest

from testing.cluster import Cluster, prompts
from testing.models import reference
from testing.namespaces import network


def list_all_four(cluster, prefill, decode, **options):
    flags = [w for node in prefill.nodes for w in ("--prefill", node.url)]
    flags += [w for node in decode.nodes for w in ("--decode", node.url)]
    cluster.add_router(*flags, **options)


async def check_that_followers_count(cluster, prefill, decode, lose):
    await cluster.ready()
    batch = prompts(16)

    answers = await asyncio.gather(*map(cluster.complete, batch))

    tokens = reference(cluster.model).greedy_batch(batch, 8, ignore_eos=True)
    assert [answer.tokens for answer in answers] == tokens
    pairs = {(a.headers["x-pdgate-prefill"], a.headers["x-pdgate-decode"]) for a in answers}
    assert pairs == {(prefill.url, decode.url)}
    assert await decode.metric("pdgate_kv_handoffs_total") == len(batch)
    assert await cluster.router.metric("pdgate_router_retries_total") == 0
    for worker in (prefill, decode):
        entry = await cluster.listed(worker, "ready")
        assert [(r["node_rank"], r["state"]) for r in entry["ranks"]] == [
            (0, "ready"),
            (1, "ready"),
        ]

    lose(prefill.nodes[1])

    entry = await cluster.listed(prefill, "dead")
    assert "rank 1 on node 1" in entry["reason"]
    assert (await cluster.complete(batch[0])).tokens == tokens[0]  # the decode prefills for itself


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"], ids=["ipv4", "ipv6"])
async def test_no_follower_gets_traffic_and_its_death_takes_its_worker_out(tmp_path, host):
    try:
        socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        pytest.skip(f"this machine cannot listen on {host}: {error}")
    with Cluster(tmp_path, host=host) as cluster:
        workers = [cluster.add_worker(role, tp=2, nnodes=2) for role in ("prefill", "decode")]
        list_all_four(cluster, *workers)

        await check_that_followers_count(cluster, *workers, lose=lambda node: node.kill())


async def test_the_same_holds_with_each_node_in_its_own_network_namespace(tmp_path):
    with network() as net, Cluster(tmp_path) as cluster:
        workers = []
        for role in ("prefill", "decode"):
            hosts, prepares = zip(net.add_host(), net.add_host(), strict=True)
            # As in a pod: it listens on every interface, and must find its own address.
            options = {"tp": 2, "nnodes": 2, "hosts": hosts, "prepares": prepares}
            workers.append(cluster.add_worker(role, "--host", "0.0.0.0", **options))
        host, prepare = net.add_host()
        list_all_four(cluster, *workers, host=host, prepare=prepare)

        await check_that_followers_count(cluster, *workers, lose=lambda n: net.unplug(n.host))
