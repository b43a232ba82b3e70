"""A chat answer as a response object, or as the events that build one."""

import time
from collections.abc import Callable

from pdcore.errors import ApiError
from router.client_apis.responses.errors import error_object, failure_code
from router.client_apis.responses.request import ResponsesRequest
from router.client_apis.responses.tools import ToolName, custom_input
from router.client_apis.translation.answer import Block
from router.client_apis.translation.context import overflow_in
from router.client_apis.translation.translator import BlockTranslator, encode

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslator(BlockTranslator):
    """Each block is one output item."""

    def __init__(
        self, request: ResponsesRequest, token: str, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(token)
        self._tools, self._echo = request.tools, request.echo
        self._is_streamed = request.body.stream
        self._clock, self._created_at = clock, int(clock())
        self._sequence = 0
        self._delta = b""  # the open item's delta event, with places for a number and a text

    def write(self, kind: str, **fields: object) -> None:
        super().write(kind, sequence_number=self._sequence, **fields)
        self._sequence += 1

    def write_opening(self) -> None:
        self.write("response.created", response=self._response("in_progress"))
        self.write_keep_alive()

    def write_keep_alive(self) -> None:
        """An event, not a comment: Codex counts only events against its idle timeout."""
        self.write("response.in_progress", response=self._response("in_progress"))

    def write_ending(self) -> None:
        response = self.result()
        self.write(f"response.{response['status']}", response=response)

    def write_error(self, error: ApiError) -> None:
        """OpenAI's SDK raises only on the nested error, and Codex reads only the response's."""
        nested = error_object(error)
        flat = {name: nested[name] for name in ("code", "message", "param")}
        self.write("error", **flat, error=nested)
        cause = {"code": failure_code(error), "message": error.message}
        self.write("response.failed", response=self._response("failed") | {"error": cause})

    def streams_error(self, error: ApiError) -> bool:
        """Codex knows that its context is full only from a failed response, not from a 400."""
        return self._is_streamed and overflow_in(error) is not None

    def can_stream(self, call: Block) -> bool:
        return not self._tool(call).is_custom

    def whole_arguments(self, call: Block) -> str:
        if self._tool(call).is_custom:
            return custom_input(call.text)
        return call.text if call.text.strip() else "{}"

    def opened(self, block: Block) -> None:
        self.write("response.output_item.added", output_index=block.index, item=self._item(block))
        place = self._place(block)
        if block.kind != "call":
            self.write("response.content_part.added", **place, part=_part(block, ""))
        kind = f"response.{self._subject(block)}.delta"
        fixed = encode({"type": kind, **place, **_logprobs(block)})[:-1]
        self._delta = b'event: %b\ndata: %b,"sequence_number":%%d,"delta":%%b}\n\n' % (
            kind.encode(),
            fixed,
        )

    def extended(self, block: Block, text: str) -> None:
        self.unsent.append(self._delta % (self._sequence, encode(text)))
        self._sequence += 1

    def closed(self, block: Block) -> None:
        place, subject = self._place(block), self._subject(block)
        whole = {subject.rpartition("_")[2]: block.text}  # text, arguments or input
        self.write(f"response.{subject}.done", **place, **whole, **_logprobs(block))
        if block.kind != "call":
            self.write("response.content_part.done", **place, part=_part(block, block.text))
        self.write("response.output_item.done", output_index=block.index, item=self._item(block))

    def result(self) -> dict[str, object]:
        usage, reason = self.answer.usage, _INCOMPLETE_REASONS.get(self.answer.finish_reason)
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        if reason:
            ending = self._response("incomplete") | {"incomplete_details": {"reason": reason}}
        else:
            ending = self._response("completed") | {"completed_at": int(self._clock())}
        return ending | {"usage": counts}

    def _response(self, status: str) -> dict[str, object]:
        return {
            "id": f"resp_{self.token}",
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self.answer.blocks if block.is_closed],
            "usage": None,
            **self._echo,
        }

    def _item(self, block: Block) -> dict[str, object]:
        """An item that is still open is empty, since its deltas are to follow."""
        text, status = "", "in_progress"
        if block.is_closed:
            text, status = block.text, "incomplete" if block.is_cut else "completed"
        item: dict[str, object] = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            tool = self._tool(block)
            item |= {"call_id": block.call_id, "name": tool.name}
            if tool.namespace:
                item["namespace"] = tool.namespace
            if tool.is_custom:
                return {"type": "custom_tool_call", **item, "input": text}
            return {"type": "function_call", **item, "arguments": text}
        item["content"] = [_part(block, text)] if block.is_closed else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": []}
        return {"type": "message", **item, "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.token}_{block.index}"

    def _place(self, block: Block) -> dict[str, object]:
        place: dict[str, object] = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _subject(self, block: Block) -> str:
        """What the names of the block's delta and done events have in common."""
        if block.kind != "call":
            return "reasoning_text" if block.kind == "reasoning" else "output_text"
        is_custom = self._tool(block).is_custom
        return "custom_tool_call_input" if is_custom else "function_call_arguments"

    def _tool(self, call: Block) -> ToolName:
        """A name that the model made up is passed on, and the client tells the model so."""
        return self._tools.get(call.name) or ToolName(call.name)


def _part(block: Block, text: str) -> dict[str, object]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> dict[str, object]:
    return {"logprobs": []} if block.kind == "text" else {}
