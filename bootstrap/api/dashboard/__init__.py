"""The live page. Its files hold no data, so they need no token; the page asks the server."""

from importlib import resources

from aiohttp import web

from pdcore.serving import Handler

_FILES = {
    "/dashboard": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    **{
        f"/dashboard-{part}.js": (f"dashboard-{part}.js", "text/javascript")
        for part in ("charts", "cluster", "dom", "requests", "traffic")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    files = [web.get(path, _file(*file)) for path, file in _FILES.items()]
    return [*files, web.get("/", _to("dashboard")), web.get("/dashboard/", _to("../dashboard"))]


def _file(name: str, content_type: str) -> Handler:
    async def serve(_: web.Request) -> web.Response:
        text = resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return serve


def _to(location: str) -> Handler:
    """The location is relative, so that it works behind a proxy's prefix."""

    async def redirect(_: web.Request) -> web.Response:
        raise web.HTTPFound(location)

    return redirect
