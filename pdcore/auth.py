"""Who may call what: bearer secrets, and the loopback rule for a cluster with no token."""

import hmac

from aiohttp import web
from pydantic import SecretStr

from pdcore.addresses import Endpoint, is_loopback
from pdcore.config.keyring import values_of
from pdcore.errors import ApiError

CLUSTER_CHALLENGE = 'Bearer realm="pdgate"'
"""Marks a 401 as wanting the cluster token, which is never sent to a third-party engine."""


def bearer(secret: SecretStr | None) -> dict[str, str]:
    """The headers that present a secret."""
    return {"Authorization": f"Bearer {secret.get_secret_value()}"} if secret else {}


def keys_of(request: web.BaseRequest) -> list[bytes]:
    """The keys that a request presents: its bearer token, and Anthropic's `x-api-key`."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [key.strip().encode(errors="replace") for key in keys if key]


def presents(request: web.BaseRequest, secret: SecretStr, other: SecretStr | None = None) -> bool:
    """Whether the request has any valid value of the secret, or of the other one."""
    valid = values_of(secret) + values_of(other)
    return any(
        hmac.compare_digest(key, each.encode()) for key in keys_of(request) for each in valid
    )


def key_refusal() -> ApiError:
    message = "this route needs the router's API key: send 'Authorization: Bearer KEY'"
    return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def require_token(request: web.BaseRequest, token: SecretStr | None) -> None:
    """Demand the cluster token, if there is one."""
    if token and not presents(request, token):
        raise ApiError(
            401,
            "invalid_cluster_token",
            "this route needs the cluster token: send 'Authorization: Bearer TOKEN', "
            "or start the caller with the same --cluster-token",
            headers={"WWW-Authenticate": CLUSTER_CHALLENGE},
        )


def require_admin(request: web.BaseRequest, token: SecretStr | None) -> None:
    """Guard a change to the cluster. It needs the token or, with none, a caller on this machine."""
    if token:
        require_token(request, token)
    elif refusal := _why_not_local(request):
        raise ApiError(
            403,
            "cluster_token_required",
            f"without a cluster token, changes are refused from {refusal}: "
            "set --cluster-token (or PDGATE_CLUSTER_TOKEN) on every service",
        )


def _why_not_local(request: web.BaseRequest) -> str:
    forwarded = "X-Forwarded-For" in request.headers or "Forwarded" in request.headers
    if forwarded or not is_loopback(request.remote or ""):
        return "other machines"
    # A page whose name was rebound to 127.0.0.1 sends no Origin with a GET, so check Host too.
    if is_cross_site(request) or (request.method == "GET" and not _names_loopback(request.host)):
        return "another site's page"
    return ""


def _names_loopback(authority: str) -> bool:
    try:
        return is_loopback(Endpoint.parse(authority).host)
    except ValueError:
        return False


def is_cross_site(request: web.BaseRequest) -> bool:
    """Whether a browser sent this for a page that we did not serve on loopback."""
    if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return True
    if (origin := request.headers.get("Origin")) is None:
        return False
    try:
        page, here = Endpoint.parse(origin), Endpoint.parse(request.host)
    except ValueError:
        return True
    # A page whose name was rebound to 127.0.0.1 matches Host, but is not a loopback name.
    return page.authority != here.authority or not is_loopback(page.host)
