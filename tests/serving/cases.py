"""Every parameter of the API as a case, and replies in a form that can be compared."""

import asyncio
from typing import NamedTuple

import pytest

from testing.cluster import MODEL_NAME
from testing.models import EOS
from tests.workers.api.answers import CHAT, COMPLETIONS, GENERATE, answer_of, events_of

TEXT = "Prefill reads the whole prompt, then decode writes: naïve 日本語, one token at a time."
TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
PARTS = [{"type": "text", "text": "Two"}, {"type": "text", "text": "parts"}]

GREEDY = {"prompt": TEXT, "max_tokens": 24, "temperature": 0}
DRAWN = GREEDY | {"temperature": 1.5, "top_k": -1, "seed": 7}
CHATTY = {"messages": TALK, "max_tokens": 24, "temperature": 0}
# The tiny model writes random bytes. These biases make it write letters, repeat itself, or end.
WORDY = GREEDY | {"logit_bias": dict.fromkeys(range(259, 320), 100)}
REPETITIVE = GREEDY | {"logit_bias": dict.fromkeys(range(259, 265), 100)}
TERSE = GREEDY | {"logit_bias": {EOS: 100}}
NATIVE = {"text": TEXT, "sampling_params": {"max_new_tokens": 24, "temperature": 0}}


class Case(NamedTuple):
    base: dict
    change: object
    """Fields to set; or a function to them from the first choice of the base's answer."""


CASES = {
    "n": Case(DRAWN, {"n": 3}),
    "prompt list": Case(GREEDY, {"prompt": [TEXT[:30], TEXT[30:]]}),
    "n with a prompt list": Case(DRAWN, {"n": 3, "prompt": [TEXT[:30], TEXT[30:]]}),
    "token ids": Case(GREEDY, {"prompt": list(range(10, 58))}),
    "lists of token ids": Case(GREEDY, {"prompt": [[9], list(range(10, 43))]}),
    "temperature": Case(DRAWN, {"temperature": 0.5}),
    "seed": Case(DRAWN, {"seed": 2**63 - 1}),
    "seed with n": Case(DRAWN, {"seed": 2**63 - 1, "n": 2}),
    "top_p": Case(DRAWN, {"top_p": 0.4}),
    "top_k": Case(DRAWN, {"top_k": 2}),
    "min_p": Case(DRAWN, {"min_p": 0.5}),
    "the model's defaults": Case(DRAWN, {"top_k": None}),
    "presence_penalty": Case(REPETITIVE, {"presence_penalty": 2}),
    "frequency_penalty": Case(REPETITIVE, {"frequency_penalty": 1}),
    "repetition_penalty": Case(GREEDY, {"repetition_penalty": 3}),
    "logit_bias": Case(GREEDY, lambda base: {"logit_bias": {base["token_ids"][8]: -100}}),
    "logprobs": Case(DRAWN, {"logprobs": 3}),
    "echo": Case(GREEDY, {"echo": True}),
    "echo with logprobs": Case(GREEDY, {"echo": True, "logprobs": 2}),
    "scoring alone": Case(GREEDY, {"echo": True, "logprobs": 1, "max_tokens": 0}),
    "stop": Case(WORDY, lambda base: {"stop": ["never", base["text"][15:20]]}),
    "a stop held back": Case(WORDY, lambda base: {"stop": base["text"][3:17]}),
    "a stop that does not come": Case(
        WORDY, lambda base: {"stop": base["text"][3:17] + "!", "max_tokens": 20}
    ),
    "include_stop_str_in_output": Case(
        WORDY, lambda base: {"stop": base["text"][3:17], "include_stop_str_in_output": True}
    ),
    "stop_token_ids": Case(GREEDY, lambda base: {"stop_token_ids": [base["token_ids"][8]]}),
    "min_tokens": Case(TERSE, {"min_tokens": 9}),
    "min_tokens with no max_tokens": Case(TERSE, {"min_tokens": 20, "max_tokens": None}),
    "ignore_eos": Case(TERSE, {"ignore_eos": True}),
    "skip_special_tokens": Case(TERSE | {"ignore_eos": True}, {"skip_special_tokens": False}),
    "no max_tokens": Case(GREEDY, {"max_tokens": None}),
    "max_tokens of 1": Case(GREEDY, {"max_tokens": 1}),
    "the first token ends it": Case(GREEDY, TERSE),
    "the first token is a stop": Case(WORDY, lambda base: {"stop": base["text"][0]}),
    "max_completion_tokens": Case(CHATTY, {"max_completion_tokens": 9, "max_tokens": None}),
    "both limits": Case(CHATTY, {"max_completion_tokens": 9}),
    "chat with n": Case(CHATTY, {"n": 2, "temperature": 1, "seed": 3}),
    "top_logprobs": Case(CHATTY, {"logprobs": True, "top_logprobs": 4}),
    "content parts": Case(CHATTY, {"messages": [{"role": "user", "content": PARTS}]}),
    "chat_template_kwargs": Case(CHATTY, {"chat_template_kwargs": {"enable_thinking": False}}),
    "continue_final_message": Case(
        CHATTY | {"messages": [*TALK, {"role": "assistant", "content": "It is"}]},
        {"continue_final_message": True},
    ),
    "/generate": Case(NATIVE, {"text": [TEXT[:30], TEXT[30:]]}),
    "/generate with logprobs": Case(
        NATIVE, {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    ),
}


def path_of(body):
    return CHAT if "messages" in body else GENERATE if "text" in body else COMPLETIONS


def sent(body, stream):
    body = {name: value for name, value in body.items() if value is not None}
    usage = {"stream_options": {"include_usage": True}} if stream and "text" not in body else {}
    return {"model": MODEL_NAME, "stream": stream, **usage, **body}


async def ask(service, body, stream=False):
    return comparable(body, await service.post(path_of(body), sent(body, stream)))


def comparable(body, response):
    """A reply without what may differ: its chunking, its ids and its cache hits."""
    if path_of(body) != GENERATE:
        answer = answer_of(response)
        del answer["usage"]["prompt_tokens_details"]
        return answer
    if response.headers["content-type"].startswith("text/event-stream"):
        last = {event.pop("index", 0): event for event in events_of(response)}
        choices = [last[index] for index in range(len(last))]
    else:
        assert response.status_code == 200, response.text
        choices = whole if isinstance(whole := response.json(), list) else [whole]
    for choice in choices:
        del choice["meta_info"]["id"], choice["meta_info"]["cached_tokens"]
        choice["token_ids"] = choice.pop("output_ids")
    return {"choices": choices}


def nearly(value):
    """Logprobs differ in their last digits with the batch that they were computed in."""
    if isinstance(value, dict):
        return {name: nearly(item) for name, item in value.items()}
    if isinstance(value, list):
        return [nearly(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


async def on_one_worker(service):
    """By case: its body, and the answer of a worker that does it all."""

    async def run(name, case):
        base = await ask(service, case.base)
        change = case.change(base["choices"][0]) if callable(case.change) else case.change
        answer = await ask(service, body := case.base | change)
        assert answer != nearly(base), f"{name} has no effect, so it would pass on any path"
        return name, (body, answer)

    return dict(await asyncio.gather(*(run(*item) for item in CASES.items())))
