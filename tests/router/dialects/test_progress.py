"""What is kept of a stream is bounded, and is read in small slices."""

import random

from router.dialects.resume import from_ids
from router.request.bodies import Body, Route
from router.stream import progress as module
from router.stream.progress import MOST_KEPT, MOST_PACKED_BYTES, PILE_BYTES, Progress
from tests.router.puppets import chunk, event


def record(progress, data):
    progress.pile += data
    if len(progress.pile) > PILE_BYTES:
        progress.pack()


def test_logprobs_of_any_size_are_folded_into_ids_and_text_a_slice_at_a_time(monkeypatch):
    parsed = []
    content_of = module.content_of
    monkeypatch.setattr(module, "content_of", lambda data: parsed.append(data) or content_of(data))
    noise, progress = random.Random(0), Progress(usable=True)
    progress.dialect = "native"
    record(progress, event(chunk("echo", token_ids=[], logprobs=noise.randbytes(2**21).hex())))
    for token in range(5000):
        parsed.clear()
        record(progress, event(chunk("a", token_ids=[token], logprobs=noise.randbytes(999).hex())))
        assert sum(map(len, parsed)) < 3 * PILE_BYTES
    parsed.clear()
    progress.read()
    assert sum(map(len, parsed)) <= MOST_PACKED_BYTES + PILE_BYTES
    assert progress.usable
    assert (progress.text, list(progress.ids)) == ("a" * 5000, list(range(5000)))


def test_an_answer_beyond_the_stated_bound_is_let_go():
    progress = Progress(usable=True)
    record(progress, event(chunk("a" * MOST_KEPT)))
    assert progress.usable and len(progress.text) == MOST_KEPT
    record(progress, event(chunk("a")))
    progress.read()
    assert not progress.usable and not progress.text


def test_a_resume_after_reasoning_has_a_form_that_the_first_release_refuses():
    for delta, sent_chars in ({}, 2), ({"reasoning_content": "Hmm"}, {"content": 2}):
        progress, sent = Progress(usable=True), chunk("Hi", chat=True, **delta)
        progress.dialect, sent["choices"][0]["token_ids"] = "native", [7]
        record(progress, event(sent))
        progress.read()
        resume = from_ids(Body(Route.CHAT, {}), progress).get("resume", dict, {})
        assert (resume["sent_chars"], resume["output_ids"]) == (sent_chars, [7])
