"""Finding workers in Kubernetes. Only a full listing changes anything; a watch just wakes it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from bootstrap.discovery.pods import LWS, Pod, listings_of
from bootstrap.records import Role
from bootstrap.settings import TableSettings
from bootstrap.specs import Listing
from pdcore.errors import FatalError, describe

log = logging.getLogger(__name__)

LIST_TIMEOUT_S = 15.0
CREDENTIALS_TIMEOUT_S = 120.0
"""An exec plugin may wait for a person to log in."""
RELOAD_GAP_S = 10.0
"""The least time between two loads of credentials that are refused even when fresh."""
PAGE_SIZE = 250
RETRY_S = 1.0
REST_PER_SECOND_OF_LISTING = 4
"""The pause after a listing, so that a changing cluster does not keep the API server busy."""


class _Refused(Exception):
    pass


class _Unauthorized(_Refused):
    pass


@dataclass(frozen=True, slots=True)
class _Listed:
    selector: str
    version: str
    pods: dict[tuple[str, str], Pod]


async def connect(settings: TableSettings) -> "Discovery":
    """Raises FatalError if there is no library or no credentials. It makes no call yet."""
    return Discovery(settings, await _new_api(settings))


async def _new_api(settings: TableSettings) -> Any:
    try:
        from kubernetes_asyncio import client, config
    except ImportError:
        raise FatalError('--service-discovery needs: pip install ".[kubernetes]"') from None
    configuration = client.Configuration()
    try:
        if settings.kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            path = settings.kubeconfig and str(settings.kubeconfig)
            async with asyncio.timeout(CREDENTIALS_TIMEOUT_S):
                await config.load_kube_config(path, None, configuration, persist_config=False)
        return client.CoreV1Api(client.ApiClient(configuration))
    except Exception as error:  # YAML's own errors would quote the file, and so its secrets.
        safe = isinstance(error, config.ConfigException | OSError)
        why = describe(error) if safe else f"it cannot be read ({type(error).__name__})"
        raise FatalError(f"--service-discovery: no usable kubeconfig: {why}") from None


class Discovery:
    """Lists the pods that match the selectors, again and again."""

    def __init__(self, settings: TableSettings, api: Any) -> None:
        self._settings, self._api = settings, api
        self._may_reload_at = 0.0
        self._selectors: dict[Role | None, Sequence[str]] = {
            "prefill": settings.prefill_selector,
            "decode": settings.decode_selector,
            None: settings.selector,
        }

    async def run(
        self, on_listed: Callable[[Sequence[Listing]], None], on_problem: Callable[[str], None]
    ) -> None:
        problem = ""
        try:
            while True:
                try:
                    started = time.monotonic()
                    lists = await self._list_with_fresh_credentials()
                    rest = (time.monotonic() - started) * REST_PER_SECOND_OF_LISTING
                    pods = {key: pod for each in lists for key, pod in each.pods.items()}
                    port = self._settings.service_discovery_port
                    on_listed(listings_of(pods.values(), self._selectors, port))
                    problem = ""
                except Exception as error:  # After any failure the last listing stays in use.
                    ours = isinstance(error, _Refused | FatalError)
                    if (new := str(error) if ours else describe(error)) != problem:
                        log.warning("cannot list pods: %s", new)
                    on_problem(problem := new)
                    await asyncio.sleep(RETRY_S)
                else:
                    await asyncio.gather(self._until_stale(lists), asyncio.sleep(min(rest, 5.0)))
        finally:
            await self._api.api_client.close()

    async def _list_with_fresh_credentials(self) -> list[_Listed]:
        """The library loads an exec plugin's token only once, and such tokens expire."""
        try:
            lists = await self._list_all()
        except _Unauthorized:
            if time.monotonic() < self._may_reload_at:
                raise
            self._may_reload_at = time.monotonic() + RELOAD_GAP_S
            await self._reload_credentials()
            lists = await self._list_all()
        self._may_reload_at = 0.0
        return lists

    async def _reload_credentials(self) -> None:
        new, old = await _new_api(self._settings), self._api
        if new.api_client.configuration.host != old.api_client.configuration.host:
            await new.api_client.close()
            raise _Refused("our credentials have expired, and the kubeconfig names another cluster")
        self._api = new
        await old.api_client.close()

    async def _list_all(self) -> list[_Listed]:
        """Followers get a listing of their own, since a selector may match leaders only."""
        selectors = dict.fromkeys(",".join(labels) for labels in self._selectors.values() if labels)
        lists = [await self._list(selector) for selector in selectors]
        sets = {pod.labels.get(LWS + "name", "") for each in lists for pod in each.pods.values()}
        if names := ",".join(sorted(sets - {""})):
            lists.append(await self._list(f"{LWS}name in ({names}),{LWS}worker-index!=0"))
        return lists

    async def _list(self, selector: str) -> _Listed:
        pods: dict[tuple[str, str], Pod] = {}
        more: dict[str, str] = {}
        async with asyncio.timeout(LIST_TIMEOUT_S):
            while True:
                async with await self._request(selector, limit=PAGE_SIZE, **more) as response:
                    page = msgspec.json.decode(await response.read())
                for pod in map(Pod.read, page.get("items") or ()):
                    pods[pod.namespace, pod.name] = pod
                if not (token := page["metadata"].get("continue")):
                    return _Listed(selector, page["metadata"].get("resourceVersion", ""), pods)
                more = {"_continue": token}

    async def _until_stale(self, lists: list[_Listed]) -> None:
        watches = [asyncio.create_task(self._watch(each)) for each in lists]
        try:
            resync = self._settings.service_discovery_resync_secs
            await asyncio.wait(watches, timeout=resync, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for watch in watches:
                watch.cancel()
            await asyncio.gather(*watches, return_exceptions=True)

    async def _watch(self, listed: _Listed) -> None:
        """Returns when the list is out of date, or soon after the watch has broken."""
        try:
            options = {"watch": True, "resource_version": listed.version}
            async with await self._request(listed.selector, **options) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        break
                    pod = Pod.read(event["object"])
                    if (
                        event["type"] == "DELETED"
                        or listed.pods.get((pod.namespace, pod.name)) != pod
                    ):
                        return
        except Exception as error:
            log.debug("a watch of pods broke: %s", describe(error))
        await asyncio.sleep(RETRY_S)

    async def _request(self, selector: str, **options: object) -> aiohttp.ClientResponse:
        """The reply is raw JSON, since building the library's objects would block the loop."""
        options |= {"label_selector": selector, "_preload_content": False}
        if namespace := self._settings.service_discovery_namespace:
            call = self._api.list_namespaced_pod(namespace, **options)
        else:
            call = self._api.list_pod_for_all_namespaces(**options)
        response: aiohttp.ClientResponse = await call
        if response.status == 200:
            return response
        async with response:
            try:
                said = msgspec.json.decode(await response.read())["message"]
            except (msgspec.DecodeError, LookupError, TypeError):
                said = response.reason
        refusal = _Unauthorized if response.status == 401 else _Refused
        raise refusal(f"the API server answers {response.status}: {str(said)[:500]}")
