"""Host name lookups that keep working while DNS is down."""

import asyncio
import socket

import aiohttp
from aiohttp.abc import ResolveResult

LOOKUP_S = 0.5
"""How long the lookup of a name may take before its last addresses are used."""
MAX_NAMES = 20_000


class Resolver(aiohttp.ThreadedResolver):
    """Reuses a name's last addresses while DNS is down or slow, so that workers stay reachable."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], list[ResolveResult]] = {}

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        last = self._last.get((host, port))
        try:
            async with asyncio.timeout(LOOKUP_S if last else None):
                found = await super().resolve(host, port, family)
        except OSError as error:
            if last and (isinstance(error, TimeoutError) or error.errno == socket.EAI_AGAIN):
                return last
            raise
        if len(self._last) >= MAX_NAMES:
            self._last.clear()
        self._last[host, port] = found
        return found
