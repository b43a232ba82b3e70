"""What placement is asked, and what it answers. Both are plain values."""

from dataclasses import dataclass
from typing import Literal

from bootstrap.records import Worker
from pdcore.errors import Owner
from router.placement.prefixes import Prompt

Link = tuple[str, str]
"""The ids of a prefill and a decode."""
Task = Literal["generate", "pool", "tokenize"]
"""Pooling is what embedding and reranking do. It and tokenizing need only one worker."""


@dataclass(slots=True)
class PlacementRequest:
    """All that placement is told about a request."""

    model: str
    prompt: Prompt
    routing_key: str = ""
    begun_by: Worker | None = None
    """The decode whose stream is resumed. Only its dialect and weights can continue that."""
    avoid: frozenset[str | Link] = frozenset()
    """Worker ids and links."""
    request_id: str = ""
    pairs: bool = True
    """False if the request cannot be handed off, such as a batch that was left whole."""
    task: Task = "generate"
    streams: bool = True
    """Without a stream or a prefill leg, the router cannot see when the prompt is computed."""
    max_tokens: int = 0
    """The longest answer that it asks for. This is read only where workers' limits differ."""
    has_tools: bool = False


@dataclass(slots=True, eq=False)
class Placement:
    """Where one attempt runs. Code outside placement sees a booking only in this form."""

    id: int
    """Names the booking in later calls to the placer."""
    prefill_id: str | None
    """None if the decode does both phases."""
    decode_id: str
    prefill_url: str
    """The URL of whichever worker computes the prompt."""
    decode_url: str
    dp_rank: int = 0
    fallback: bool = False
    """Whether the decode prefills only because no prefill could."""
    held_s: float = 0.0
    """How long the scheduler held the request."""
    fresh: bool = False
    """Whether the attempt must use new connections, since idle ones may be broken."""

    @property
    def link(self) -> Link | None:
        return (self.prefill_id, self.decode_id) if self.prefill_id else None

    def worker_of(self, owner: Owner) -> str | None:
        """The id of the worker that a failure with this owner is blamed on, if there is one."""
        return {"prefill": self.prefill_id, "decode": self.decode_id}.get(owner)
