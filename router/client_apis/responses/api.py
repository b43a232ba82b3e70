"""`POST /v1/responses`."""

import uuid
from collections.abc import Mapping

import msgspec

from pdcore.errors import ApiError
from router.client_apis.base import ClientApi, ClientRequest
from router.client_apis.responses.errors import error_object
from router.client_apis.responses.reply import ResponsesTranslator
from router.client_apis.responses.request import translate
from router.request.bodies import Body, Route


class ResponsesApi(ClientApi):
    path = "/v1/responses"

    def read(self, raw: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = translate(Body.parse(Route.CHAT, raw))
        conversation = request.conversation or headers.get("session-id", "")
        translator = ResponsesTranslator(request, uuid.uuid4().hex)
        return ClientRequest(request.body, translator, conversation)

    def error_reply(self, error: ApiError) -> tuple[int, bytes]:
        return error.status, msgspec.json.encode({"error": error_object(error)})


RESPONSES = ResponsesApi()
