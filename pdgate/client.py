"""A typed client for the registry's routes, which every router serves too."""

import os
import time
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError, model_validator

from bootstrap.api.status import Status
from bootstrap.records import Record, Role, Worker
from pdcore.addresses import Endpoint
from pdcore.errors import FatalError, Incident, describe
from pdcore.tls import client_tls
from router.traffic.records import Charts, RequestRecord, Requests

MAX_REPLY_BYTES = 2**28

M = TypeVar("M", bound=BaseModel)


class ClientError(Exception):
    """A call failed. `status` is None if no reply came, and `code` is the server's own."""

    def __init__(self, message: str, status: int | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Accepted(Record):
    """The registry has accepted a change, which may take a moment to show."""

    worker_id: str
    message: str
    registries_behind: tuple[str, ...] = ()
    """The replicas that could not be reached. They are told when they are back."""


class Client:
    """Calls one router or registry. Every method raises `ClientError` if its call fails.

    `token` is the cluster token, or the read-only token for calls that change nothing. A worker
    is named by its id or its URL. `timeout` is in seconds, and calls are never retried.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:30000",
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 5.0,
    ) -> None:
        endpoint = Endpoint.parse(url)
        try:
            trusted = client_tls(Path(ca_file) if ca_file else None, "the CA file")
        except FatalError as error:
            raise ClientError(str(error)) from None
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):  # httpx's own error would quote it.
            raise ValueError("the token must be one line of ASCII text")
        self.url, self._timeout = endpoint.url, timeout
        self._http = httpx.Client(
            base_url=endpoint.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=trusted,
            timeout=timeout,
            trust_env=False,  # A proxy that is meant for the internet must not get the token.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def status(self) -> Status:
        """Whether each model can be served, with every worker, link and recent incident."""
        return self.call("GET", "/status", Status)

    def workers(self) -> list[Worker]:
        return [*self.call("GET", "/workers", _Workers).workers]

    def worker(self, worker: str) -> Worker:
        return self.call("GET", _path(worker), _ListedWorker)

    def incidents(self) -> list[Incident]:
        """The first cause of each worker's end, with the newest first."""
        return self.call("GET", "/incidents", _Incidents).incidents

    def add_worker(self, url: str, **fields: object) -> Accepted:
        """Lists a worker. `fields` are those of `POST /workers`, such as `role` and `api_key`."""
        return self.call("POST", "/workers", Accepted, fields | {"url": url})

    def update_worker(self, worker: str, **fields: object) -> Accepted:
        """Changes the given fields of a worker's listing, and leaves the others."""
        return self.call("PUT", _path(worker), Accepted, fields)

    def remove_worker(self, worker: str) -> Accepted:
        return self.call("DELETE", _path(worker), Accepted)

    def drain(self, worker: str) -> Accepted:
        """Sends a worker no more requests. A native worker exits once it has finished its own."""
        return self.call("POST", f"{_path(worker)}/drain", Accepted)

    def check(self, worker: str) -> Accepted:
        """Has a worker probed now."""
        return self.call("POST", f"{_path(worker)}/check", Accepted)

    def set_role(self, worker: str, role: Role) -> Accepted:
        """Starts to change a running worker's role."""
        return self.call("POST", f"{_path(worker)}/role", Accepted, {"role": role})

    def requests(self) -> list[RequestRecord]:
        """A router's recent slow, failed and retried requests, with the newest first."""
        return [*self.call("GET", "/requests", Requests).requests]

    def request(self, request_id: str) -> RequestRecord:
        """One of those, by its request id or its trace id."""
        return self.call("GET", f"/requests/{quote(request_id, safe='')}", RequestRecord)

    def traffic(self) -> Charts:
        """A router's last ten minutes, as the page charts them."""
        return self.call("GET", "/traffic", Charts)

    def call(self, method: str, path: str, reply: type[M], body: object = None) -> M:
        """Calls any route, and reads its JSON as the pydantic model `reply`."""
        status, content = self._send(method, path, body)
        try:
            if status < 300:
                return reply.model_validate_json(content)
            error = _Refusal.model_validate_json(content).error
        except ValidationError:
            message = f"not a pdgate router or registry ({method} {path}: status {status})"
            raise ClientError(message, status) from None
        raise ClientError(error.message, status, error.code)

    def _send(self, method: str, path: str, body: object) -> tuple[int, bytes]:
        deadline, content = time.monotonic() + self._timeout, bytearray()
        try:
            with self._http.stream(method, path, json=body) as response:
                for piece in response.iter_bytes():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        raise ClientError(f"the reply is over {MAX_REPLY_BYTES} bytes")
                    if time.monotonic() > deadline:  # httpx times each read, and not their sum.
                        raise httpx.ReadTimeout("")
        except httpx.TimeoutException:
            raise ClientError(f"no answer within {self._timeout:g} s") from None
        except httpx.ConnectError as error:
            raise ClientError(f"cannot connect: {str(error).lower()}") from None
        except httpx.HTTPError as error:
            raise ClientError(describe(error)) from None
        return response.status_code, bytes(content)


def _path(worker: str) -> str:
    return f"/workers/{quote(worker, safe='')}"


class _ListedWorker(Worker):
    @model_validator(mode="before")
    @classmethod
    def _use_detailed_load(cls, fields: Any) -> Any:
        """In `/workers`, `load` is one number, as sglang-router's clients expect."""
        if not isinstance(fields, dict):
            return fields
        return fields | {"load": fields.get("load_detail")}


class _Workers(Record):
    workers: list[_ListedWorker]


class _Incidents(Record):
    incidents: list[Incident]


class _Error(Record):
    status: int
    code: str
    message: str


class _Refusal(Record):
    error: _Error
