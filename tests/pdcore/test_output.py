"""No service waits for its stderr, and every line is either written or counted."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from functools import partial

import pytest

from pdcore import logs, output
from testing.cluster import complete
from testing.waiting import until

DROPPED = "pdgate_log_lines_dropped_total"


def fill(fd):
    os.set_blocking(fd, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(fd, b"\n" * 4096)
    os.set_blocking(fd, True)


class Pipe:
    """A named pipe that is full, and is read only when the test asks."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self._received = path, b""
        self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.writer = open(path, "w", encoding="utf-8")  # noqa: SIM115
        fill(self.writer.fileno())

    def lines(self):
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._reader, 2**16):
                self._received += data
        return list(filter(None, self._received.decode().split("\n")))

    def close(self):
        os.close(self._reader)
        self.writer.close()


@pytest.fixture
def pipe(tmp_path):
    with contextlib.closing(Pipe(tmp_path / "stderr")) as made:
        yield made


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_full_queue_drops_its_oldest_lines_and_counts_them(pipe, blocking):
    os.set_blocking(pipe.writer.fileno(), blocking)
    stream = output.QueuedStream(pipe.writer, max_bytes=1000)
    for number in range(1000):
        print("line", number, file=stream)

    await until(lambda: "line 999" in pipe.lines(), "the last line")
    numbers = [int(line.removeprefix("line ")) for line in pipe.lines()]
    assert numbers == sorted(set(numbers)) and numbers[-100:] == list(range(900, 1000))
    assert stream.dropped == 1000 - len(numbers) > 0


def test_lines_that_the_file_refuses_are_counted():
    with open("/dev/full", "w") as full:
        stream = output.QueuedStream(full)
        stream.write("one\ntwo\n")
        stream.drain()

    assert (stream.dropped, stream.caught_up) == (2, False)


async def test_the_log_says_how_many_lines_are_missing(pipe, monkeypatch):
    stream = output.QueuedStream(pipe.writer, max_bytes=1000)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure("test", logging.getLevelName(logging.root.level))
    for number in range(200):
        logging.error("line %d", number)
    await until(lambda: any("line 199" in line for line in pipe.lines()), "the last line")
    await until(lambda: stream.caught_up, "the writer to rest")

    logging.error("the end")
    await until(lambda: "the end" in pipe.lines()[-1], "the line after the gap")
    assert f" {stream.dropped} earlier log lines were dropped" in pipe.lines()[-2]


def send_output_to(path):
    """Run in a service before it starts. Its queue holds one line, so that it soon overflows."""
    if path:
        fd = os.open(path, os.O_WRONLY)
    else:
        reader, fd = os.pipe()
        os.close(reader)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    output.QueuedStream.__init__.__defaults__ = (1,)
    for _ in range(3):  # One is being written, one is queued, and one more must be dropped.
        print("an early line", file=output.queued(sys.stderr))


@pytest.mark.parametrize("target", ["/dev/full", None], ids=["a full disk", "a closed pipe"])
async def test_a_router_serves_while_its_log_cannot_be_written(services, target):
    router = await services.start("router", prepare=partial(send_output_to, target)).answers()

    await until(lambda: router.metric(DROPPED), "a dropped line")
    router.signal(signal.SIGTERM)
    assert await router.exited() == 0


async def test_every_service_serves_and_exits_while_nobody_reads_its_stderr(cluster, pipe):
    unread = {"prepare": partial(send_output_to, pipe.path)}
    registry = cluster.add_registry(**unread)
    router = cluster.add_router("--access-log", **unread)
    prefill, decode = (cluster.add_worker(role, **unread) for role in ("prefill", "decode"))
    await cluster.ready()

    for _ in range(5):
        assert len((await complete(router.url, "Hello", 4)).tokens) == 4
    everyone = [router, registry, prefill.leader, decode.leader]
    for service in everyone:
        assert await service.metric(DROPPED) > 0, service.arguments[0]

    os.kill((await decode.rank_pids())[0], signal.SIGKILL)
    assert await decode.leader.exited() == 1
    for service in everyone[:3]:
        service.signal(signal.SIGTERM)
    assert await asyncio.gather(*(service.exited() for service in everyone[:3])) == [0, 0, 0]


async def test_a_workers_last_line_is_its_incident_even_after_lines_were_dropped(cluster, pipe):
    worker = await cluster.add_worker("null", prepare=partial(send_output_to, pipe.path)).ready()
    await until(pipe.lines, "the worker's first line")

    os.kill((await worker.rank_pids())[0], signal.SIGKILL)

    assert await worker.leader.exited() == 1
    assert " ERROR " in pipe.lines()[-1] and "SIGKILL" in pipe.lines()[-1]
