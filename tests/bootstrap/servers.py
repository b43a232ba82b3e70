"""Servers in the test's own process: a registry, a router's directory, and scripted engines."""

import asyncio
import contextlib

import httpx
from aiohttp import web
from prometheus_client import CollectorRegistry

from bootstrap.directory import Directory
from bootstrap.main import build_app
from bootstrap.running.registry import Registry
from bootstrap.settings import DirectorySettings, RegistrySettings
from bootstrap.state.serving import Exclusions
from pdcore.serving import json_errors, listen, metrics_response, serving
from pdcore.settings import load
from testing.waiting import free_port, until

HANG = object()
_TLS = httpx.create_ssl_context()


class Server:
    """Can be stopped, and started again on the same port."""

    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.url = f"http://{host}:{self.port}"
        self._stack = contextlib.AsyncExitStack()

    async def start(self):
        app = await self.app()
        await self._stack.enter_async_context(serving(app, listen(self.host, self.port)))
        return self

    async def stop(self):
        await self._stack.aclose()

    async def call(self, method, path, **options):
        async with httpx.AsyncClient(verify=_TLS, trust_env=False, timeout=60) as http:
            return await http.request(method, self.url + path, **options)


class Listed(Server):
    def __init__(self, *flags):
        super().__init__()
        self.flags = list(map(str, flags))

    def find(self, url):
        return next((worker for worker in self.workers.values() if worker.url == url), None)

    async def shows(self, url, state):
        """Wait until a worker is in this state; None is for not listed."""
        await until(lambda: (self.find(url) and self.find(url).state) == state, f"{url} {state}")
        return self.find(url)


class RegistryServer(Listed):
    async def app(self):
        settings = load(RegistrySettings, "", self.flags, {})
        self.registry = await self._stack.enter_async_context(Registry(settings, lambda *_: None))
        self.workers = self.registry.workers
        return build_app(self.registry, settings)


class RouterSide(Listed):
    """The part of a router that faces the registry. `history` is what the router was told."""

    api_key = None
    excluded = Exclusions()

    async def app(self):
        settings, self.history = load(DirectorySettings, "", self.flags, {}), []
        self.demand = {}
        self.directory = Directory(
            settings,
            lambda _, new: self.history.append(new),
            self.api_key,
            lambda: self.excluded,
            lambda: self.demand,
        )
        self.workers = (await self._stack.enter_async_context(self.directory)).workers
        app, metrics = web.Application(middlewares=[json_errors]), CollectorRegistry()
        self.directory.mount(app, metrics)

        async def scrape(_):
            return metrics_response(metrics)

        app.router.add_get("/metrics", scrape)
        return app


class Scripted(Server):
    """`routes` maps a path to JSON, text, a status, HANG, or a function of the request."""

    def __init__(self, routes, *address):
        super().__init__(*address)
        self.routes, self.requests, self._hanging = routes, [], set()

    def calls(self, path):
        return sum(each == path for each, _ in self.requests)

    async def app(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        return app

    async def stop(self):
        for task in self._hanging:
            task.cancel()
        await super().stop()

    async def _answer(self, request):
        self.requests.append((request.path, request.headers.get("Authorization")))
        answer = self.routes.get(request.path, 404)
        answer = answer(request) if callable(answer) else answer
        answer = await answer if asyncio.iscoroutine(answer) else answer
        if answer is HANG:
            self._hanging.add(asyncio.current_task())
            await asyncio.Event().wait()
        if isinstance(answer, web.StreamResponse):
            return answer
        if isinstance(answer, int):
            return web.json_response({"detail": "scripted"}, status=answer)
        return web.Response(text=answer) if isinstance(answer, str) else web.json_response(answer)


def sglang(role="decode", **info):
    return {
        "/server_info": {"disaggregation_mode": role, "served_model_name": "m", **info},
        "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]},
        "/health": 200,
        "/health_generate": 200,
    }
