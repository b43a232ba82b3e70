"""Every family gives transformers' greedy tokens on each path that its layers' state can take."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from testing.models import ALL_FAMILIES, reference, tiny_model
from tests.workers.rank.ranks import random_prompts
from tests.workers.state.threads import Workers
from workers.checkpoint import open_checkpoint
from workers.config import Fixed, Paged
from workers.rank.pool import KvPool
from workers.rank.transfer.staging import Staging

QUICK = ("llama", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_5")
"""One family of each kind of layer. The others take too long for every run."""
COUNT = 8
SHORT, MEDIUM, LONG, ENDING = random_prompts(1, 37, 88, 11)


def pairs_of(family):
    """(TP, PP) of a prefill and of a decode. Every other family sends to the larger layout."""
    if open_checkpoint(tiny_model(family)).config.splits:
        return [((1, 2), (2, 1)), ((2, 1), (1, 2))]
    return [((1, 2), (1, 1)), ((1, 1), (1, 3))]


def cases():
    for family in ALL_FAMILIES:
        for way in range(2):
            marks = [] if family in QUICK and not way else [pytest.mark.programs]
            yield pytest.param((family, way), id=f"{family}-{way}", marks=marks)


@pytest.fixture(scope="module", params=cases())
def pair(request):
    family, way = request.param
    sender, receiver = pairs_of(family)[way]
    with Workers(folder := tiny_model(family)) as workers:
        prefill = workers.add("prefill", *sender, page_size=4)
        decode = workers.add("decode", *receiver, page_size=8)
        yield SimpleNamespace(
            workers=workers,
            prefill=prefill,
            decode=decode,
            config=open_checkpoint(folder).config,
            start=lambda prompt, output=(): workers.start(prefill, decode, prompt, COUNT, output),
        )


def expected(pair, answer):
    """The logprobs that transformers gives at each step, after the answer's earlier tokens."""
    known = answer.job.prompt + answer.job.output
    logits = reference(pair.workers.folder).logits(known + answer.tokens[:-1])
    return logits[len(known) - 1 :].float().log_softmax(1).max(1)


def assert_greedy(pair, *answers):
    for answer in pair.workers.finish(*answers):
        logprobs, tokens = expected(pair, answer)
        assert len(answer.job.output + answer.tokens) == COUNT
        assert answer.tokens == tokens.tolist()
        found = [step.token.logprob for step in answer.steps]
        assert found == pytest.approx(logprobs.tolist(), abs=2e-3)


@contextlib.contextmanager
def counting(worker):
    """Yields a counter, which afterwards holds what the worker has counted within the block."""
    before, added = worker.counts, type(worker.counts)()
    yield added
    added.update(worker.counts - before)


def test_a_batch_of_chunked_prompts_is_handed_off(pair):
    prompts = random_prompts(1, 37, 50, seed=1)
    assert max(filter(None, pair.config.windows), default=0) < 32, "a chunk outgrows the window"

    with counting(pair.decode) as counts:
        assert_greedy(pair, *map(pair.start, prompts))

    assert (counts["handoffs"], counts["prefill_tokens"]) == (3, 0)


def test_both_ends_reuse_a_cached_prefix(pair):
    assert_greedy(pair, pair.start(LONG))

    with counting(pair.decode) as counts:
        assert_greedy(pair, longer := pair.start(LONG + ENDING), same := pair.start(LONG))

    # The second prompt's pages are all at the decode, so only a fixed state can have been sent.
    assert counts["handoff_tokens"] == len(ENDING)
    assert min(longer.steps[0].cached_tokens, same.steps[0].cached_tokens) >= 80


def test_a_preempted_sequence_is_recomputed(pair):
    scheduler = pair.decode.engine.scheduler
    with counting(pair.decode) as counts:
        answer = pair.start(MEDIUM)
        pair.workers.until(lambda: len(answer.tokens) == 3)
        scheduler._preempt(answer.sequence)
        assert_greedy(pair, answer, pair.start(SHORT))

    assert counts["preemptions"] == 1 and counts["prefill_tokens"] > 0


def test_a_resume_goes_on_from_the_tokens_that_were_sent(pair):
    [prompt] = random_prompts(21, seed=2)
    [whole] = pair.workers.finish(pair.start(prompt))
    for worker in (pair.prefill, pair.decode):
        worker.engine.flush_cache()

    assert_greedy(pair, resumed := pair.start(prompt, output=whole.tokens[:3]))

    assert resumed.tokens == whole.tokens[3:]


def spoil(values):
    values.normal_(std=100, generator=torch.Generator().manual_seed(0))


def spoil_pages(patch, shape):
    def scatter(pool, route, slots, staged, original=KvPool.scatter):
        original(pool, route, slots, staged)
        for layer in range(*route.layers):
            if pool.device.setup.config.states[layer] == shape:
                spoil(noise := pool.layers[layer][slots])
                pool.layers[layer][slots] = noise

    patch.setattr(KvPool, "scatter", scatter)


def spoil_fixed_states(patch):
    def scatter_state(buffer, tokens, index, slot, original=Staging.scatter_state):
        spoil(buffer._state(tokens, index))
        original(buffer, tokens, index, slot)

    patch.setattr(Staging, "scatter_state", scatter_state)


def spoil_snapshots(patch):
    def restore(pool, chunks, original=KvPool.restore):
        for slot in {chunk.restore for chunk in chunks} - {None}:
            spoil(pool.states[slot])
        original(pool, chunks)

    patch.setattr(KvPool, "restore", restore)


def test_spoiling_any_kind_of_state_changes_the_tokens(pair):
    """The control: the tests above would notice state that was lost on its way."""
    shapes = {state for state in pair.config.states if isinstance(state, Paged)}
    faults = [(spoil_pages, shape) for shape in shapes]
    if any(isinstance(state, Fixed) for state in pair.config.states):
        faults += [(spoil_fixed_states,), (spoil_snapshots,)]
    [prompt] = random_prompts(72, seed=3)
    assert_greedy(pair, sound := pair.start(prompt))

    for plant, *arguments in faults:
        pair.decode.engine.flush_cache()
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, *arguments)
            [spoilt] = pair.workers.finish(pair.start(prompt))
        assert spoilt.tokens != sound.tokens, plant.__name__
    assert faults
