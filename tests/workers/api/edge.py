"""The API on a real socket, in front of an engine that follows a script."""

import asyncio
import contextlib
import functools
from pathlib import Path

import httpx
from aiohttp import web

from pdcore.serving import json_errors, listen, serving
from testing.models import tiny_model
from workers.api.routes import add_routes
from workers.api.text import load_text
from workers.engine.jobs import StepOutput
from workers.messages import Token

CONTEXT, POOL, BODY_LIMIT, VOCAB_SIZE = 400, 300, 100_000, 320
_TLS = httpx.create_ssl_context()


@functools.cache
def tiny_text(**generation):
    return load_text(Path(tiny_model(generation=generation)), VOCAB_SIZE)


def ids_of(text):
    return tiny_text().vocabulary.encode(text, False, 10_000)


def scored(token, position, alternatives):
    """Made-up logprobs that depend on the position, as a model's do."""
    if alternatives is None:
        return Token(token)
    return Token(token, -position / 8, [(100 + i, -position / 16 - i) for i in range(alternatives)])


class ScriptedBackend:
    """Answers every job with `script`: token ids, an exception to raise, or an event to await."""

    def __init__(self):
        self.script, self.cached_tokens = ids_of("one two three four five six seven eight"), 0
        self.context = CONTEXT, POOL
        self.jobs, self.open = [], 0

    def max_context(self):
        return self.context

    def script_for(self, job):
        return self.script

    @contextlib.asynccontextmanager
    async def generate(self, job):
        self.jobs.append(job)
        self.open += 1
        try:
            async with contextlib.aclosing(self._steps(job)) as steps:
                yield steps
        finally:
            self.open -= 1

    async def _steps(self, job):
        assert len(job.output) < job.max_tokens
        count, scores = len(job.output), None
        if job.prompt_logprobs is not None:
            scores = [scored(t, i, job.prompt_logprobs) for i, t in enumerate(job.prompt)][1:]
        for item in self.script_for(job)[count:]:
            if isinstance(item, Exception):
                raise item
            if isinstance(item, asyncio.Event):
                await item.wait()
                continue
            token = scored(item, len(job.prompt) + count, job.sampling.logprobs)
            count += 1
            finish = (
                "stop" if item in job.stop_ids else "length" if count == job.max_tokens else None
            )
            first = count == len(job.output) + 1
            yield StepOutput(token, finish, self.cached_tokens * first, scores if first else None)


@contextlib.asynccontextmanager
async def edge(backend, role="decode", text=None):
    app, listener = web.Application(middlewares=[json_errors]), listen("127.0.0.1", 0)
    options = {"default_bootstrap_port": 8998, "max_body_bytes": BODY_LIMIT}
    add_routes(app, backend, text or tiny_text, model_name="org/tiny", role=role, **options)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    client = httpx.AsyncClient(base_url=url, verify=_TLS, trust_env=False, timeout=60)
    async with serving(app, listener), client:
        yield client
