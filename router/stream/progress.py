"""What a client has been sent of a stream, kept so that another worker can continue it."""

import zlib
from array import array

from bootstrap.capabilities import Dialect, capabilities_of
from router.stream.events import Content, MalformedReply, Splitter, content_of, data_of

PILE_BYTES = 2**14
MOST_PACKED_BYTES = 2**22
_NO_CHECKSUM = -15  # with a smaller window, sliding it takes ten times as long


class Progress:
    """Events are piled up unread as they pass, and are read only if their stream breaks."""

    __slots__ = (
        *("_blank_steps", "_cumulative", "_packed", "_packed_bytes", "_steps", "cached_tokens"),
        *("created", "dialect", "events", "id", "ids", "is_plain", "pile", "text", "usable"),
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
        self._cumulative = cumulative
        self._packed: list[bytes] = []
        self._packed_bytes = self._steps = self._blank_steps = 0
        # `read` brings the rest up to date.
        self.id, self.created, self.cached_tokens = "", 0, 0
        self.text, self.ids = "", array("q")
        self.is_plain = True
        """Whether all that was sent is text, with no reasoning or tool call."""

    def pack(self) -> None:
        """Events differ in a few bytes each, so they shrink about twentyfold."""
        if self.usable and self._cumulative:
            self._packed = [bytes(self.pile)]
        elif self.usable:
            self._packed.append(zlib.compress(self.pile, 1, _NO_CHECKSUM))
            self._packed_bytes += len(self._packed[-1])
            self.usable = self._packed_bytes < MOST_PACKED_BYTES
        self.pile.clear()

    @property
    def steps(self) -> int:
        """The events with text, up to the last that was not blank. Each was a token or more."""
        return self._steps - self._blank_steps

    def read(self) -> None:
        piles = self._packed
        if not self._cumulative:
            piles = [zlib.decompress(packed, _NO_CHECKSUM) for packed in piles]
        sent, self._packed = b"".join([*piles, self.pile]), []
        self.pile.clear()
        try:
            events = [data for event in Splitter().feed(sent) if (data := data_of(event))]
            if not self._cumulative:
                self.text += "".join([self._take(content_of(data)) for data in events])
            elif events and (last := content_of(events[-1])).meta_info:
                self.id, self.cached_tokens = last.meta_info.id or "", last.meta_info.cached
                self.ids = array("q", last.output_ids or ())
        except (MalformedReply, OverflowError):
            self.usable = False

    def _take(self, content: Content) -> str:
        if not self.id:
            self.id, self.created = content.id or "", int(content.created or 0)
        self.cached_tokens = content.cached_tokens or self.cached_tokens
        if not content.choices:
            return ""
        choice = content.choices[0]
        if choice.token_ids:
            self.ids.extend(choice.token_ids)
        elif capabilities_of(self.dialect).resumes_from_ids:  # this is the prompt's echo
            return ""
        self.is_plain &= not choice.is_more_than_text
        if said := choice.said:
            self._steps += 1
            self._blank_steps = self._blank_steps + 1 if said.isspace() else 0
        return said
