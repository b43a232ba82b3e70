"""Turns a request into samples, each with one engine job, and checks them against the limits."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from pdcore.errors import ApiError, bad_request
from workers.api.limits import (
    MAX_BATCH_CHARS,
    MAX_PROMPT_SCORES,
    MAX_PROMPT_TOKENS,
    overflow,
    prompt_overflow,
    text_limit,
)
from workers.api.schemas import MAX_CHOICES, MAX_ROOM, Body, Options, Prompt, Resume
from workers.api.text import Text
from workers.api.transcript import StopRules, Transcript
from workers.engine.jobs import Job, RoomAddress, StepOutput
from workers.grammar.spec import Grammar
from workers.messages import Sampling, Token
from workers.output.parser import Parser, ParserOptions

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """What a body asks for, in the same terms for every route."""

    body: Body
    options: Options
    prompts: list[Prompt]
    prompt_field: str
    default_max_tokens: int | None
    """None means as many tokens as fit in the context."""
    add_special_tokens: bool = True
    logprobs: int | None = None
    score_prompt: bool = False
    grammar: Grammar | None = None
    parsing: ParserOptions | None = None
    """None if the whole answer is plain text."""


class RequestContext(NamedTuple):
    """What a request's samples depend on besides its body."""

    context_length: int
    pool_tokens: int
    default_bootstrap_port: int
    request_id: str
    trace_id: str


class Delta(NamedTuple):
    """The part of a sample that has not been sent to the client yet."""

    text: str
    tokens: list[Token]
    offsets: list[int]


@dataclass(slots=True)
class Sample:
    """One choice of a reply, as it grows."""

    index: int
    prompt: Prompt
    job: Job
    transcript: Transcript
    resumed: bool = False
    prefill_leg: bool = False
    """A prefill leg ends after one token, and leaves the prompt's scores to the decode leg."""
    cached_tokens: int = 0
    scores: list[Token] = field(default_factory=list)
    """The prompt's logprobs, from its second token on."""
    tokens: list[Token] = field(default_factory=list)
    taken: int = 0
    """How many of `tokens` the client has."""
    _unsent: list[str] = field(default_factory=list)
    _surplus: int = 0
    """Characters that the client has and the transcript has not yet released."""
    parser: Parser | None = None
    """The parser keeps the reasoning and the calls, and only the rest counts as text."""

    @property
    def needs_engine(self) -> bool:
        return not self.transcript.finish or self.job.prompt_logprobs is not None

    def scored_prompt(self) -> list[Token]:
        """The prompt's tokens with their logprobs, or [] if it has not been scored."""
        prompt = self.job.prompt
        if self.prefill_leg or len(self.scores) != len(prompt) - 1:
            return []
        return [Token(prompt[0]), *self.scores]

    def replay(self, resume: Resume) -> None:
        """Rebuild the state of an answer from the tokens that its client already has."""
        self.resumed, self._surplus = True, resume.sent_chars
        self.cached_tokens = min(resume.cached_tokens, len(self.job.prompt))
        for token in resume.output_ids:
            if self.transcript.finish:
                message = "resume.output_ids: they go on after the answer's end"
                raise bad_request(message, "resume.output_ids")
            self.record(StepOutput(Token(token)))
        self.taken = len(self.tokens)
        if self.parser:
            self.parser.take()  # Each token's reasoning and calls were in that token's event.

    @property
    def client_is_ahead(self) -> bool:
        """After a replay, whether the client has more text than its tokens have given here."""
        return self._surplus > 0

    def record(self, step: StepOutput) -> None:
        if not self.tokens and not self.resumed:
            self.cached_tokens, self.scores = step.cached_tokens, step.prompt_scores or []
        if self.transcript.finish:  # With `max_tokens` 0, the job only scores the prompt.
            return
        self.tokens.append(step.token)
        text = self.transcript.add(step.token.id, step.finish)
        if self.parser:
            text = self.parser.feed(text, final=self.transcript.finish is not None)
            if self.parser.done and not self.transcript.finish:
                self.transcript.finish = "stop"
        if self._surplus:
            text, self._surplus = text[self._surplus :], max(0, self._surplus - len(text))
        self._unsent.append(text)

    def take(self) -> Delta:
        start = self.taken
        return Delta(self.take_text(), self.tokens[start:], self.transcript.offsets[start:])

    def take_text(self) -> str:
        """Like `take`, for a caller that needs only the text."""
        text, self.taken = "".join(self._unsent), len(self.tokens)
        self._unsent.clear()
        return text


def make_samples(
    ask: GenerationRequest, text: Text, context: RequestContext, reply_id: str
) -> list[Sample]:
    """Make one sample for each choice. This tokenizes, so call it off the loop."""
    given = ask.options.model_dump(include=set(Options.model_fields), exclude_unset=True)
    options = text.defaults.model_copy(update={"max_tokens": None} | given)
    resume, n = ask.body.resume, options.n
    _check(ask, text)
    rooms = _rooms(ask, context.default_bootstrap_port)
    rids = _spread(ask, "rid", ask.body.rid or [reply_id])
    seed = random.getrandbits(64) if options.seed in (None, -1) else options.seed or 0
    rules, samples, total = _rules(ask, options, text), [], 0
    for number, prompt in enumerate(ask.prompts):
        ids = _tokenize(prompt, ask, text, context)
        _check_total(ask, total := total + len(ids) * n, context)
        rules = replace(rules, max_tokens=_max_tokens(ask, len(ids), context.context_length))
        for index in range(number * n, (number + 1) * n):
            job = Job(
                prompt=ids,
                max_tokens=max(1, rules.max_tokens),
                sampling=_sampling(options, seed + index % n, ask.logprobs, text.vocabulary.size),
                output=resume.output_ids if resume else [],
                min_tokens=rules.min_tokens,
                stop_ids=rules.stop_ids,
                prompt_logprobs=ask.logprobs if ask.score_prompt and not resume else None,
                cache_salt=ask.body.cache_salt,
                room=rooms[index] if rooms else None,
                request_id=context.request_id,
                trace_id=context.trace_id,
                rid=rids[index],
                grammar=ask.grammar,
                priority=ask.body.priority,
            )
            parser = Parser(ask.parsing, f"{reply_id} {index}") if ask.parsing else None
            transcript = Transcript(text.vocabulary, rules)
            samples.append(Sample(index, prompt, job, transcript, parser=parser))
    if resume:
        samples[0].replay(resume)
        if ask.parsing and not ask.parsing.tools and samples[0].client_is_ahead:
            # An older worker began this answer and sent its reasoning as text, so we do too.
            return make_samples(replace(ask, parsing=None), text, context, reply_id)
        _check_resume_fits(samples[0], context.pool_tokens)
    return samples


def _check_resume_fits(sample: Sample, pool: int) -> None:
    """Answer 503 and not 400, so that the router tries a worker with a larger pool."""
    job = sample.job
    computes = sample.needs_engine or job.sampling.logprobs is not None
    if computes and (length := len(job.prompt) + len(job.output)) >= pool:
        message = f"{length} tokens leave no room in this worker's KV pool of {pool} tokens"
        raise ApiError(503, "resume_too_long", message)


def _refusal(param: str, problem: str) -> ApiError:
    return bad_request(f"{param}: {problem}", param)


def _check(ask: GenerationRequest, text: Text) -> None:
    options, choices = ask.options, len(ask.prompts) * ask.options.n
    if choices > MAX_CHOICES:
        problem = f"prompts times n is {choices}, over the limit of {MAX_CHOICES} choices"
        raise _refusal(ask.prompt_field, problem)
    if len(ask.prompts) > 1 and sum(map(len, ask.prompts)) > MAX_BATCH_CHARS:
        raise _refusal(
            ask.prompt_field, f"the prompts are over {MAX_BATCH_CHARS} characters in all"
        )
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise _refusal("min_tokens", f"must not be over max_tokens ({options.max_tokens})")
    _check_ids("logit_bias", options.logit_bias, text)
    _check_ids("stop_token_ids", options.stop_token_ids, text)
    if ask.body.resume:
        if choices > 1:
            raise _refusal("resume", "takes one prompt and one sample")
        _check_ids("resume.output_ids", ask.body.resume.output_ids, text)


def _check_total(ask: GenerationRequest, tokens: int, context: RequestContext) -> None:
    """`tokens` is the sum of the prompts of the choices so far."""
    if tokens > (limit := max(MAX_PROMPT_TOKENS, context.context_length)):
        raise _refusal(ask.prompt_field, f"the choices' prompts are over {limit} tokens in all")
    scored = ask.score_prompt and ask.logprobs is not None
    if scored and tokens * (1 + (ask.logprobs or 0)) > MAX_PROMPT_SCORES:
        problem = f"scoring it would give over {MAX_PROMPT_SCORES} logprobs, alternatives included"
        raise _refusal(ask.prompt_field, problem)


def _check_ids(param: str, ids: Iterable[int], text: Text) -> None:
    size = text.vocabulary.size
    if min(ids, default=0) < 0 or max(ids, default=0) >= size:
        raise _refusal(param, f"this model's token ids are from 0 to {size - 1}")


def _tokenize(
    prompt: Prompt, ask: GenerationRequest, text: Text, context: RequestContext
) -> list[int]:
    param, limit, pool = ask.prompt_field, context.context_length, context.pool_tokens
    if len(prompt) > text_limit(limit):
        raise prompt_overflow(param, None, limit)
    encode = text.vocabulary.encode
    ids = encode(prompt, ask.add_special_tokens, limit) if isinstance(prompt, str) else prompt
    if ids is None or len(ids) >= limit:
        raise prompt_overflow(param, len(ids) if ids else None, limit)
    if not (prompt and ids):
        raise _refusal(param, "must not be empty")
    if len(ids) >= pool and not ask.body.resume:
        problem = (
            f"{len(ids)} tokens and an answer can never fit this worker's KV pool "
            f"of {pool} tokens (--max-total-tokens)"
        )
        raise overflow(param, problem, pool)
    _check_ids(param, ids, text)
    return ids


def _max_tokens(ask: GenerationRequest, prompt_tokens: int, context_length: int) -> int:
    room, asked = context_length - prompt_tokens, ask.options.max_tokens
    param, needed = ("max_tokens", asked) if asked else ("min_tokens", ask.options.min_tokens)
    if needed > room:
        problem = (
            f"{needed} tokens after a prompt of {prompt_tokens} are over the maximum context "
            f"length of {context_length} tokens; ask for at most {room}"
        )
        raise overflow(param, problem, context_length)
    return min(room, max(ask.default_max_tokens or room, needed)) if asked is None else asked


def _rules(ask: GenerationRequest, options: Options, text: Text) -> StopRules:
    """The rules that all prompts share. `max_tokens` is set for each."""
    # A grammar that is complete allows nothing but an end token.
    end_ids = frozenset() if options.ignore_eos and not ask.grammar else text.end_ids
    stops = tuple(stop for stop in options.stop if stop)
    return StopRules(
        max_tokens=0,
        min_tokens=options.min_tokens,
        stop_ids=end_ids.union(options.stop_token_ids),
        stops=stops,
        keep_stop=options.keep_stop,
        skip_special=options.skip_special_tokens,
        shown_special=text.vocabulary.special_tokens_in(ask.parsing.markers if ask.parsing else ()),
        stop_special=text.vocabulary.special_tokens_in(stops),
    )


def _sampling(options: Options, seed: int, logprobs: int | None, vocab_size: int) -> Sampling:
    return Sampling(
        temperature=options.temperature if options.top_p else 0.0,
        top_p=options.top_p or 1.0,
        top_k=options.top_k if 0 < options.top_k < vocab_size else 0,
        min_p=options.min_p,
        seed=seed % 2**64,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=options.logit_bias,
        logprobs=logprobs,
    )


def _spread(ask: GenerationRequest, param: str, values: list[T]) -> list[T]:
    """Expand a single value, or one for each prompt, to one value for each choice."""
    prompts, choices = len(ask.prompts), len(ask.prompts) * ask.options.n
    if len(values) not in (1, prompts, choices):
        problem = f"has {len(values)} entries for {prompts} prompts and {choices} choices"
        raise _refusal(param, problem)
    return [value for value in values for _ in range(choices // len(values))]


def _rooms(ask: GenerationRequest, default_port: int) -> list[RoomAddress]:
    """Each choice's room. Choices that were given one room take the numbers that follow it."""
    body = ask.body
    if not (body.bootstrap_host or body.bootstrap_room):
        return []
    if not (body.bootstrap_host and body.bootstrap_room):
        missing = "bootstrap_room" if body.bootstrap_host else "bootstrap_host"
        raise _refusal(missing, "a hand-off needs both bootstrap_host and bootstrap_room")
    hosts = _spread(ask, "bootstrap_host", body.bootstrap_host)
    ports = _spread(ask, "bootstrap_port", [p or default_port for p in body.bootstrap_port or [0]])
    firsts = _spread(ask, "bootstrap_room", body.bootstrap_room)
    sharing = len(firsts) // len(body.bootstrap_room)
    rooms = [(first - 1 + index % sharing) % MAX_ROOM + 1 for index, first in enumerate(firsts)]
    if len(set(rooms)) < len(rooms):
        raise _refusal("bootstrap_room", "two choices would share a room")
    return [RoomAddress(*place) for place in zip(hosts, ports, rooms, strict=True)]
