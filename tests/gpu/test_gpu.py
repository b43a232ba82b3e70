"""The GPU path on one real GPU: kernels, graphs, and NCCL between processes that share it."""

import os
import signal

import pytest
import torch

from testing.models import FAMILIES, reference, tiny_model
from tests.workers.rank.kernel_cases import CASES, check_case
from tests.workers.rank.ranks import (
    GREEDY,
    Link,
    Local,
    Ranks,
    deal_pages,
    generate,
    random_prompts,
)
from workers import messages as m

pytestmark = pytest.mark.gpu
MODEL, PROMPTS = tiny_model(), random_prompts(3, 30, 8, 21, 12, 1, 40)
PART = m.Part((0, 40), deal_pages(1)[0])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_and_flash_attention_equal_the_plain_path(case, dtype):
    check_case(case, dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_the_reference_tokens_in_every_bucket(family):
    model = tiny_model(family)
    worker = Local(model, device="cuda")
    assert worker.runner.graphs and not worker.reports
    expected = reference(model).greedy_batch(PROMPTS, 8, ignore_eos=True)
    for count in (7, 1, 5, 2, 3):
        assert generate(worker, PROMPTS[:count], deal_pages(count), 8, step=16) == expected[:count]


def test_bfloat16_stays_close_through_flash_attention_and_graphs():
    worker, prompt, found = Local(MODEL, device="cuda", dtype="auto"), PROMPTS[6], []
    assert worker.runner.graphs and not worker.reports
    for start, end in ((0, 20), (20, 36), (36, 37), (37, 38), (38, 39)):
        chunk = m.Chunk(start, prompt[start:end], PART.pages, None, prompt[start + 1 : end + 1])
        found += [score.logprob for score in worker.forward([chunk])[0].scores]
    expected = reference(MODEL).logits(prompt).log_softmax(1)[range(39), prompt[1:]]
    assert (torch.tensor(found) - expected).abs().mean() < 0.2


def test_a_seeded_answer_is_the_one_that_a_cpu_gives():
    draws = [m.Draw(m.Sampling(temperature=1.0, top_p=0.9, top_k=50, seed=7))]
    on_cpu, on_gpu = (
        generate(Local(MODEL, device=device), PROMPTS[:1], deal_pages(1), 16, draws=draws)
        for device in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu


@pytest.mark.parametrize("length", [1, 9])
def test_a_step_waits_only_for_its_one_result_and_its_end(length):
    worker = Local(MODEL, device="cuda", dtype="auto")
    chunks = [m.Chunk(0, [5] * length, pages, GREEDY) for pages in deal_pages(3)]
    worker.forward(chunks)
    with pytest.warns(UserWarning, match="synchroniz") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            worker.forward(chunks)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2


def _share_the_gpu(rank):
    """NCCL refuses two ranks on one GPU unless they seem to be on two hosts."""
    os.environ.update(NCCL_HOSTID=f"pdgate-{os.getpid()}", NCCL_IB_DISABLE="1", NCCL_MAX_CTAS="2")


def gpu_ranks(tp=1, pp=1):
    return Ranks(MODEL, tp, pp, _share_the_gpu, device="cuda", max_batch_size=2, link_timeout=60)


@pytest.fixture(scope="module")
def pair():
    with gpu_ranks() as prefill, gpu_ranks() as decode:
        yield prefill.ready(), decode.ready()


def hands_over(prefill, decode):
    link, prompt = Link(prefill, decode).connect(), PROMPTS[6]
    [first] = generate(prefill, [prompt], [PART.pages], 1)
    decode.forward([m.Chunk(0, [0] * 40, PART.pages)])
    link.carry([PART], [PART])
    link.disconnect()
    [rest] = generate(decode, [prompt + first], [PART.pages], 7, computed=[40])
    return first + rest == reference(MODEL).greedy(prompt, 8, ignore_eos=True)


def test_a_hand_off_over_nccl(pair):
    assert all(end.loaded[0].backend.startswith("nccl-2.") and not end.notices for end in pair)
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
