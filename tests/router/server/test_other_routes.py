"""Embeddings, reranking, tokenizing, aborts, and the further names that an engine lists."""

import pytest

from testing.waiting import until
from tests.router.puppets import MODEL, hold

VECTORS = {"object": "list", "data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 3}}


@pytest.mark.parametrize(
    ("path", "reply"),
    [("/v1/embeddings", VECTORS), ("/v1/rerank", [{"score": 1}]), ("/tokenize", {"count": 2})],
)
async def test_a_request_goes_to_the_one_worker_that_has_its_route(stage, path, reply):
    *_, able = await stage.start("--disable-retries", layout="BBB")
    assert (await stage.ask(path, input="a")).status == 404
    able.routes[path] = reply

    for _ in range(3):
        call = await stage.ask(path, input="a")
        assert call.objects == [reply] and call.headers["x-pdgate-decode"] == able.url

    assert [leg.body for leg in able.calls if leg.path == path][-1] == {
        "model": MODEL,
        "input": "a",
    }
    await stage.serves()


async def test_a_pair_tokenizes_on_one_worker_and_does_not_embed(stage):
    puppets = await stage.start()
    for puppet in puppets:
        puppet.routes["/tokenize"] = {"count": 2}

    assert (await stage.ask("/tokenize", prompt="a")).objects == [{"count": 2}]
    refused = await stage.ask("/v1/embeddings", input="a")

    assert sum(leg.path == "/tokenize" for puppet in puppets for leg in puppet.calls) == 1
    assert refused.status == 404 and "embeds" in refused.error["message"]
    assert await stage.metric("handoffs_skipped_total") == 0


async def test_a_model_that_only_embeds_gets_no_generation(stage):
    embedder = await stage.add("null", model="vectors", is_generation=False)
    embedder.routes["/v1/embeddings"] = VECTORS
    await stage.start()

    assert (await stage.ask("/v1/embeddings", model="vectors", input="a")).status == 200
    assert (await stage.ask(model="vectors")).status == 400
    assert (await stage.ask(model=None)).status == 200 and not embedder.legs


async def test_an_adapter_is_served_by_the_workers_that_list_it(stage):
    plain, adapted = await stage.add("null"), await stage.add("null")
    adapted.routes["/v1/models"]["data"].append({"id": "poet", "owned_by": "sglang"})
    await stage.start("--any-model-name", layout="")

    for number in range(10):
        assert (await stage.ask(model="poet", prompt=str(number))).status == 200

    assert not plain.legs and {leg.body["model"] for leg in adapted.legs} == {"poet"}
    cards = (await stage.router.get("/v1/models")).json()["data"]
    assert [card["id"] for card in cards] == [MODEL, "poet"]
    assert (await stage.ask(model=None)).status == 200


async def test_requests_are_aborted_by_their_id_or_all_at_once(stage):
    _, decode = await stage.start("--api-key", "key", "--cluster-token", "token")
    decode.script, key = hold, {"Authorization": "Bearer key"}
    by_id = stage.ask(stream=True, headers=key | {"x-request-id": "one"})
    (await stage.next_leg("decode")).say("a")
    by_rid, other = stage.ask(rid="two", headers=key), stage.ask(headers=key)
    await by_id.has("a")
    await until(lambda: len(decode.legs) == 3)

    async def abort(secret, **order):
        headers = {"Authorization": f"Bearer {secret}"}
        reply = await stage.router.post("/abort_request", order, headers=headers)
        return reply.json().get("aborted", reply.status_code)

    assert [await abort("wrong", rid="one"), await abort("key", abort_all=True)] == [401, 401]
    assert [await abort("key", rid=name) for name in ("one", "two", "none")] == [1, 1, 0]
    assert (await by_id).error["code"] == (await by_rid).error["code"] == "aborted"
    assert not other.task.done() and await abort("token", abort_all=True) == 1
    assert (await other).status == 499
    await until(lambda: all(leg.hung_up for leg in decode.legs))
    await stage.at_rest()


async def test_an_answer_that_only_waits_for_its_reader_is_not_aborted(stage):
    (worker,) = await stage.start(layout="B")
    worker.script = lambda leg: leg.finish("x" * 2**24)
    call = stage.ask(rid="large")
    call.reading.clear()
    await until(lambda: call.raw)

    reply = await stage.router.post("/abort_request", {"rid": "large"})
    call.reading.set()

    assert reply.json() == {"aborted": 0} and len((await call).text) == 2**24
    await stage.serves()


async def test_an_engine_that_checks_the_clients_key_gets_it_on_side_calls_too(stage):
    puppets = await stage.start(layout="BB")
    stage.script("null", hold)
    call = stage.ask(stream=True, headers={"Authorization": "Bearer theirs"})
    (first := await stage.next_leg("null")).say("a")
    await call.has("a")
    first.reset()
    await stage.next_leg("null")
    call.task.cancel()

    def keys_at(path):
        legs = [leg for puppet in puppets for leg in puppet.calls if leg.path == path]
        return {leg.headers.get("authorization") for leg in legs}

    assert await until(lambda: keys_at("/abort_request")) == {"Bearer theirs"}
    assert keys_at("/tokenize") == {"Bearer theirs"}
