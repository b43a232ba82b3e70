"""A router with two edge processes. Each start costs seconds, so a test checks several things."""

import asyncio
import contextlib
import gzip
import json
import signal

import aiohttp
import psutil

from router.processes import parent
from testing.waiting import until
from tests.router.puppets import COMPLETIONS, MODEL, Call, answer, hold
from tests.router.tenants.config_file import ConfigFile, key, reload_quickly


class Client:
    """One connection that is kept alive, and so stays at one edge."""

    def __init__(self, stage):
        self.url, self.http = stage.url, aiohttp.ClientSession()

    def ask(self, tenant=None, headers=None, **fields):
        body = json.dumps({"model": MODEL, "prompt": "Hi"} | fields)
        return Call(self.http, self.url + COMPLETIONS, body, key(tenant) if tenant else headers)


def edges_of(stage):
    children = psutil.Process(stage.router.pid).children()
    return sorted(filter(is_alive, children), key=lambda child: child.cmdline()[-3])


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


async def spread(stage):
    return [await stage.metric("process_connections", process=number) for number in "01"]


@contextlib.asynccontextmanager
async def a_client_at_each_edge(stage, tenant=None):
    """In the order of the edges' numbers."""
    clients = {}
    async with contextlib.AsyncExitStack() as stack:
        while len(clients) < 2:  # a connection of the test's own may still be counted
            before, client = await spread(stage), Client(stage)
            await stack.enter_async_context(client.http)
            assert (await client.ask(tenant)).status == 200
            after = await spread(stage)
            clients.setdefault(int(after[1] > before[1]), client)
        yield clients[0], clients[1]


async def test_two_edges_act_as_one_router(stage, tmp_path):
    config = ConfigFile(tmp_path / "router.yaml")
    tenants = {"free": {}, "narrow": {"max_concurrent": 1}, "rare": {"requests_per_minute": 5}}
    flags = (*config.write(**tenants), "--max-concurrent-requests", 2, "--queue-size", 1)
    await stage.start(*flags, "--processes", 2, layout="PDD", prepare=reload_quickly)

    async with a_client_at_each_edge(stage, "free") as clients:
        await limits_are_exact(stage, *clients)
        await admission_and_aborts_are_shared(stage, *clients)
        await a_broken_stream_is_resumed(stage, clients[0])
        await the_parent_sees_the_real_caller(stage)

        config.write(new={})
        await until(lambda: "reloaded the configuration" in stage.router.log)
        for client in clients:
            assert [(await client.ask(name)).status for name in ("new", "free")] == [200, 401]

        await a_drain_lets_streams_finish(stage, *clients)


async def limits_are_exact(stage, one, other):
    statuses = [(await client.ask("narrow")).status for client in (one, other) * 25]
    assert statuses == [200] * 50

    calls = [await client.ask("rare") for client in (one, other) * 4]
    assert [call.status for call in calls] == [200] * 5 + [429] * 3
    left = [call.headers["x-ratelimit-remaining-requests"] for call in calls]
    assert left == list("43210000") and "Retry-After" in calls[-1].headers
    assert (await one.ask("rare", n="invalid")).status == 429

    assert await stage.metric("tenant_requests_total", tenant="rare", status="429") == 4
    assert await stage.metric("tenant_tokens_total", tenant="narrow", kind="completion") == 100
    served = sum(leg.puppet.role == "decode" for leg in stage.legs)
    assert await stage.metric("requests_total", status="200") == served
    assert await stage.metric("tokens_total", kind="prompt") == 5 * served


async def admission_and_aborts_are_shared(stage, one, other):
    stage.script("decode", hold)
    stage.legs.clear()
    running = [client.ask("free", rid="job") for client in (one, other)]
    await until(lambda: len(stage.legs) == 4)
    # Only one process could make sure that an engine gets no name twice.
    assert "job" not in [leg.body["rid"] for leg in stage.legs]
    queued = one.ask("free")
    await until(lambda: stage.metric("requests_queued"))
    assert (await other.ask("free")).error["code"] == "overloaded"

    stage.script("decode", answer)
    aborted = await stage.router.post("/abort_request", {"rid": "job"}, headers=key("free"))

    assert aborted.json() == {"aborted": 2}
    assert [(await call).status for call in (*running, queued)] == [499, 499, 200]
    await stage.at_rest()


async def a_broken_stream_is_resumed(stage, client):
    stage.script("decode", hold)
    stage.legs.clear()
    call = client.ask("free", stream=True, max_tokens=9)
    (first := await stage.next_leg("decode")).say("a", " b")
    await call.has("a b")
    stage.script("decode", lambda leg: leg.finish(" c"))

    first.reset()

    assert (await call).text == "a b c" and stage.legs[-1].puppet is not first.puppet
    assert await stage.metric("attempt_failures_total", kind="lost") == 1
    assert await stage.metric("resumes_total") == 1
    record = await stage.router.get(f"/requests/{call.headers['x-request-id']}")
    assert len(record.json()["attempts"]) == 2
    stage.script("decode", answer)


async def the_parent_sees_the_real_caller(stage):
    """With no token, only a caller on this machine may change the cluster."""
    router, order = stage.router, gzip.compress(b'{"abort_all": true}')
    packed = {"content": order, "headers": {"Content-Encoding": "gzip"}}
    assert (await router.post("/abort_request", **packed)).json() == {"aborted": 0}
    proxied = await router.post("/flush_cache", headers={"X-Forwarded-For": "192.0.2.1"})
    assert proxied.status_code == 403
    assert (await router.post("/abort_request", content=b" " * 2**17)).status_code == 413
    head = await router.request("HEAD", "/health")
    assert (head.status_code, head.content) == (200, b"")
    assert (await router.get(COMPLETIONS)).status_code == 405


async def a_drain_lets_streams_finish(stage, *clients):
    stage.script("decode", hold)
    stage.legs.clear()
    calls, edges = [client.ask("new", stream=True) for client in clients], edges_of(stage)
    legs = [await stage.next_leg("decode") for _ in calls]

    for process in (*edges, psutil.Process(stage.router.pid)):  # as systemd does
        process.send_signal(signal.SIGTERM)
    await stage.router.answers("/readiness", 503)
    assert {(await client.ask("new")).error["code"] for client in clients} == {"draining"}
    for leg in legs:
        leg.finish("ok")

    assert [(await call).text for call in calls] == ["ok", "ok"]
    assert await stage.router.exited() == 0 and not any(map(is_alive, edges))


def notice_a_freeze_sooner():
    parent.FROZEN_S = 3.0


async def test_a_frozen_edge_costs_only_its_own_connections(stage):
    [worker] = await stage.start("--processes", 2, layout="B", prepare=notice_a_freeze_sooner)
    async with a_client_at_each_edge(stage) as (unlucky, lucky):
        not_text = {"x-smg-tenant-id": "caf\xe9", "x-smg-routing-key": "\xff"}
        reader, writer = await asyncio.open_connection("127.0.0.1", stage.router.port)
        body = b'{"prompt": "Hi", "max_tokens": %d}' % 10**30
        lines = "".join(f"{name}: {value}\r\n" for name, value in not_text.items())
        head = f"POST {COMPLETIONS} HTTP/1.0\r\n{lines}content-length: {len(body)}\r\n\r\n"
        writer.write(head.encode("latin-1") + body)
        assert (await reader.read()).startswith(b"HTTP/1.1 200")
        writer.close()

        worker.script, worker.legs = hold, []
        lost, kept = unlucky.ask(stream=True), lucky.ask(stream=True)
        await until(lambda: len(worker.legs) == 2)
        frozen, _ = edges_of(stage)
        frozen.suspend()
        held, worker.script = worker.legs[:], answer

        async with aiohttp.ClientSession() as http:
            body = json.dumps({"prompt": "Hi"})
            new = [Call(http, stage.url + COMPLETIONS, body, None) for _ in range(4)]
            assert [(await call).text for call in new] == ["ok"] * 4
            await until(lambda: any(leg.hung_up for leg in held), "the frozen edge to be killed")
            [leg] = [leg for leg in held if not leg.hung_up]
            leg.finish("whole")
            assert (await kept).text == "whole"
            assert isinstance((await asyncio.gather(lost, return_exceptions=True))[0], Exception)
            await stage.at_rest()
            assert await stage.metric("requests_total", status="500", owner="router") == 1

            async def connections_have_moved():
                await asyncio.gather(
                    *(Call(http, stage.url + COMPLETIONS, body, None) for _ in new)
                )
                counts = await spread(stage)
                return min(counts) >= 2

            await until(connections_have_moved, "kept-alive connections to reach the new edge")
            assert await stage.metric("process_restarts_total") == 1

    edges = edges_of(stage)
    edges[0].suspend()
    stage.router.signal(signal.SIGKILL)
    await until(lambda: not any(map(is_alive, edges)), "the edges to end with their parent")
