"""Parses request bodies without holding up the streams that share the router's loop."""

import asyncio
from collections.abc import Mapping

from pdcore.bodies import as_utf8, lone_surrogates, without_surrogates
from router.client_apis.base import ClientApi, ClientRequest
from router.request.scanning import Scanned, scan

ONE_AT_A_TIME_BYTES = 2**20


class LargeBodies:
    """Scans a body in slices, and then parses it in one piece, whose cost the scan has bounded."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def read(self, api: ClientApi, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        """Raises ApiError."""
        if len(raw) < ONE_AT_A_TIME_BYTES:
            return api.read(await _scanned(as_utf8(raw)), headers)
        # Otherwise many bodies could be parsed in one turn of the loop, and their costs add up.
        async with self._turn:
            raw = as_utf8(raw)
            await asyncio.sleep(0)
        raw = await _scanned(raw)
        async with self._turn:
            try:
                return api.read(raw, headers)
            finally:
                await asyncio.sleep(0)


async def _scanned(raw: bytes) -> Scanned:
    for _ in scan(raw):
        await asyncio.sleep(0)
    positions: list[int] = []
    for found in lone_surrogates(raw):
        positions += found
        await asyncio.sleep(0)
    return Scanned(without_surrogates(raw, positions))
