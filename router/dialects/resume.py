"""Asking another worker to go on with a stream: from its token ids, from its text, or afresh."""

from dataclasses import dataclass

from bootstrap.capabilities import capabilities_of
from pdcore.errors import ApiError
from router.client_apis.relayed import api_of
from router.dialects.base import Dialect, Legs
from router.dialects.continuation import Continuation, Tokenizer, continuation_of
from router.dialects.splices import LIMITS, Afresh, FromText, with_text
from router.failures import Kind, failure
from router.request.bodies import Body
from router.stream.progress import Progress

_PER_TOKEN = ("logprobs", "prompt_logprobs", "echo", "return_token_ids", "best_of", "modalities")
"""With one of these, events carry more than text, and that cannot be joined to another run's."""
_NOT_PLAIN = (
    *_PER_TOKEN,
    *("functions", "suffix", "use_beam_search", "input_ids", "truncate_prompt_tokens"),
    *("json_schema", "regex", "ebnf", "structural_tag", "structured_outputs", "guided_json"),
    *("guided_regex", "guided_choice", "guided_grammar"),
)


@dataclass(frozen=True, slots=True)
class ResumeRules:
    """What the operator allows for engines that cannot resume from token ids."""

    from_text: bool = True
    rethink: bool = True
    """A model whose reasoning cannot be continued may think afresh. This needs `from_text`."""


def can_resume(body: Body, progress: Progress, dialect: Dialect, rules: ResumeRules) -> bool:
    """Whether a stream that `dialect` began can go on from what the client has been sent."""
    progress.read()
    if capabilities_of(progress.dialect).resumes_from_ids:
        return progress.usable
    if not (rules.from_text and progress.usable) or progress.is_irregular:
        return False
    return _may_continue(body, dialect) or _may_run_afresh(body, progress, rules)


async def prepare(attempt: Legs, progress: Progress, dialect: Dialect, rules: ResumeRules) -> str:
    """Change the attempt so that it continues the stream, and return the mode for the metrics.

    A `Failure` whose owner is the client refuses the resume. The stream then ends with the error
    that broke it.
    """
    body = attempt.body
    if capabilities_of(progress.dialect).resumes_from_ids:
        attempt.body = from_ids(body, progress)
        return "ids"
    tokenizer, is_chat = Tokenizer(attempt, dialect), api_of(body).has_messages
    splice, found = FromText(progress), None
    if (splice.text or progress.reasoning) and _may_continue(body, dialect):
        if is_chat:
            found = await continuation_of(attempt, dialect, progress, tokenizer)
        else:
            counted = await dialect.count_tokens(attempt, splice.text)
            found = Continuation(with_text(body, splice.text), counted)
    if found:
        default_limit = None if is_chat else dialect.default_completion_limit(attempt)
        attempt.body = splice.limited(body.edited(found.fields), found.tokens, default_limit)
        attempt.amends.append(splice.amend)
        return "text"
    if _may_run_afresh(body, progress, rules):
        attempt.amends.append(Afresh(progress).amend)
        return "rethink" if progress.reasoning else "text"
    where = f"decode {attempt.decode.url}"
    if tokenizer.silence:  # another decode's tokenizer may answer
        raise failure(Kind.BUSY, "decode", 503, "not_ready", f"{where}: {tokenizer.silence}")
    why = "its tokenizer shows no way to go on from the answer without a change to the prompt"
    raise failure(Kind.FINAL, "client", 400, "cannot_resume", f"{where}: {why}")


def from_ids(body: Body, progress: Progress) -> Body:
    """For a native worker, which then makes exactly the tokens that the lost one would have."""
    resume = {
        "output_ids": progress.ids.tolist(),
        # A 0.1.0 worker would send reasoning or a call again as text. It refuses the second form.
        "sent_chars": len(progress.text) if progress.is_plain else {"content": len(progress.text)},
        "cached_tokens": progress.cached_tokens,
        "id": progress.id,
        "created": progress.created,
    }
    return body.edited({"resume": resume})


def is_plain(body: Body) -> bool:
    """Whether an answer's text and reasoning say where it stands, with no grammar's state."""
    if api_of(body).is_cumulative or any(map(body.asks_for, _NOT_PLAIN)):
        return False
    try:
        with_text(body, "")
        for name in (*LIMITS, "min_tokens"):
            body.get(name, int, 0)
        return (
            body.get("response_format", dict, {"type": "text"}) == {"type": "text"}
            and body.get("tool_choice", str | dict, "auto") in ("auto", "none")
            and body.get("include_reasoning", bool, True)
        )
    except ApiError:
        return False


def _may_continue(body: Body, dialect: Dialect) -> bool:
    return dialect.continues_text(body.route) and is_plain(body)


def _may_run_afresh(body: Body, progress: Progress, rules: ResumeRules) -> bool:
    if progress.text.strip() or api_of(body).is_cumulative or any(map(body.asks_for, _PER_TOKEN)):
        return False
    return rules.rethink or not progress.reasoning
