"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

import uuid
from collections.abc import Mapping

import msgspec

from pdcore.errors import ApiError
from router.client_apis.base import ClientApi, ClientRequest
from router.client_apis.messages.errors import error_object
from router.client_apis.messages.reply import MessagesTranslator
from router.client_apis.messages.request import translate, translate_to_count
from router.request.bodies import Body, Route


class MessagesApi(ClientApi):
    path = "/v1/messages"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = translate(Body.parse(Route.CHAT, raw))
        conversation = headers.get("x-claude-code-session-id") or request.user
        translator = MessagesTranslator(request, uuid.uuid4().hex)
        return ClientRequest(request.body, translator, conversation)

    def error_reply(self, error: ApiError) -> tuple[int, bytes]:
        return error.status, msgspec.json.encode({"type": "error", "error": error_object(error)})

    def counting_body(self, raw: bytes, headers: Mapping[str, str]) -> Body:
        """A `count_tokens` request, as the body for a worker's /tokenize. Raises ApiError."""
        return translate_to_count(Body.parse(Route.CHAT, raw))

    def counted(self, count: int) -> bytes:
        """The reply to a `count_tokens` request."""
        return msgspec.json.encode({"input_tokens": count})


MESSAGES = MessagesApi()
