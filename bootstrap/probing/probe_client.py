"""The HTTP calls of one probe, with the right key and deadline."""

from email.utils import parsedate_to_datetime

import msgspec

from bootstrap.calls import Caller, CallError, Reply
from bootstrap.records import Heartbeat
from bootstrap.settings import TableSettings
from bootstrap.state.probe_results import Probe, ProbeResult, Verdict
from pdcore.auth import CLUSTER_CHALLENGE, bearer

ABSENT = (404, 405, 501)
"""The statuses of a route that the engine does not have."""


class EarlyResult(Exception):
    """Ends a probe early, because an answer has already decided its result."""

    def __init__(self, verdict: Verdict, reason: str = "", beat: Heartbeat | None = None) -> None:
        self.result = ProbeResult(verdict, reason, heartbeat=beat)


class ProbeClient:
    """Calls the address that a probe is for."""

    def __init__(
        self, probe: Probe, settings: TableSettings, caller: Caller, side_timeout: float
    ) -> None:
        self.probe, self.settings, self.caller = probe, settings, caller
        self.side_timeout = side_timeout
        self._date = ""
        engine_key = probe.spec.api_key or settings.engine_key()
        self._headers = bearer(settings.cluster_token if probe.native else engine_key)

    @property
    def engine_time(self) -> float | None:
        """When the engine last answered, by its own clock. None if it sent no usable `Date`."""
        try:
            return parsedate_to_datetime(self._date).timestamp()
        except (ValueError, OverflowError):
            return None

    async def get(self, path: str, timeout: float | None = None) -> Reply:
        """Raises CallError."""
        return await self._call("GET", path, timeout, self._headers, None)

    async def post(self, path: str, fields: object = None, timeout: float | None = None) -> Reply:
        """Raises CallError."""
        body = None if fields is None else msgspec.json.encode(fields)
        headers = self._headers | {"Content-Type": "application/json"}
        return await self._call("POST", path, timeout, headers, body)

    async def try_get(self, path: str) -> Reply | None:
        """None if no reply comes soon."""
        try:
            return await self.get(path, self.side_timeout)
        except CallError:
            return None

    async def status(self, path: str) -> int | None:
        return reply.status if (reply := await self.try_get(path)) else None

    async def get_first(self, *paths: str) -> Reply:
        """The answer of the first of these routes that exists. Raises EarlyResult for a bad key."""
        for path in paths:
            reply = await self.get(path)
            if reply.headers.get("WWW-Authenticate") == CLUSTER_CHALLENGE:
                reply = await self._get_with_token(path)
            if reply.status in (401, 403):
                fix = 'post it with "api_key", or set --worker-api-key'
                raise EarlyResult("misconfigured", f"GET {path}: status {reply.status}; {fix}")
            if reply.status not in ABSENT:
                break
        return reply

    async def _get_with_token(self, path: str) -> Reply:
        """Only a server that asks for the cluster token by name is sent it."""
        self._headers = bearer(self.settings.cluster_token)
        reply = await self.get(path)
        if reply.status == 401:
            raise EarlyResult("misconfigured", "it wants another --cluster-token than ours")
        return reply

    async def _call(
        self,
        method: str,
        path: str,
        timeout: float | None,
        headers: dict[str, str],
        body: bytes | None,
    ) -> Reply:
        url, timeout = self.probe.spec.url + path, timeout or self.probe.timeout
        try:
            reply = await self.caller.call(method, url, timeout, headers, body)
        except CallError as error:
            raise CallError(error.verdict, f"{method} {path}: {error}") from None
        self._date = reply.headers.get("Date", self._date)
        return reply
