import asyncio
import json
import logging
import resource
import socket

import aiohttp
import psutil
import pytest
import uvloop
from aiohttp import web
from pydantic import SecretStr

from pdcore import logs
from pdcore.auth import require_admin
from pdcore.bodies import parse_object, read_body
from pdcore.errors import FatalError
from pdcore.serving import json_errors, json_response, listen, request_id, serving
from pdcore.tasks import AwakeClock, Tasks
from testing.waiting import until


@pytest.fixture
async def call():
    async def echo(request):
        token = request.query.get("token")
        require_admin(request, SecretStr(token) if token else None)
        return json_response(parse_object(await read_body(request, 10_000)))

    async def broken(request):
        raise KeyError("a secret")

    app = web.Application(middlewares=[json_errors])
    app.add_routes([web.route("*", "/echo", echo), web.post("/broken", broken)])
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with serving(app, listener), aiohttp.ClientSession() as http:

        async def post(path="/echo", data=b"{}", method="POST", **headers):
            async with http.request(method, url + path, data=data, headers=headers) as reply:
                return reply.status, await reply.json()

        yield post


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
async def test_json_reads_the_same_however_it_was_saved(call, encoding):
    assert await call(data='{"a": "é"}'.encode(encoding)) == (200, {"a": "é"})


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a":' + b"[" * 9000])
async def test_a_body_that_is_no_json_object_is_a_typed_error(call, body):
    status, reply = await call(data=body)
    assert (status, reply["error"]["code"]) == (400, "invalid_json")


async def test_a_body_that_is_not_compressed_as_it_says_is_a_typed_error(call):
    status, reply = await call(data=b"not gzip at all", **{"Content-Encoding": "gzip"})
    assert (status, reply["error"]["code"]) == (400, "invalid_body")


async def test_the_limit_holds_for_a_body_of_unstated_length(call):
    async def chunks(size):
        yield b"{" + b" " * (size - 2)
        yield b"}"

    assert (await call(data=chunks(10_000)))[0] == 200
    status, reply = await call(data=chunks(10_001))
    assert status == 413 and "10000" in reply["error"]["message"]


async def test_every_failure_is_json_and_an_internal_one_tells_nothing(call):
    assert (await call("/nowhere"))[1]["error"]["code"] == "not_found"
    status, reply = await call("/broken")
    assert status == 500 and "secret" not in json.dumps(reply)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://example.com", "Host": "example.com"},
        {"Host": "example.com", "method": "GET"},
        {"Sec-Fetch-Site": "cross-site"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
)
async def test_without_a_token_only_this_machines_programs_make_changes(call, headers):
    status, reply = await call(**headers)
    assert status == 403 and "--cluster-token" in reply["error"]["message"]
    assert (await call("/echo?token=t", Authorization="bearer t", **headers))[0] == 200
    assert (await call("/echo?token=t", Authorization="Bearer u"))[0] == 401


def test_a_port_in_use_is_one_clear_line():
    with listen("127.0.0.1", 0) as first, pytest.raises(FatalError, match=r"in use.*--port"):
        listen(*first.getsockname())


def test_a_request_id_that_is_unsafe_to_repeat_is_replaced():
    assert request_id({"x-request-id": "mine-1"}) == "mine-1"
    assert request_id({"x-request-id": "a\r\nb: c"}).isalnum()


@pytest.mark.parametrize("as_json", [False, True])
def test_a_users_text_cannot_forge_a_log_line(as_json):
    record = logging.makeLogRecord({"msg": "a\nERROR b\x1b[2J", "levelname": "INFO", "room": 7})
    line = logs._Formatter("worker", as_json).format(record)
    assert line.isprintable() and ('"room": 7' if as_json else "room=7") in line


async def test_a_tasks_owner_sees_its_exception_and_cancels_the_rest():
    async def fail():
        raise KeyError("planted")

    seen = asyncio.get_running_loop().create_future()
    async with Tasks(on_error=seen.set_result) as tasks:
        endless = tasks.start(asyncio.Event().wait(), "endless")
        tasks.start(fail(), "failing")
        assert isinstance(await seen, KeyError) and not endless.done()
    assert endless.cancelled()


def test_the_awake_clock_leaves_out_a_freeze():
    clock = AwakeClock(source=iter([0, 0.25, 60, 60.25]).__next__)
    assert [clock(), clock(), clock()] == [0.25, 0.75, 1.0]


def test_a_burst_of_connections_is_taken_in_a_few_turns_of_the_loop():
    async def taken_after(turns):
        listener = listen("127.0.0.1", 0)
        async with serving(web.Application(), listener) as server:
            clients = [socket.create_connection(listener.getsockname()) for _ in range(200)]
            for _ in range(turns):
                await asyncio.sleep(0)
            for client in clients:
                client.close()
            return len(server.connections)

    assert uvloop.run(taken_after(turns=10)) == 200


async def test_a_connection_waits_out_the_limit_of_open_files(services):
    registry = services.start("bootstrap")
    await registry.answers()
    process = psutil.Process(registry.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    reader, writer = await asyncio.open_connection("127.0.0.1", registry.port)
    writer.write(b"GET /health HTTP/1.0\r\n\r\n")
    await until(lambda: "Too many open files" in registry.log)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert b" 200 " in await reader.readline()
    writer.close()
