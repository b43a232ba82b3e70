"""Two edge processes act as one router. A start costs seconds, so these tests share a router."""

import gzip
import json
import os

import aiohttp
import pytest
import pytest_asyncio

from router.processes.child import Child
from router.processes.messages import LONGEST_TEXT, Book, BookAgain, Enter
from router.processes.parent import EdgeProcesses
from router.request.ids import LONGEST_ID
from testing.processes import Services
from testing.waiting import until
from tests.router.processes.edges import a_client_at_each_edge
from tests.router.puppets import COMPLETIONS, MODEL, Call, Stage, answer, hold
from tests.router.tenants.config_file import ConfigFile, key, reload_quickly

pytestmark = pytest.mark.asyncio(loop_scope="module")

TENANTS = {
    "free": {},
    "counted": {},
    "narrow": {"max_concurrent": 1},
    "rare": {"requests_per_minute": 5},
}
CAUGHT_UP, LONG_MESSAGE = "the parent catches up", "the parent got a long message"
ELSEWHERE = {"X-Forwarded-For": "192.0.2.1"}


def watch_the_parent():
    """Make it log each wait for its edges, and each long message about a request."""
    reload_quickly()
    catch_up, handle = EdgeProcesses.catch_up, Child._handle

    async def logged_catch_up(edges):
        os.write(2, f"{CAUGHT_UP}\n".encode())
        await catch_up(edges)

    def logged_handle(child, message):
        if isinstance(message, Enter | Book | BookAgain) and len(repr(message)) > 2 * LONGEST_TEXT:
            os.write(2, f"{LONG_MESSAGE}\n".encode())
        handle(child, message)

    EdgeProcesses.catch_up, Child._handle = logged_catch_up, logged_handle


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return ConfigFile(tmp_path_factory.mktemp("edges") / "router.yaml")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stage(config):
    flags = (*config.write(**TENANTS, old={}), "--api-key", "sk-operator", "--processes", 2)
    limits = ("--max-concurrent-requests", 2, "--queue-size", 1)
    with Services(config.path.parent) as services:
        async with aiohttp.ClientSession() as http:
            stage = Stage(services, http)
            await stage.start(*flags, *limits, layout="PDD", prepare=watch_the_parent)
            yield stage
            await stage.close()


@pytest_asyncio.fixture(loop_scope="module")
async def stage(shared_stage):
    """Each test must leave the router with nothing booked, and with no fault in its log."""
    stage, start = shared_stage, len(shared_stage.router.log)
    stage.script("decode", answer)
    yield stage
    await stage.at_rest()
    log = stage.router.log[start:]
    assert "Traceback" not in log and LONG_MESSAGE not in log


@pytest_asyncio.fixture(loop_scope="module")
async def clients(stage):
    async with a_client_at_each_edge(stage, "free") as clients:
        stage.legs.clear()
        yield clients


async def test_a_place_that_one_edge_frees_is_free_at_the_other(clients):
    assert [(await client.ask("narrow")).status for client in clients * 25] == [200] * 50


async def test_a_rate_limit_is_exact(stage, clients):
    calls = [await client.ask("rare") for client in clients * 4]

    assert [call.status for call in calls] == [200] * 5 + [429] * 3
    left = [call.headers["x-ratelimit-remaining-requests"] for call in calls]
    assert left == list("43210000") and "Retry-After" in calls[-1].headers
    assert (await clients[0].ask("rare", n="invalid")).status == 429
    assert await stage.metric("tenant_requests_total", tenant="rare", status="429") == 4


async def test_a_scrape_counts_what_every_edge_has_just_served(stage, clients):
    async def counts():
        served = await stage.metric("requests_total", status="200")
        return served, await stage.metric("tokens_total", kind="prompt")

    served, tokens = await counts()
    for client in clients * 3:
        await client.ask("counted")

    assert await counts() == (served + 6, tokens + 6 * 5)
    assert await stage.metric("tenant_tokens_total", tenant="counted", kind="completion") == 6 * 2


async def test_the_edges_share_one_queue(stage, clients):
    stage.script("decode", hold)
    running = [client.ask("free") for client in clients]
    legs = [await stage.next_leg("decode") for _ in running]
    queued = clients[0].ask("free")
    await until(lambda: stage.metric("requests_queued"))

    assert (await clients[1].ask("free")).error["code"] == "overloaded"

    stage.script("decode", answer)
    for leg in legs:
        leg.finish("ok")
    assert [(await call).text for call in (*running, queued)] == ["ok"] * 3


async def test_an_abort_reaches_every_edge(stage, clients):
    stage.script("decode", hold)
    calls = [client.ask("free", rid="job") for client in clients]
    for _ in calls:
        await stage.next_leg("decode")

    aborted = await stage.router.post("/abort_request", {"rid": "job"}, headers=key("free"))

    assert aborted.json() == {"aborted": 2}
    assert [(await call).status for call in calls] == [499, 499]


async def test_an_engine_never_gets_a_rid_since_two_edges_could_give_it_the_same(stage, clients):
    call = await clients[0].ask("free", rid="job")

    assert call.objects[0]["id"] == "job"
    assert (await stage.next_leg("decode")).body["rid"] != "job"


async def test_a_broken_stream_is_resumed(stage, clients):
    stage.script("decode", hold)
    call = clients[0].ask("free", stream=True, max_tokens=9)
    (first := await stage.next_leg("decode")).say("a", " b")
    await call.has("a b")
    stage.script("decode", lambda leg: leg.finish(" c"))

    first.reset()

    assert (await call).text == "a b c"
    assert (await stage.next_leg("decode")).puppet is not first.puppet
    record = await stage.router.get(f"/requests/{call.headers['x-request-id']}")
    assert len(record.json()["attempts"]) == 2
    assert await stage.metric("attempt_failures_total", kind="lost") == 1
    assert await stage.metric("resumes_total") == 1


async def test_a_reload_changes_the_keys_at_every_edge(stage, clients, config):
    async def statuses():
        return [(await client.ask(name)).status for client in clients for name in ("old", "new")]

    assert await statuses() == [200, 401] * 2
    config.write(**TENANTS, new={})
    await until(lambda: "reloaded the configuration" in stage.router.log)
    assert await statuses() == [401, 200] * 2


async def test_the_parent_sees_the_real_caller(stage):
    """With no token, only a caller on the router's machine may change the cluster."""
    assert (await stage.router.post("/flush_cache")).status_code == 200
    assert (await stage.router.post("/flush_cache", headers=ELSEWHERE)).status_code == 403


async def test_the_parents_routes_answer_as_they_do_in_one_process(stage):
    router, order = stage.router, gzip.compress(b'{"abort_all": true}')
    packed = {"content": order, "headers": {"Content-Encoding": "gzip"}}
    assert (await router.post("/abort_request", **packed)).json() == {"aborted": 0}
    assert (await router.post("/abort_request", content=b" " * 2**17)).status_code == 413
    head = await router.request("HEAD", "/health")
    assert (head.status_code, head.content) == (200, b"")
    assert (await router.get(COMPLETIONS)).status_code == 405


@pytest.mark.parametrize(
    ("method", "path", "refusal", "status"),
    [
        ("POST", "/abort_request", 401, 200),
        ("GET", "/get_loads", 401, 200),
        ("GET", "/requests", 403, 200),
        ("GET", "/requests/unknown", 403, 404),
    ],
)
async def test_only_a_call_that_is_let_in_waits_for_the_edges(stage, method, path, refusal, status):
    async def call(headers):
        before, body = stage.router.log.count(CAUGHT_UP), {"rid": "r"} if method == "POST" else None
        reply = await stage.router.request(method, path, json=body, headers=headers)
        return reply.status_code, stage.router.log.count(CAUGHT_UP) - before

    assert await call(ELSEWHERE) == (refusal, 0)
    assert await call(key("operator")) == (status, 1)


async def test_a_huge_rid_stays_at_its_edge(stage):
    call = await stage.ask(headers=key("free"), rid="r" * 2**22)

    assert call.text == "ok" and LONG_MESSAGE not in stage.router.log


async def test_the_longest_rid_can_be_aborted_however_it_is_spelt(stage):
    stage.script("decode", hold)
    stage.legs.clear()
    call = stage.ask(headers=key("free"), rid=(rid := "\U0001f600" * LONGEST_ID))
    await stage.next_leg("decode")

    aborted = await stage.router.post("/abort_request", {"rid": rid}, headers=key("free"))

    assert (aborted.json(), (await call).status) == ({"aborted": 1}, 499)


async def test_a_huge_user_id_stays_at_its_edge(stage):
    body = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    body["metadata"] = {"user_id": "u" * 60_000}

    call = await Call(stage.http, stage.url + "/v1/messages", json.dumps(body), key("free"))

    assert call.objects[0]["content"][0]["text"] == "ok"
    assert LONG_MESSAGE not in stage.router.log


async def test_a_workers_huge_refusal_is_cut_on_its_way_to_the_parent(stage):
    stage.script("decode", lambda leg: leg.refuse(400, param="p" * 2**20))

    call = await stage.ask(headers=key("free"))

    assert (call.status, call.error["param"]) == (400, "p" * LONGEST_TEXT)
