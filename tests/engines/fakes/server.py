"""What the fakes share: serving, the OpenAI shapes, and making tokens."""

import argparse
import asyncio
import contextlib
import functools
import json
import math
import os
import time
import uuid
from collections import Counter

import aiohttp
from aiohttp import web

from tests.engines.fakes import chat, model
from tests.engines.fakes.scheduler import Scheduler, start_rank

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
KEEP_ALIVE_S = 5
_TYPES = {
    "max_tokens": int,
    "max_completion_tokens": int,
    "min_tokens": int,
    "n": int,
    "temperature": int | float,
    "stream_options": dict,
}


class Refusal(Exception):
    def __init__(self, status, message, kind=None, param=None):
        super().__init__(message)
        kind = kind or ("BadRequestError" if status < 500 else "InternalServerError")
        self.status = status
        self.fields = {"message": message, "type": kind, "param": param, "code": status}


def version(newest):
    """The release that a fake plays, which `FAKE_VERSION` can make an older one."""
    return os.environ.get("FAKE_VERSION", newest)


def is_before(*release):
    played = os.environ.get("FAKE_VERSION")
    return bool(played) and tuple(map(int, played.split("."))) < release


def parser():
    flags = argparse.ArgumentParser(allow_abbrev=False)
    for name in "--host", "--served-model-name", "--api-key":
        flags.add_argument(name)
    flags.add_argument("--port", type=int)
    return flags


def check_types(body):
    for name, kind in _TYPES.items():
        if not isinstance(body.get(name), kind | None):
            raise Refusal(400, f"1 validation error: body.{name}", "Bad Request")


def render(body, appends):
    try:
        return chat.render(body, appends)
    except ValueError as error:
        raise Refusal(400, str(error)) from None


class Job:
    """One generation request, and the shapes of its reply."""

    APPENDS = False
    """Whether a message to be continued bypasses the chat template."""

    def __init__(self, request, body, max_model_len, unlimited=False):
        """With `unlimited`, a request that has no limit runs to the end of the context."""
        check_types(body)
        self.request, self.body, self.chat = request, body, request.path == CHAT
        self.id = f"{'chatcmpl' if self.chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.created, self.streams = int(time.time()), bool(body.get("stream"))
        self.stream_options = body.get("stream_options") or {}
        self.prompts = self._read_prompts()
        default = max_model_len - max(map(len, self.prompts)) if unlimited else 16
        self.limit = body.get("max_completion_tokens") or body.get("max_tokens") or default
        self.made, self.said = 0, ""
        self.response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if max(map(len, self.prompts)) + self.limit > max_model_len:
            given = max(map(len, self.prompts))
            asked = f"{self.limit} in the completion)" if given < max_model_len else "no more)"
            message = f"This model's maximum context length is {max_model_len} tokens"
            raise Refusal(400, f"{message} ({given} in the messages, {asked}")

    def _read_prompts(self):
        given = self.body.get("messages" if self.chat else "prompt")
        if not given:
            raise Refusal(400, "1 validation error: no prompt", "Bad Request")
        if self.chat:
            return [render(self.body, self.APPENDS)]
        several = isinstance(given, list) and not isinstance(given[0], int)
        return [model.encode(prompt) for prompt in (given if several else [given])]

    @functools.cached_property
    def script(self):
        return chat.script(self.body, self.prompts[0]) if self.chat else ""

    @functools.cached_property
    def parser(self):
        return chat.Parser(self.body, self.prompts[0], "reasoning_content")

    def usage(self):
        given = sum(map(len, self.prompts))
        total = given + self.made
        return {"prompt_tokens": given, "completion_tokens": self.made, "total_tokens": total}

    def envelope(self, choices, **extra):
        chat = "chat.completion.chunk" if self.streams else "chat.completion"
        head = {"id": self.id, "object": chat if self.chat else "text_completion"}
        head |= {"created": self.created, "model": self.body.get("model")}
        return head | {"choices": choices} | extra

    def choice(self, index, text, finish=None, role=False):
        message = {"role": "assistant", "content": text} if role else {"content": text}
        said = {"delta" if self.streams else "message": message} if self.chat else {"text": text}
        return {"index": index, **said, "logprobs": None, "finish_reason": finish}

    def whole(self, outputs):
        choices = [self.choice(i, o.text, o.finish, role=True) for i, o in enumerate(outputs)]
        return self.envelope(choices, usage=self.usage())

    async def open(self):
        await self.response.prepare(self.request)

    async def send(self, event):
        await self.open()
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
        with contextlib.suppress(ConnectionError):
            await self.response.write(f"data: {data}\n\n".encode())

    async def send_text(self, index, text, finish=None, role=False):
        counts = self.stream_options.get("continuous_usage_stats")
        usage = {"usage": self.usage()} if counts else {}
        if self.script and not role:
            for delta in self.parser.deltas(text):
                await self.send(self.envelope([self.choice(index, "") | {"delta": delta}]))
            if not finish:
                return
            text, finish = "", "tool_calls" if self.parser.has_called else finish
        await self.send(self.envelope([self.choice(index, text, finish, role)], **usage))

    async def end(self, error=None):
        if error:
            await self.send({"error": error})
        elif self.stream_options.get("include_usage"):
            await self.send(self.envelope([], usage=self.usage()))
        await self.send("[DONE]")
        return self.response


def _close_late(connection):
    """Like uvicorn, start on a request that came whole even if its sender has hung up."""

    def close(turns):
        if turns:
            asyncio.get_running_loop().call_soon(close, turns - 1)
        elif connection.transport:
            connection.transport.close()

    close(10)
    return True


class Fake:
    """The routes under `/fake` are for tests; the rest is the engine's."""

    OPEN_ROUTES = ("/health", "/ready", "/metrics", "/fake")

    def __init__(self, flags):
        self.flags, self.name = flags, flags.served_model_name
        self.counts, self.requests = Counter(), []
        self.scheduler = self.peers = None
        self._pause_after = math.inf

    def main(self, leader=None):
        web.RequestHandler.eof_received = _close_late
        return asyncio.run(self._serve(start_rank(leader)))

    async def _serve(self, rank):
        self.scheduler = Scheduler()
        self.scheduler.add(rank)
        self.peers = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        await self.start()
        extras = [web.post("/fake/pause", self._pause), web.get("/fake/requests", self._requests)]
        extras += [web.get("/fake/paused", self._paused)]
        await self.listen(self.flags.port, [*self.routes(), *extras], self._front)
        await asyncio.Event().wait()

    async def listen(self, port, routes, *middlewares):
        app = web.Application(middlewares=middlewares, client_max_size=2**30)
        app.add_routes(routes)
        runner = web.AppRunner(app, handler_cancellation=True, keepalive_timeout=KEEP_ALIVE_S)
        await runner.setup()
        await web.TCPSite(runner, self.flags.host, port).start()

    @web.middleware
    async def _front(self, request, handler):
        key = self.flags.api_key
        guarded = key and not request.path.startswith(self.OPEN_ROUTES)
        if guarded and request.headers.get("authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except Refusal as refusal:
            return web.json_response(self.error_body(refusal), status=refusal.status)
        except web.HTTPClientError as error:
            return web.json_response({"detail": error.reason}, status=error.status)

    def error_body(self, refusal):
        return {"object": "error", **refusal.fields}

    async def read(self, request):
        if request.content_type != "application/json":
            raise Refusal(400, "the body must be application/json", "Bad Request")
        body = await request.json()
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append({"path": request.path, "headers": headers, "body": body})
        return body

    async def tokenize(self, request):
        body = await self.read(request)
        ids = self.tokenize_chat(body) if "messages" in body else model.encode(body["prompt"])
        return web.json_response({"tokens": ids, "count": len(ids)})

    async def detokenize(self, request):
        text = model.decode((await self.read(request))["tokens"])
        return web.json_response({self.DETOKENIZED: text})

    async def _requests(self, request):
        return web.json_response(self.requests)

    async def _paused(self, request):
        return web.json_response(self.counts["paused"])

    async def _pause(self, request):
        self._pause_after = (await request.json())["after"] or math.inf
        return web.Response()

    @contextlib.contextmanager
    def counting(self, name):
        self.counts[name] += 1
        try:
            yield
        finally:
            self.counts[name] -= 1

    async def tokens(self, job, output):
        """Each token's text and finish reason, at one step for each."""
        for place in range(output.tokens):
            while place >= self._pause_after:
                with self.counting("paused"):
                    await asyncio.sleep(0.01)
            await self.scheduler.step()
            job.made += 1
            job.said += output.text[place : place + 1]
            last = place == output.tokens - 1
            yield output.text[place : place + 1], output.finish if last else None

    async def produce(self, job, outputs):
        """Streams the outputs, or only takes their time."""
        for index, output in enumerate(outputs):
            async for text, finish in self.tokens(job, output):
                if job.streams:
                    await job.send_text(index, text, finish)

    async def ask_peer(self, url, **query):
        """The JSON from another fake's side port, or None if it refuses or is gone."""
        with contextlib.suppress(aiohttp.ClientError, ValueError):
            async with self.peers.get(url, params=query) as reply:
                return await reply.json() if reply.ok else None
        return None


def constant(value=None):
    async def handler(request):
        return web.Response() if value is None else web.json_response(value)

    return handler


def prometheus(samples):
    return web.Response(text="".join(f"{name} {value}\n" for name, value in samples.items()))
