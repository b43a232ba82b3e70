"""A chat answer as a message, or as the events that build one."""

from msgspec import Raw

from pdcore.errors import ApiError
from router.client_apis.messages.errors import error_object
from router.client_apis.messages.request import MessagesRequest
from router.client_apis.translation.answer import Block
from router.client_apis.translation.chat import as_json_object
from router.client_apis.translation.translator import BlockTranslator, encode

SIGNATURE = "unsigned"
"""Nothing checks it, but some clients send back only the thinking that has a signature."""

_DELTAS = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "text": (b"text_delta", b"text"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA_EVENT = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%b","%b":%%b}}\n\n'
)
_CUT_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


class MessagesTranslator(BlockTranslator):
    """Each block is one content block."""

    def __init__(self, request: MessagesRequest, token: str) -> None:
        super().__init__(token)
        self._model, self._stop_sequences = request.model, request.stop_sequences
        self._delta = b""  # the open block's delta event, with a place for a text

    def write_opening(self) -> None:
        """Engines count tokens only at the end, so the usage here is zero."""
        unknown = {"stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": 0, "output_tokens": 0}
        self.write("message_start", message=self._message([]) | unknown | {"usage": usage})

    def write_keep_alive(self) -> None:
        self.write("ping")

    def write_ending(self) -> None:
        self.write("message_delta", delta=self._stop(), usage=self._usage())
        self.write("message_stop")

    def write_error(self, error: ApiError) -> None:
        self.write("error", error=error_object(error))

    def whole_arguments(self, call: Block) -> str:
        return as_json_object(call.text)

    def opened(self, block: Block) -> None:
        self.write("content_block_start", index=block.index, content_block=_content(block))
        self._delta = _DELTA_EVENT % (block.index, *_DELTAS[block.kind])

    def extended(self, block: Block, text: str) -> None:
        self.unsent.append(self._delta % encode(text))

    def closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            self.write("content_block_delta", index=block.index, delta=signed)
        self.write("content_block_stop", index=block.index)

    def result(self) -> dict[str, object]:
        message = self._message([_content(block) for block in self.answer.blocks])
        return message | self._stop() | {"usage": self._usage()}

    def _message(self, content: list[dict[str, object]]) -> dict[str, object]:
        identity = {"id": f"msg_{self.token}", "type": "message", "role": "assistant"}
        return {**identity, "model": self._model, "content": content}

    def _stop(self) -> dict[str, object]:
        """The calls decide, not the finish reason: vLLM ends a forced call with `stop`."""
        answer, sequence = self.answer, None
        if answer.is_cut:
            reason = _CUT_REASONS[answer.finish_reason]
        elif answer.has_calls:
            reason = "tool_use"
        elif answer.matched_stop in self._stop_sequences:
            reason, sequence = "stop_sequence", answer.matched_stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, int]:
        """Unlike chat's prompt tokens, input tokens leave out those that were cached."""
        usage = self.answer.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.completion,
        }


def _content(block: Block) -> dict[str, object]:
    """A block that is still open is empty, since its deltas are to follow."""
    text = block.text if block.is_closed else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        signature = SIGNATURE if block.is_closed else ""
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": Raw(text or "{}")}
