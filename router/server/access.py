"""Who may call the router: its API key, and the sites whose pages may read its replies."""

from aiohttp import web

from pdcore.auth import key_refusal, presents
from router.settings import RouterSettings


def require_key(request: web.BaseRequest, settings: RouterSettings) -> None:
    if settings.api_key and not presents(request, settings.api_key):
        raise key_refusal()


def cors_headers(request: web.BaseRequest, settings: RouterSettings) -> dict[str, str]:
    origin, allowed = request.headers.get("Origin", ""), settings.cors_allowed_origins
    if not origin or not (origin in allowed or "*" in allowed):
        return {}
    return {
        "Access-Control-Allow-Origin": origin if origin in allowed else "*",
        "Access-Control-Expose-Headers": "*",
        "Vary": "Origin",
    }
