"""Real `pdgate` processes for tests, forked from a server that has done the slow imports."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading

import httpx
import psutil

from pdcore import output
from testing.waiting import free_port, until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["testing.preload"])
_TLS = httpx.create_ssl_context()  # loading certificates for every client would be slow


def _wait_for_each_log_line():
    """A test that has seen an event can then find its line in the log, with no race."""
    queue = output.QueuedStream.write

    def write(stream, text):
        written = queue(stream, text)
        if text.endswith("\n"):
            stream.drain()
        return written

    output.QueuedStream.write = write


def _end_with_the_tests():
    """A test run that is killed, as for want of memory, cannot stop its services."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _main(arguments, environment, log_path, prepare, program):
    os.setsid()
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(environment)
    if program:
        os.execv(program[0], [*program, *arguments])
    if prepare:
        prepare()
    if os.path.samestat(os.fstat(2), os.fstat(log)):  # `prepare` may have sent stderr elsewhere.
        _wait_for_each_log_line()
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    from pdgate.cli import main

    sys.exit(main(arguments))


class Service:
    """One `pdgate COMMAND`, which can be stopped and started again on the same port.

    `prepare` is a picklable function that runs in the new process first. `program` is a command to
    run in place of this checkout's `pdgate`, such as another release's; `prepare` is then unused.
    """

    def __init__(
        self, folder, command, *flags, host="127.0.0.1", env=None, prepare=None, program=None
    ):
        self.host, self.port = host, free_port("::1" if ":" in host else "127.0.0.1")
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self.arguments = [command, "--host", host, "--port", str(self.port), *map(str, flags)]
        self.log_path = folder / f"{command}-{self.port}.log"
        self._environment, self._prepare, self._program = env or {}, prepare, program
        self._process = None

    def start(self):
        self.log_path.touch()
        arguments = (self.arguments, self._environment, str(self.log_path), self._prepare)
        process = _context.Process(target=_main, args=(*arguments, self._program))
        process.start()
        # One that failed to start has no pid, and psutil takes no pid for this process's own.
        self._process = process
        return self

    @property
    def pid(self):
        return self._process.pid

    @property
    def status(self):
        """The exit status, or None if it has not exited."""
        return self._process and self._process.exitcode

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """End it and its children, and wait for that."""
        if self._process is None or self.status is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        self._process.join(30)

    async def exited(self):
        await until(lambda: self.status is not None, f"{self.url} to exit")
        return self.status

    async def request(self, method, path, port=None, **options):
        base = self.url if port is None else f"{self.url.rpartition(':')[0]}:{port}"
        async with httpx.AsyncClient(verify=_TLS, trust_env=False, timeout=120) as http:
            return await http.request(method, base + path, **options)

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.request("POST", path, json=body, **options)

    async def answers(self, path="/health", status=200, timeout=120, **options):
        """Wait until a route gives this status."""

        async def check():
            assert self.status is None, f"{self.url} exited:\n{self.log[-3000:]}"
            with contextlib.suppress(httpx.TransportError):
                return (await self.get(path, **options)).status_code == status

        await until(check, f"{status} from {self.url}{path}", timeout)
        return self

    async def settled(self):
        """Wait until a router or a registry knows its workers."""

        async def check():
            return (await self.get("/workers")).json()["settled"]

        await until(check, f"{self.url} to settle")

    async def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families((await self.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Services(contextlib.AbstractContextManager):
    """Starts services, and ends them all on leaving."""

    def __init__(self, folder):
        self.folder, self.all = folder, []

    def make(self, command, *flags, **options):
        self.all.append(Service(self.folder, command, *flags, **options))
        return self.all[-1]

    def start(self, command, *flags, **options):
        return self.make(command, *flags, **options).start()

    def stop(self):
        for service in self.all:
            service.kill()

    def __exit__(self, *_):
        self.stop()
        for service in self.all:
            if service.log_path.exists():  # pytest shows this if the test failed
                print(f"--- {' '.join(service.arguments)}\n{service.log[-3000:]}")
