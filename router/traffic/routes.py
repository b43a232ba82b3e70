"""`GET /traffic` and `GET /requests`. They name tenants, so a client's API key is not enough."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from bootstrap.records import Record
from pdcore.auth import presents, require_admin
from pdcore.errors import ApiError, bad_request
from router.settings import RouterSettings
from router.traffic.history import Traffic
from router.traffic.records import Requests

DEFAULT_LISTED = 100


@dataclass(frozen=True)
class TrafficRoutes:
    settings: RouterSettings
    traffic: Traffic
    flush: Callable[[], Awaitable[None]]
    """Brings in every process's latest requests, so that a client finds its own at once."""

    def add_to(self, app: web.Application) -> None:
        app.router.add_get("/traffic", self._charts)
        app.router.add_get("/requests", self._requests)
        app.router.add_get("/requests/{id:.+}", self._request)

    def _require_operator(self, request: web.Request) -> None:
        token, read_only = self.settings.cluster_token, self.settings.read_only_token
        if read_only and presents(request, read_only):
            return
        try:
            require_admin(request, token)
        except ApiError:
            if token:
                raise
            message = (
                "traffic names tenants, so with no --cluster-token only the router's own machine "
                "may read it"
            )
            raise ApiError(403, "cluster_token_required", message) from None

    async def _charts(self, request: web.Request) -> web.Response:
        self._require_operator(request)
        return _reply(self.traffic.charts(request.query.get("model"), request.query.get("tenant")))

    async def _requests(self, request: web.Request) -> web.Response:
        self._require_operator(request)
        model, tenant = request.query.get("model"), request.query.get("tenant")
        since, until = _number(request, "since", 0), _number(request, "until", math.inf)
        limit = int(_number(request, "limit", DEFAULT_LISTED))
        await self.flush()
        found = self.traffic.requests(model, tenant, since, until)
        return _reply(Requests(requests=tuple(found[:limit])))

    async def _request(self, request: web.Request) -> web.Response:
        self._require_operator(request)
        await self.flush()
        if record := self.traffic.find(name := request.match_info["id"]):
            return _reply(record)
        message = (
            f"this router has no record of request {name[:200]!r}: it keeps only recent requests "
            "that were slow, failed or retried, once they have ended"
        )
        raise ApiError(404, "request_not_found", message)


def _number(request: web.Request, name: str, default: float) -> float:
    if name not in request.query:
        return default
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(request.query[name])) < math.inf:
            return number
    raise bad_request(f"{name} must be a number, 0 or more", name)


def _reply(record: Record) -> web.Response:
    body, headers = record.model_dump_json().encode(), {"Cache-Control": "no-store"}
    return web.Response(body=body, content_type="application/json", headers=headers)
