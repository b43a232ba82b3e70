"""Compares a worker's whole distributions with transformers', with its ranks as threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

from testing.models import reference
from tests.workers.rank.ranks import deal_pages, layout_of, make_setup, random_prompts
from workers import messages as m
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.executor import Executor
from workers.rank.node import RankProgress

VOCAB = 320
CHUNKS = (1, 29, 20, 1, 1, 2, 1)


class Threaded:
    """A worker whose ranks share this process, and so its imports, but talk over Gloo."""

    def __init__(self, model, tp=1, pp=1):
        self._model, self._layout = model, layout_of(model, tp, pp)
        self._mailboxes = [Mailboxes() for _ in range(tp * pp)]
        for mailboxes in self._mailboxes:
            mailboxes.open(m.WORKER_GROUPS)
        self._executors = self._on_each(self._start, range(tp * pp))

    def forward(self, chunks):
        plan = m.Plan(1, [m.Forward(chunks)])
        answers = self._on_each(lambda executor: executor.run(plan), self._executors)
        return [outcome for done in answers for outcome in done.outcomes]

    def _on_each(self, work, ranks):
        with ThreadPoolExecutor(len(ranks)) as threads:
            return list(threads.map(work, ranks))

    def _start(self, rank):
        def report(message):
            assert isinstance(message, m.StorePut), message
            for mailboxes in self._mailboxes[:rank] + self._mailboxes[rank + 1 :]:
                mailboxes.deliver(message)

        setup = make_setup(self._model, self._layout, rank)
        executor = Executor(setup, report, self._mailboxes[rank], RankProgress())
        executor.allocate(128)
        return executor


def logprobs_of(worker, prompt):
    """For each position, the whole distribution, computed in `CHUNKS`."""
    [pages], start, rows = deal_pages(1), 0, []
    for length in CHUNKS:
        tokens = prompt[start : start + length]
        [outcome] = worker.forward([m.Chunk(start, tokens, pages, None, tokens, VOCAB, slot=1)])
        rows += [[logprob for _, logprob in sorted(score.top)] for score in outcome.scores]
        start += length
    return torch.tensor(rows)


def assert_equals_transformers(model, tp=1, pp=1, like=None):
    """transformers runs the checkpoint `like`, if that is given."""
    [prompt] = random_prompts(sum(CHUNKS))
    expected = reference(like or model).logits(prompt).log_softmax(dim=1)
    found = logprobs_of(Threaded(model, tp, pp), prompt)
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
