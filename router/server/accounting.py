"""Applies a tenant's rules to a request as it starts, and says what it has used."""

from dataclasses import replace

from router.client_apis.relayed import api_of
from router.request.bodies import Body
from router.request.meter import Meter
from router.server.batches import Batch
from router.server.open_calls import OpenCall, Paid
from router.server.prompts import BYTES_PER_TOKEN, prompt_of
from router.server.quotas import Quotas
from router.tenants import bodies
from router.tenants.table import Tenant


def start(call: OpenCall, body: Body, quotas: Quotas) -> Body:
    """Give the call a meter, and return the body that workers get. Raises ApiError."""
    api, estimate = api_of(body), 0
    if api.task != "tokenize":
        estimate = prompt_of(body).tokens + len(body.fields.get("tools", b"")) // BYTES_PER_TOKEN
    call.meter = Meter(estimate)
    if api.task != "generate":  # an edited copy would take it for a request to stream
        body = body.edited({}, ["stream"])
    if (call.tenant or call.alias) and (asking := bodies.asking_for_usage(body)):
        body, call.hides_usage = asking, True
    if tenant := call.tenant:
        if api.task != "tokenize":
            body = _for_tenant(call, tenant, body)
        batch = Batch.of(body) if api.task == "generate" else None
        quotas.pay(call, Paid(batch.size if batch else 1, estimate))
    return body


def _for_tenant(call: OpenCall, tenant: Tenant, body: Body) -> Body:
    bodies.check_adapter(body, tenant)
    call.share = replace(call.share, priority=bodies.priority_of(body, tenant))
    call.sends_priority = True
    salt = bodies.salt_of(body, tenant)
    return body.edited({"cache_salt": salt} if salt else {}, ["priority", *bodies.SALT_FIELDS])


def log_fields(call: OpenCall) -> dict[str, object]:
    fields: dict[str, object] = {"tenant": call.share.name, "alias": call.alias and call.alias.name}
    if call.meter:
        tokens = call.meter.total()
        fields |= {
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.completion,
            "cached_tokens": tokens.cached,
            "usage_estimated": tokens.is_estimate or None,
        }
    return fields
