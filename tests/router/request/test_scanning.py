"""The limits on a body's shape hold exactly, wherever the scan's slices happen to end."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdcore.bodies import mend_surrogates
from pdcore.errors import ApiError
from router.request import scanning
from router.request.bodies import MAX_DECODED_ENTRIES, Body, Route
from router.server.batches import Batch

texts = st.text('a"\\[]{}:,', max_size=5)
values = st.recursive(
    texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)
)


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(values, st.integers(1, 9), st.integers(1, 5))
def test_depth_is_judged_the_same_in_slices_of_any_size(value, slice_bytes, limit):
    with patch.multiple(scanning, SLICE_BYTES=slice_bytes, MAX_DEPTH=limit):
        try:
            list(scanning.scan(json.dumps(value).encode()))
        except ApiError:
            assert depth_of(value) > limit
        else:
            assert depth_of(value) <= limit


@given(st.lists(st.sampled_from(["\\", "u", "d83c", "\ud83c", "\udf00", "🙂", '"'])).map("".join))
def test_only_halves_of_characters_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    assert json.loads(mend_surrogates(json.dumps(text).encode())) == expected


def many_keys(count):
    return b",".join(b'"%d":0' % number for number in range(count))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (lambda: many_keys(50_000), "1024 fields"),
        (lambda: b'"text":[%b""]' % (b'"",' * 100_000), "limit of 256"),
        (lambda: b'"text":["",""],"priority":[%b0]' % (b"0," * 100_000), "one entry for each"),
        (
            lambda: b'"text":"","sampling_params":{%b}' % many_keys(MAX_DECODED_ENTRIES + 2),
            "entries",
        ),
        (lambda: b'"text":"","x":{%b"":0}' % (b'"":0,' * scanning.MAX_KEYS), "fields in all"),
        (lambda: b'"text":"%b"' % (b"\\ud83c" * 70_000), "broken Unicode"),
        (lambda: b'"text":"","stream":1.%b' % (b"0" * 2000), "characters long"),
    ],
)
def test_whatever_a_client_can_multiply_has_a_limit(fields, words):
    with pytest.raises(ApiError, match=words):
        Batch.of(Body.parse(Route.GENERATE, b"{%b}" % fields())).split()
