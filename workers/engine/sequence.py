"""One job's record in the engine. It owns the job's pages."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pdcore.errors import ApiError
from workers.engine.jobs import Job, StepOutput
from workers.engine.pages import digest
from workers.messages import Chunk, Decode, Draw, Token

Leg = Literal["prefill", "decode"]
Sink = Callable[[StepOutput | ApiError], None]
"""Takes each of a job's outputs, the last of which has a `finish` or is an error."""


class Stage(enum.Enum):
    """Where a sequence is in its life."""

    WAITING = enum.auto()
    """It holds no pages, as it is queued, is preempted, or waits for its other leg."""
    COMPUTING = enum.auto()
    SENDING = enum.auto()
    """A prefill leg that has its first token."""
    RECEIVING = enum.auto()
    """A decode leg that holds pages for its prompt's KV."""
    CLOSED = enum.auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """A job with its tokens so far, its pages and its progress."""

    job: Job
    sink: Sink
    arrived_at: float
    leg: Leg | None = None
    """Its part in a hand-off; None once it needs no other worker."""
    stage: Stage = Stage.WAITING
    tokens: list[int] = field(init=False)
    pages: list[int] = field(default_factory=list)
    planned: int = 0
    """How many positions have been put into plans. Any later plan can read their KV.

    With overlap it can be one more than `len(tokens)`, while the last token is on the device.
    """
    computed: int = 0
    """How many positions the ranks have reported as done."""
    generation: int = 0
    """This rises when it loses its pages, so that results of earlier plans can be dropped."""
    cached_tokens: int = 0
    scores: list[Token] = field(default_factory=list)
    first: Token | None = None
    """What a prefill leg sampled, kept until its hand-off is done."""
    admitted_at: float | None = None
    sampled_at: float | None = None
    """When `first` was sampled."""
    _keys: list[bytes] = field(default_factory=list)
    mask: bytes | None = None
    """The tokens that its grammar allows next, once they are known."""
    ordinal: int = 0
    """How many samples of its request came to this worker before it."""
    queued_at: float | None = None
    """When a leg joined the queue: a decode's at the meeting, and a prefill's at the claim."""
    prefill_times: tuple[float, float, float] | None = None
    """What a decode leg's prefill spent, in seconds: until the claim, in its queue, computing."""
    slot: int | None = None
    """Its number among the sequences that hold pages, under which ranks keep its state."""
    pages_sent: int = 0
    """How many of its pages the ranks have in its slot. It is zero until its first draw."""
    awaits_draw: bool = False
    """Its last planned position has no draw yet, since the mask was not known in time."""
    restore: int | None = None
    """The snapshot of recurrent state from which its next chunk starts."""
    snapshot_at: list[int] = field(default_factory=list)
    """The positions ahead at which its chunks must end, so that snapshots can be taken there."""
    preempted_by: "Sequence | None" = None
    """The waiting sequence to which it lost its pages, and which is admitted before it."""
    _plain_draw: Draw = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = self.job.prompt + self.job.output
        seen = list(set(self.job.prompt)) if self.job.sampling.repetition_penalty != 1 else []
        self._plain_draw = Draw(self.job.sampling, prompt=seen)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def fresh(self) -> bool:
        """Whether this worker has yet to produce a token for it."""
        return self.generated == len(self.job.output)

    @property
    def scoring(self) -> bool:
        return self.fresh and self.job.prompt_logprobs is not None

    @property
    def pending(self) -> int:
        """How many tokens are in no plan yet. It is zero while the next token is being sampled."""
        return max(0, len(self.tokens) - self.planned)

    @property
    def plannable(self) -> int:
        """How many pending tokens can be planned now. The last one needs the next token's mask."""
        if self.snapshot_at:
            return self.snapshot_at[0] - self.planned
        awaits_mask = self.job.grammar is not None and self.mask is None
        return max(0, self.pending - awaits_mask)

    def page_keys(self, pages: int, page_size: int) -> list[bytes]:
        """The prefix cache's keys for at least the first `pages` full pages."""
        for index in range(len(self._keys), pages):
            parent = self._keys[-1] if index else self._root()
            self._keys.append(
                digest(parent, self.tokens[index * page_size : (index + 1) * page_size])
            )
        return self._keys

    def _root(self) -> bytes:
        return digest(b"salt:" + self.job.cache_salt.encode(errors="surrogatepass"), ())

    def next_chunk(self, length: int) -> Chunk:
        start, end = self.planned, self.planned + length
        targets = self.job.prompt[start + 1 : end + 1] if self.scoring else []
        draw = self._draw() if end == len(self.tokens) else None
        alternatives = self.job.prompt_logprobs or 0
        tokens, mask = self.tokens[start:end], self.mask if draw else None
        return Chunk(start, tokens, self.pages[:], draw, targets, alternatives, mask, self.slot)

    def next_decode(self) -> Decode:
        """Its next position, for ranks that have its pages and its draw in its slot."""
        assert self.slot is not None
        page = self.pages[self.pages_sent] if self.pages_sent < len(self.pages) else None
        if self.planned < len(self.tokens):
            return Decode(self.slot, self.planned, self.tokens[-1], page, self.mask)
        return Decode(self.slot, self.planned, None, page, late=self.job.grammar is not None)

    def _draw(self) -> Draw:
        job = self.job
        banned = sorted(job.stop_ids) if self.generated < job.min_tokens else []
        if not (banned or job.sampling.penalised):
            return self._plain_draw
        output = self.tokens[len(job.prompt) :] if job.sampling.penalised else []
        banned_until = len(job.prompt) + job.min_tokens
        return Draw(job.sampling, banned, self._plain_draw.prompt, output, banned_until)
