"""The messages between a worker's node process and its ranks.

The leader decides and sends numbered plans; ranks execute them in order and report facts.
Each message travels as a four-byte big-endian length followed by MessagePack.
"""

import struct
from collections import abc
from typing import Literal

import msgspec

from workers.config import ModelConfig

BEAT_INTERVAL_S = 0.25
WORKER_GROUPS = 0
"""The link number that stands for the worker's own tensor- and pipeline-parallel groups."""
FRAME_LENGTH = struct.Struct(">I")
TRANSPORTS = ("tcp", "plugin", "rdma", "shm", "p2p")
"""What can carry a link's KV, slowest first. `p2p` is NVLink or PCIe, and `plugin` is a network
for which NCCL has a plugin, such as EFA."""

Span = tuple[int, int]
"""A half-open range: the start is included, and the end is not."""


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Part of a message. A step makes thousands with no cycles, so the collector skips them."""


class Message(Record, frozen=True, tag=True):
    """A record that is sent with its class's name."""


def frame(message: Message) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return FRAME_LENGTH.pack(len(payload)) + payload


# How the model is split over ranks


class Shard(Record, frozen=True):
    """One rank's share of the model. Ranks count `pp_rank * tp_size + tp_rank`."""

    rank: int
    tp_rank: int
    pp_rank: int
    layers: Span
    heads: Span
    kv_heads: Span
    """Each KV head serves the same number of `heads`. Several shards may hold one KV head."""


class Route(Record, frozen=True):
    """The KV that one prefill rank sends to one decode rank, by global layer and KV head."""

    prefill_rank: int
    decode_rank: int
    layers: Span
    kv_heads: Span


# What a plan is made of


class Sampling(Record, frozen=True):
    """How to pick tokens. The noise follows from (seed, position, token) alone."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """Zero for no limit."""
    min_p: float = 0.0
    seed: int = 0
    """From 0 to 2**64 - 1."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    """How many alternatives to report with each token's logprob; None for no logprobs."""

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Draw(Record, frozen=True):
    """Pick the token that follows a chunk."""

    sampling: Sampling
    banned: list[int] = []
    prompt: list[int] = []
    """The prompt's distinct tokens, sent only for a repetition penalty."""
    output: list[int] = []
    """Sent only if `sampling.penalised`."""
    banned_until: int | None = None
    """The first position at which a slot's draws may pick a `banned` token; None for never."""


class Chunk(Record, frozen=True):
    """One sequence's part of a forward pass: `tokens` at the positions from `start` on."""

    start: int
    tokens: list[int]
    pages: abc.Sequence[int]
    """The sequence's pages from position 0, at least as far as the chunk's end."""
    draw: Draw | None = None
    targets: list[int] = []
    """Prompt tokens to score: `targets[i]` follows `tokens[i]`. May be shorter than `tokens`."""
    alternatives: int = 0
    """How many alternatives to report with each target."""
    mask: bytes | None = None
    """The tokens that a grammar allows `draw` to pick, or None if any token is allowed.

    It holds little-endian int32 words, as llguidance fills them. Token `t` is allowed if bit
    `t % 32` of word `t // 32` is set.
    """
    slot: int | None = None
    """The sequence's number among those that hold pages, below `Setup.max_batch_size`.

    Ranks keep `pages` and `draw` under it, so that the sequence can go on by `Decode`.
    """
    late: bool = False
    """Keep the last token's logits for a `LateDraw`."""
    restore: int | None = None
    """The snapshot that is copied to the sequence's fixed state, in `slot`, before the chunk."""
    snapshot: int | None = None
    """The state slot to which that state is copied after the chunk, for the prefix cache."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Decode(Record, frozen=True):
    """One more token of a sequence, with only what has changed since its slot's last step."""

    slot: int
    start: int
    token: int | None
    """None for the token that the slot's last draw picked, which the leader has yet to hear."""
    page: int | None = None
    """The next page of the sequence, if the token is the first in it."""
    mask: bytes | None = None
    late: bool = False
    """The mask is not known yet, so the draw is left to a `LateDraw`."""

    @property
    def end(self) -> int:
        return self.start + 1


class LateDraw(Record, frozen=True):
    """Pick the token at position `end` from the logits that a late `Decode` left in the slot."""

    slot: int
    end: int
    mask: bytes


class Forward(Message, frozen=True):
    """One pass through the model. Its outcomes are those of `decodes`, and then of `chunks`."""

    chunks: list[Chunk]
    decodes: list[Decode] = []


class Sample(Message, frozen=True):
    """The draws that were waiting for their grammars' masks. Each has an outcome."""

    draws: list[LateDraw]


class Connect(Message, frozen=True):
    """Build this rank's pair groups in the order of `routes`, and their staging buffers.

    Answered, also by a rank with no route, with `Connected` or `LinkFailed`.
    """

    link: int
    """This worker's number for one epoch of a link; never used twice."""
    side: Literal["prefill", "decode"]
    routes: list[Route]
    piece_tokens: int
    timeout: float
    piece_states: int = 0
    """How many sequences' fixed states the buffers hold beside the tokens."""


class Disconnect(Message, frozen=True):
    """Abort whatever the link is doing and free it. Not answered; an unknown link is ignored.

    A build or a transfer may be aborted ahead of this op's turn. An earlier `Scatter` must still
    be carried out, since its rooms have been committed.
    """

    link: int


class Part(Record, frozen=True):
    """Some positions of one sequence. Parts lie end to end in a staging buffer."""

    tokens: Span
    pages: list[int]
    """The sequence's pages from position 0. Empty in a `Scatter` for a part that is dropped."""


class Gather(Message, frozen=True):
    """Copy KV from pages to the link's staging buffers: at most `piece_tokens` in all."""

    link: int
    parts: list[Part]
    states: list[int] = []
    """The slots whose fixed states follow the parts."""


class Scatter(Message, frozen=True):
    """Copy what the link last received into pages."""

    link: int
    parts: list[Part]
    states: list[int | None] = []
    """The slots for the fixed states that follow the parts, with None for one that is dropped."""


class Transfer(Message, frozen=True):
    """Post the link's sends or receives, and go on without waiting for them.

    The fields from `epoch` to `tokens` travel before and after the KV, and the receiver checks
    both. Answered, also by a rank with no route, with `Transferred` or `LinkFailed`. It may
    follow a `Gather` or a `Scatter` of the same buffers at once, even in the same plan.
    """

    link: int
    epoch: int
    sequence: int
    manifest: int
    """A 63-bit digest of each piece's room and range."""
    tokens: int
    """The number of tokens in all the pieces. It is zero only if there are `states`."""
    timeout: float
    states: int = 0


Op = Forward | Sample | Connect | Disconnect | Gather | Scatter | Transfer


# To a rank


class Setup(Message, frozen=True):
    """The first message. The rank loads its shard, joins its groups and reports `Loaded`."""

    model_dir: str
    config: ModelConfig
    shard: Shard
    tp_size: int
    pp_size: int
    device: Literal["auto", "cpu", "cuda"]
    device_index: int
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    threads: int
    host: str
    """The address on which other ranks reach this one."""
    page_size: int
    max_model_len: int
    max_batch_tokens: int
    max_batch_size: int
    memory_fraction: float
    max_links: int
    piece_tokens: int
    timeout: float
    """For joining the groups, and as a last resort for a collective."""
    link_timeout: float = 20.0
    """This is needed at set-up, because NCCL reads its timeout before any link exists."""


class Allocate(Message, frozen=True):
    """Make the KV pool, with pages numbered from 0; warm up; report `Ready`."""

    pages: int
    states: int = 0
    """The slots for fixed states: first those of running sequences, and then the snapshots."""


class Plan(Message, frozen=True):
    """Ops to execute in order. Every rank gets every plan, and answers it with `Done`."""

    number: int
    ops: list[Op]


class StorePut(Message, frozen=True):
    """A key of a group's store, in either direction. The leader passes it to the other members.

    It is not ordered with plans, so it may arrive before the link's `Connect` is executed.
    """

    link: int
    key: str
    value: bytes


Order = Setup | Allocate | Plan | StorePut


# From a rank


class Loaded(Message, frozen=True):
    device: str
    dtype: str
    backend: str
    """What links use, with whatever both ends must agree on, such as `gloo` or `nccl-2.28.9`."""
    token_bytes: int
    """The KV of one token on this rank."""
    spare_bytes: int
    """What the pool may take on this rank's device. Ranks on one CPU each report the whole."""
    serial: bool | None = None
    """Whether a link's build or transfer blocks the rank's later work until the peer joins in.

    That is so on NCCL, where the leader must order links' work to avoid a deadlock.
    """
    state_bytes: int = 0
    """The fixed state of one sequence on this rank."""


class Ready(Message, frozen=True):
    pass


class Beat(Message, frozen=True):
    """Sent from a thread, so that it goes on while the rank computes or is stuck."""

    phase: str
    """A word for messages, such as `idle`, `load`, `forward`, `sample` or `connect`."""
    plan: int
    layer: int
    collectives: int
    """How many collectives the rank has entered."""
    waiting: bool
    """The rank is inside a collective, so another rank is to blame for a stall."""


class Token(Record, frozen=True):
    id: int
    logprob: float | None = None
    """The logprob under the model's own distribution, before penalties and temperature."""
    top: list[tuple[int, float]] = []


class Outcome(Record, frozen=True):
    """The result of one chunk."""

    token: Token | None = None
    scores: list[Token] = []
    """One for each of the chunk's `targets`."""


class Done(Message, frozen=True):
    plan: int
    outcomes: list[Outcome] = []
    """Those of the plan's only `Forward` or `Sample`, from tp rank 0 of the last stage alone."""


class Connected(Message, frozen=True):
    link: int
    transport: str = ""
    """The slowest of `TRANSPORTS` among the rank's pairs. Empty if the rank cannot tell."""


class Transferred(Message, frozen=True):
    link: int
    sequence: int
    size: int = 0
    """The bytes of KV and of fixed states that this rank sent or received."""
    seconds: float = 0.0
    """The time from posting the transfer to its end, which includes any wait for the peer."""


class Moving(Message, frozen=True):
    """The rank has begun a build or a transfer, or has received more of the transfer.

    A rank checks for this a few times a second, so quick work is never reported.
    """

    link: int
    sequence: int
    """The transfer's number, or 0 for the build."""


class LinkFailed(Message, frozen=True):
    """The rank goes on, and ignores the link's later ops until its `Disconnect`."""

    link: int
    error: str


class Failed(Message, frozen=True):
    """The rank cannot go on. It keeps beating until its node ends it."""

    phase: str
    error: str
    """One line."""
    traceback: str
    consequence: bool
    """The error came out of a collective, so another rank is probably the cause."""


class Notice(Message, frozen=True):
    """Something for the operator, which the node logs as a warning."""

    text: str


LinkReport = Connected | Moving | Transferred | LinkFailed | StorePut
Report = Loaded | Ready | Beat | Done | LinkReport | Failed | Notice
