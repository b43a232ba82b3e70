"""Who may call the router: its API key, its tenants, and the sites whose pages may read replies."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pdcore.auth import key_refusal, keys_of, presents, require_admin
from pdcore.errors import ApiError
from router.client_apis import CLIENT_APIS
from router.settings import RouterSettings
from router.tenants.table import Tenant, Tenants

_FOR_CLIENTS = frozenset(
    {
        *(*CLIENT_APIS, "/v1/models", "/v1/models/{name}", "/abort_request"),
        *("/model_info", "/get_model_info", "/server_info", "/get_server_info"),
        *("/health", "/liveness", "/readiness", "/health_generate", "/metrics"),
    }
)
"""Every other route is for operators."""


def require_key(request: web.BaseRequest, settings: RouterSettings) -> None:
    if settings.api_key and not presents(request, settings.api_key):
        raise key_refusal()


def require_tenant(request: web.BaseRequest, settings: RouterSettings, tenants: Tenants) -> Tenant:
    """The tenant whose key a request presents, or the default one for --api-key."""
    if tenant := tenants.with_key(keys_of(request)):
        return tenant
    if not settings.api_key:
        raise key_refusal()
    require_key(request, settings)
    return tenants.default


def operators_only(settings: RouterSettings, tenants: Tenants) -> Middleware:
    """Keeps tenants out of the routes that show or change the cluster, even on this machine."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        if tenants.are_listed and resource and resource.canonical not in _FOR_CLIENTS:
            if tenants.with_key(keys_of(request)):
                message = "this route is for the cluster's operators, and that key is a tenant's"
                raise ApiError(403, "not_an_operator", message)
            # With neither secret set, a tenant could read these routes by leaving out its key.
            if not (settings.cluster_token or settings.api_key):
                require_admin(request, None)
        return await handler(request)

    return guard


def cors_headers(request: web.BaseRequest, settings: RouterSettings) -> dict[str, str]:
    origin, allowed = request.headers.get("Origin", ""), settings.cors_allowed_origins
    if not origin or not (origin in allowed or "*" in allowed):
        return {}
    return {
        "Access-Control-Allow-Origin": origin if origin in allowed else "*",
        "Access-Control-Expose-Headers": "*",
        "Vary": "Origin",
    }
