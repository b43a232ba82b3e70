"""When a peer or a link goes, the other side lives on, frees what it held, and links again."""

import asyncio
import contextlib
import signal
from functools import partial

import psutil
import pytest

from testing.cluster import complete, hand_off
from testing.waiting import until
from tests.cluster.checks import ENDLESS, expected, fresh_prompt, in_mid_stream, reaches, serves


async def link_of(decode, state):
    async def check():
        return next((x for x in (await decode.account())["links"] if x["state"] == state), None)

    return await until(check, f"a link to be {state}")


async def test_each_side_restarts_on_its_port_five_times(cluster):
    pair = [cluster.add_worker(role, tp=2) for role in ("prefill", "decode")]
    await cluster.ready()

    for victim, survivor in [pair] * 5 + [pair[::-1]] * 5:
        pids = await survivor.rank_pids()
        await victim.restart().ready()
        await serves(*pair)
        assert await survivor.rank_pids() == pids


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_frozen_peer_costs_its_own_link_and_no_other(cluster, role):
    other = "decode" if role == "prefill" else "prefill"
    survivor = cluster.add_worker(other)
    frozen, spare = cluster.add_worker(role), cluster.add_worker(role)
    await cluster.ready()

    def ends(peer):
        return (peer, survivor) if role == "prefill" else (survivor, peer)

    for peer in (frozen, spare):
        await serves(*ends(peer))
    pid = await frozen.arm(0, "hold", at="transfer")
    prefill, decode = ends(frozen)
    prompt, room = fresh_prompt(), prefill.room()
    legs = {w: asyncio.create_task(complete(w.url, prompt, **room)) for w in (prefill, decode)}
    await frozen.hit(pid)

    frozen.leader.signal(signal.SIGSTOP)

    await serves(*ends(spare))
    error = (await legs[survivor]).error
    assert error["code"] == "link_broken" and f"the {role} was silent" in error["message"]
    assert frozen.url in error["message"]
    frozen.disarm(pid)
    frozen.leader.signal(signal.SIGCONT)
    assert (await legs[frozen]).error["code"] == "link_broken"
    await link_of(decode, "up")
    await serves(prefill, decode)


async def test_a_dead_prefill_is_let_go_though_nothing_replaces_it(cluster):
    prefill, decode = cluster.add_worker("prefill", tp=2), cluster.add_worker("decode")
    await cluster.ready()
    rank = psutil.Process((await decode.rank_pids())[0])
    threads = rank.num_threads()
    await serves(prefill, decode)
    assert rank.num_threads() > threads
    await decode.arm(0, "slow:0.002")
    prompt = fresh_prompt()
    running, answer = await in_mid_stream(partial(hand_off, prefill, decode, prompt, 60))

    prefill.kill()

    await reaches(decode, "pdgate_kv_links", 0, state="up")
    await until(lambda: rank.num_threads() == threads, "the link's threads to end")
    assert not rank.net_connections("tcp")
    await running
    assert answer.tokens == expected(prompt, 60)


@pytest.mark.parametrize("side", ["prefill", "decode"])
async def test_a_transfer_that_fails_on_one_rank_names_it_to_both_legs(cluster, side):
    pair = {role: cluster.add_worker(role, tp=2) for role in ("prefill", "decode")}
    await cluster.ready()
    pid = await pair[side].arm(1, "fail-link", at="transfer")

    legs = await hand_off(*pair.values(), fresh_prompt())

    for leg, worker in zip(legs, pair.values(), strict=True):
        assert (leg.status, leg.error["owner"], leg.tokens) == (503, "link", [])
        assert f"{side} rank 1: the planted link fault" in leg.error["message"]
        assert f"{side} rank 1: the planted link fault" in worker.leader.log
    pair[side].disarm(pid)
    await link_of(pair["decode"], "up")  # tried again on a timer, with no request to prompt it
    await serves(*pair.values())


async def test_a_transfer_that_outlasts_its_deadline_on_one_rank_is_one_error(cluster):
    prefill = cluster.add_worker("prefill", tp=2)
    decode = cluster.add_worker("decode", "--link-timeout", 3, tp=2)
    await cluster.ready()
    await serves(prefill, decode)
    pid = await prefill.arm(1, "hold", at="transfer")

    legs = await hand_off(prefill, decode, fresh_prompt())

    assert [(leg.error["code"], leg.tokens) for leg in legs] == [("link_broken", [])] * 2
    prefill.disarm(pid)
    await serves(prefill, decode)


class Cable:
    """A TCP relay to a prefill's bootstrap port, which can be pulled."""

    def __init__(self, port):
        self._port, self._writers, self.plugged = port, [], True

    def pull(self):
        self.plugged = False
        for writer in self._writers:
            writer.transport.abort()

    async def relay(self, reader, writer):
        if not self.plugged:
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)


async def test_a_cut_link_is_shown_as_broken_and_heals_with_no_restart(cluster):
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    cable = Cable(prefill.bootstrap_port)
    server = await asyncio.start_server(cable.relay, "127.0.0.1", 0)
    through = {"bootstrap_port": server.sockets[0].getsockname()[1]}
    await serves(prefill, decode, **through)
    first = await link_of(decode, "up")

    cable.pull()

    assert (await link_of(decode, "broken"))["peer_id"] == prefill.id
    answer = await complete(decode.url, fresh_prompt(), **prefill.room() | through)
    assert (answer.status, answer.error["owner"]) == (503, "link")
    for worker in (prefill, decode):
        assert (await worker.leader.get("/health")).status_code == 200
    cable.plugged = True
    assert (await link_of(decode, "up"))["epoch"] > first["epoch"]
    await serves(prefill, decode, **through)
    server.close()
    cable.pull()


async def test_sigterm_lets_a_transfer_and_a_stream_finish(cluster):
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode", tp=2, nnodes=2)
    await cluster.ready()
    prompt = fresh_prompt()
    sender = await prefill.arm(0, "hold", at="transfer")
    stepper = await decode.arm(0, "hold")
    legs = asyncio.create_task(hand_off(prefill, decode, prompt, 20))
    await prefill.hit(sender)

    prefill.leader.signal(signal.SIGTERM)

    await prefill.leader.answers("/ready", 503)
    assert (await complete(prefill.url, prompt)).error["code"] == "draining"
    prefill.disarm(sender)
    assert await prefill.leader.exited() == 0
    await decode.hit(stepper)

    decode.nodes[1].signal(signal.SIGTERM)  # a follower's, which drains the whole worker

    for node in decode.nodes:
        await node.answers("/ready", 503)
        assert (await node.get("/health")).status_code == 200
    decode.disarm(stepper)
    assert (await legs)[1].tokens == expected(prompt, 20)
    assert [await node.exited() for node in decode.nodes] == [0, 0]


async def test_a_drain_ends_by_its_deadline_and_tells_those_it_cuts_off(cluster):
    registry = await cluster.add_registry().answers()
    worker = await cluster.add_worker("null", "--drain-timeout", 1).ready()
    await cluster.listed(worker, "ready")
    await worker.arm(0, "slow:0.02")
    running, answer = await in_mid_stream(partial(complete, worker.url, fresh_prompt(), ENDLESS))

    assert (await registry.post(f"/workers/{worker.id}/drain")).status_code == 202

    await running
    assert answer.done and answer.error["code"] == "draining"
    assert await worker.leader.exited() == 0
    assert (await registry.get("/incidents")).json()["incidents"] == []


async def test_kv_that_was_committed_reaches_its_pages_though_the_link_goes_first(cluster):
    prefill, decode = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()
    prompt, pid = fresh_prompt(), await decode.arm(0, "hold", at="scatter")
    answer = asyncio.create_task(complete(decode.url, prompt, **(room := prefill.room())))
    await complete(prefill.url, prompt, **room)
    await decode.hit(pid)

    prefill.kill()
    await link_of(decode, "broken")
    decode.disarm(pid)

    assert (await answer).tokens == expected(prompt, 8)


async def test_a_worker_that_was_given_up_while_frozen_serves_again_when_it_thaws(cluster):
    cluster.add_router()
    worker = cluster.add_worker("null")
    await cluster.ready()
    await worker.arm(0, "slow:0.005")
    running, answer = await in_mid_stream(partial(cluster.complete, fresh_prompt(), ENDLESS))

    worker.leader.signal(signal.SIGSTOP)
    await running
    worker.leader.signal(signal.SIGCONT)

    assert answer.error["incident"]["cause"]["kind"] == "silent"
    await cluster.listed(worker, "ready")
    prompt = fresh_prompt()
    assert (await cluster.complete(prompt)).tokens == expected(prompt, 8)
