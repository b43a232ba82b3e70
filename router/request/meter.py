"""Counts the tokens of one request over all its samples and attempts, however it ends."""

import re
from typing import NamedTuple, Protocol

_PROMPT_TOKENS = re.compile(rb'"prompt_tokens":\s*(\d{1,9})')
"""Text cannot fake this, since its quotes are escaped."""


class Reported(Protocol):
    """A worker's own count."""

    prompt_tokens: int | None
    completion_tokens: int | None

    @property
    def cached(self) -> int: ...


class Tokens(NamedTuple):
    """What a request has used."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    is_estimate: bool = False


class Meter:
    """A sample that ends with no usage counts one token for each event, and an estimated prompt."""

    def __init__(self, prompt_estimate: int) -> None:
        self._whole_estimate = prompt_estimate
        self._estimate = prompt_estimate  # of one sample; exact once a prefill has reported it
        self._copies = 1
        self.first_token: float | None = None
        """The seconds from a stream's arrival to its first token."""
        self._prompt = self._completion = self._cached = self._unreported = 0

    def split(self, prompts: int, n: int) -> None:
        """The request is sent as `n` samples of each prompt. A prompt still counts only once."""
        self._estimate, self._copies = self._whole_estimate // prompts, n

    def add_reported(self, usage: Reported, events_before: int) -> None:
        """`events_before` were sent, and counted, by this sample's earlier attempts."""
        self._unreported -= events_before > 0
        self._prompt += max(0, usage.prompt_tokens or 0)
        self._completion += max(0, (usage.completion_tokens or 0) - events_before)
        self._cached += max(0, usage.cached)

    def add_unreported(self, events: int, events_before: int, prefill_reply: bytes) -> None:
        self._unreported += events_before == 0
        self._completion += events
        if not events_before and (found := _PROMPT_TOKENS.search(prefill_reply)):
            self._estimate = int(found[1])

    def total(self) -> Tokens:
        prompt = self._prompt + self._unreported * self._estimate
        cached, is_estimate = self._cached // self._copies, self._unreported > 0
        return Tokens(-(-prompt // self._copies), self._completion, cached, is_estimate)
