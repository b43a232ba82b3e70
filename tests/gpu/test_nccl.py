"""NCCL between processes that share one real GPU."""

import os
import signal

import pytest

from testing.models import reference
from tests.gpu import REHEARSAL
from tests.gpu.harness import MODEL, PART, gpu_ranks, work_behind_a_receive
from tests.workers.rank.ranks import Link, generate, random_prompts
from workers import messages as m

pytestmark = pytest.mark.gpu
[PROMPT] = random_prompts(40)


@pytest.fixture(scope="module")
def pair():
    with gpu_ranks() as prefill, gpu_ranks() as decode:
        yield prefill.ready(), decode.ready()


def hands_over(prefill, decode):
    link = Link(prefill, decode).connect()
    [first] = generate(prefill, [PROMPT], [PART.pages], 1)
    decode.forward([m.Chunk(0, [0] * 40, PART.pages)])
    link.carry([PART], [PART])
    link.disconnect()
    [rest] = generate(decode, [PROMPT + first], [PART.pages], 7, computed=[40])
    return first + rest == reference(MODEL).greedy(PROMPT, 8, ignore_eos=True)


def test_a_hand_off_over_nccl(pair):
    backend = "nccl-0." if REHEARSAL else "nccl-2."
    assert all(end.loaded[0].backend.startswith(backend) and not end.notices for end in pair)
    assert hands_over(*pair)


def test_a_hand_off_from_a_pipeline_to_tensor_parallel_ranks():
    with gpu_ranks(pp=2) as prefill, gpu_ranks(tp=2) as decode:
        assert hands_over(prefill.ready(), decode.ready())
        assert not prefill.notices + decode.notices


def test_a_receive_that_nobody_matches_is_aborted_and_both_ends_link_again(pair):
    link = Link(*pair).connect()
    link.decode.run(link.transfer_op(40, timeout=1))
    link.decode.expect(m.LinkFailed, link.number)
    link.disconnect()
    assert hands_over(*pair)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_decode_outlives_a_prefill_that_ends_in_mid_transfer(pair, fault):
    decode = pair[1]
    with gpu_ranks() as doomed:
        link = Link(doomed.ready(), decode).connect()
        decode.run(link.transfer_op(40, timeout=2))
        os.kill(doomed.processes[0].pid, fault)
        decode.expect(m.LinkFailed, link.number)
        decode.run(m.Disconnect(link.number))
    assert hands_over(*pair)


def test_a_decode_with_two_pairs_outlives_its_prefill(pair):
    decode = pair[1]
    with gpu_ranks(tp=2) as doomed:
        link = Link(doomed.ready(), decode).connect()
        decode.run(link.transfer_op(40, timeout=5))
    decode.expect(m.LinkFailed, link.number)
    decode.run(m.Disconnect(link.number))
    assert hands_over(*pair)


def test_kernels_that_have_never_run_do_not_wait_behind_a_receive():
    with gpu_ranks(dtype="bfloat16") as prefill, gpu_ranks(dtype="bfloat16") as decode:
        assert work_behind_a_receive(Link(prefill.ready(), decode.ready()).connect())
