"""A pool that fills the GPU, so that offsets within one layer pass 2**31 elements."""

import pytest
import torch

from tests.gpu import REHEARSAL
from tests.gpu.harness import large_worker, staging_for
from workers import messages as m
from workers.rank.pool import slots_of

pytestmark = pytest.mark.gpu
PROMPT = [(i * 31) % 300 for i in range(100)]
SPANS = ((0, 60), (60, 99), (99, 100))


def test_the_last_pages_work_as_the_first_do_in_steps_and_in_copies():
    executor, notices = large_worker(num_hidden_layers=2)
    runner, pages = executor.runner, executor.runner.pool.spare_page
    assert not notices
    assert REHEARSAL or runner.pool.layers[0].numel() > 2**31, "this needs a GPU of 16 GB or more"
    low, high, moved = (list(range(first, first + 7)) for first in (8, pages - 7, pages - 14))

    def outcomes(table, spans):
        draw = m.Draw(m.Sampling(logprobs=3))
        chunks = [m.Chunk(start, PROMPT[start:end], table, draw) for start, end in spans]
        return [executor.run(m.Plan(1, [m.Forward([chunk])])).outcomes for chunk in chunks]

    expected = outcomes(low, SPANS)
    assert outcomes(high, SPANS) == expected
    with torch.inference_mode():
        staging = staging_for(runner, 99)
        for move, table in ((staging.gather, high), (staging.scatter, moved)):
            move(0, torch.from_numpy(slots_of(table, (0, 99), 16)).to(runner.device.where))
    assert outcomes(moved, SPANS[2:]) == expected[2:]
