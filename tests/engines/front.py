"""A router in front of engines, and a client of it."""

import asyncio
import contextlib
import warnings
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
import openai

from testing.processes import Service
from testing.waiting import until
from tests.engines.fleet import MODEL

TEXT = "The capital of France is"
CHAT = [{"role": "user", "content": "Tell me a story about a lighthouse."}]


def listing(engine):
    """Only Mooncake has a port that its worker does not report."""
    if engine.role == "both":
        return ["--worker-urls", engine.url]
    named = engine.role == "prefill" and engine.dialect == "vllm-mooncake"
    return [f"--{engine.role}", engine.url, *([engine.side_port] if named else [])]


@dataclass
class Answer:
    """What a client has read so far, streamed or not."""

    texts: dict = field(default_factory=lambda: defaultdict(str))
    finishes: dict = field(default_factory=dict)
    ids: set = field(default_factory=set)
    usage: tuple | None = None
    roles: int = 0

    def add(self, part):
        self.ids.add(part.id)
        if usage := part.usage:
            self.usage = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
        for choice in part.choices:
            message = getattr(choice, "delta", None) or getattr(choice, "message", None)
            self.texts[choice.index] += (message.content if message else choice.text) or ""
            self.roles += bool(message and message.role)
            if choice.finish_reason:
                assert choice.index not in self.finishes
                self.finishes[choice.index] = choice.finish_reason

    def check(self, reference, prompts, max_tokens):
        """That it is the greedy answer to each prompt, with one id and the right usage."""
        answers = [reference.greedy(prompt, max_tokens) for prompt in prompts]
        assert self.texts == dict(enumerate(map(reference.decode, answers)))
        finishes = ["length" if len(ids) == max_tokens else "stop" for ids in answers]
        assert self.finishes == dict(enumerate(finishes))
        given, made = sum(len(reference.encode(p)) for p in prompts), sum(map(len, answers))
        assert self.usage == (given, made, given + made)
        assert len(self.ids) == 1 and self.roles == is_chat(prompts[0])


def is_chat(prompt):
    return isinstance(prompt[0], dict)


class Router(Service):
    def __init__(self, folder, http, fleet, *flags):
        super().__init__(folder, "router", *flags)
        self._fleet = fleet
        options = {"api_key": "none", "max_retries": 0, "timeout": 200, "http_client": http}
        self.client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", **options)

    async def ask(self, prompt, max_tokens=6, stream=False, answer=None, **options):
        """Greedy, by default. Pass an `answer` to watch it grow."""
        answer = answer or Answer()
        options = {"model": MODEL, "max_tokens": max_tokens, "temperature": 0} | options
        if stream:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        if is_chat(prompt):
            reply = await self.client.chat.completions.create(messages=prompt, **options)
        else:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                request = self.client.completions.create(prompt=prompt, **options)
            reply = await request
        if stream:
            async for chunk in reply:
                answer.add(chunk)
        else:
            answer.add(reply)
        return answer

    async def serves(self, prompt=TEXT, max_tokens=6, stream=False, **options):
        """Asks, and checks the answer against the reference."""
        answer = await self.ask(prompt, max_tokens, stream, **options)
        answer.check(self._fleet.reference, [prompt], max_tokens)

    @contextlib.asynccontextmanager
    async def asking(self, prompt, stream, **fields):
        """A long request whose client hangs up when the block ends."""
        path = "/v1/chat/completions" if is_chat(prompt) else "/v1/completions"
        body = {"model": MODEL, "messages" if is_chat(prompt) else "prompt": prompt}
        body |= {"max_tokens": 1800, "ignore_eos": True, "stream": stream} | fields
        async with aiohttp.ClientSession() as session:
            request = asyncio.ensure_future(session.post(self.url + path, json=body))
            await self.has_in_flight(1)
            yield request
            request.cancel()

    async def has_in_flight(self, count):
        async def has():
            return await self.metric("pdgate_router_requests_in_flight") == count

        await until(has, f"{count} requests in flight")

    async def worker(self, engine):
        """As `GET /workers` lists it."""
        listed = (await self.get("/workers")).json()["workers"]
        return next(worker for worker in listed if worker["url"] == engine.url)

    async def finds(self, state, *engines):
        async def states():
            listed = (await self.get("/workers")).json()["workers"]
            return {worker["url"]: (worker["state"], worker["reason"]) for worker in listed}

        async def all_are():
            found = await states()
            return all(found[engine.url][0] == state for engine in engines)

        try:
            await until(all_are, timeout=120 if self._fleet.real else 30)
        except AssertionError:
            raise AssertionError(f"not {state}: {await states()}") from None

    async def enlist(self, engine):
        posted = {"url": engine.url, "worker_type": engine.role}
        assert (await self.post("/workers", posted)).status_code == 202
        await self.finds("ready", engine)

    async def blamed(self):
        """The owners of the attempts that have failed."""
        name, owners = "pdgate_router_attempt_failures_total", ("prefill", "decode", "link")
        return {owner for owner in owners if await self.metric(name, owner=owner)}
