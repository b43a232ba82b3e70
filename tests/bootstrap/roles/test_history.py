from bootstrap.roles.history import MAX_CHANGES, History
from tests.bootstrap.roles.fleet import Fleet

DECODE = Fleet("d").workers["w0"]


def told(*records):
    history = History()
    workers = [DECODE, *(None if r is None else DECODE.model_copy(update=r) for r in records)]
    news = [change for at, w in enumerate(workers) for change in history.note("w0", w, at)]
    return [str(change).removeprefix("the decode http://w0 ") for change in news], history


def test_a_change_is_told_once_however_it_ends():
    begun = {"state": "starting", "next_role": "prefill", "role_reason": "why"}
    ends = {
        "became a prefill: why": {"role": "prefill"},
        "did not become a prefill: it is dead: boom": begun | {"state": "dead", "reason": "boom"},
        "did not become a prefill: it has restarted, or is no longer listed": None,
    }
    for said, end in ends.items():
        assert told(begun, begun, end, end)[0] == ["is becoming a prefill: why", said]


def test_a_change_between_two_records_counts_and_a_restart_in_another_role_does_not():
    assert told({"role": "prefill"})[0] == ["became a prefill"]
    assert told({"role": "prefill", "boot_id": "2"})[0] == []
    _, history = told(*[{"role": "prefill"}, {}] * 30)
    assert history.counts == {("prefill", "done"): 30, ("decode", "done"): 30}
    assert [change.at for change in history.newest_first()] == [*range(60, 60 - MAX_CHANGES, -1)]
