"""Fetch the model, start the services, show a first answer, and keep them running."""

import asyncio
import contextlib
import gc
import io
import signal
import sys
import time
from typing import Any

import aiohttp

from pdcore.auth import bearer
from pdcore.errors import FatalError
from pdcore.logs import printable
from pdcore.processes import usable_cores
from pdcore.serving import listen, stop_signal
from pdgate.up.children import Child
from pdgate.up.machine import Ports, count_gpus
from pdgate.up.plan import Machine, Plan, make_plan
from pdgate.up.sample import Answer, Sample
from pdgate.up.settings import UpSettings
from workers.checkpoint import open_checkpoint
from workers.extra import require_worker_extra

_POLL_S = 0.2
_POLL_TIMEOUT_S = 5
_EXIT_S = 5.0
"""The time that a service gets to exit, beyond its time to drain."""


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not stop the cluster.
        print(text, end="", flush=True)


def _say(line: str) -> None:
    _write(printable(line) + "\n")


def _state_of(worker: dict[str, Any]) -> str:
    """A listed worker's state in words, with its role and the reason if that can change."""
    state, reason = worker["state"], worker["reason"]
    if worker["next_role"]:
        return f"is becoming a {worker['next_role']}"
    if state == "ready" and (worker["auto_role"] or worker["role_changes"]):
        state, reason = f"ready as a {worker['role']}", reason or worker["role_reason"]
    return ": ".join(filter(None, (state, reason)))


async def run(settings: UpSettings) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Until a service runs there is nothing to tidy up, and a download cannot be cancelled.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    require_worker_extra()
    listen(settings.host, settings.port).close()
    machine = Machine(usable_cores(), 0 if settings.device == "cpu" else count_gpus())
    with Ports() as ports:
        plan = make_plan(settings, machine, ports.take)
        sample = Sample(settings, chat=_fetch_model(settings))
        timeout = aiohttp.ClientTimeout(total=_POLL_TIMEOUT_S)
        async with aiohttp.ClientSession(timeout=timeout) as http:
            return await _Cluster(settings, plan, http).run(sample)


def _fetch_model(settings: UpSettings) -> bool:
    """Download it once for all workers, and check it. Returns whether it has a chat template."""
    from workers.api.text import load_text  # These need the `worker` extra.
    from workers.node.model import layout_of

    _say(f"Opening {settings.model_path}")
    checkpoint = open_checkpoint(settings.model_path)
    layout_of(checkpoint, settings)  # This refuses a bad layout before any rank starts.
    gc.collect()  # This closes the hub's progress bars, which could otherwise be drawn again.
    flags = settings.chat_template, settings.tool_call_parser, settings.reasoning_parser
    return load_text(checkpoint.folder, checkpoint.config.vocab_size, *flags).template is not None


class _Cluster:
    def __init__(self, settings: UpSettings, plan: Plan, http: aiohttp.ClientSession) -> None:
        self._settings, self._plan, self._http = settings, plan, http
        self._router, *self._workers = (
            Child(service, plan.secrets, label_lines=settings.log_format == "text")
            for service in (plan.router, *plan.workers)
        )
        self._names = {worker.url: worker.name for worker in plan.workers}
        self._states: dict[str, str] = {}
        self._started = time.monotonic()
        self._router_answers = asyncio.Event()
        self._serving = False

    async def run(self, sample: Sample) -> int:
        stop = stop_signal()
        _say(f"Starting a router and {', '.join(self._names.values())} on {self._plan.devices}")
        # Any order would work, but a worker that is early warns that its registry is down.
        workers = (child.supervise(_say, after=self._router_answers) for child in self._workers)
        work = [stop.wait(), self._serve(sample), self._router.supervise(_say), *workers]
        tasks = _, serving, *_ = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            serving.cancel()
            await self._stop()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return 130 if self._settings.check and serving.cancelled() else 0

    async def _serve(self, sample: Sample) -> None:
        """Show a first answer, and then report changes. It returns only under `--check`."""
        await self._until_ready()
        try:
            await self._show(sample)
        except FatalError as error:
            if self._settings.check:
                raise
            _say(f"Warning: {error}")
        if self._settings.check:
            _say("The check passed.")
            return
        self._serving = True
        for child in (self._router, *self._workers):
            child.restartable = True
        url = self._settings.url
        _say(f"Serving at {url}/v1, with a live view at {url}/dashboard. Ctrl-C stops it. Try:")
        _write(f"\n{sample.curl()}\n\n")
        if self._settings.follows_load:
            _say("To watch the roles change, send long prompts, and then ask for long answers:")
            _write(f"\n{sample.bench_commands()}\n\n")
        while True:
            await asyncio.sleep(5 * _POLL_S)
            await self._poll()

    async def _until_ready(self) -> None:
        limit = self._settings.dist_timeout
        try:
            async with asyncio.timeout(limit):
                while not await self._poll():
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            late = self._not_ready()
            who = ", ".join(late) if late and self._router_answers.is_set() else "the router"
            raise FatalError(f"{who} did not come up in {limit:g} s (--dist-timeout)") from None

    async def _poll(self) -> bool:
        """Print changes in the workers' states. Returns whether the whole cluster is ready."""
        url, token = self._settings.url, bearer(self._settings.cluster_token)
        try:
            async with self._http.get(f"{url}/workers", headers=token) as response:
                listed = (await response.json())["workers"] if response.ok else []
            async with self._http.get(f"{url}/readiness") as response:
                routing = response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False  # The router is starting, or its supervisor will report its death.
        self._router_answers.set()
        for worker in listed:
            name, state = self._names.get(worker["url"]), _state_of(worker)
            if name and self._states.get(name) != state:
                self._states[name] = state
                _say(f"{time.monotonic() - self._started:6.1f} s  {name} ({worker['url']}) {state}")
        has_prefill = any(worker["role"] == "prefill" for worker in listed)
        return routing and not self._not_ready() and (has_prefill or not self._settings.hands_off)

    def _not_ready(self) -> list[str]:
        states = {name: self._states.get(name, "") for name in self._names.values()}
        return [name for name, state in states.items() if not state.startswith("ready")]

    async def _show(self, sample: Sample) -> None:
        _write(f"\n> {sample.prompt}\n")
        try:
            answer = await sample.stream(self._http, _write)
        finally:
            _write("\n\n")
        # A decode that cannot reach a prefill gives the same text, so check who answered.
        if self._settings.hands_off and answer.prefill == answer.decode:
            raise FatalError("a decode answered the sample alone: the hand-off does not work")
        _say(self._summary(answer))

    def _summary(self, answer: Answer) -> str:
        legs = [self._names.get(leg, leg) for leg in dict.fromkeys((answer.prefill, answer.decode))]
        words = f"{' -> '.join(legs)}: first token after {answer.first_token_s:.2f} s"
        if (rest := answer.total_s - answer.first_token_s) > 0:
            words += f", then {(answer.tokens - 1) / rest:.0f} tokens/s"
        return words + "."

    async def _stop(self) -> None:
        """The router drains first, while the workers that its requests need are still there."""
        if self._serving:
            _say("Stopping once open requests have ended. Ctrl-C again stops at once.")
        for child in self._workers:
            child.muted = True  # Workers would only report that the router and peers are gone.
        await self._router.stop(_EXIT_S + self._settings.grace_period * self._serving)
        await asyncio.gather(*(child.stop(_EXIT_S) for child in self._workers))
