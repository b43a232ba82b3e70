"""The engines' refusals of what overflows the context, and each API's words for an error."""

import json

import anthropic.types
import pytest

from pdcore.errors import ApiError
from router.client_apis.messages.api import MESSAGES
from router.client_apis.responses.api import RESPONSES
from router.client_apis.translation.context import within_context, without_refused_limit
from tests.router.client_apis.translating import read

LIMIT_REFUSALS = [
    # SGLang
    "Requested token count exceeds the model's maximum context length. This model's maximum "
    "context length is 4096 tokens on this server. You requested a total of 4100 tokens: 100 "
    "tokens from the input messages and 4000 tokens for the completion.",
    "max_completion_tokens is too large: 5000.This model supports at most 4096 completion tokens.",
    # vLLM
    "max_tokens=5000 cannot be greater than max_model_len=max_total_tokens=4096.",
    # Native workers
    "max_tokens: 4000 tokens after a prompt of 100 are over the maximum context length of 4096 "
    "tokens; ask for at most 3996",
]
PROMPT_REFUSALS = [
    # SGLang
    "Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens). This model's "
    "maximum context length is 4096 tokens on this server.",
    # vLLM
    "This model's maximum context length is 4096 tokens. However, your prompt contains at least "
    "5000 input tokens, which exceeds this limit even without any output tokens.",
    "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
    "Input length (5000) exceeds model's maximum context length (4096).",
    # Native workers
    "messages: 5000 tokens leave no room in the maximum context length of 4096 tokens",
]


def refused(message, status=400):
    return ApiError(status, "invalid_request", message)


def reply_to(api, error):
    status, body = api.error_reply(error)
    assert status == error.status
    return json.loads(body)


def test_a_limit_that_no_worker_could_reach_is_left_out():
    body = read(MESSAGES, max_tokens=4096).body
    assert "max_tokens" not in within_context(body, 4096).fields
    assert within_context(body, 4097) is within_context(body, None) is body


@pytest.mark.parametrize("message", LIMIT_REFUSALS)
def test_a_limit_that_an_engine_refused_is_left_out_once(message):
    body = read(MESSAGES).body
    again = without_refused_limit(body, refused(message))
    assert body.fields.keys() - again.fields.keys() == {"max_tokens"}
    assert without_refused_limit(again, refused(message)) is None


@pytest.mark.parametrize("message", PROMPT_REFUSALS)
def test_a_prompt_that_is_too_long_gets_the_words_on_which_clients_compact(message):
    error = refused(message)
    assert without_refused_limit(read(MESSAGES).body, error) is None
    said = reply_to(MESSAGES, error)["error"]["message"]
    assert said == "prompt is too long: 5000 tokens > 4096 maximum"
    assert reply_to(RESPONSES, error)["error"]["code"] == "context_length_exceeded"
    assert read(RESPONSES, stream=True).translator.streams_error(error)
    assert not read(RESPONSES).translator.streams_error(error)


def test_numbers_that_an_engine_did_not_give_are_not_made_up():
    said = "This model's maximum context length is 9 tokens. Your prompt contains 900 characters"
    assert reply_to(MESSAGES, refused(said))["error"]["message"] == f"prompt is too long: {said}"


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (404, "not_found_error"),
        (429, "rate_limit_error"),
        (502, "api_error"),
        (503, "overloaded_error"),
        (504, "timeout_error"),
    ],
)
def test_other_errors_keep_their_words(status, kind):
    error = refused("no", status)
    parsed = anthropic.types.ErrorResponse.model_validate(reply_to(MESSAGES, error))
    assert (parsed.error.type, parsed.error.message) == (kind, "no")
    assert reply_to(RESPONSES, error) == error.body()
    assert not read(RESPONSES, stream=True).translator.streams_error(error)
