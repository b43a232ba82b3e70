"""A rank's memory must not grow with the shapes that it has computed, or the links it has had."""

import random
import sys
from pathlib import Path

import pytest

from testing.models import tiny_model
from tests.workers.rank.ranks import Link, Ranks
from workers.messages import Chunk, Part

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
PAGES = list(range(256))


def resident_mib(ranks):
    lines = Path(f"/proc/{ranks.processes[0].pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:")) / 1024


def test_prompts_of_ever_new_lengths_do_not_grow_a_rank():
    rng = random.Random(0)

    def memory_after(steps):
        for _ in range(steps):
            ranks.forward([Chunk(rng.randint(500, 890), [5] * rng.randint(64, 128), PAGES)])
        return resident_mib(ranks)

    with Ranks(tiny_model(), max_model_len=1024, max_batch_tokens=128) as ranks:
        ranks.ready(len(PAGES))
        settled, later = memory_after(100), memory_after(150)

    assert later - settled < 40


def test_links_that_have_closed_leave_no_buffers():
    def memory_after(links):
        for _ in range(links):
            link = Link(prefill, decode, piece_tokens=8192).connect()
            link.carry(parts := [Part((0, 1024), PAGES)] * 8, parts)
            link.disconnect()
        return [resident_mib(end) for end in (prefill, decode)]

    with Ranks(tiny_model()) as prefill, Ranks(tiny_model()) as decode:
        prefill.ready(len(PAGES)), decode.ready(len(PAGES))
        settled, later = memory_after(6), memory_after(12)

    assert max(after - before for before, after in zip(settled, later, strict=True)) < 40
