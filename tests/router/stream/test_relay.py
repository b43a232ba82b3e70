"""However a worker's bytes are cut, the client gets the same whole events and the same ending."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from router.dialects.errors import hidden_failure, read_failure
from router.metrics import GAPS, Histogram
from router.stream.events import Splitter
from router.stream.progress import Progress
from router.stream.relay import Relay
from tests.router.puppets import DONE, chunk, event

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TRICKS = ["\n\n", "data: [DONE]\n\n", '"finish_reason":null', '"error"', "日本語", " a"]
texts = st.lists(st.sampled_from(TRICKS), min_size=1, max_size=6)
cuts = st.lists(st.integers(0, 900), max_size=30)
ERROR = event({"error": {"message": "lost"}})


class Run:
    """The sink and the watcher of a relay that is fed these pieces."""

    def __init__(self, pieces):
        self.sent, self.ending, self.progress = [], None, Progress(usable=True)
        self.gaps = Histogram(GAPS)
        self.relay = Relay(self, self, self.progress, self.gaps, choices=1)
        for piece in pieces:
            self.relay.feed(piece)
        self.tail = self.relay.tail() if self.ending == "done" else b""

    @property
    def outcome(self):
        counts = self.progress.events, sum(self.gaps.counts)
        return b"".join(self.sent) + self.tail, self.ending, counts

    def send(self, events):
        assert self.ending is None
        self.sent.append(events)
        return True

    def on_first_token(self):
        assert not self.sent

    def on_done(self):
        self._end("done")

    def on_error_event(self, data):
        self._end("error")

    def on_malformed(self, why):
        self._end("malformed")

    def _end(self, ending):
        assert self.ending is None
        self.ending = ending
        self.relay.stop()


def pieces_of(data, places):
    edges = sorted({0, len(data), *(place for place in places if place < len(data))})
    return [data[start:end] for start, end in pairwise(edges)]


def every_way(events, places):
    """Whole, one event at a time as is usual, and cut at these places. All must agree."""
    data = b"".join(events)
    first, *others = (Run(pieces) for pieces in ([data], events, pieces_of(data, places)))
    for run in others:
        assert run.outcome == first.outcome
    return others[-1]


@seeded
@given(texts, cuts, st.sampled_from([b"\n", b"\r\n"]), st.sampled_from([b":", b": "]))
def test_a_good_stream_arrives_byte_for_byte(said, places, line_end, colon):
    events = [event(chunk(text)) for text in said] + [b": ping\n\n", event(chunk("", "stop"))]
    events = [
        e.replace(b"\n", line_end).replace(b'n":n', b'n"%bn' % colon) for e in [*events, DONE]
    ]
    run = every_way(events, places)
    assert run.ending == "done" and b"".join(run.sent) + run.tail == b"".join(events[:-1])
    assert all(sent.endswith(line_end * 2) for sent in run.sent)
    unfinished = Run(pieces_of(b"".join(events[:-1]), places))
    unfinished.progress.read()
    assert unfinished.progress.text == "".join(said)


@seeded
@given(texts, cuts, st.integers(0, 6), st.sampled_from([ERROR, event(chunk("x", "abort"))]))
def test_nothing_passes_from_a_failure_on(said, places, at, failure):
    role = event(chunk("", chat=True, role="assistant"))
    tokens = [event(chunk(text, chat=True)) for text in said]
    run = every_way([role, *tokens[:at], failure, *tokens[at:], DONE], places)
    assert run.ending == "error"
    assert b"".join(run.sent) == (role + b"".join(tokens[:at]) if at else b"")


@seeded
@given(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=4), cuts)
def test_damage_gives_whole_events_or_a_typed_ending(at, lost, inserted, places):
    data = b"".join([event(chunk("a")), event(chunk("b")), event(chunk("", "stop")), DONE])
    data = data[:at] + inserted + data[at + lost :]
    run = every_way(Splitter().feed(data), places)
    assert data.startswith(b"".join(run.sent)) or b"".join(run.sent) in data
    run.progress.read()


json_values = st.recursive(
    st.none() | st.integers(0, 700) | st.sampled_from(["abort", "link", "error", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["error", "message", "code", "owner", "incident", "choices", "meta_info"]
            ),
            inner,
        )
    ),
    max_leaves=6,
)


@seeded
@given(st.sampled_from([200, 302, 400, 404, 429, 500, 999]), json_values | st.binary(max_size=9))
def test_any_reply_is_read_as_a_failure_with_an_owner(status, value):
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    failed = read_failure("decode", "http://d:1", status, hidden_failure(body) or body)
    assert 400 <= failed.error.status < 600 and json.dumps(failed.error.body())
    assert failed.owner in ("client", "decode", "link")


def test_the_events_of_one_read_go_out_in_one_write():
    a, b, c, d, e, f = (event(chunk(text)) for text in "abcdef")
    stop = event(chunk("", "stop"))

    run = Run([a + b, c + d, e + f + stop + DONE])

    assert (run.sent, run.tail, run.ending) == ([a + b, c + d], e + f + stop, "done")
    assert (run.progress.events, sum(run.gaps.counts)) == (6, 5)


def test_a_long_stream_is_kept_small_and_can_be_read_back():
    said = [f" word{number}" for number in range(5000)]
    events = [event(chunk(text, token_ids=[n], id="x" * 40)) for n, text in enumerate(said)]
    progress = Run(events).progress
    assert progress._packed_bytes + len(progress.pile) < sum(map(len, events)) / 8
    progress.read()
    assert (progress.text, list(progress.ids)) == ("".join(said), list(range(5000)))


def test_an_engines_comment_before_its_first_token_starts_the_keep_alives():
    run, told = Run([]), []
    run.relay.on_quiet = lambda: told.append(True)

    run.relay.feed(b": still here\n\n")

    assert told and not run.sent
