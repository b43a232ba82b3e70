"""A proxy before a decode, which breaks its streams at an exact event."""

import contextlib
import json

import aiohttp
from aiohttp import web

from testing.waiting import free_port


class Cutter(contextlib.AbstractAsyncContextManager):
    """List it in the engine's place.

    `cuts` maps a request's `user` to predicates, one for each attempt. Each gets the deltas so far,
    and the stream breaks after the first event for which it is true. `on_cut` is called first.
    """

    def __init__(self, engine, on_cut=lambda: None):
        self.fleet, self.role, self.dialect = engine.fleet, engine.role, engine.dialect
        self._engine, self._on_cut, self._port = engine, on_cut, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.cuts = {}

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        self._runner = web.ServerRunner(web.Server(self._relay, handler_cancellation=True))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        return self

    async def __aexit__(self, *_):
        await self._http.close()
        await self._runner.cleanup()

    async def _relay(self, request):
        body, response = await request.read(), web.StreamResponse()
        url, headers = self._engine.url + request.path_qs, request.headers
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async with self._http.request(request.method, url, data=body, headers=headers) as reply:
                if reply.content_type != "text/event-stream":
                    whole, kind = await reply.read(), reply.content_type
                    return web.Response(body=whole, status=reply.status, content_type=kind)
                await response.prepare(request)
                if await self._stream(reply, response, self.cuts.get(json.loads(body).get("user"))):
                    return response
        if request.transport:
            request.transport.close()
        return response

    async def _stream(self, reply, response, cuts):
        """Returns whether the stream is whole."""
        deltas = []
        while event := await reply.content.readuntil(b"\n\n"):
            await response.write(event)
            if cuts and event.startswith(b"data: {"):
                deltas += [choice["delta"] for choice in json.loads(event[5:]).get("choices", ())]
                if cuts[0](deltas):
                    del cuts[0]
                    self._on_cut()
                    return False
        return True
