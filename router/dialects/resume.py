"""Asking another worker to go on with a stream: from its token ids, or else from its text."""

from dataclasses import dataclass
from typing import Any

import msgspec

from bootstrap.capabilities import capabilities_of
from pdcore.errors import ApiError
from router.client_apis.relayed import api_of
from router.dialects.base import Dialect, Legs
from router.request.bodies import Body
from router.stream.events import content_of, fields_of, outcomes_of, value_of
from router.stream.progress import Progress

_NOT_PLAIN = (
    *("tools", "functions", "logprobs", "prompt_logprobs", "echo", "suffix", "best_of"),
    *("json_schema", "regex", "ebnf", "structural_tag", "structured_outputs", "guided_json"),
    *("guided_regex", "guided_choice", "guided_grammar", "use_beam_search", "input_ids"),
    *("reasoning_effort", "return_token_ids", "truncate_prompt_tokens", "modalities"),
)
_LIMITS = ("max_completion_tokens", "max_tokens")
_DEFAULT_COMPLETION_TOKENS = 16


@dataclass(frozen=True, slots=True)
class ResumeRules:
    """What the operator allows for engines that cannot resume from token ids."""

    from_text: bool = True


def can_resume(body: Body, progress: Progress, dialect: Dialect, rules: ResumeRules) -> bool:
    """Whether a stream that `dialect` began can go on from what the client has been sent."""
    progress.read()
    if capabilities_of(progress.dialect).resumes_from_ids:
        return progress.usable
    plain = progress.usable and progress.is_plain and is_plain(body)
    return rules.from_text and plain and dialect.continues_text(body.route)


async def prepare(attempt: Legs, progress: Progress, dialect: Dialect, rules: ResumeRules) -> str:
    """Change the attempt so that it continues the stream, and return the mode for the metrics.

    A `Failure` whose owner is the client refuses the resume. The stream then ends with the error
    that broke it.
    """
    if capabilities_of(progress.dialect).resumes_from_ids:
        attempt.body = from_ids(attempt.body, progress)
        return "ids"
    joint = FromText(progress)
    attempt.body = joint.body(attempt.body, await dialect.count_tokens(attempt, joint.text))
    attempt.amends.append(joint.amend)
    return "text"


def from_ids(body: Body, progress: Progress) -> Body:
    """For a native worker, which then makes exactly the tokens that the lost one would have."""
    resume = {
        "output_ids": progress.ids.tolist(),
        "sent_chars": len(progress.text),
        "cached_tokens": progress.cached_tokens,
        "id": progress.id,
        "created": progress.created,
    }
    return body.edited({"resume": resume})


def is_plain(body: Body) -> bool:
    """Whether an answer's text alone says where it stands: no grammar or parser holds state."""
    if api_of(body).is_cumulative or any(map(body.asks_for, _NOT_PLAIN)):
        return False
    try:
        if body.get("response_format", dict, {"type": "text"}) != {"type": "text"}:
            return False
        _with_text(body, "")
        for name in (*_LIMITS, "min_tokens"):
            body.get(name, int, 0)
    except ApiError:
        return False
    return True


def _with_text(body: Body, text: str) -> dict[str, object]:
    if not api_of(body).has_messages:
        return {"prompt": body.get("prompt", str, "") + text}
    messages: list[Any] = body.get("messages", list[msgspec.Raw], [])
    continues = body.get("continue_final_message", bool, False)
    if messages and continues:
        last = Body.parse(body.route, bytes(messages.pop()))
        messages.append(last.fields | {"content": last.get("content", str, "") + text})
    else:
        messages.append({"role": "assistant", "content": text})
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


class FromText:
    """A request that continues the text, and the changes that make its stream the same stream.

    It goes on from the last character that is not blank, since chat templates trim a message and
    tokenizers join a space to the next word. The blanks that then come again are dropped.
    """

    def __init__(self, progress: Progress) -> None:
        sent = progress.text
        self.text = sent.rstrip()
        self._blanks = sent[len(self.text) :]
        self._identity = {"id": progress.id, "created": progress.created}
        self._tokens = progress.steps
        self._spent = False  # only the ending was lost, but no engine takes a limit of 0

    def body(self, original: Body, counted: int | None) -> Body:
        """`counted` is the engine's count of the text's tokens; an event can hold several."""
        self._tokens = max(self._tokens, counted or 0)
        put = _with_text(original, self.text) if self.text else {}
        limits = {name: original.get(name, int, 0) for name in _LIMITS if name in original.fields}
        if not limits and not api_of(original).has_messages:
            limits = {"max_tokens": _DEFAULT_COMPLETION_TOKENS}
        if limits and self._tokens >= (limit := next(iter(limits.values()))):
            self._spent, self._tokens = True, limit
        put |= {name: max(1, limit - self._tokens) for name, limit in limits.items()}
        if "min_tokens" in original.fields:
            put["min_tokens"] = max(0, original.get("min_tokens", int, 0) - self._tokens)
        return original.edited(put)

    def amend(self, data: bytes) -> bytes:
        outcome = outcomes_of(data)[0]
        if not (content_of(data).has_token or outcome.finishes or not outcome.choices):
            return b""  # the role chunk
        fields: dict[str, Any] = fields_of(data) | self._identity
        if outcome.choices:
            fields["choices"] = [self._choice(choice) for choice in value_of(fields["choices"])]
        if usage := outcome.usage:
            given = max(0, (usage.prompt_tokens or 0) - self._tokens)
            made = self._tokens + (0 if self._spent else usage.completion_tokens or 0)
            counts = {"prompt_tokens": given, "completion_tokens": made}
            fields["usage"] = fields_of(fields["usage"]) | counts | {"total_tokens": given + made}
        return msgspec.json.encode(fields)

    def _choice(self, choice: dict[str, Any]) -> dict[str, Any]:
        holder, name = (choice["delta"], "content") if choice.get("delta") else (choice, "text")
        if holder.get("role"):
            del holder["role"]
        if self._spent:
            holder[name] = ""
            choice["finish_reason"] = choice.get("finish_reason") and "length"
        said = holder.get(name)
        while said and self._blanks:
            if said[0] == self._blanks[0]:
                said, self._blanks = said[1:], self._blanks[1:]
                holder[name] = said
            else:
                self._blanks = ""
        return choice
