"""A chat answer as blocks of reasoning, text and calls, which follow one another.

Chat's deltas may mix these in any order, but Responses and Messages send one block at a time. A
whole reply is read as a stream of one chunk, so the two cannot come out differently.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from router.client_apis.translation.chat import is_json_object
from router.client_apis.translation.chunks import ChatUsage, Chunk, Delta, Function, ToolCall
from router.stream.events import MalformedReply

MAX_CHARACTERS = 2**25
MAX_BLOCKS = 2**12

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True, eq=False)
class Block:
    kind: BlockKind
    pieces: list[str] = field(default_factory=list)
    """Its text so far. That of a call is its arguments."""
    index: int = 0
    call_id: str = ""
    name: str = ""
    is_closed: bool = False
    is_cut: bool = False
    """Whether the answer was cut short inside this block."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter:
    """Is told of each block as it opens, grows and closes. This base writes nothing."""

    def can_stream(self, call: Block) -> bool:
        """Whether this call's arguments can be sent before they are whole."""
        return True

    def whole_arguments(self, call: Block) -> str:
        """What to send for a call that is whole, and of which nothing has been sent."""
        return call.text

    def opened(self, block: Block) -> None:
        pass

    def extended(self, block: Block, text: str) -> None:
        pass

    def closed(self, block: Block) -> None:
        pass


class ChatAnswer:
    """Every method that takes input raises MalformedReply. `token` makes its own ids unique."""

    def __init__(self, token: str) -> None:
        self.blocks: list[Block] = []
        self.finish_reason = ""
        self.matched_stop: object = None
        self.usage = ChatUsage()
        self._token = token
        self._open: Block | None = None
        self._held: dict[BlockKind, list[str]] = {"reasoning": [], "text": []}
        self._calls: dict[int | None, Block] = {}
        self._waiting: deque[Block] = deque()  # calls that have not been opened
        self._unsent = 0  # where the pieces of the open call start that the writer has not had
        self._characters = 0

    @property
    def is_cut(self) -> bool:
        return self.finish_reason in ("length", "content_filter")

    @property
    def has_calls(self) -> bool:
        return any(block.kind == "call" for block in self.blocks)

    def take(self, chunk: Chunk, writer: BlockWriter) -> None:
        """Write the chunk's reasoning and text, and keep its calls for `stream_calls` or `end`."""
        if chunk.usage:
            self.usage = chunk.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if reasoning := delta.reasoning_content or delta.reasoning:
                self._say("reasoning", reasoning, writer)
            if text := delta.content or delta.refusal:
                self._say("text", text, writer)
            if delta.tool_calls:
                self._take_calls(delta, is_whole=delta is choice.message)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            self.matched_stop = choice.matched_stop or choice.stop_reason

    def stream_calls(self, writer: BlockWriter) -> None:
        """Write what has come of the calls, as far as one call at a time allows."""
        while self._calls:
            if (call := self._open) and call.kind == "call":
                self._send_arguments(call, writer)
                if not (self._waiting and _is_whole(call)):
                    return
            if not self._waiting:
                return
            call = self._waiting[0]
            if not (call.name and writer.can_stream(call) and call.text.strip()):
                return
            self._start(self._waiting.popleft(), writer)

    def end(self, writer: BlockWriter) -> None:
        if self._open and self._open.kind == "call":
            self._send_arguments(self._open, writer)
        for call in self._waiting:
            if call.name:
                call.pieces = [writer.whole_arguments(call)]
                self._start(call, writer)
                self._send_arguments(call, writer)
            elif not self.is_cut:
                raise MalformedReply("one of its tool calls has no name")
        self._waiting.clear()
        for kind, held in self._held.items():
            if "".join(held).strip() or (held and kind == "text" and not self._calls):
                self._release(kind, writer)
        if self._open:
            self._open.is_cut = self.is_cut
        self._close(writer)

    def _say(self, kind: BlockKind, text: str, writer: BlockWriter) -> None:
        """Blanks start no block, since parsers leave them around reasoning and calls.

        Text that comes while a call is open has to wait for the end of the calls.
        """
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise _too_long()
        block = self._open
        if block and block.kind == kind:
            block.pieces.append(text)
            writer.extended(block, text)
            return
        self._held[kind].append(text)
        if not text.isspace() and not (block and block.kind == "call"):
            self._release(kind, writer)

    def _release(self, kind: BlockKind, writer: BlockWriter) -> None:
        text, self._held[kind] = "".join(self._held[kind]), []
        self._start(block := Block(kind, [text]), writer)
        writer.extended(block, text)

    def _take_calls(self, delta: Delta, is_whole: bool) -> None:
        for part in delta.tool_calls or ():
            function = part.function or Function()
            call = self._calls.get(part.index)
            if call is None or is_whole or _starts_another(part, call):
                self._check_room()
                call = self._calls[part.index] = Block("call")
                self._waiting.append(call)
            call.call_id = call.call_id or part.id or ""
            if function.name and function.name != call.name and not call.pieces:
                call.name += function.name
            if function.arguments and not call.is_closed:  # blanks can follow a whole object
                call.pieces.append(function.arguments)
            self._characters += len(function.name or "") + len(function.arguments or "")
        if self._characters > MAX_CHARACTERS:
            raise _too_long()

    def _send_arguments(self, call: Block, writer: BlockWriter) -> None:
        if text := "".join(call.pieces[self._unsent :]):
            writer.extended(call, text)
        self._unsent = len(call.pieces)

    def _start(self, block: Block, writer: BlockWriter) -> None:
        if block.kind != "call":
            self._check_room()
        self._close(writer)
        block.index, self._open, self._unsent = len(self.blocks), block, 0
        if block.kind == "call":
            block.call_id = block.call_id or f"call_{self._token}_{block.index}"
        self.blocks.append(block)
        writer.opened(block)

    def _close(self, writer: BlockWriter) -> None:
        if block := self._open:
            block.pieces, block.is_closed, self._open = [block.text], True, None
            writer.closed(block)

    def _check_room(self) -> None:
        if len(self.blocks) + len(self._waiting) >= MAX_BLOCKS:
            raise MalformedReply(f"its answer is over the limit of {MAX_BLOCKS} blocks")


def _starts_another(part: ToolCall, call: Block) -> bool:
    """Some engines give every call the same index, or none. Then only the ids tell them apart."""
    is_named = bool(part.function and part.function.name)
    return is_named and bool(part.id and call.call_id) and part.id != call.call_id


def _is_whole(call: Block) -> bool:
    return call.pieces[-1].rstrip().endswith("}") and is_json_object(call.text)


def _too_long() -> MalformedReply:
    return MalformedReply(f"its answer is over the limit of {MAX_CHARACTERS} characters")
