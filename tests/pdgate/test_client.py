"""The typed client against a real registry."""

import asyncio
from asyncio import to_thread

import pytest

from pdgate import client as client_module
from pdgate.client import Client, ClientError
from testing.waiting import free_port
from tests.bootstrap.conftest import start  # noqa: F401
from tests.bootstrap.servers import RegistryServer, Scripted, sglang


async def refusal(call, *arguments, **fields):
    with pytest.raises(ClientError) as caught:
        await to_thread(call, *arguments, **fields)
    return caught.value


async def test_a_worker_is_listed_read_changed_drained_and_removed(start):  # noqa: F811
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    engine = await start(Scripted(sglang("null")))
    with Client(f"127.0.0.1:{registry.port}", "t0ken\n") as client:
        added = await to_thread(client.add_worker, engine.url, role="regular")
        await registry.shows(engine.url, "ready")

        [worker] = await to_thread(client.workers)
        assert (worker.id, worker.role, worker.load.running) == (added.worker_id, "both", 0)
        assert (await to_thread(client.worker, engine.url)).id == worker.id
        assert (await to_thread(client.status)).serving
        assert await to_thread(client.incidents) == []
        assert (await to_thread(client.check, worker.id)).worker_id == worker.id
        changed = await to_thread(client.update_worker, worker.id, priority=3)
        assert "no effect in pdgate: priority" in changed.message

        await to_thread(client.drain, engine.url)
        await registry.shows(engine.url, "draining")
        await to_thread(client.remove_worker, worker.id)
        assert (await refusal(client.worker, worker.id)).status == 404


async def test_a_refusal_carries_the_servers_own_status_code_and_message(start):  # noqa: F811
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    with Client(registry.url, "wrong") as wrong, Client(registry.url, "t0ken") as right:
        denied = await refusal(wrong.status)
        bad = await refusal(right.add_worker, "127.0.0.1:1", role="chef")

    assert (denied.status, denied.code) == (401, "invalid_cluster_token")
    assert bad.status == 400
    assert "'prefill'" in str(bad)


async def test_a_server_that_is_absent_foreign_endless_or_slow_gives_an_error(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_REPLY_BYTES", 10_000)
    pieces = {b"/status": b"<html>", b"/workers": b"x" * 5000, b"/incidents": b" "}

    async def serve(reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + pieces[path])
        while path != b"/status" and not (reader.at_eof() or writer.is_closing()):
            writer.write(pieces[path])
            await asyncio.sleep(0.02)
        writer.close()

    port = free_port()
    with Client(f"127.0.0.1:{port}") as client, Client(f"127.0.0.1:{port}", timeout=0.2) as hasty:
        assert "connection refused" in str(await refusal(client.status))
        async with await asyncio.start_server(serve, "127.0.0.1", port):
            assert "not a pdgate router or registry" in str(await refusal(client.status))
            assert "over 10000 bytes" in str(await refusal(client.workers))
            assert "no answer within 0.2 s" in str(await refusal(hasty.incidents))


def test_a_token_that_cannot_be_sent_is_refused_without_being_quoted():
    with pytest.raises(ValueError, match=r"^the token must be one line of ASCII text$"):
        Client(token="secret\nmore")
