"""The APIs that clients speak. To add one, subclass `base.ClientApi` and list it here."""

from router.client_apis.base import ClientApi
from router.client_apis.relayed import CHAT, COMPLETIONS, GENERATE

CLIENT_APIS: dict[str, ClientApi] = {api.path: api for api in (COMPLETIONS, CHAT, GENERATE)}
