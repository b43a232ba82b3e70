"""How clock readings become phases."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdcore.timing import WorkerTimes
from router.request.timeline import PHASES, AttemptTimes, ErrorSummary, Timeline

LOST = ErrorSummary(502, "decode_connection_lost", "decode", "")
TOLD = WorkerTimes(link=0.5, decode_queue=1, prefill_queue=1.5, prefill=2, handoff=0.25)
NATIVE = {"dispatch": 0.75, "link": 0.5, "decode_queue": 1, "prefill_queue": 1.5, "prefill": 2}


def attempt(started=10, sample=0, **readings):
    return AttemptTimes(sample, "p", "d", started, **readings)


def phases(*attempts, now=20):
    """The request arrives at 7, and has been read at 8."""
    found = Timeline(read_at=8, attempts=list(attempts)).phases(7, now)
    assert found.pop("read") == 1
    return found


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ({"first_token": 16, "worker_times": TOLD}, NATIVE | {"handoff": 0.25, "decode": 4}),
        ({"first_token": 16, "prefilled": 17}, {"unknown": 6, "decode": 4}),
        ({"prefilled": 15}, {"unknown": 5, "decode": 5}),
        ({}, {"unknown": 10}),
        (
            {"prefilled": 13, "is_sequential": True, "first_token": 14},
            {"prefill": 3, "handoff": 1, "decode": 6},
        ),
        ({"prefilled": 13, "is_sequential": True}, {"prefill": 3, "unknown": 7}),
        ({"first_token": 11, "paused_s": 7}, {"unknown": 1, "decode": 2, "write": 7}),
        ({"prefilled": 15, "error": LOST}, {"failed": 10}),
    ],
    ids=[
        "native",
        "side-by-side",
        "whole",
        "alone",
        "in-turn",
        "whole-in-turn",
        "slow-reader",
        "failed",
    ],
)
def test_only_what_was_seen_or_told_gets_a_name(readings, expected):
    assert phases(attempt(ended=20, **readings)) == {"queue": 2} | expected


def test_a_broken_stream_keeps_its_work_and_loses_its_silence_and_the_pause():
    broken = attempt(first_token=11, last_token=13, ended=15, error=LOST)
    resumed = attempt(16, first_token=18, ended=20)
    assert phases(broken, resumed) == {"queue": 2, "unknown": 3, "decode": 4, "failed": 3}


def test_of_several_samples_the_last_to_end_counts_unless_one_failed():
    quick, slow = attempt(first_token=11, ended=12), attempt(12, 1, first_token=15, ended=20)
    assert phases(quick, slow) == {"queue": 4, "unknown": 3, "decode": 5}
    assert phases(attempt(ended=19, error=LOST), slow) == {"queue": 2, "failed": 10}


@pytest.mark.parametrize("header", [b"", b"[", b'{"prefill":-1}', b'{"link":1e99}', b"\xff"])
def test_a_malformed_header_leaves_the_phases_unknown(header):
    timeline = Timeline(read_at=10, attempts=[only := attempt(ended=20)])
    timeline.read_worker_times(only, header, answered_at=20)
    assert timeline.phases(10, 20) == {"unknown": 10}


seconds = st.floats(0, 100)


@given(st.lists(st.tuples(st.tuples(*[seconds] * 5), st.tuples(*[seconds] * 6), st.booleans())))
def test_phases_add_up_whatever_workers_tell(tries):
    timeline, now = Timeline(read_at=2), 2.0
    for (pause, waited, streamed, silent, paused), told, failed in tries:
        times = attempt(now := now + pause, worker_times=WorkerTimes(*told), paused_s=paused)
        times.first_token, times.last_token = now + waited, (now := now + waited + streamed)
        times.ended, times.error = (now := now + silent), LOST if failed else None
        timeline.attempts.append(times)
    found = timeline.phases(1, now)
    assert sum(found.values()) == pytest.approx(now - 1)
    assert found.keys() <= PHASES.keys() and min(found.values()) > 0
