"""Finding a chat request whose prompt is the original one, followed by the answer so far.

A chat template may render a message that is to be continued in any way it likes. Qwen3's puts a
closed think block before it, and DeepSeek-R1-Distill's drops the reasoning or raises. So each way
of asking is first checked with the engine's own tokenizer.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

from router.dialects.base import Dialect, Legs
from router.dialects.splices import with_text
from router.failures import broken_leg
from router.request.bodies import Body
from router.stream.events import MalformedReply, value_of
from router.stream.progress import Progress

_THINK, _END_THINK = "<think>", "</think>"
_OVERLAP = 8
"""The prompt's last tokens are compared as text, since they can merge with what follows them."""


@dataclass(frozen=True, slots=True)
class Continuation:
    fields: dict[str, Any]
    """What to set in the original request."""
    tokens: int | None
    """How many tokens this adds to the prompt, if that is known."""


class Tokenizer:
    """The decode's `/tokenize` and `/detokenize`. A method gives None if the engine refuses."""

    def __init__(self, attempt: Legs, dialect: Dialect) -> None:
        self._attempt, self._dialect = attempt, dialect
        self.silence = ""
        """Why a call got no reply, if one did not. No more calls are made after that."""

    async def prompt_of(self, body: Body) -> list[int] | None:
        dropped = ("stream", "stream_options", "prompt", *self._dialect.misread_by_tokenize)
        return _ids_in(await self._ask("/tokenize", body.edited({}, dropped).fields))

    async def ids_of(self, text: str) -> list[int] | None:
        return _ids_in(await self._ask("/tokenize", {"prompt": text, "add_special_tokens": False}))

    async def _text_of(self, ids: list[int]) -> str | None:
        match await self._ask("/detokenize", {"tokens": ids, "skip_special_tokens": False}):
            case {"prompt": str(text)} | {"text": str(text)}:
                return text
        return None

    async def text_after(self, prompt: list[int], longer: list[int]) -> str | None:
        """What `longer` adds to `prompt`. None if it does not begin with that prompt."""
        start = max(0, len(prompt) - _OVERLAP)
        if longer[:start] != prompt[:start] or not (before := await self._text_of(prompt[start:])):
            return None
        after = await self._text_of(longer[start:])
        return after[len(before) :] if after and after.startswith(before) else None

    async def _ask(self, path: str, fields: dict[str, Any]) -> object:
        if self.silence:
            return None
        decode = self._attempt.decode
        leg = await self._attempt.fetch("decode", path, {"model": decode.model} | fields)
        if leg.broke == "unreachable":
            raise broken_leg("decode", decode.url, leg.broke, leg.why)
        self.silence = f"POST {path}: {leg.why}" if leg.broke else ""
        with contextlib.suppress(MalformedReply):
            return value_of(leg.body) if leg.status == 200 else None
        return None


def _ids_in(reply: object) -> list[int] | None:
    match reply:
        case {"tokens": list(ids)}:
            return ids
    return None


async def continuation_of(
    attempt: Legs, dialect: Dialect, progress: Progress, tokenizer: Tokenizer
) -> Continuation | None:
    """None if the engine cannot be asked to go on without a change to the prompt."""
    body, text = attempt.body, progress.text.rstrip()
    thought = progress.reasoning[progress.thought_start :]
    if thought and body.asks_for("continue_final_message"):
        return None  # the client's own text may have opened the thought
    if progress.is_thinking and not dialect.continues_reasoning(attempt):
        return None
    if (prompt := await tokenizer.prompt_of(body)) is None:
        if thought or not dialect.appends_final_message(body):
            return None
        return Continuation(with_text(body, text), await dialect.count_tokens(attempt, text))
    output: str | None = text
    if thought:
        if text and (found := await _as_reasoning_field(body, prompt, thought, text, tokenizer)):
            return found
        output = await _in_tags(prompt, thought, None if progress.is_thinking else text, tokenizer)
    if output is None or (ids := await tokenizer.ids_of(output)) is None:
        return None
    if found := await _as_content(body, prompt, output, ids, tokenizer):
        return found
    fields = dialect.with_prompt_ids(attempt, prompt + ids)
    return Continuation(fields, len(ids)) if fields else None


async def _as_reasoning_field(
    body: Body, prompt: list[int], thought: str, text: str, tokenizer: Tokenizer
) -> Continuation | None:
    """A template that renders a message's reasoning supplies the model's own markers."""
    fields = with_text(body, text, thought)
    longer = await tokenizer.prompt_of(body.edited(fields))
    if not longer or longer[: len(prompt)] != prompt:
        return None
    # If the template drops the reasoning, it adds fewer tokens than the two parts have.
    parts, added = await tokenizer.ids_of(thought.strip() + text), len(longer) - len(prompt)
    return Continuation(fields, added) if parts and added > len(parts) else None


async def _as_content(
    body: Body, prompt: list[int], output: str, ids: list[int], tokenizer: Tokenizer
) -> Continuation | None:
    fields = with_text(body, output) if output else {}
    if not (longer := await tokenizer.prompt_of(body.edited(fields))):
        return None
    if longer != prompt + ids:
        added = await tokenizer.text_after(prompt, longer)
        if added is None or added.lstrip() != output.lstrip():
            return None
    return Continuation(fields, len(longer) - len(prompt))


async def _in_tags(
    prompt: list[int], thought: str, text: str | None, tokenizer: Tokenizer
) -> str | None:
    """The model's output with the tags that the engine's parser removed.

    `text` is None while the thought is open. The result is None if the model has other markers.
    """
    in_prompt = ""
    for opening in _THINK, _THINK + "\n":
        if (ids := await tokenizer.ids_of(opening)) and prompt[-len(ids) :] == ids:
            in_prompt = opening
    if not in_prompt and len(await tokenizer.ids_of(_END_THINK) or ()) != 1:
        return None
    output = thought if in_prompt else _THINK + thought
    if text is None:
        return output.rstrip()
    if (in_prompt + output).startswith(_THINK + "\n") and not output[-1].isspace():
        output += "\n"  # both tags have a line of their own, but vLLM strips a thought's end
    return output + _END_THINK + text
