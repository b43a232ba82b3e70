"""From a stream's bytes to the report's figures, on a made-up clock."""

import json

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdgate.bench.report import as_table, spread, summarize
from pdgate.bench.stream import Failure, Outcome, StreamFailed, StreamReader


def event(choice=None, **fields):
    body = {"choices": [choice] if choice else [], **fields}
    return f"data: {json.dumps(body, ensure_ascii=False)}\n\n".encode()


DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 11, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
CHAT = [
    (1.0, b": keep-alive\n\n" + event({"delta": {"role": "assistant", "content": ""}})),
    (2.0, event({"delta": {"reasoning_content": "思\u2028"}})),
    (2.5, event({"delta": {"content": ""}, "token_ids": [7]})),
    (3.5, event({"delta": {"content": "data: [DONE]\n\n"}})),
    (4.0, event({"delta": {}, "finish_reason": "stop"}) + event(usage=USAGE) + DONE),
]


def read(timed):
    outcome = Outcome(0, sent=0.0, prompt_tokens=10, asked_tokens=4)
    reader = StreamReader(outcome)
    for now, data in timed:
        reader.feed(data, now)
    reader.close()
    return outcome


def test_only_events_with_a_token_are_timed_and_the_servers_counts_win():
    outcome = read(CHAT)
    assert (outcome.first_token, list(outcome.gaps), outcome.last_token) == (2.0, [0.5, 1.0], 3.5)
    assert (outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens) == (11, 8, 4)


def test_with_no_usage_the_tokens_are_counted():
    chunks = event({"text": "a"}) + event({"token_ids": [1, 2], "finish_reason": "length"})
    outcome = read([(1.0, chunks + b"data:[DONE]")])
    assert (outcome.prompt_tokens, outcome.output_tokens) == (10, 3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.sampled_from([b"\n", b"\r\n"]))
def test_any_cut_of_the_bytes_gives_the_same_outcome(size, newline):
    timed = [(now, data.replace(b"\n", newline)) for now, data in CHAT]
    cut = [(now, data[i : i + size]) for now, data in timed for i in range(0, len(data), size)]
    assert read(cut) == read(CHAT)


def test_a_stream_that_stops_anywhere_short_of_its_end_is_cut():
    whole = b"".join(data for _, data in CHAT).rstrip()
    for length in range(len(whole)):
        with pytest.raises(StreamFailed) as raised:
            read([(1.0, whole[:length])])
        assert raised.value.failure.cause == "cut stream"


@pytest.mark.parametrize(
    ("data", "cause", "detail"),
    [
        (event({"text": "a"}) + DONE, "cut stream", "without a finish reason"),
        (event({"finish_reason": "abort"}) + DONE, "finish reason abort", ""),
        (
            event(error={"code": "worker_crashed", "message": "m"}),
            "error event worker_crashed",
            "m",
        ),
        (
            event(error={"code": 500, "type": "Internal", "message": "m"}),
            "error event Internal",
            "m",
        ),
        (event(object="error", message="flat"), "error event", "flat"),
        (event(error="words"), "error event", "words"),
        (b"data: {'error': 1}\n\n", "bad event", "malformed"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "bad event", ""),
        (b"data: " + bytes(2**24), "bad event", "over 16777216 bytes"),
    ],
    ids=range(9),
)
def test_each_bad_ending_has_its_cause(data, cause, detail):
    with pytest.raises(StreamFailed) as raised:
        read([(1.0, data)])
    assert raised.value.failure.cause == cause
    assert detail in raised.value.failure.detail


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1000), min_size=1))
def test_percentiles_are_numpys(values):
    found = spread(values)
    expected = [numpy.mean(values), *numpy.percentile(values, [50, 90, 99, 100])]
    assert [found.mean, found.p50, found.p90, found.p99, found.max] == pytest.approx(expected)


def answered(sent, ttft, gap, tokens=5, **more):
    outcome = Outcome(0, sent, 100, 5, first_token=sent + ttft, output_tokens=tokens, **more)
    outcome.gaps.extend([gap] * (tokens - 1))
    outcome.last_token = outcome.ended = outcome.first_token + gap * (tokens - 1)
    return outcome


def test_a_failure_adds_to_the_time_and_to_no_other_figure():
    outcomes = [
        answered(10, ttft=1, gap=0.25),
        answered(11, ttft=3, gap=0.25),
        answered(12, ttft=1, gap=1, tokens=3),
        answered(13, ttft=0.5, gap=0, tokens=1),
        answered(14, ttft=2, gap=1, failure=Failure("cut stream", "\x1b[2Jgone")),
    ]
    report = summarize(outcomes, slo_ttft=2, slo_tpot=0.5)
    assert (report.completed, report.failed, report.short, report.duration_s) == (4, 1, 2, 10)
    rates = report.requests_per_s, report.prompt_tokens_per_s, report.output_tokens_per_s
    assert (*rates, report.goodput_per_s) == pytest.approx((0.4, 40, 1.4, 0.2))
    means = report.ttft_s.mean, report.itl_s.mean, report.tpot_s.mean, report.latency_s.mean
    assert means == (1.375, 0.4, 0.5, 2.375)
    table = as_table(report)
    assert "1  cut stream: \\x1b[2Jgone" in table and "2 answers had fewer tokens" in table


def test_causes_are_bounded_and_a_run_with_no_answer_has_a_report():
    outcomes = [answered(0, 1, 1, failure=Failure(f"HTTP {n}", "")) for n in range(400, 500)]
    report = summarize(outcomes, 1, 1)
    assert len(report.failures) == 33 and report.failures["other"].count == 68
    assert report.ttft_s is None and "0 completed, 100 failed" in as_table(report)
    assert summarize([], 1, 1).requests_per_s == 0
