"""Properties of text that is released token by token."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.api.edge import VOCAB_SIZE, ids_of, tiny_text
from workers.api.transcript import StopRules, Transcript

VOCABULARY = tiny_text().vocabulary
words = st.text("eta 日🙂", min_size=1, max_size=4)
answers = st.lists(words, min_size=1, max_size=10).map(lambda w: [t for x in w for t in ids_of(x)])
thorough = settings(max_examples=400, deadline=None, derandomize=True)


def release(ids, **rules):
    transcript, pieces = Transcript(VOCABULARY, StopRules(len(ids), **rules)), []
    while not transcript.finish:
        pieces.append(transcript.add(ids[len(pieces)]))
    return transcript, pieces


def whole_characters(ids):
    return VOCABULARY.decode(ids).rstrip("\ufffd")


@thorough
@given(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=20))
def test_any_tokens_even_invalid_utf8_decode_as_they_do_all_at_once(ids):
    assert "".join(release(ids, skip_special=False)[1]) == VOCABULARY.decode(ids)


@thorough
@given(answers)
def test_a_character_is_released_whole_and_as_soon_as_it_is_whole(ids):
    transcript, pieces = release(ids)
    for count in range(len(ids)):
        assert "".join(pieces[: count + 1]) == whole_characters(ids[: count + 1])
        assert transcript.offsets[count] == len(whole_characters(ids[:count]))


@thorough
@given(answers, st.lists(words, min_size=1, max_size=3), st.integers(0, 6), st.booleans())
def test_stop_strings_end_the_text_where_a_search_of_the_whole_would(ids, stops, least, keep):
    transcript, pieces = release(ids, stops=tuple(stops), min_tokens=least, keep_stop=keep)
    expected = VOCABULARY.decode(ids), len(ids), "length"
    for count in range(least + 1, len(ids) + 1):
        before, text = whole_characters(ids[: count - 1]), whole_characters(ids[:count])
        found = [
            (start, start + len(stop))
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > len(before)
        ]
        if found:
            expected = text[: min(found)[keep]], count, "stop"
            break
    assert ("".join(pieces), len(pieces), transcript.finish) == expected


@thorough
@given(answers, st.lists(words, min_size=1, max_size=3))
def test_only_what_could_become_a_stop_string_is_held_back(ids, stops):
    pieces = release(ids, stops=tuple(stops))[1]
    for count in range(1, len(pieces)):
        held = whole_characters(ids[:count]).removeprefix("".join(pieces[:count]))
        assert any(stop.startswith(held) for stop in stops)


def test_a_stop_token_is_counted_but_shown_only_on_request():
    ids = ids_of("a.b")
    for keep, shown in [(False, "a"), (True, "a.")]:
        transcript, pieces = release(ids, stop_ids=frozenset(ids[1:2]), keep_stop=keep)
        assert ("".join(pieces), transcript.ids, transcript.matched) == (shown, ids[:2], ids[1])
