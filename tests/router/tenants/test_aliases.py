"""Aliases split conversations by weight, and keep each on one model."""

import json
from collections import Counter

import pytest

from router.request.bodies import Body, Route
from router.tenants.aliases import Aliases, conversation_of
from tests.router.puppets import CHAT

CONVERSATIONS = [b"%d" % number for number in range(4000)]


def rankings(**weights):
    aliases = Aliases()
    aliases.configure({"chat": weights})
    return [aliases.by_name["chat"].ranked(conversation) for conversation in CONVERSATIONS]


def shares(models):
    return {model: count / len(CONVERSATIONS) for model, count in Counter(models).items()}


def test_conversations_split_by_weight_also_when_a_model_is_missing():
    ranked = rankings(a=70, b=25, c=5, off=0)

    chosen = shares(models[0] for models in ranked)
    assert chosen == pytest.approx({"a": 0.7, "b": 0.25, "c": 0.05}, abs=0.02)
    without_a = shares(next(model for model in models if model != "a") for models in ranked)
    assert without_a == pytest.approx({"b": 25 / 30, "c": 5 / 30}, abs=0.02)


def test_a_growing_canary_keeps_the_conversations_that_it_has():
    pairs = zip(rankings(old=95, new=5), rankings(old=50, new=50), strict=True)

    assert {(a[0], b[0]) for a, b in pairs} == {("old", "old"), ("old", "new"), ("new", "new")}


def test_a_conversation_is_known_by_its_id_or_by_how_it_opens():
    def known_as(*said, headers=None):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": c} for r, c in zip(roles, said, strict=False)]
        body = Body.parse(Route.CHAT, json.dumps({"messages": messages}).encode())
        return conversation_of(body, "", headers or {})

    system, session = "Be brief. " * 1000, {"x-session-affinity": "one"}
    assert known_as(system, "Hi") == known_as(system, "Hi", "Hello", "Why?")
    assert known_as(system, "Hi") != known_as(system, "Ho")
    assert known_as(system, "Hi", headers=session) == known_as("", "Ho", headers=session)


async def test_an_alias_is_listed_counted_and_served_while_any_of_its_models_is(stage, config):
    old, new = await stage.add("null", model="old"), await stage.add("null", model="new")
    await stage.start(*config.write({"chat": {"old": 1, "new": 1, "absent": 8}}), layout="")

    async def ask_all():
        turns = [[{"role": "user", "content": str(number)}] for number in range(20)]
        calls = [await stage.ask(CHAT, model="chat", messages=turn) for turn in turns]
        assert {call.status for call in calls} == {200}
        return [call.headers["x-pdgate-decode"] for call in calls]

    card = (await stage.router.get("/v1/models/chat")).json()
    assert (card["id"], card["serving"]) == ("chat", True)
    assert await ask_all() == await ask_all()
    for name, puppet in (("old", old), ("new", new)):
        assert {leg.body["model"] for leg in puppet.legs} == {name}
        labels = {"alias": "chat", "model": name}
        assert await stage.metric("alias_requests_total", **labels) == len(puppet.legs)
        assert await stage.metric("alias_tokens_total", **labels) == 7 * len(puppet.legs)

    new.kill()
    assert set(await ask_all()) == {old.url}
    old.kill()
    assert (await stage.ask(CHAT, model="chat")).status in (502, 503)
