"""The APIs that clients speak. To add one, subclass `base.ClientApi` and list it here."""

from router.client_apis.base import ClientApi
from router.client_apis.messages.api import COUNT_TOKENS, MESSAGES
from router.client_apis.relayed import RELAYED
from router.client_apis.responses.api import RESPONSES

CLIENT_APIS: dict[str, ClientApi] = {
    api.path: api for api in (*RELAYED.values(), RESPONSES, MESSAGES, COUNT_TOKENS)
}
