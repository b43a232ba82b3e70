"""Editing a body changes the named fields and nothing else; garbage gets a typed error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdcore.errors import ApiError
from router.dialects.resume import is_plain
from router.request.bodies import RESERVED, Body, Route
from router.request.scanning import MAX_BRACKETS, MAX_DEPTH
from router.server.batches import Batch
from router.server.prompts import prompt_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
texts = st.text('ab"\\[]{}é🙂\n ,:', max_size=6)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
names = texts | st.sampled_from(["bootstrap_host", "resume", "x"])
layouts = st.fixed_dictionaries(
    {"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 1])}
)


def joined(parts):
    return b"".join(map(bytes, parts))


@seeded
@given(st.dictionaries(names, values), layouts, st.dictionaries(names, texts), st.sets(names))
def test_an_edit_equals_the_same_edit_of_the_parsed_json(fields, layout, put, drop):
    body = Body.parse(Route.COMPLETIONS, json.dumps(fields, **layout).encode())
    expected = {k: v for k, v in fields.items() if k not in RESERVED and k not in drop} | put
    for parts in (body.parts(put, drop), body.edited(put, drop).parts()):
        assert json.loads(joined(parts), object_pairs_hook=list) == json.loads(
            json.dumps(expected), object_pairs_hook=list
        )


def take(route, raw):
    """All that the router does with a body before it is sent."""
    try:
        body = Body.parse(route, raw)
        batch = Batch.of(body)
        for sample in batch.split() if batch else [body]:
            assert prompt_of(sample).tokens > 0 and is_plain(sample) in (True, False)
            assert isinstance(json.loads(joined(sample.parts({"a": 1})).decode("latin-1")), dict)
    except ApiError as error:
        assert error.status == 400 and json.dumps(error.body())


READ = ["prompt", "text", "input_ids", "messages", "n", "seed", "stream", "sampling_params"]
READ += ["best_of", "vllm_xargs", "max_tokens", "response_format", "continue_final_message"]


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from(READ), values | st.just(2) | st.just(["a", "b"])))
def test_fields_of_any_type_are_taken_or_refused_with_a_400(fields):
    for route in (Route.COMPLETIONS, Route.CHAT, Route.GENERATE):
        take(
            route, json.dumps({"prompt": "a", "text": ["a", "b"], "messages": []} | fields).encode()
        )


@seeded
@given(st.integers(0, 70), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_bytes_are_taken_or_refused_with_a_400(at, lost, inserted):
    raw = b'{"prompt": ["a\\u00e9", "b"], "n": 2, "seed": 1, "x": {"y": [null]}}'
    take(Route.COMPLETIONS, raw[:at] + inserted + raw[at + lost :])


@seeded
@given(st.integers(MAX_DEPTH - 3, MAX_DEPTH + 3), texts)
def test_depth_is_counted_exactly_whatever_the_strings_hold(depth, text):
    value = text * 40
    for level in range(depth - 1):
        value = [text, value, text] if level % 2 else {text: value}
    raw = json.dumps({"x": value}).encode()
    if depth <= MAX_DEPTH:
        assert joined(Body.parse(Route.CHAT, raw).parts()) == raw
    else:
        with pytest.raises(ApiError, match="nested"):
            Body.parse(Route.CHAT, raw)


@pytest.mark.parametrize("more", [b"", b',"bootstrap_room":1'])
def test_a_large_prompt_is_sent_from_the_bytes_that_came_in(more):
    raw = b'{"prompt":"%b"%b}' % (b"x" * 2**20, more)
    parts = Body.parse(Route.COMPLETIONS, raw).parts({"bootstrap_room": 2})
    assert sum(len(part) for part in parts if not isinstance(part, memoryview)) < 100


def test_token_estimates_follow_the_kind_of_prompt():
    def tokens(route, **fields):
        return prompt_of(Body.parse(route, json.dumps(fields).encode())).tokens

    assert tokens(Route.COMPLETIONS, prompt="four" * 1000) == 1000
    assert tokens(Route.GENERATE, input_ids=[123456] * 1000) == pytest.approx(1000, rel=0.02)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**20}}
    assert tokens(Route.CHAT, messages=[{"content": [image]}]) == pytest.approx(1000, rel=0.05)


def test_brackets_are_limited_over_all_fields():
    many = b"[%b[]]" % (b"[]," * (MAX_BRACKETS // 2))
    assert Body.parse(Route.CHAT, b'{"a":%b}' % many).fields
    with pytest.raises(ApiError, match=str(MAX_BRACKETS)):
        Body.parse(Route.CHAT, b'{"a":%b,"b":%b}' % (many, many))


def test_n_cannot_multiply_large_sampling_params():
    def split(n):
        fields = {"text": "Hi", "sampling_params": {"n": n, "regex": "x" * 2**20}}
        return Batch.of(Body.parse(Route.GENERATE, json.dumps(fields).encode())).split()

    assert len(split(2)) == 2
    with pytest.raises(ApiError, match="sampling_params"):
        split(128)


@pytest.mark.parametrize(("seed", "seeds"), [(7, [7, 8, 9]), (-1, [-1, -1, -1])])
def test_samples_get_seeds_of_their_own_unless_the_seed_means_random(seed, seeds):
    body = Body.parse(Route.COMPLETIONS, json.dumps({"prompt": "a", "n": 3, "seed": seed}).encode())
    assert [sample.get("seed", int, 0) for sample in Batch.of(body).split()] == seeds
