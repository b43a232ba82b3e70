"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

import uuid
from collections.abc import Mapping

import msgspec
from router.client_apis.base import ClientApi, ClientRequest

from pdcore.errors import ApiError
from router.client_apis.messages.errors import error_object
from router.client_apis.messages.reply import MessagesTranslator
from router.client_apis.messages.request import translate, translate_to_count
from router.request.bodies import Body, Route
from router.stream.events import MalformedReply, fields_of, value_of


class _AnthropicApi(ClientApi):
    def error_reply(self, error: ApiError) -> tuple[int, bytes]:
        return error.status, msgspec.json.encode({"type": "error", "error": error_object(error)})


class MessagesApi(_AnthropicApi):
    path = "/v1/messages"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = translate(Body.parse(Route.CHAT, raw))
        conversation = headers.get("x-claude-code-session-id") or request.user
        translator = MessagesTranslator(request, uuid.uuid4().hex)
        return ClientRequest(request.body, translator, conversation)


class CountTokensApi(_AnthropicApi):
    """Its request goes to one worker's /tokenize, so the count is the model's own."""

    path = "/v1/messages/count_tokens"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        return ClientRequest(translate_to_count(Body.parse(Route.CHAT, raw)))

    def count_reply(self, tokenized: bytes) -> bytes:
        """The JSON for the client, from the reply of /tokenize. Raises MalformedReply."""
        match value_of(fields_of(tokenized).get("count", b"null")):
            case int(count):
                return msgspec.json.encode({"input_tokens": count})
        raise MalformedReply("its reply from /tokenize has no count")


MESSAGES, COUNT_TOKENS = MessagesApi(), CountTokensApi()
