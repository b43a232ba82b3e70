"""The NCCL channel against a fake that behaves as NCCL does, alone and in whole workers."""

import asyncio
import itertools
import os
from functools import partial

import pytest

from testing.cluster import Cluster, hand_off, prompts
from testing.models import reference, tiny_model
from tests.workers.rank import fake_nccl
from tests.workers.rank.ranks import PATIENCE, Link, Ranks, deal_pages, generate, random_prompts
from workers import messages as m

MODEL, PROMPTS = tiny_model(), random_prompts(9)
PART = m.Part((0, 9), deal_pages(1)[0])
FLAGS = ("--device", "cuda", "--context-length", 128, "--max-running-requests", 4)
FLAGS += ("--chunked-prefill-size", 32, "--handoff-piece-tokens", 16, "--max-total-tokens", 1024)
FLAGS += ("--rank-timeout", 60, "--link-timeout", 60, "--watchdog-timeout", 60)


def _prepare(environment, rank):
    os.environ.update(environment)
    fake_nccl.prepare()


def fake_ranks(tp=1, **environment):
    prepare = partial(_prepare, environment)
    return Ranks(MODEL, tp, 1, prepare, device="cuda", max_batch_size=1, max_model_len=64)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture
def plant(faults):
    """Plants one of the fake's faults in `pair`, and gives the file whose removal ends it."""

    def plant(name):
        (faults / name).touch()
        return faults / name

    yield plant
    for fault in faults.iterdir():
        fault.unlink()


@pytest.fixture(scope="module")
def pair(faults):
    # NVIDIA's container images ask for lazy loading.
    environment = {"FAKE_NCCL_FAULTS": str(faults), "CUDA_MODULE_LOADING": "LAZY"}
    with fake_ranks(**environment) as prefill, fake_ranks(tp=2, **environment) as decode:
        yield prefill.ready(), decode.ready()


def hands_over(prefill, decode):
    link = Link(prefill, decode).connect()
    [first] = generate(prefill, PROMPTS, [PART.pages], 1)
    decode.forward([m.Chunk(0, [0] * 9, PART.pages)])
    link.carry([PART], [PART])
    link.disconnect()
    [rest] = generate(decode, [PROMPTS[0] + first], [PART.pages], 5, computed=[9])
    return first + rest == reference(MODEL).greedy(PROMPTS[0], 6, ignore_eos=True)


def test_a_receive_that_nobody_matches_is_aborted_and_frees_the_kernels_behind_it(pair):
    link = Link(*pair).connect()
    link.decode.run(link.transfer_op(9, timeout=0.05), m.Forward([m.Chunk(0, [1], [0])]))
    for failed in link.decode.expect(m.LinkFailed, link.number):
        assert "did not finish the transfer in time" in failed.error
    link.disconnect()
    assert hands_over(*pair)


def test_a_receive_from_a_dead_peer_spins_until_the_leader_disconnects_and_is_never_reported(pair):
    decode = pair[1]
    with fake_ranks() as doomed:
        link = Link(doomed.ready(), decode).connect()
        decode.run(link.transfer_op(9))
    decode.run(m.Disconnect(link.number))
    assert hands_over(*pair)
    assert all(decode.is_silent(rank, link.number) for rank in range(2))


def test_a_disconnect_overtakes_the_plans_that_its_link_holds_up_but_their_scatter_is_made(pair):
    prefill, decode = pair
    link, [prompt] = Link(*pair).connect(), random_prompts(9, seed=1)
    [first] = generate(prefill, [prompt], [PART.pages], 1)
    link.carry([PART], [m.Part(PART.tokens, [])])
    other = Link(*pair).connect()
    decode.plan(other.transfer_op(9, timeout=10 * PATIENCE), m.Forward([m.Chunk(0, [1], [0])]))
    decode.plan(m.Scatter(link.number, [PART]))
    decode.plan(m.Disconnect(link.number), m.Disconnect(other.number))
    for _ in range(3):
        decode.outcomes()
    prefill.run(m.Disconnect(link.number), m.Disconnect(other.number))
    [rest] = generate(decode, [prompt + first], [PART.pages], 5, computed=[9])
    assert first + rest == reference(MODEL).greedy(prompt, 6, ignore_eos=True)


def test_a_disconnect_ends_a_build_that_blocks_the_compute_thread(pair):
    link = Link(*pair)
    link.decode.plan(link.connect_op("decode", timeout=10 * PATIENCE))
    link.decode.plan(m.Disconnect(link.number))
    assert link.decode.outcomes() == link.decode.outcomes() == []
    assert hands_over(*pair)


def test_a_rank_with_two_pairs_outlives_a_peer_whose_sockets_close(pair, plant):
    plant("sockets")
    survivor = pair[0]
    with fake_ranks(tp=2) as doomed:
        link = Link(doomed.ready(), survivor).connect()
        survivor.run(link.transfer_op(9))
    [failed] = survivor.expect(m.LinkFailed, link.number)
    assert "NCCL reported an error" in failed.error
    survivor.run(m.Disconnect(link.number))
    assert hands_over(pair[1], survivor)


def test_a_step_of_a_new_shape_runs_while_a_receive_waits(pair):
    link = Link(pair[1], pair[0]).connect()
    link.decode.run(link.transfer_op(9, timeout=10 * PATIENCE))
    [prompt] = random_prompts(37)
    answers = generate(link.decode, [prompt], [PART.pages], 2)
    assert answers == [reference(MODEL).greedy(prompt, 2, ignore_eos=True)]
    assert link.decode.is_silent(0, link.number)
    link.disconnect()


@pytest.mark.parametrize("ending", ["deadline", "disconnect"])
def test_an_abort_does_not_need_the_thread_that_polls(pair, plant, ending):
    link = Link(*pair).connect()
    stuck = plant("stuck-poll")
    link.decode.run(link.transfer_op(9, timeout=0.05 if ending == "deadline" else 10 * PATIENCE))
    # The collectives of this step queue behind the receive, so it ends only after the abort.
    link.decode.plan(m.Forward([m.Chunk(0, [1], [0])]))
    if ending == "deadline":
        for failed in link.decode.expect(m.LinkFailed, link.number):
            assert "did not finish the transfer in time" in failed.error
    link.decode.plan(m.Disconnect(link.number))
    assert link.decode.outcomes() and not link.decode.outcomes()
    assert all(link.decode.is_silent(rank, link.number) for rank in range(2))
    stuck.unlink()
    link.disconnect()
    assert hands_over(*pair)


def test_an_abort_that_hangs_ends_the_rank(pair, tmp_path):
    with fake_ranks(FAKE_NCCL_FAULTS=str(tmp_path), FAKE_NCCL_LAST_RESORT="0.1") as stuck:
        link = Link(stuck.ready(), pair[1]).connect()
        (tmp_path / "stuck-abort").touch()
        link.decode.run(m.Disconnect(link.number))
        stuck.plan(m.Disconnect(link.number))
        stuck.processes[0].join(PATIENCE)
        assert stuck.processes[0].exitcode == 1


async def test_two_prefills_and_two_decodes_never_deadlock_and_never_commit_garbage(tmp_path):
    options = {"prepare": fake_nccl.prepare, "env": {"FAKE_NCCL_FAULTS": str(tmp_path)}}
    with Cluster(tmp_path) as cluster:
        prefills = [cluster.add_worker("prefill", *FLAGS, tp=2, **options) for _ in range(2)]
        decodes = [cluster.add_worker("decode", *FLAGS, tp=2, **options) for _ in range(2)]
        await cluster.ready()
        asked = prompts(24)
        expected = reference(MODEL).greedy_batch(asked, 4, ignore_eos=True)
        # The straight pairs are busy by the time the crossed ones are built.
        pairs = [*zip(prefills, decodes, strict=True), *zip(prefills, decodes[::-1], strict=True)]
        await asyncio.gather(*(hand_off(*pair, [5, 6]) for pair in pairs[:2]))
        legs = await asyncio.gather(
            *(hand_off(*pair, prompt, 4) for pair, prompt in zip(itertools.cycle(pairs), asked))
        )
        assert [(answer.error, answer.tokens) for _, answer in legs] == [
            (None, e) for e in expected
        ]

        # Only a sender's log names the transport, so the decode must have been told.
        for worker, peer in (pairs[0], pairs[0][::-1]):
            assert f"{peer.url} is slow: NCCL sends its KV over plain TCP" in worker.leader.log
            rate = "pdgate_kv_link_bytes_per_second"
            assert await worker.metric(rate, peer=peer.url, transport="tcp") > 0
        assert all("plain TCP" in link["warning"] for link in (await decodes[0].account())["links"])

        (tmp_path / "garble").touch()
        [fresh] = prompts(1, seed=1)
        _, spoilt = await hand_off(*pairs[0], fresh, 4)
        assert not spoilt.tokens and "wrong checksum" in spoilt.error["message"]
        (tmp_path / "garble").unlink()
        # Nothing of it may have reached the decode's prefix cache.
        _, again = await hand_off(prefills[1], decodes[0], fresh, 4)
        assert again.tokens == reference(MODEL).greedy(fresh, 4, ignore_eos=True)
