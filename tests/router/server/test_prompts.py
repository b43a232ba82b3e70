"""Shares are charged on a prompt's estimated size, so a client must not be able to shrink it."""

import json

import pytest

from router.placement.prefixes import PrefixIndex, Prompt
from router.request.bodies import Body, Route
from router.server.prompts import prompt_of

URL = "data:image/png;base64," + "A" * 400_000


def chat(content, **fields):
    body = {"messages": [{"role": "user", "content": content}], **fields}
    return prompt_of(Body.parse(Route.CHAT, json.dumps(body).encode()))


@pytest.mark.parametrize("text", [URL[14:], URL, json.dumps({"image_url": {"url": URL}})], ids=len)
def test_text_that_looks_like_media_counts_as_text(text):
    assert chat(text).tokens > 100_000
    assert chat([{"type": "text", "text": text}]).tokens > 100_000


@pytest.mark.parametrize("kind", ["image_url", "video_url", "audio_url"])
@pytest.mark.parametrize("value", [URL, {"url": URL}, {"detail": "low", "url": URL}], ids=len)
def test_a_media_part_counts_as_one_image(kind, value):
    assert chat([{"type": kind, kind: value}]).tokens == pytest.approx(1000, rel=0.05)


def test_tools_count_and_are_cached_as_the_start_of_the_prompt():
    tools, cache = [{"description": "word" * 20_000}], PrefixIndex(10**6)

    assert cache.add(chat("one", tools=tools), 1000) == pytest.approx(20_000, rel=0.01)
    assert cache.uncached(chat("another", tools=tools)) < 1100
    assert cache.uncached(chat("one", tools=[{"name": "f"}, *tools])) > 20_000


@pytest.mark.parametrize("cut", [1, 256, 700, 2048])
def test_a_head_is_hashed_as_if_it_were_joined_to_the_text(cut):
    text = bytes(range(256)) * 8

    assert Prompt.of(text[cut:], 9, head=text[:cut]) == Prompt.of(text, 9)
