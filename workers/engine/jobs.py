"""What the API asks of the engine, and what it gets back: token ids only, never text."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from workers.grammar.spec import Grammar
from workers.messages import Sampling, Token

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class RoomAddress:
    """Where the two legs of an attempt meet: the prefill's bootstrap address and a room there."""

    host: str
    port: int
    room: int


@dataclass(frozen=True, slots=True)
class Job:
    """One sample of one prompt."""

    prompt: list[int]
    max_tokens: int
    """The limit includes `output`, so it must be more than `len(output)`."""
    sampling: Sampling = field(default_factory=Sampling)
    output: list[int] = field(default_factory=list)
    """On a resume, the tokens that the client already has. They are not sent again."""
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the answer, including the model's own. The stop token is sent too."""
    prompt_logprobs: int | None = None
    """Score the prompt too, with this many alternatives."""
    cache_salt: str = ""
    room: RoomAddress | None = None
    """None for a job that this worker does alone."""
    request_id: str = ""
    """The request's `x-request-id`. Jobs that share one also share a turn at the worker."""
    trace_id: str = ""
    rid: str = ""
    """The id that `/abort_request` takes."""
    grammar: Grammar | None = None
    """The form that the output must take. `stop_ids` must then hold the model's end tokens."""
    priority: int = 0
    """Among waiting jobs, a higher one is admitted first."""
    role: str = ""
    """For a leg, the worker's role when its request was read. A change since then refuses it."""
    dialled_host: str = ""
    """For a leg, the name by which its router reached this worker, from the Host header."""


@dataclass(slots=True)
class StepOutput:
    """The token that one step gave a job. A prefill leg gets only one, after its hand-off."""

    token: Token
    finish: FinishReason | None = None
    cached_tokens: int = 0
    """On a job's first step: how many prompt tokens came from the prefix cache."""
    prompt_scores: list[Token] | None = None
    """On a job's first step, if asked for: one for each prompt token but the first."""


class Backend(Protocol):
    """The engine, as the API sees it."""

    def max_context(self) -> tuple[int, int]:
        """The model's context length and the KV pool's size in tokens.

        Raises ApiError (503) while the worker is not ready.
        """

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[StepOutput]]:
        """Run a job; leaving the block cancels it. Entering and iterating raise ApiError."""
