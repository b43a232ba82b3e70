"""Rewriting a second attempt's events, so that the client sees one unbroken stream."""

from typing import Any

import msgspec

from router.client_apis.relayed import api_of
from router.dialects.base import DEFAULT_LIMIT
from router.request.bodies import Body
from router.stream.events import content_of, fields_of, outcomes_of, value_of
from router.stream.progress import Progress

Json = dict[str, Any]

LIMITS = ("max_completion_tokens", "max_tokens")
BETWEEN_THOUGHTS = "\n\n"
_REASONING = ("reasoning_content", "reasoning")
"""SGLang uses the first name and vLLM the second. Some releases of vLLM send both."""


def with_text(body: Body, text: str, reasoning: str = "") -> Json:
    """The fields that ask an engine to go on from `text`. Raises ApiError if it cannot."""
    if not api_of(body).has_messages:
        return {"prompt": body.get("prompt", str, "") + text}
    messages: list[Any] = body.get("messages", list[msgspec.Raw], [])
    continues = body.get("continue_final_message", bool, False)
    if messages and continues:
        last = Body.parse(body.route, bytes(messages.pop()))
        messages.append(last.fields | {"content": last.get("content", str, "") + text})
    else:
        thought = dict.fromkeys(_REASONING, reasoning) if reasoning else {}
        messages.append({"role": "assistant", "content": text, **thought})
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


class _Blanks:
    """Blanks that the client already has, and that the second attempt will probably repeat."""

    def __init__(self, sent: str) -> None:
        self._left = sent[len(sent.rstrip()) :]

    def skip(self, said: str) -> str:
        same = 0
        while same < min(len(said), len(self._left)) and said[same] == self._left[same]:
            same += 1
        self._left = self._left[same:] if same == len(said) else ""
        return said[same:]


class _Splice:
    """Keeps the stream's id, and drops the role and the blanks that were already sent."""

    def __init__(self, progress: Progress) -> None:
        self._identity = {"id": progress.id, "created": progress.created}
        self._blanks = _Blanks(progress.text)

    def amend(self, data: bytes) -> bytes:
        outcome = outcomes_of(data)[0]
        if not (content_of(data).has_token or outcome.finishes or not outcome.choices):
            return b""  # the role chunk
        fields: Json = fields_of(data) | self._identity
        if outcome.choices:
            fields["choices"] = [self._choice(choice) for choice in value_of(fields["choices"])]
        if outcome.usage:
            fields["usage"] = self._usage(value_of(fields["usage"]))
        return msgspec.json.encode(fields)

    def _choice(self, choice: Json) -> Json:
        holder, name = (choice["delta"], "content") if choice.get("delta") else (choice, "text")
        if holder.get("role"):
            del holder["role"]
        if carriers := [key for key in _REASONING if holder.get(key) and type(holder[key]) is str]:
            self._reasoning(holder, carriers)
        if said := holder.get(name):
            holder[name] = self._blanks.skip(said)
        return choice

    def _reasoning(self, delta: Json, carriers: list[str]) -> None:
        """Edit a delta whose reasoning is in the fields that `carriers` names."""

    def _usage(self, usage: Json) -> Json:
        return usage


class FromText(_Splice):
    """A request that continues the answer, and the changes that make its stream the same stream.

    It goes on from the last character that is not blank, since chat templates trim a message and
    tokenizers join a space to the next word. The blanks that then come again are dropped.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self.text = progress.text.rstrip()
        self._thought_blanks = _Blanks(progress.reasoning if progress.is_thinking else "")
        self._tokens = progress.steps
        self._spent = False  # only the ending was lost, but no engine takes a limit of 0

    def body(self, original: Body, counted: int | None) -> Body:
        """`counted` is the engine's count of the text's tokens; an event can hold several."""
        longer = original.edited(with_text(original, self.text) if self.text else {})
        return self.limited(
            longer, counted, None if api_of(original).has_messages else DEFAULT_LIMIT
        )

    def limited(self, body: Body, counted: int | None, default_limit: int | None) -> Body:
        """Lower the request's limits by the tokens that were already made."""
        self._tokens = max(self._tokens, counted or 0)
        limits = {name: body.get(name, int, 0) for name in LIMITS if name in body.fields}
        if not limits and default_limit:
            limits = {"max_tokens": default_limit}
        if limits and self._tokens >= (limit := next(iter(limits.values()))):
            self._spent, self._tokens = True, limit
        put = {name: max(1, limit - self._tokens) for name, limit in limits.items()}
        if "min_tokens" in body.fields:
            put["min_tokens"] = max(0, body.get("min_tokens", int, 0) - self._tokens)
        return body.edited(put)

    def _choice(self, choice: Json) -> Json:
        if self._spent:
            choice |= {"delta": {"content": ""}} if "delta" in choice else {"text": ""}
            choice["finish_reason"] = choice.get("finish_reason") and "length"
        return super()._choice(choice)

    def _reasoning(self, delta: Json, carriers: list[str]) -> None:
        thought = delta[carriers[0]]
        if self.text:
            # Some parsers take every output's start for reasoning, though the answer has begun.
            delta |= dict.fromkeys(carriers) | {"content": thought + (delta.get("content") or "")}
        else:
            delta |= dict.fromkeys(carriers, self._thought_blanks.skip(thought))

    def _usage(self, usage: Json) -> Json:
        given = max(0, (usage.get("prompt_tokens") or 0) - self._tokens)
        made = self._tokens + (0 if self._spent else usage.get("completion_tokens") or 0)
        if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], given)
        counts = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        return usage | counts


class Afresh(_Splice):
    """The original request runs again, since none of its answer was sent but reasoning or blanks.

    While the model repeats its earlier thought, as a greedy one does, nothing is sent twice. If it
    thinks otherwise, the client gets an empty line and then the new thought from its start.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self._progress = progress
        self._earlier = progress.reasoning[progress.thought_start :]
        self._repeated = 0

    def _reasoning(self, delta: Json, carriers: list[str]) -> None:
        thought, start = delta[carriers[0]], self._repeated
        expected = self._earlier[start : start + len(thought)]
        if thought.startswith(expected):
            thought, self._repeated = thought[len(expected) :], start + len(expected)
        else:
            thought, self._earlier = BETWEEN_THOUGHTS + self._earlier[:start] + thought, ""
            self._progress.thought_start = len(self._progress.reasoning) + len(BETWEEN_THOUGHTS)
        delta |= dict.fromkeys(carriers, thought)
