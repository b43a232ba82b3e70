"""What a client has been sent of a stream, kept so that another worker can continue it."""

import zlib
from array import array

from bootstrap.capabilities import Dialect, capabilities_of
from router.stream.events import Choice, Content, MalformedReply, Splitter, content_of, data_of

PILE_BYTES = 2**14
MOST_PACKED_BYTES = 2**20
"""The most bytes of events, before compression, that are kept unread."""
MOST_KEPT = 2**23
"""The most characters and token ids, together, of an answer that can still be resumed."""
_NO_CHECKSUM = -15  # with a smaller window, sliding it takes ten times as long


class Progress:
    """The latest events are kept unread, since most streams never break.

    Older ones are folded into token ids and text, one pile for each pile that arrives. So no call
    reads more than MOST_PACKED_BYTES and the newest pile, however long the stream is.
    """

    __slots__ = (
        *("_blank_steps", "_cumulative", "_packed", "_packed_bytes", "_sizes", "_steps"),
        *("cached_tokens", "created", "dialect", "events", "id", "ids", "is_irregular", "is_plain"),
        *("is_thinking", "pile", "reasoning", "text", "thought_start", "usable"),
    )

    def __init__(self, usable: bool, cumulative: bool = False) -> None:
        """`cumulative` is for /generate, where each event repeats the whole answer."""
        self.usable = usable
        """False once it is known that no resume is possible; nothing is kept then."""
        self.dialect: Dialect | None = None
        """The dialect of the worker that sent the first token."""
        self.events = 0
        self.pile = bytearray()
        """Whole events. Whoever adds to it calls `pack` once it is over PILE_BYTES."""
        self.thought_start = 0
        """Where the model's present thought starts in `reasoning`, after any that it abandoned."""
        self._cumulative = cumulative
        self._packed: list[bytes] = []
        self._sizes: list[int] = []  # of the packed piles, before compression
        self._packed_bytes = self._steps = self._blank_steps = 0
        # `read` brings the rest up to date.
        self.id, self.created, self.cached_tokens = "", 0, 0
        self.text, self.reasoning, self.ids = "", "", array("q")
        self.is_plain = True
        """Whether all that was sent is text, with no reasoning or tool call."""
        self.is_irregular = False
        """Whether more was sent than reasoning followed by text, such as a part of a tool call."""
        self.is_thinking = False
        """Whether the last thing that was sent is reasoning."""

    def pack(self) -> None:
        """Set the pile aside. Events differ in a few bytes each, so they shrink twentyfold."""
        if self.usable and self._cumulative:
            self._packed = [bytes(self.pile)]
        elif len(self.pile) > MOST_PACKED_BYTES:
            self.read()
        elif self.usable:
            self._packed.append(zlib.compress(self.pile, 1, _NO_CHECKSUM))
            self._sizes.append(len(self.pile))
            self._packed_bytes += len(self._packed[-1])
            while sum(self._sizes) > MOST_PACKED_BYTES:
                self._fold_oldest()
        self.pile.clear()

    @property
    def steps(self) -> int:
        """The events with text, up to the last that was not blank. Each was a token or more."""
        return self._steps - self._blank_steps

    def read(self) -> None:
        """Bring the ids, the text and the reasoning up to date with all that was sent."""
        if self._cumulative:
            self._fold(b"".join([*self._packed, self.pile]))
            self._packed.clear()
        else:
            while self._packed:
                self._fold_oldest()
            self._fold(bytes(self.pile))
        self.pile.clear()

    def _fold_oldest(self) -> None:
        packed = self._packed.pop(0)
        self._packed_bytes -= len(packed)
        self._fold(zlib.decompress(packed, _NO_CHECKSUM, self._sizes.pop(0)))

    def _fold(self, sent: bytes) -> None:
        if not self.usable:
            return
        try:
            events = [data for event in Splitter().feed(sent) if (data := data_of(event))]
            if not self._cumulative:
                self._take(list(map(content_of, events)))
            elif events and (last := content_of(events[-1])).meta_info:
                self.id, self.cached_tokens = last.meta_info.id or "", last.meta_info.cached
                self.ids = array("q", last.output_ids or ())
        except (MalformedReply, OverflowError):
            self.usable = False
        if len(self.text) + len(self.reasoning) + len(self.ids) > MOST_KEPT:
            self.usable, self.text, self.reasoning, self.ids = False, "", "", array("q")

    def _take(self, contents: list[Content]) -> None:
        from_ids = capabilities_of(self.dialect).resumes_from_ids
        text, reasoning = [], []
        for content in contents:
            if not self.id:
                self.id, self.created = content.id or "", int(content.created or 0)
            self.cached_tokens = content.cached_tokens or self.cached_tokens
            if not content.choices:
                continue
            choice = content.choices[0]
            if choice.token_ids:
                self.ids.extend(choice.token_ids)
            elif from_ids:  # this is the prompt's echo
                continue
            if choice.is_more_than_text:
                self.is_plain = False
                reasoning.append("" if from_ids else self._reasoning_in(choice))
            if said := choice.said:
                text.append(said)
                self.is_thinking = False
                self._steps += 1
                self._blank_steps = self._blank_steps + 1 if said.isspace() else 0
        self.text += "".join(text)
        self.reasoning += "".join(reasoning)

    def _reasoning_in(self, choice: Choice) -> str:
        assert choice.delta is not None
        delta = choice.delta
        thought = delta.reasoning_content or delta.reasoning
        if self.steps or delta.tool_calls or delta.function_call or not isinstance(thought, str):
            self.is_irregular = True
            return ""
        self.is_thinking = True
        return thought
