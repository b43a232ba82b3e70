"""A conversation as chat messages, in a form that chat templates take and that caches reuse.

What a turn becomes never depends on the turns after it, so each request's prompt begins with the
prompt of the request before.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec import Raw

from router.client_apis.translation.reading import Text, paragraphs


@dataclass(slots=True)
class Image:
    url: Raw
    detail: str | None = None


Part = Text | Image
ChatMessage = dict[str, Any]

_EMPTY_ANSWER = {"role": "assistant", "content": Raw(b'""')}
"""At the end of a conversation this asks for nothing, but a template would close it as a turn."""


@dataclass(slots=True)
class _AssistantTurn:
    reasoning: list[Text] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def messages(self) -> list[ChatMessage]:
        message: ChatMessage = {"role": "assistant"}
        if any(self.reasoning):
            message["reasoning_content"] = paragraphs(self.reasoning)
        message["content"] = paragraphs(self.texts)
        if self.calls:
            message["tool_calls"] = self.calls
        return [message]


@dataclass(slots=True)
class _UserTurn:
    """All that comes between two of the assistant's turns."""

    results: list[tuple[str, list[Text]]] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    def messages(self) -> list[ChatMessage]:
        """The results go first, since templates want them straight after their calls."""
        messages: list[ChatMessage] = [
            {"role": "tool", "tool_call_id": call_id, "content": paragraphs(texts)}
            for call_id, texts in self.results
        ]
        if self.parts or not messages:
            messages.append({"role": "user", "content": _content(self.parts)})
        return messages


def _content(parts: list[Part]) -> Raw | list[dict[str, Any]]:
    """A string wherever that is possible, because many templates take nothing else."""
    if not any(isinstance(part, Image) for part in parts):
        return paragraphs(_texts(parts))
    content: list[dict[str, Any]] = []
    for _, run in groupby(parts, key=lambda part: isinstance(part, Image)):
        alike = list(run)
        if texts := _texts(alike):
            content.append({"type": "text", "text": paragraphs(texts)})
        for image in _images(alike):
            detail = {"detail": image.detail} if image.detail in ("low", "high") else {}
            content.append({"type": "image_url", "image_url": {"url": image.url, **detail}})
    return content


def _texts(parts: list[Part]) -> list[Text]:
    return [part for part in parts if not isinstance(part, Image) and part]


def _images(parts: list[Part]) -> list[Image]:
    return [part for part in parts if isinstance(part, Image)]


class Conversation:
    """Joins what each side says in a row into one turn, so that the roles alternate."""

    def __init__(self) -> None:
        self._system: list[Text] = []
        self._turns: list[_UserTurn | _AssistantTurn] = []

    def add_system(self, parts: list[Part]) -> None:
        """Only the instructions that open a conversation become its system message.

        Some templates refuse a later one, and moving it to the top would change the whole prompt.
        So it is tagged and joined to the message before it. It does not become a user message
        after a tool's result, since templates then drop the reasoning of the turns before.
        """
        texts = _texts(parts)
        if not self._turns:
            self._system += texts
        elif texts:
            turn, inside = self._user(), memoryview(paragraphs(texts))[1:-1]
            note = b"".join([b"<system>\\n", inside, b"\\n</system>"])
            if turn.results and not turn.parts:
                turn.results[-1][1].append(note)
            else:
                turn.parts.append(note)
        self._add_images(parts)

    def add_user(self, parts: list[Part]) -> None:
        self._user().parts += parts

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._user().results.append((call_id, _texts(parts)))
        self._add_images(parts)

    def add_reasoning(self, texts: list[Text]) -> None:
        if any(texts):
            self._assistant().reasoning += texts

    def add_answer(self, texts: list[Text]) -> None:
        self._assistant().texts += texts

    def add_call(self, call_id: str, name: str, arguments: Raw | str) -> None:
        """`arguments` is a string that holds a JSON object."""
        function = {"name": name, "arguments": arguments}
        self._assistant().calls.append({"id": call_id, "type": "function", "function": function})

    @property
    def ends_in_answer(self) -> bool:
        """Whether the last turn is text that the assistant has begun."""
        last = self._turns[-1] if self._turns else None
        return isinstance(last, _AssistantTurn) and any(last.texts) and not last.calls

    def messages(self) -> list[ChatMessage]:
        system = [{"role": "system", "content": paragraphs(self._system)}] if self._system else []
        messages = system + [message for turn in self._turns for message in turn.messages()]
        return messages[:-1] if messages[-1:] == [_EMPTY_ANSWER] else messages

    def _add_images(self, parts: list[Part]) -> None:
        """Chat has images only in user messages."""
        if images := _images(parts):
            self._user().parts += images

    def _user(self) -> _UserTurn:
        turn = self._turns[-1] if self._turns else None
        if not isinstance(turn, _UserTurn):
            self._turns.append(turn := _UserTurn())
        return turn

    def _assistant(self) -> _AssistantTurn:
        turn = self._turns[-1] if self._turns else None
        if not isinstance(turn, _AssistantTurn):
            self._turns.append(turn := _AssistantTurn())
        return turn
