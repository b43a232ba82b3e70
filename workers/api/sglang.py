"""SGLang's `/generate`, in which each event repeats the whole answer so far."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.json import encode

from pdcore.bodies import validate
from pdcore.errors import bad_request
from workers.api.forms import ANY_LENGTH, Form, Json
from workers.api.limits import read_bounded_grammar
from workers.api.samples import GenerationRequest, Sample
from workers.api.schemas import GenerateBody
from workers.api.text import Text
from workers.messages import Token


@dataclass(frozen=True, slots=True)
class _Scores:
    """Logprobs, already encoded, since encoding them all for each event would stall the loop."""

    tokens: list[bytes] = field(default_factory=list)
    tops: list[bytes] = field(default_factory=list)


class GenerateForm(Form):
    """A request to `/generate`."""

    repeats_logprobs = True

    def __init__(self, fields: Json, text: Text, model_name: str) -> None:
        self.body = body = validate(GenerateBody, fields)
        if (body.text is None) == (body.input_ids is None):
            raise bad_request("text: give either text or input_ids", "text")
        if body.resume:
            body.resume.sent_chars = 0
        super().__init__(body, text, model_name)
        self._grammar = read_bounded_grammar(fields.get("sampling_params") or {})
        self._field = "input_ids" if body.text is None else "text"
        self._prompts = getattr(body, self._field)
        self._is_batch = self._prompts == fields[self._field] or body.sampling_params.n > 1
        self._texts: defaultdict[int, str] = defaultdict(str)
        self._scores: dict[int, tuple[_Scores, _Scores]] = {}

    @property
    def repeats_prompt(self) -> bool:
        return self.body.return_logprob or self.body.return_prompt_token_ids

    def ask(self, context_length: int = ANY_LENGTH) -> GenerationRequest:
        body = self.body
        return GenerationRequest(
            body,
            body.sampling_params,
            self._prompts,
            self._field,
            default_max_tokens=128,
            logprobs=body.top_logprobs_num if body.return_logprob else None,
            score_prompt=body.logprob_start_len >= 0,
            grammar=self._grammar,
        )

    def events(self, sample: Sample) -> list[Json]:
        return [self._answer(sample) | ({"index": sample.index} if self._is_batch else {})]

    def whole(self, samples: Sequence[Sample]) -> Json | list[Json]:
        answers = [self._answer(sample) for sample in samples]
        return answers if self._is_batch else answers[0]

    def _answer(self, sample: Sample) -> Json:
        self._texts[sample.index] += sample.take().text
        meta = {
            "id": sample.job.rid,
            "finish_reason": _finish_reason(sample),
            "prompt_tokens": len(sample.job.prompt),
            "completion_tokens": len(sample.tokens),
            "cached_tokens": sample.cached_tokens,
        }
        if self.body.return_logprob:
            meta |= self._logprobs(sample)
        text, ids = self._texts[sample.index], sample.transcript.ids
        answer: Json = {"text": text, "output_ids": ids, "meta_info": meta}
        if self.body.return_prompt_token_ids:
            answer["prompt_token_ids"] = sample.job.prompt
        return answer

    def _logprobs(self, sample: Sample) -> Json:
        if sample.index not in self._scores:
            self._scores[sample.index] = prompt, _ = _Scores(), _Scores()
            if (start := self.body.logprob_start_len) >= 0:
                self._add(prompt, sample.scored_prompt()[start:])
        prompt, output = self._scores[sample.index]
        self._add(output, sample.tokens[len(output.tokens) :])
        found: Json = {}
        for side, scores in (("input", prompt), ("output", output)):
            found[f"{side}_token_logprobs"] = _array(scores.tokens)
            if self.body.top_logprobs_num:
                found[f"{side}_top_logprobs"] = _array(scores.tops)
        return found

    def _add(self, scores: _Scores, tokens: list[Token]) -> None:
        for token in tokens:
            scores.tokens.append(encode(self._entry(token.id, token.logprob)))
            scores.tops.append(encode([self._entry(*other) for other in token.top] or None))

    def _entry(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        name = self.text.vocabulary.name(token) if self.body.return_text_in_logprobs else None
        return logprob, token, name


def _array(items: list[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(items))


def _finish_reason(sample: Sample) -> Json | None:
    match sample.transcript.finish:
        case "stop":
            return {"type": "stop", "matched": sample.transcript.matched}
        case "length":
            return {"type": "length", "length": len(sample.tokens)}
    return None
