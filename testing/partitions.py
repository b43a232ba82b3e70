"""Silent packet loss on one path at a time, in a cluster with default settings and spares.

A registry, a router, two prefills and two decodes each have a network namespace of their own.
The tests check what came of each request, and `make partitions` also checks the delays.
"""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from testing.cluster import MODEL_NAME, complete, hand_off, prompts
from testing.traffic import clear_cases
from testing.waiting import until

PATHS = (
    *("router to prefill", "router to decode", "a link's control", "a link's KV"),
    *("router to registry", "decode to registry", "all to registry"),
)
SHORT, LONG = 8, 150
"""The tokens in an answer. The long answers are under way when the loss begins."""
BURST, BURST_GAP_S = 4, 0.4
TOKEN_BYTES = 1024
"""The KV of one token of the tiny model."""
_TOKEN = ("--cluster-token", "made-up-for-partitions")
_BEARER = {"Authorization": f"Bearer {_TOKEN[1]}"}


@dataclass
class Path:
    """One path, and what the log must say when it is cut."""

    cut: Callable
    workers: tuple
    """A request is on the path if it uses all of these. None is on a path to the registry."""
    witness: object
    """The service whose log must name the path, with all of `words` on one line."""
    words: tuple


@dataclass
class Result:
    """What came of one request."""

    id: str
    fault: str
    """Empty if the answer was the same as with no loss."""
    delay: float
    """The seconds that it took, less those that it takes with no loss."""
    workers: set
    on_path: bool = False


@dataclass
class Trial:
    results: list
    naming: str
    """The line of the log that names the path, or nothing."""
    misplaced_blame: list
    """The router's lines about failed attempts that do not name the path's workers."""

    @property
    def faults(self):
        return [result.fault for result in self.results if result.fault]

    def delays(self, on_path):
        return [result.delay for result in self.results if result.on_path == on_path]


class PartitionedCluster:
    def __init__(self, net, cluster):
        self.net, self.cluster = net, cluster
        self.registry = cluster.add_registry(*_TOKEN, **self._place())
        self.router = cluster.add_router(*_TOKEN, **self._place())
        self.prefills = [self._add_worker("prefill") for _ in range(2)]
        self.decodes = [self._add_worker("decode") for _ in range(2)]
        self._prompts, self._usual = {}, {}

    def _place(self):
        return dict(zip(("host", "prepare"), self.net.add_host(), strict=True))

    def _add_worker(self, role):
        host, prepare = self.net.add_host()
        return self.cluster.add_worker(role, *_TOKEN, hosts=[host], prepare=prepare)

    def path(self, name):
        prefill, decode, router, registry = (
            self.prefills[0],
            self.decodes[0],
            self.router,
            self.registry,
        )
        link = f"the link from prefill {prefill.url} to decode {decode.url}"

        def cut(service, *others, **ports):
            return lambda: self.net.losing(service.host, [x.host for x in others], **ports)

        def to_worker(worker):
            words = ("the path from the router to", worker.url)
            return Path(cut(worker.leader, router), (worker,), router, words)

        def on_link(words, **ports):
            ends = cut(prefill.leader, decode.leader, **ports)
            return Path(ends, (prefill, decode), router, (link, words))

        def to_registry(*services):
            return Path(
                cut(registry, *services), (), services[0], (f"registry {registry.url} cannot",)
            )

        return {
            "router to prefill": to_worker(prefill),
            "router to decode": to_worker(decode),
            "a link's control": on_link("control path", port=prefill.bootstrap_port),
            "a link's KV": on_link("KV path", spared_port=prefill.bootstrap_port),
            "router to registry": to_registry(router),
            "decode to registry": to_registry(decode.leader),
            "all to registry": to_registry(router, *(w.leader for w in self.cluster.workers)),
        }[name]

    async def start(self):
        """Wait for the cluster, and note how each kind of request fares with no loss."""
        self._prompts = {n: clear_cases(self.cluster.model, 16, n)[0][0] for n in (SHORT, LONG)}
        await self.healed()
        for kind in itertools.product((SHORT, LONG), (True, False)):
            started = time.monotonic()
            answer, _ = await self._ask(uuid.uuid4().hex, *kind)
            assert answer[0] == kind[0], answer
            self._usual[kind] = answer, time.monotonic() - started

    async def healed(self):
        """Wait until every link is up, and the router sends requests to every worker."""
        await self.cluster.ready(headers=_BEARER)
        for prefill, decode in itertools.product(self.prefills, self.decodes):

            async def linked(pair=(prefill, decode)):
                # If the decode refuses its leg, the prefill's would wait for --room-timeout.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(2):
                        legs = await hand_off(*pair, [5, 6, 7], 1, headers=_BEARER)
                    return not any(leg.error for leg in legs)
                return False

            await until(linked, f"a link from {prefill.url} to {decode.url}")
        unused = {worker.url for worker in self.cluster.workers}

        async def all_used():
            asking = [self._ask(uuid.uuid4().hex, SHORT, True) for _ in range(4 * BURST)]
            unused.difference_update(*(workers for _, workers in await asyncio.gather(*asking)))
            await asyncio.sleep(BURST_GAP_S if unused else 0)
            return not unused

        await until(all_used, "the router to use every worker")

    async def trial(self, name, seconds=0.0):
        """Send requests through a cut until the log names it, and for at least `seconds`.

        The cut is mended only when all of them have ended, so that none is saved by the mending.
        """
        path = self.path(name)
        await self.healed()
        marks = {service: len(service.log) for service in (self.router, path.witness)}

        def lines(service):
            return service.log[marks[service] :].splitlines()

        def naming():
            return next((x for x in lines(path.witness) if all(w in x for w in path.words)), "")

        tasks = self._burst(LONG)
        await asyncio.sleep(self._usual[LONG, True][1] / 4)
        with path.cut():
            began = time.monotonic()
            while time.monotonic() - began < (seconds if naming() else 30):
                tasks += self._burst(SHORT)
                await asyncio.sleep(BURST_GAP_S)
            results = await asyncio.gather(*tasks)
        urls = {worker.url for worker in path.workers}
        failures = [line for line in lines(self.router) if "an attempt failed" in line]
        about_path = [line for line in failures if urls and all(url in line for url in urls)]
        for result in results:
            moved = any(result.id in line for line in about_path)
            result.on_path = moved or bool(urls and urls <= result.workers)
        return Trial(results, naming(), [line for line in failures if line not in about_path])

    async def throttled_transfer(self, seconds):
        """Hand off a long prompt at a rate that makes it take about so long.

        Meanwhile the same prefill serves the other decode. Legs go straight to the workers, so no
        retry can hide a cut transfer. The first result is the slow one's.
        """
        await self.healed()
        prefill, (slow, other) = self.prefills[0], self.decodes
        long, short = prompts(1, 4000)[0][:1900], self._prompts[SHORT]
        usual = [await self._hand_off(prefill, *case) for case in ((slow, long), (other, short))]
        with self.net.throttling(slow.leader.host, len(long) * TOKEN_BYTES / seconds):
            task, others = asyncio.create_task(self._hand_off(prefill, slow, long)), []
            while not task.done():
                others.append(_compare("", usual[1], await self._hand_off(prefill, other, short)))
                await asyncio.sleep(BURST_GAP_S)
        return [_compare("", usual[0], task.result()), *others]

    async def _hand_off(self, prefill, decode, prompt):
        started = time.monotonic()
        legs = await hand_off(
            prefill, decode, prompt, 1, headers=_BEARER, cache_salt=uuid.uuid4().hex
        )
        return legs[0].error or legs[1].error or legs[1].tokens, time.monotonic() - started

    def _burst(self, tokens):
        return [asyncio.create_task(self._timed(tokens, n % 2 == 0)) for n in range(BURST)]

    async def _timed(self, tokens, stream):
        name, started = uuid.uuid4().hex, time.monotonic()
        answer, workers = "no answer within 60 s", set()
        with contextlib.suppress(TimeoutError):
            answer, workers = await asyncio.wait_for(self._ask(name, tokens, stream), 60)
        seconds = time.monotonic() - started
        return _compare(name, self._usual[tokens, stream], (answer, seconds), workers)

    async def _ask(self, name, tokens, stream):
        """Give the answer's length and text, or its error; and the workers that its reply names."""
        # The salt defeats the prefix caches, so that every request moves KV.
        prompt, fields = self._prompts[tokens], {"cache_salt": name}
        headers = {"x-request-id": name}
        if stream:
            reply = await complete(self.router.url, prompt, tokens, headers=headers, **fields)
            answer = reply.error or (len(reply.tokens), reply.text)
        else:
            fields |= {"model": MODEL_NAME, "prompt": prompt, "max_tokens": tokens}
            fields |= {"temperature": 0, "ignore_eos": True}
            url = f"{self.router.url}/v1/completions"
            async with aiohttp.request("POST", url, json=fields, headers=headers) as reply:
                body = await reply.json()
            answer = body.get("error") or (
                body["usage"]["completion_tokens"],
                body["choices"][0]["text"],
            )
        return answer, {reply.headers.get(f"x-pdgate-{role}") for role in ("prefill", "decode")}


def _compare(name, usual, found, workers=frozenset()):
    fault = "" if found[0] == usual[0] else str(found[0])
    return Result(name, fault, found[1] - usual[1], workers)
