"""How the edge processes of a router end: by a drain, by a freeze, or with their parent."""

import asyncio
import json
import signal

import aiohttp
import psutil

from router.processes import parent
from testing.waiting import until
from tests.router.processes.edges import a_client_at_each_edge, edges_of, is_alive, spread
from tests.router.puppets import COMPLETIONS, MODEL, Call, answer, hold
from tests.router.tenants.config_file import ConfigFile, key
from tests.router.traffic.collector import TRACE, TRACEPARENT
from tests.router.traffic.reading import record_of


async def test_a_drain_lets_the_streams_of_every_edge_finish(stage):
    await stage.start("--processes", 2)
    async with a_client_at_each_edge(stage) as clients:
        stage.script("decode", hold)
        stage.legs.clear()
        calls, edges = [client.ask(stream=True) for client in clients], edges_of(stage)
        legs = [await stage.next_leg("decode") for _ in calls]

        for process in (*edges, psutil.Process(stage.router.pid)):  # as systemd does
            process.send_signal(signal.SIGTERM)
        await stage.router.answers("/readiness", 503)
        assert {(await client.ask()).error["code"] for client in clients} == {"draining"}
        for leg in legs:
            leg.finish("ok")

        assert [(await call).text for call in calls] == ["ok", "ok"]
        assert await stage.router.exited() == 0 and not any(map(is_alive, edges))


async def test_a_request_that_is_lost_with_its_edge_can_be_looked_up(stage, tmp_path):
    config = ConfigFile(tmp_path / "c.yaml").write(search={"max_concurrent": 1})
    [worker] = await stage.start("--processes", 2, "--log-format", "json", *config, layout="B")
    async with a_client_at_each_edge(stage, "search") as (unlucky, _):
        worker.script, worker.legs = hold, []
        headers = key("search", **TRACEPARENT, **{"x-request-id": "gone"})
        call = unlucky.ask(stream=True, headers=headers)
        await until(lambda: worker.legs)
        edges_of(stage)[0].kill()
        assert isinstance((await asyncio.gather(call, return_exceptions=True))[0], Exception)
        await until(lambda: '"gone"' in stage.router.log, "the lost request's log line")

    record = await record_of(stage.router, "gone")
    assert (record["model"], record["tenant"], record["status"]) == (MODEL, "search", 500)
    assert record["failure"]["code"] == "edge_lost"

    async def is_charted():
        tenants = (await stage.router.get("/traffic")).json()["tenants"]
        return "search" in tenants and tenants["search"]["errors"] > 0

    await until(is_charted)
    [line] = [json.loads(line) for line in stage.router.log.splitlines() if '"gone"' in line]
    assert (line["tenant"], line["code"]) == ("search", "edge_lost")
    assert line["trace_id"] == record["trace_id"] == TRACE
    worker.script = answer
    assert (await stage.ask(headers=key("search"))).status == 200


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
