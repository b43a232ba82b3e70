"""What a client has been sent of a stream, kept so that another worker can go on from there."""

from array import array

from bootstrap.records import Dialect
from router.events import Content, MalformedReply, Splitter, content_of, data_of

FOLD_BYTES = 2**14
MOST_CHARACTERS = 2**22


class Progress:
    """Events are only piled up as they pass. The pile is read when it is large, or is needed."""

    __slots__ = (
        *("_blank_steps", "_characters", "_pile", "_steps", "_texts", "cached_tokens", "created"),
        *("dialect", "events", "id", "ids", "is_plain", "usable"),
    )

    def __init__(self, usable: bool) -> None:
        self.usable = usable
        """False once it is known that no resume is possible; nothing is kept then."""
        self.is_plain = True
        """Whether all that was sent is text, with no reasoning or tool call."""
        self.dialect: Dialect | None = None
        """That of the worker that sent the first token."""
        self.events = 0
        self.id, self.created, self.cached_tokens = "", 0, 0
        self.ids = array("q")
        self._pile = bytearray()
        self._texts: list[str] = []
        self._characters = self._steps = self._blank_steps = 0

    def add(self, events: bytes, count: int) -> None:
        self.events += count
        if self.usable:
            self._pile += events
            if len(self._pile) > FOLD_BYTES:
                self.fold()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def steps(self) -> int:
        """The events with text, up to the last that was not blank. Each was a token or more."""
        return self._steps - self._blank_steps

    def fold(self) -> None:
        """Bring the other attributes up to date with the pile."""
        pile, self._pile = bytes(self._pile), bytearray()
        try:
            events = [data for event in Splitter().feed(pile) if (data := data_of(event))]
            if events and (last := content_of(events[-1])).meta_info:
                # Each event of /generate repeats the whole answer.
                self.id, self.cached_tokens = last.meta_info.id or "", last.meta_info.cached
                self.ids = array("q", last.output_ids or ())
                return
            text = "".join([self._take(content_of(data)) for data in events])
        except (MalformedReply, OverflowError):
            self.usable = False
            return
        self._texts.append(text)
        self._characters += len(text)
        self.usable &= self._characters < MOST_CHARACTERS

    def _take(self, content: Content) -> str:
        if not self.id:
            self.id, self.created = content.id or "", int(content.created or 0)
        self.cached_tokens = content.cached_tokens or self.cached_tokens
        if not content.choices:
            return ""
        choice = content.choices[0]
        if choice.token_ids:
            self.ids.extend(choice.token_ids)
        elif self.dialect == "native":  # the prompt's echo
            return ""
        self.is_plain &= not choice.is_more_than_text
        if said := choice.said:
            self._steps += 1
            self._blank_steps = self._blank_steps + 1 if said.isspace() else 0
        return said
