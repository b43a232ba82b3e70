"""The fields of a request that the router decides for a tenant."""

import hashlib

import msgspec
from msgspec import Raw

from pdcore.errors import ApiError
from router.client_apis.relayed import api_of
from router.request.bodies import Body
from router.stream.events import Splitter, data_of, outcomes_of
from router.tenants.sections import MAX_PRIORITY
from router.tenants.table import Tenant

SALT_FIELDS = ("cache_salt", "extra_key")
_ADAPTER_FIELDS = ("lora_path", "lora_request")


def priority_of(body: Body, tenant: Tenant) -> int:
    """A request may ask for less than its tenant's priority, never for more. Raises ApiError."""
    highest = tenant.share.priority
    return max(-MAX_PRIORITY, min(body.get("priority", int, highest), highest))


def salt_of(body: Body, tenant: Tenant) -> str:
    """The salt that workers get, or "" for the common cache. Raises ApiError.

    A client's own salt is hashed too, so that no choice of it can equal another tenant's.
    """
    owner = tenant.name if tenant.has_private_cache else None
    given = [body.get(name, str, "") for name in SALT_FIELDS]
    if owner is None and not any(given):
        return ""
    return hashlib.sha256(msgspec.json.encode([owner, *given])).hexdigest()


def check_adapter(body: Body, tenant: Tenant) -> None:
    """Engines take an adapter from these fields too, which would get round the list of models."""
    for name in _ADAPTER_FIELDS if tenant.models is not None else ():
        if body.asks_for(name):
            message = f"{name}: this tenant may name an adapter only in `model`"
            raise ApiError(403, "model_not_allowed", message, param=name)


def asking_for_usage(body: Body) -> Body | None:
    """A copy whose stream ends with its usage. None if the reply has it anyway. Raises ApiError."""
    if not (body.stream and api_of(body).has_choices):
        return None
    options = Body(body.route, body.get("stream_options", dict[str, Raw], {}))
    if options.get("include_usage", bool, False):
        return None
    asking = options.edited({"include_usage": True}, ["continuous_usage_stats"])
    return body.edited({"stream_options": asking.fields})


def without_usage(events: bytes) -> bytes:
    """A stream's last events, less the one that has only usage. Raises MalformedReply."""
    return b"".join(event for event in Splitter().feed(events) if not _is_only_usage(event))


def _is_only_usage(event: bytes) -> bool:
    data = data_of(event)
    return bool(data) and all(
        outcome.usage and not outcome.choices for outcome in outcomes_of(data)
    )
