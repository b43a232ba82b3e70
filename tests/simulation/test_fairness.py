"""What one request or peer may cost the others, on virtual time and with no router."""

import itertools

import pytest

from tests.simulation.fleet import Fleet
from workers.engine.jobs import Job
from workers.engine.pages import PagePool
from workers.engine.scheduler import ADMIT_TOKENS, Scheduler, SchedulerLimits
from workers.engine.sequence import Sequence
from workers.messages import Sampling


def outcome(replies):
    return getattr(replies[-1][1], "code", "answered")


def test_a_step_that_outlasts_the_link_timeout_breaks_no_link():
    fleet = Fleet()
    prefill = fleet.add("prefill", token_s=0.25, watchdog_timeout=60)  # 25 s for a chunk
    decodes = [fleet.add("decode"), fleet.add("decode")]
    answers = [fleet.ask(prefill, decode) for decode in decodes]
    fleet.wait(5)

    answers += [fleet.ask(prefill, decode, 90) for decode in decodes]
    answers.append(fleet.ask(prefill, decodes[0], 300))
    fleet.wait(150)

    assert [outcome(answer) for answer in answers] == ["answered"] * 5
    assert prefill.engine.end.counts["links_broken"] == 0


def test_finished_prompts_for_many_decodes_do_not_each_wait_for_a_chunk():
    fleet = Fleet()
    prefill, decodes = fleet.add("prefill", token_s=0.002), [fleet.add("decode") for _ in range(12)]
    for decode in decodes:
        fleet.ask(prefill, decode)
    fleet.wait(2)

    answers = [fleet.ask(prefill, decode) for decode in decodes]
    fleet.ask(prefill, decodes[0], 990)
    fleet.wait(5)

    chunk_s = 0.2
    assert max(answer[0][0] for answer in answers) < 3 * chunk_s


def test_an_idle_link_gives_way_to_a_new_one_and_a_busy_one_does_not():
    fleet = Fleet()
    prefill, decodes = fleet.add("prefill", max_links=2), [fleet.add("decode") for _ in range(3)]
    answers = []
    for decode in decodes:
        answers.append(fleet.ask(prefill, decode))
        fleet.wait(1)
    assert [outcome(answer) for answer in answers] == ["answered", "answered", "link_broken"]
    assert "--max-links, 2" in answers[2][0][1].message

    fleet.wait(30)

    assert [[link.state for link in d.engine.links()] for d in decodes] == [[], ["up"], ["up"]]
    again = fleet.ask(prefill, decodes[0])
    fleet.wait(1)
    assert outcome(again) == "answered"


@pytest.mark.parametrize("asked_for", [False, True], ids=["left-alone", "asked-for"])
def test_a_decode_whose_builds_never_finish_holds_the_prefill_up_less_and_less(asked_for):
    fleet = Fleet(serial=True)
    prefill, sound, cut_off = fleet.add("prefill"), fleet.add("decode"), fleet.add("decode")
    cut_off.ranks[0]._post = lambda *_: None
    fleet.ask(prefill, cut_off)

    answers = []
    for _ in range(56):
        answers.append(fleet.ask(prefill, sound))
        if asked_for:
            fleet.ask(prefill, cut_off)
        fleet.wait(5)

    delayed = [answer for answer in answers[28:] if not answer or answer[0][0] > 1]
    assert len(delayed) <= (5 if asked_for else 0)


def test_a_claim_leaves_a_running_stream_room_to_grow():
    fleet = Fleet()
    prefill, decode = fleet.add("prefill", token_s=0.02), fleet.add("decode", max_total_tokens=400)
    stream = fleet.ask(prefill, decode, 4, max_tokens=200)
    while not stream:
        fleet.wait(0.005)

    long_prompt = fleet.ask(prefill, decode, 360)
    fleet.wait(20)

    assert (len(stream), outcome(long_prompt)) == (200, "answered")
    assert max(b[0] - a[0] for a, b in itertools.pairwise(stream)) < 0.1


def test_many_samples_of_a_long_cached_prompt_cost_one_turn_and_one_plan_little():
    scheduler = Scheduler(PagePool(4000, 16), SchedulerLimits(10**6, 256, 10**6, 1, 50))
    job = Job([1, 2] * 20_000, 9, Sampling(frequency_penalty=0.1, repetition_penalty=1.1))
    for _ in range(32):
        scheduler.add(sequence := Sequence(job, print, 0))
        scheduler.enqueue(sequence)
    scheduler.admit(0), scheduler.next_batch()

    admitted = scheduler.admit(0)

    assert 0 < (len(admitted) - 1) * len(job.prompt) < ADMIT_TOKENS
    assert {len(entry.chunk.draw.prompt) for entry in scheduler.next_batch()} == {2}
