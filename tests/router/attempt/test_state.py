"""The attempt's state machine, with the time given and no sockets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bootstrap.records import Worker
from pdcore.errors import Cause, Incident
from router.attempt.state import CONFIRM_S, AttemptState, Deadlines, Stage
from router.failures import Kind, failure

PREFILL, DECODE = (
    Worker(id=role, url=f"http://{role}:1", role=role, state="ready", dialect="native")
    for role in ("prefill", "decode")
)


def started():
    state = AttemptState(PREFILL, DECODE, Deadlines(100, 10, 5), True, deadline=100, now=0)
    state.leg_sent("prefill")
    state.leg_sent("decode")
    return state


def broken_link():
    return failure(Kind.FAILED, "link", 503, "link_broken", "the link broke")


def test_a_broken_link_waits_for_the_other_leg_to_name_the_cause():
    state, cause = started(), failure(Kind.FAILED, "prefill", 500, "oom", "out of memory")
    state.leg_failed("decode", broken_link(), 1)
    assert state.stage is Stage.CONFIRMING

    state.leg_failed("prefill", cause, 1.5)

    assert (state.stage, state.failure) == (Stage.FAILED, cause)


def test_a_broken_link_is_the_cause_if_the_other_leg_says_nothing():
    state = started()
    state.leg_failed("decode", link := broken_link(), 1)

    state.check(1.01 + CONFIRM_S, 0, DECODE)

    assert (state.stage, state.failure) == (Stage.FAILED, link)


def test_a_leg_that_quotes_its_peers_crash_is_not_blamed():
    state, quoted = started(), failure(Kind.FAILED, "decode", 503, "worker_crashed", "gone")
    quoted.error.incident = Incident(worker=PREFILL.url, at=0, cause=Cause(kind="exit", error="x"))

    state.leg_failed("decode", quoted, 1)

    assert (state.failure.kind, state.failure.owner) == (Kind.CRASHED, "prefill")


@pytest.mark.parametrize(("is_paused", "stage"), [(False, Stage.FAILED), (True, Stage.STREAMING)])
def test_silence_is_not_the_decodes_fault_while_the_client_does_not_read(is_paused, stage):
    state = started()
    state.first_token()
    state.is_paused = is_paused

    state.check(20, last_token_at=1, decode=DECODE)

    assert state.stage is stage


EVENTS = [
    lambda state: state.is_open("prefill") and state.prefill_succeeded(),
    lambda state: state.has_token or state.first_token(),
    lambda state: state.stage is Stage.ANSWERED or state.answered(),
    lambda state: state.leg_failed("prefill", broken_link(), 1),
    lambda state: state.leg_failed("decode", broken_link(), 1),
    lambda state: state.worker_died(PREFILL),
    lambda state: state.worker_died(DECODE),
    lambda state: state.check(3, 3, None),
]


@given(st.lists(st.sampled_from(EVENTS), max_size=6))
def test_events_in_any_order_give_one_ending_by_the_deadline(events):
    state, endings = started(), []
    for event in [*events, lambda state: state.check(101, 0, None)]:
        event(state)
        if state.stage in (Stage.ANSWERED, Stage.FAILED):
            endings.append((state.stage, state.failure))

    assert endings and len(set(endings)) == 1
    assert (state.failure is None) == (state.stage is Stage.ANSWERED)
