"""The load generator: sends a workload on its schedule, and keeps each request's outcome."""

import asyncio
import time
from typing import Any

import aiohttp
import msgspec

from pdcore.auth import bearer
from pdcore.errors import FatalError, describe
from pdcore.tls import client_tls
from pdgate.bench.settings import BenchSettings
from pdgate.bench.stream import Failure, Outcome, StreamFailed, StreamReader, server_error
from pdgate.bench.workload import Workload

_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_MAX_OPEN = 50_000
"""More connections to one address than this would use up the local ports."""
_IDLE_S = 2.0
"""Many servers close an idle socket after 5 s, and reusing it then would fail a request."""
_MODELS_TIMEOUT_S = 30
_LONGEST_ERROR = 2**16


class Load:
    """One run. `outcomes` grows as requests end, and stays valid if `send` is cancelled."""

    def __init__(self, settings: BenchSettings, workload: Workload) -> None:
        self._settings, self._workload = settings, workload
        self._slots = asyncio.Semaphore(settings.max_concurrency or _MAX_OPEN)
        self._url = settings.url + _PATHS[settings.endpoint]
        self.model = settings.model or ""
        self.outcomes: list[Outcome] = []
        self.open = self.most_open = self.failed = 0

    async def send(self) -> None:
        """Raises FatalError if the model cannot be found out. A request's failure is an outcome."""
        async with self._session() as http:
            self.model = self.model or await _only_model(http, self._settings.url)
            async with asyncio.TaskGroup() as requests:
                start = freed = time.perf_counter()
                for number, request in enumerate(self._workload.requests):
                    due = start + request.at
                    # Yield even if it is due, so that a burst does not delay the timing of tokens.
                    await asyncio.sleep(max(0, due - time.perf_counter()))
                    waits = self._settings.max_concurrency and self._slots.locked()
                    await self._slots.acquire()
                    freed = time.perf_counter() if waits else freed
                    requests.create_task(self._timed_request(http, number, max(due, freed)))

    def _session(self) -> aiohttp.ClientSession:
        settings = self._settings
        tls = client_tls(settings.ca_file, "--ca-file")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=tls),
            headers={"Content-Type": "application/json", **bearer(settings.api_key)},
            skip_auto_headers=("Accept-Encoding",),  # A compressor would hold tokens back.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    async def _timed_request(self, http: aiohttp.ClientSession, number: int, due: float) -> None:
        request, body = self._workload.requests[number], self._body(number)
        now = time.perf_counter()
        outcome = Outcome(number, now, request.input_tokens, request.output_tokens)
        outcome.late = max(0, now - due)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            outcome.failure = await self._attempt(http, body, outcome)
        finally:
            self.open -= 1
            self._slots.release()
        outcome.ended = time.perf_counter()
        self.failed += outcome.failure is not None
        self.outcomes.append(outcome)

    def _body(self, number: int) -> bytes:
        settings, prompt = self._settings, self._workload.prompt(number)
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": self._workload.requests[number].output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if settings.endpoint == "chat":
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if not settings.disable_ignore_eos:
            body["ignore_eos"] = True
        return msgspec.json.encode(body | settings.extra_body)

    async def _attempt(
        self, http: aiohttp.ClientSession, body: bytes, outcome: Outcome
    ) -> Failure | None:
        try:
            async with (
                asyncio.timeout(self._settings.timeout),
                http.post(self._url, data=body, allow_redirects=False) as response,
            ):
                await _read(response, StreamReader(outcome))
        except StreamFailed as error:
            return error.failure
        except aiohttp.ClientConnectorError as error:
            return Failure("cannot connect", describe(error.os_error))
        except aiohttp.ClientError as error:
            return Failure("no reply", describe(error))
        except TimeoutError:
            return Failure("timeout", f"no end within {self._settings.timeout:g} s (--timeout)")
        return None


async def _read(response: aiohttp.ClientResponse, reader: StreamReader) -> None:
    try:
        if response.status != 200:
            raise server_error(f"HTTP {response.status}", await _start_of(response))
        if response.content_type == "application/json":
            raise server_error("not a stream", await _start_of(response))
        while data := await response.content.readany():
            reader.feed(data, time.perf_counter())
    except aiohttp.ClientError as error:
        raise StreamFailed("cut stream", describe(error)) from None
    reader.close()


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_LONGEST_ERROR)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


async def _only_model(http: aiohttp.ClientSession, url: str) -> str:
    url += "/v1/models"
    try:
        async with asyncio.timeout(_MODELS_TIMEOUT_S), http.get(url) as response:
            if response.status != 200:
                body = await _start_of(response)
                cause, detail = server_error(f"HTTP {response.status}", body).failure
                raise FatalError(f"{url} answered {cause}: {detail}")
            names = [str(card["id"]) for card in (await response.json(content_type=None))["data"]]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise FatalError(f"cannot reach {url}: {describe(error)}") from None
    except (ValueError, KeyError, TypeError):
        raise FatalError(f"{url} gave no list of models; name one with --model") from None
    if not names:
        raise FatalError(f"{url} lists no model: is a worker ready?")
    if len(names) > 1:
        raise FatalError(f"choose a model with --model: {', '.join(names)[:1000]}")
    return names[0]
