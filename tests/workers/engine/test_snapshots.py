"""Where a model with recurrent layers takes snapshots, and which prompts can then reuse them."""

from workers.engine.jobs import Job
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence
from workers.engine.snapshots import Snapshots
from workers.messages import Outcome, Token

RUNNING = 4
SYSTEM = list(range(160))


def scheduler_with(snapshots):
    slots = Snapshots(range(RUNNING, RUNNING + snapshots), 16)
    return Scheduler(PagePool(1000, 16), SchedulerLimits(10_000, RUNNING, 512, 1, 10_000), slots)


def run(scheduler, *prompts, salt=""):
    """Compute prompts together, and return the chunks of each."""
    chunks = {Sequence(Job(p, 1, cache_salt=salt), lambda step: None, 0): [] for p in prompts}
    for sequence in chunks:
        scheduler.add(sequence)
        scheduler.enqueue(sequence)
    while scheduler.live:
        scheduler.admit(0)
        batch = scheduler.next_batch()
        for entry in batch:
            chunks[entry.sequence].append(entry.chunk)
        scheduler.record(batch, [Outcome(e.chunk.draw and Token(0)) for e in batch], 0)
    return list(chunks.values())


def spans(scheduler, prompt, **options):
    return [(chunk.start, chunk.end) for chunk in run(scheduler, prompt, **options)[0]]


def test_the_next_turn_starts_from_the_last_one_though_its_template_dropped_some_tokens():
    scheduler, opener = scheduler_with(4), [900, 901, 902]
    assert spans(scheduler, SYSTEM[:158] + opener) == [(0, 144), (144, 161)]

    assert spans(scheduler, SYSTEM[:158] + [5] * 30) == [(144, 188)]


def test_a_shared_system_prompt_is_reused_from_its_third_request_on():
    scheduler = scheduler_with(4)

    first, second, third = (spans(scheduler, SYSTEM + [user] * 100) for user in range(3))

    assert first == [(0, 240), (240, 260)]
    assert second == [(0, 160), (160, 240), (240, 260)]
    assert third == [(160, 240), (240, 260)]


def test_a_short_prompt_takes_one_step():
    assert spans(scheduler_with(4), SYSTEM[:70]) == [(0, 70)]


def test_cached_pages_are_not_reused_without_a_snapshot():
    scheduler = scheduler_with(0)

    assert spans(scheduler, SYSTEM) == spans(scheduler, SYSTEM) == [(0, 160)]
    assert scheduler.pool.cached == 10


def test_a_snapshot_serves_neither_another_salt_nor_a_flushed_cache():
    scheduler = scheduler_with(4)
    cold = spans(scheduler, SYSTEM)
    assert spans(scheduler, SYSTEM) == [(144, 160)]

    assert spans(scheduler, SYSTEM, salt="other") == cold
    scheduler.pool.flush()
    assert spans(scheduler, SYSTEM) == cold


def test_the_least_recently_used_snapshot_is_evicted():
    scheduler, (old, new, newest) = scheduler_with(2), ([token] * 100 for token in range(3))
    for prompt in (old, new, old, newest):
        run(scheduler, prompt)

    assert [spans(scheduler, prompt)[0][0] for prompt in (old, newest, new)] == [80, 80, 0]


def test_a_snapshot_that_an_admitted_prompt_has_yet_to_restore_is_not_evicted():
    scheduler = scheduler_with(1)
    [[taken, _]] = run(scheduler, SYSTEM)

    rival, [restoring, *_] = run(scheduler, [7] * 100, SYSTEM + [1] * 10)

    assert restoring.restore == taken.snapshot == RUNNING
    assert [chunk.snapshot for chunk in rival] == [None, None]
