"""The messages between a leader and its grammar processes, framed as those of ranks are."""

import msgspec

from workers.grammar.spec import Grammar
from workers.messages import Message


class Tokens(msgspec.Struct, frozen=True):
    """What a grammar needs to know of a model."""

    tokenizer: str
    """The text of a `tokenizer.json`."""
    size: int
    """The model's vocabulary size, which is often padded beyond the tokenizer's."""
    end_ids: list[int]


# To a grammar process


class Compile(Message, frozen=True):
    """The first message. A process serves this one grammar for all of its life."""

    grammar: Grammar


class Advance(Message, frozen=True):
    """Add tokens to a sequence's output, which starts empty. Answered by `Mask` or `Refused`."""

    key: int
    tokens: list[int]


class Release(Message, frozen=True):
    """Forget a sequence. It is not answered."""

    key: int


# From a grammar process


class Started(Message, frozen=True):
    """Sent before the grammar is read, so that a failed start is not blamed on the grammar."""

    pid: int


class Compiled(Message, frozen=True):
    """Compiling is over, whether or not it worked. Later CPU time is spent on masks."""


class Mask(Message, frozen=True):
    """The tokens that may come next, in the form of `Chunk.mask`."""

    key: int
    bits: bytes


class Refused(Message, frozen=True):
    """The grammar cannot be enforced for this sequence."""

    key: int
    problem: str
