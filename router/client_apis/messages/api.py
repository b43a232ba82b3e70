"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

import uuid
from collections.abc import Mapping

import msgspec

from pdcore.errors import ApiError
from router.client_apis.base import ClientApi, ClientRequest, ReplyTranslator
from router.client_apis.messages.errors import error_object
from router.client_apis.messages.reply import MessagesTranslator
from router.client_apis.messages.request import translate, translate_to_count
from router.request.bodies import Body, Route
from router.stream.events import MalformedReply, fields_of, value_of

MAX_BODY_BYTES = 2**25
"""Anthropic's own limit. Blocks nest five deep, and each level takes another pass over a body."""


def _parse(raw: bytes) -> Body:
    if len(raw) > MAX_BODY_BYTES:
        message = f"the body is over this API's limit of {MAX_BODY_BYTES} bytes"
        raise ApiError(413, "body_too_large", message)
    return Body.parse(Route.CHAT, raw)


class _AnthropicApi(ClientApi):
    def error_reply(self, error: ApiError) -> tuple[int, bytes]:
        return error.status, msgspec.json.encode({"type": "error", "error": error_object(error)})


class MessagesApi(_AnthropicApi):
    path = "/v1/messages"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = translate(_parse(raw))
        conversation = headers.get("x-claude-code-session-id") or request.user
        translator = MessagesTranslator(request, uuid.uuid4().hex)
        return ClientRequest(request.body, translator, conversation)


class CountTokensApi(_AnthropicApi):
    """Its request goes to one worker's /tokenize, so the count is the model's own."""

    path = "/v1/messages/count_tokens"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        return ClientRequest(translate_to_count(_parse(raw)), _CountTranslator())


class _CountTranslator(ReplyTranslator):
    def whole(self, reply: bytes) -> bytes:
        match value_of(fields_of(reply).get("count", b"null")):
            case int(count):
                return msgspec.json.encode({"input_tokens": count})
        raise MalformedReply("its reply from /tokenize has no count")


MESSAGES, COUNT_TOKENS = MessagesApi(), CountTokensApi()
