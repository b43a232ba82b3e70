"""Every family gives transformers' greedy tokens on each path that its layers' state can take."""

import json

import pytest
import torch

from testing.families import GRANITE_HYBRID
from testing.models import ALL_FAMILIES, reference, tiny_model
from tests.workers.rank.ranks import random_prompts
from tests.workers.state.threads import Workers
from workers.checkpoint import open_checkpoint
from workers.config import Fixed, Paged
from workers.rank.pool import KvPool
from workers.rank.transfer.staging import Staging

QUICK = ("llama", "deepseek_v3", "gpt_oss", "qwen3_5")
"""One family for each kind of layer. The others take too long for every run."""
SPLIT_LAYOUTS = [((1, 2), (2, 1)), ((2, 1), (1, 2))]
WHOLE_LAYOUTS = [((1, 2), (1, 1)), ((1, 1), (1, 2))]
"""The (TP, PP) of a prefill and of a decode. The families take the pairs in turn."""
COUNT = 5
SHORT, MEDIUM, LONG, ENDING, FRESH = random_prompts(1, 37, 72, 11, 65)
FAMILIES = [
    pytest.param(family, marks=[] if family in QUICK else [pytest.mark.programs])
    for family in ALL_FAMILIES
]
HYBRID_GRANITE = pytest.param(
    ("granitemoehybrid", GRANITE_HYBRID), id="granite with Mamba", marks=pytest.mark.programs
)


class Pair:
    def __init__(self, workers, sender, receiver):
        self.workers, self.config = workers, open_checkpoint(workers.folder).config
        self.prefill = workers.add("prefill", *sender, page_size=4)
        self.decode = workers.add("decode", *receiver, page_size=8)

    def start(self, prompt, output=()):
        return self.workers.start(self.prefill, self.decode, prompt, COUNT, output)

    def expected(self, answer):
        """transformers' best logprob and token at each step, given the answer's earlier tokens."""
        known = answer.job.prompt + answer.job.output
        logits = reference(self.workers.folder).logits(known + answer.tokens[:-1])
        logprobs, tokens = logits[len(known) - 1 :].log_softmax(1).max(1)
        return logprobs.tolist(), tokens.tolist()

    def assert_greedy(self, *answers):
        for answer in self.workers.finish(*answers):
            logprobs, tokens = self.expected(answer)
            assert len(answer.job.output + answer.tokens) == COUNT
            assert answer.tokens == tokens
            found = [step.token.logprob for step in answer.steps]
            assert found == pytest.approx(logprobs, abs=2e-3)


@pytest.fixture(scope="module", params=[*FAMILIES, HYBRID_GRANITE])
def pair(request):
    family, changes = request.param if isinstance(request.param, tuple) else (request.param, {})
    folder = tiny_model(family, **changes)
    layouts = SPLIT_LAYOUTS if open_checkpoint(folder).config.splits else WHOLE_LAYOUTS
    with Workers(folder) as workers:
        yield Pair(workers, *layouts[request.param_index % 2])


def test_tokens_survive_a_hand_off_a_preemption_the_prefix_cache_and_a_resume(pair):
    windows = [*pair.config.windows, json.loads(pair.config.library or "{}").get("sliding_window")]
    assert max(filter(None, windows), default=0) < 32, "a chunk must be longer than the window"
    before, ranks = pair.decode.counts, pair.decode.loaded.values()

    # A batch of chunked prompts. The decode computes none of them, and gets only what it keeps.
    pair.assert_greedy(medium := pair.start(MEDIUM), pair.start(SHORT), pair.start(LONG))
    counts, tokens = pair.decode.counts - before, len(SHORT + MEDIUM + LONG)
    assert (counts["handoffs"], counts["prefill_tokens"]) == (3, 0)
    assert counts["handoff_bytes"] == sum(tokens * r.token_bytes + 3 * r.state_bytes for r in ranks)

    # The decode has every page of the repeated prompt, so that needs at most a fixed state.
    pair.assert_greedy(longer := pair.start(LONG + ENDING), same := pair.start(LONG))
    assert min(longer.steps[0].cached_tokens, same.steps[0].cached_tokens) >= 64
    assert (pair.decode.counts - before)["handoff_tokens"] == tokens + len(ENDING)

    for worker in (pair.prefill, pair.decode):
        worker.engine.flush_cache()
    preempted, resumed = pair.start(LONG[:20]), pair.start(MEDIUM, output=medium.tokens[:2])
    pair.workers.until(lambda: len(preempted.tokens) == 3)
    pair.decode.engine.scheduler._preempt(preempted.sequence)
    pair.assert_greedy(preempted, resumed)
    assert resumed.tokens == medium.tokens[2:]
    assert (pair.decode.counts - before)["prefill_tokens"] > 0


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


def test_spoiling_any_kind_of_state_changes_the_tokens(pair, monkeypatch):
    """The control: the test above would notice state that was lost on its way."""
    shapes = {state for state in pair.config.states if isinstance(state, Paged)}
    faults = [(spoil_pages, shape) for shape in shapes]
    if any(isinstance(state, Fixed) for state in pair.config.states):
        faults += [(spoil_fixed_states,), (spoil_snapshots,)]
        # A short convolution forgets within a few tokens, so the snapshot must be near the end.
        monkeypatch.setattr(pair.prefill.engine.scheduler.snapshots, "_tail", 1)
    assert faults

    for plant, *arguments in faults:
        pair.decode.engine.flush_cache()
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, *arguments)
            [spoilt] = pair.workers.finish(pair.start(FRESH))
        assert spoilt.tokens != pair.expected(spoilt)[1], plant.__name__
