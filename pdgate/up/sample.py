"""The first request: streamed to the terminal, and shown as a `curl` line to try next."""

import json
import shlex
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from pdcore.auth import bearer
from pdcore.errors import FatalError, describe
from pdcore.logs import printable
from pdgate.up.settings import UpSettings
from router.stream.events import Splitter, data_of

_QUESTION = "What is the capital of France?"
_OPENING = "The capital of France is"
_MAX_TOKENS = 48
_TIMEOUT_S = 300


@dataclass(frozen=True)
class Answer:
    """Who answered the sample request, and how fast."""

    prefill: str
    """The URL of the worker that computed the prompt: the decode's, if there was no hand-off."""
    decode: str
    tokens: int
    first_token_s: float
    total_s: float


@dataclass(frozen=True)
class Sample:
    """The sample request."""

    settings: UpSettings
    chat: bool
    """Whether the model has a chat template."""

    @property
    def prompt(self) -> str:
        return _QUESTION if self.chat else _OPENING

    @property
    def _url(self) -> str:
        return self.settings.url + ("/v1/chat/completions" if self.chat else "/v1/completions")

    @property
    def _body(self) -> dict[str, Any]:
        messages = [{"role": "user", "content": self.prompt}]
        prompt = {"messages": messages} if self.chat else {"prompt": self.prompt}
        max_tokens = min(_MAX_TOKENS, -(-(self.settings.context_length or 2**31) // 4))
        return {"model": self.settings.model_name, **prompt, "max_tokens": max_tokens}

    def curl(self) -> str:
        key = ' -H "Authorization: Bearer $PDGATE_API_KEY"' if self.settings.api_key else ""
        body = shlex.quote(json.dumps(self._body | {"stream": True}))
        return (
            f"curl -N {shlex.quote(self._url)} -H 'Content-Type: application/json'{key} -d {body}"
        )

    def bench_commands(self) -> str:
        """Two commands, of which the first needs more prefills and the second more decodes."""
        longest = min(512, (self.settings.context_length or 2**31) // 2)
        start = f"pdgate bench {shlex.quote(self.settings.url)} --max-concurrency 32"
        return (
            f"{start} --input-len {longest} --output-len 1\n"
            f"{start} --input-len 1 --output-len {longest}"
        )

    async def stream(self, http: aiohttp.ClientSession, write: Callable[[str], None]) -> Answer:
        """Raises FatalError unless a whole answer comes."""
        started = time.monotonic()
        try:
            async with http.post(
                self._url,
                json=self._body | {"stream": True, "temperature": 0},
                headers=bearer(self.settings.api_key),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            ) as response:
                if response.status != 200:
                    raise _failure(await response.json())
                arrivals = await self._relay(response, write)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise FatalError(f"the sample request failed: {describe(error)}") from None
        prefill, decode = (response.headers[f"x-pdgate-{role}"] for role in ("prefill", "decode"))
        return Answer(prefill, decode, len(arrivals), arrivals[0] - started, arrivals[-1] - started)

    async def _relay(
        self, response: aiohttp.ClientResponse, write: Callable[[str], None]
    ) -> list[float]:
        """Write the text as it comes, and return each token's time of arrival."""
        arrivals: list[float] = []
        async for data in _event_data(response):
            if data == b"[DONE]" and arrivals:
                return arrivals
            if not data.startswith(b"{"):
                continue
            if "error" in (event := json.loads(data)):
                raise _failure(event)
            for choice in event["choices"]:
                arrivals += [time.monotonic()] * len(choice["token_ids"])
                text = _text_of(choice["delta"]) if self.chat else choice["text"]
                write("\n".join(map(printable, text.split("\n"))))
        raise FatalError("the sample request failed: its stream was cut short")


async def _event_data(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    splitter = Splitter()
    async for chunk in response.content.iter_any():
        for event in splitter.feed(chunk):
            yield data_of(event)


def _text_of(delta: dict[str, Any]) -> str:
    """A model that reasons may spend the whole sample on that, and so send no content."""
    return "".join(delta.get(part) or "" for part in ("reasoning_content", "content"))


def _failure(reply: dict[str, Any]) -> FatalError:
    return FatalError(f"the sample request failed: {reply['error']['message']}")
