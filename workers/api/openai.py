"""OpenAI's completions and chat completions."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

from pdcore.bodies import validate
from workers.api.chat import plan_chat
from workers.api.forms import ANY_LENGTH, Form, Json
from workers.api.limits import read_bounded_grammar
from workers.api.samples import Delta, GenerationRequest, Sample
from workers.api.schemas import ChatBody, CompletionBody, OpenAIBody
from workers.api.text import Text
from workers.api.transcript import Utf8Decoder
from workers.messages import Token
from workers.output.calls import Call, CallDelta


def _usage(samples: Sequence[Sample], n: int = 1) -> Json:
    """A prompt counts once, however many samples it has."""
    prompt = sum(len(sample.job.prompt) for sample in samples[::n])
    completion = sum(len(sample.tokens) for sample in samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in samples[::n])},
    }


class _OpenAIForm(Form):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: OpenAIBody

    @abstractmethod
    def _content(self, sample: Sample, delta: Delta, first: bool) -> Json:
        """The part of a choice that holds its text and logprobs."""

    @abstractmethod
    def _unscored_choice(self, sample: Sample) -> Json | None:
        """The choice of `token_event`, built directly. None if the request wants logprobs."""

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.chunk_object if self.body.stream else self.whole_object,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _choice(self, sample: Sample) -> Json:
        first, delta = _is_first_chunk(sample), sample.take()
        choice = {"index": sample.index, **self._content(sample, delta, first)}
        choice["finish_reason"] = _finish_reason(sample)
        choice["token_ids"] = [token.id for token in delta.tokens]
        if sample.transcript.matched is not None:
            choice["matched_stop"] = sample.transcript.matched
        if first and self.body.return_token_ids:
            choice["prompt_token_ids"] = sample.job.prompt
        return choice

    def events(self, sample: Sample) -> list[Json]:
        first, chunk = _is_first_chunk(sample), self._envelope([self._choice(sample)])
        if first and sample.cached_tokens:  # A router sends this back in a resume.
            chunk["cached_tokens"] = sample.cached_tokens
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage([sample])
        return [chunk]

    def token_event(self, sample: Sample) -> Json:
        counts_usage = self.body.stream_options.continuous_usage_stats
        choice = None if counts_usage else self._unscored_choice(sample)
        return self._envelope([choice]) if choice else super().token_event(sample)

    def last_events(self, samples: Sequence[Sample]) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [self._envelope([]) | {"usage": _usage(samples, self.body.n)}]

    def whole(self, samples: Sequence[Sample]) -> Json:
        choices = [self._choice(sample) for sample in samples]
        return self._envelope(choices) | {"usage": _usage(samples, self.body.n)}


def _finish_reason(sample: Sample) -> str | None:
    finish = sample.transcript.finish
    return "tool_calls" if finish == "stop" and sample.parser and sample.parser.calls else finish


def _is_first_chunk(sample: Sample) -> bool:
    return not sample.taken and not sample.resumed


class CompletionForm(_OpenAIForm):
    """A request to `/v1/completions`."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, fields: Json, text: Text, model_name: str) -> None:
        self.body = validate(CompletionBody, fields)
        super().__init__(self.body, text, model_name)
        self._grammar = read_bounded_grammar(fields)
        self._echoes: dict[int, str] = {}

    @property
    def repeats_prompt(self) -> bool:
        return self.body.echo

    def ask(self, context_length: int = ANY_LENGTH) -> GenerationRequest:
        body = self.body
        return GenerationRequest(
            body,
            body,
            body.prompt,
            "prompt",
            default_max_tokens=16,
            add_special_tokens=body.add_special_tokens,
            logprobs=body.logprobs,
            score_prompt=body.echo,
            grammar=self._grammar,
        )

    def events(self, sample: Sample) -> list[Json]:
        if not (self.body.echo and _is_first_chunk(sample)):
            return super().events(sample)
        # The echo gets its own chunk, so that a router can tell it from generated text.
        echo = {"index": sample.index, **self._text_and_logprobs(self._prompt_delta(sample))}
        chunk = self._envelope([echo | {"finish_reason": None, "token_ids": []}])
        return [chunk, *super().events(sample)]

    def _content(self, sample: Sample, delta: Delta, first: bool) -> Json:
        if self.body.echo:
            start = len(self._echo(sample))
            delta = delta._replace(offsets=[start + offset for offset in delta.offsets])
            if first and not self.body.stream:
                text, tokens, offsets = self._prompt_delta(sample)
                delta = Delta(text + delta.text, tokens + delta.tokens, offsets + delta.offsets)
        return self._text_and_logprobs(delta)

    def _unscored_choice(self, sample: Sample) -> Json | None:
        if self.body.logprobs is not None:
            return None
        return {
            "index": sample.index,
            "text": sample.take_text(),
            "logprobs": None,
            "finish_reason": None,
            "token_ids": [sample.tokens[-1].id],
        }

    def _echo(self, sample: Sample) -> str:
        if isinstance(sample.prompt, str):
            return sample.prompt
        if (number := sample.index // self.body.n) not in self._echoes:
            self._echoes[number] = self.text.vocabulary.decode(sample.prompt)
        return self._echoes[number]

    def _prompt_delta(self, sample: Sample) -> Delta:
        echo, ids = self._echo(sample), sample.job.prompt
        if self.body.logprobs is None or not (scored := sample.scored_prompt()):
            return Delta(echo, [], [])
        decode, piece = Utf8Decoder("replace").decode, self.text.vocabulary.piece
        *starts, length = accumulate((len(decode(piece(token))) for token in ids), initial=0)
        # The tokenizer may have put a start token or a space in front of the text.
        added = max(0, length - len(echo))
        return Delta(echo, scored, [max(0, at - added) for at in starts])

    def _text_and_logprobs(self, delta: Delta) -> Json:
        if self.body.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        logprobs = {
            "tokens": [self.text.vocabulary.name(token.id) for token in delta.tokens],
            "token_logprobs": [token.logprob for token in delta.tokens],
            "top_logprobs": [self._alternatives(token) for token in delta.tokens],
            "text_offset": delta.offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}

    def _alternatives(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        top: Json = {}
        for other, logprob in [*token.top, (token.id, token.logprob)]:
            top.setdefault(self.text.vocabulary.name(other), logprob)
        return top


class ChatForm(_OpenAIForm):
    """A request to `/v1/chat/completions`."""

    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, fields: Json, text: Text, model_name: str) -> None:
        self.body = validate(ChatBody, fields)
        super().__init__(self.body, text, model_name)
        self._grammar = read_bounded_grammar(fields)

    def ask(self, context_length: int = ANY_LENGTH) -> GenerationRequest:
        body = self.body
        plan = plan_chat(body, self._grammar, self.text, context_length)
        return GenerationRequest(
            body,
            body,
            [plan.prompt],
            "messages",
            default_max_tokens=self.text.defaults.max_tokens,
            add_special_tokens=body.add_special_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            grammar=plan.grammar,
            parsing=plan.parsing,
        )

    def _message(self, sample: Sample, text: str) -> Json:
        message: Json = {"content": text}
        if sample.parser is None:
            return message
        reasoning, pieces = sample.parser.take()
        if reasoning and self.body.include_reasoning:
            # SGLang's and DeepSeek's clients read the first name, and vLLM's the second.
            message["reasoning_content"] = message["reasoning"] = reasoning
        if self.body.stream:
            if pieces:
                message["tool_calls"] = [*map(_call_piece, pieces)]
            if len(message) > 1 and not text:
                del message["content"]
        elif calls := sample.parser.calls:
            message |= {"content": text or None, "tool_calls": [*map(_whole_call, calls)]}
        return message

    def _content(self, sample: Sample, delta: Delta, first: bool) -> Json:
        message = self._message(sample, delta.text)
        if first:
            message = {"role": "assistant"} | message
        logprobs = {"content": [*map(self._scored, delta.tokens)]} if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _unscored_choice(self, sample: Sample) -> Json | None:
        if self.body.logprobs:
            return None
        return {
            "index": sample.index,
            "delta": self._message(sample, sample.take_text()),
            "logprobs": None,
            "finish_reason": None,
            "token_ids": [sample.tokens[-1].id],
        }

    def _scored(self, token: Token) -> Json:
        top = [self._entry(other, logprob) for other, logprob in token.top]
        return self._entry(token.id, token.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> Json:
        name, piece = self.text.vocabulary.name(token), self.text.vocabulary.piece(token)
        return {"token": name, "logprob": logprob, "bytes": list(piece)}


def _whole_call(call: Call | CallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _call_piece(piece: CallDelta) -> Json:
    fields = _whole_call(piece) if piece.id else {"function": {"arguments": piece.arguments}}
    return {"index": piece.position} | fields
