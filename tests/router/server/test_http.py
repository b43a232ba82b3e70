"""HTTP as clients, proxies and engines really speak it."""

import asyncio
import codecs
import gzip
import json
import resource
import signal

import psutil
import pytest

from testing.waiting import until
from tests.router.puppets import CHAT, DONE, chunk, event, hold


def reply_with(headers, body, status=200):
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return lambda leg: leg.writer.write(
        b"HTTP/1.1 %d X\r\n%b\r\n%b" % (status, head.encode(), body)
    )


async def test_a_workers_own_headers_reach_the_client(stage):
    (worker,) = await stage.start("--disable-retries", layout="B")
    body = json.dumps(chunk("ok", "stop")).encode()
    own = {"Content-Length": len(body), "X-Build": "blue", "X-Hop": 1, "Connection": "x-hop"}
    worker.script = reply_with(own | {"Set-Cookie": "a=b", "X-Pdgate-Decode": "forged"}, body)

    headers = (await stage.ask()).headers

    assert (headers["x-build"], headers.getall("x-pdgate-decode")) == ("blue", [worker.url])
    assert "x-hop" not in headers and "set-cookie" not in headers
    worker.script = reply_with({"content-length": 2, "retry-after": 30}, b"{}", 429)
    assert (await stage.ask()).headers.getall("retry-after") == ["30"]


async def test_a_clients_headers_may_be_large_and_those_for_one_hop_stay_behind(stage):
    (worker,) = await stage.start(layout="B")
    large = {"Cookie": "a" * 10_000, "Authorization": "Bearer " + "b" * 10_000}

    call = await stage.ask(headers=large | {"Connection": "keep-alive, X-Hop", "X-Hop": "1"})

    assert call.status == 200 and worker.legs[0].headers["cookie"] == large["Cookie"]
    assert "x-hop" not in worker.legs[0].headers
    refused = await stage.ask(headers={"Cookie": "secret" * 10_000})
    assert (refused.status, refused.error["code"]) == (431, "header_too_large")
    assert b"secret" not in refused.raw


async def test_x_api_key_counts_as_the_bearer_key_and_is_not_passed_on(stage):
    (worker,) = await stage.start("--api-key", "ours", "--worker-api-key", "theirs", layout="B")

    assert (await stage.ask(headers={"x-api-key": "wrong"})).status == 401
    assert (await stage.ask(headers={"x-api-key": "ours"})).status == 200
    assert "ours" not in str(worker.legs[0].headers)


@pytest.mark.parametrize("padding", [0, 2**18])
async def test_half_an_emoji_is_served_as_a_replacement_character(stage, padding):
    (worker,) = await stage.start(layout="B")
    text = "x" * padding + "🙂 \\ud83c \ud83c, \udf00"

    assert (await stage.ask(CHAT, messages=[{"role": "user", "content": text}])).status == 200

    sent = worker.legs[0].body["messages"][0]["content"]
    assert sent == "x" * padding + "🙂 \\ud83c \ufffd, \ufffd"


async def test_replies_that_proxies_have_reshaped_give_the_same_answer(stage):
    (worker,) = await stage.start("--disable-retries", layout="B")
    events = event(chunk("a")) + event(chunk("b", "stop")) + DONE
    for headers, body in [
        ({"Content-Encoding": "gzip"}, gzip.compress(events)),
        ({}, events.replace(b"\n", b"\r")),
        ({}, codecs.BOM_UTF8 + events),
    ]:
        worker.script = reply_with(headers | {"Content-Length": len(body)}, body)
        call = await stage.ask(stream=True)
        assert call.raw.replace(b"\r", b"\n") == events


@pytest.mark.parametrize(("length", "status"), [({}, 200), ({"Content-Length": 999}, 502)])
async def test_a_close_ends_a_reply_only_if_it_stated_no_length(stage, length, status):
    (worker,) = await stage.start("--disable-retries", layout="B")
    write = reply_with({"Connection": "close"} | length, json.dumps(chunk("a", "stop")).encode())
    worker.script = lambda leg: (write(leg), leg.writer.close())

    assert (await stage.ask()).status == status


async def test_keep_alives_reach_a_client_before_its_first_token(stage):
    (worker,) = await stage.start("--keep-alive-interval-secs", 0.05, layout="B")
    worker.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("null")

    await until(lambda: call.raw.count(b": keep-alive\n\n") >= 2)
    leg.finish("a")

    assert (await call).raw.endswith(DONE) and call.text == "a"


async def test_tokens_that_were_sent_before_a_hang_up_are_counted(stage):
    (worker,) = await stage.start(layout="B")
    worker.script = lambda leg: leg.say(*"a" * 50)
    call = stage.ask(stream=True)
    await call.has("a" * 50)

    call.task.cancel()

    await stage.at_rest()
    assert await stage.metric("tokens_total", kind="completion") == 50


async def test_error_series_exist_before_the_first_error(stage):
    await stage.start()

    lines = (await stage.router.get("/metrics")).text.splitlines()

    for labels in ('owner="decode",route="/v1/completions",status="502"', 'kind="lost"'):
        assert any(
            labels in line and 'model="m"' in line and line.endswith(" 0.0") for line in lines
        )


@pytest.mark.parametrize(
    "sent", [b"", b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n"]
)
async def test_idle_connections_give_way_at_the_limit_of_open_files(stage, sent):
    (worker,) = await stage.start(layout="B")
    worker.script = hold
    call, leg = stage.ask(stream=True), await stage.next_leg("null")
    process = psutil.Process(stage.router.pid)
    process.rlimit(resource.RLIMIT_NOFILE, (128, process.rlimit(resource.RLIMIT_NOFILE)[1]))
    idle = [await asyncio.open_connection("127.0.0.1", stage.router.port) for _ in range(400)]
    for _, writer in idle:
        writer.write(sent)

    assert (await asyncio.wait_for(stage.router.get("/health"), 30)).status_code == 200

    leg.finish("kept")
    assert (await call).text == "kept"
    for _, writer in idle:
        writer.close()


async def test_sighup_does_not_end_the_router(stage):
    await stage.start()

    stage.router.signal(signal.SIGHUP)

    await until(lambda: "SIGHUP" in stage.router.log)
    await stage.serves()
