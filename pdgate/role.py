"""`pdgate role`: changes a running worker's role, and waits until it serves in the new one."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from bootstrap.records import CHANGING, Worker
from bootstrap.roles.cohorts import SIDES, Side
from pdcore.errors import FatalError
from pdcore.logs import printable
from pdcore.settings import Flag, Seconds, Secret, Settings, Url
from pdgate.calling import connect, explain
from pdgate.client import Client, ClientError

TIMEOUT_S = 5.0
POLL_S = 0.2
UNSEEN_S = 5.0
"""How long an accepted change may take to show in the worker's record."""


class RoleSettings(Settings):
    """Change a running worker's role. Exits 0 once it serves in that role, and otherwise 1."""

    worker: Annotated[str, Flag(positional=True)] = Field(
        description="The worker's id or URL, as `pdgate status` shows it."
    )
    role: Annotated[Side, Flag(positional=True)] = Field(description="Its new role.")
    url: Url = Field(default="http://127.0.0.1:30000", description="A router or a registry.")
    no_wait: bool = Field(default=False, description="Exit as soon as the change has begun.")
    timeout: Seconds = Field(default=1200, description="The longest wait, in seconds.")
    cluster_token: Secret | None = Field(default=None, description="The cluster's token.")
    cluster_token_file: Path | None = Field(default=None, description="A file with that token.")
    ca_file: Path | None = Field(default=None, description="Certificates to trust for https.")

    @model_validator(mode="before")
    @classmethod
    def _check_words(cls, fields: Any) -> Any:
        """Pydantic's own errors would show these positional arguments as if they were flags."""
        role = str(fields.get("role", "")).strip().lower()
        if not fields.get("worker") or role not in SIDES:
            raise ValueError("give a worker's id or URL, and then prefill or decode")
        return fields | {"role": role}


async def run(settings: RoleSettings) -> int:
    try:
        with connect(settings.url, settings.cluster_token, settings.ca_file, TIMEOUT_S) as client:
            accepted = await asyncio.to_thread(client.set_role, settings.worker, settings.role)
            print(printable(f"{settings.worker}: {accepted.message}"), flush=True)
            if not settings.no_wait:
                worker = await _wait(client, accepted.worker_id, settings)
                print(printable(f"{worker.url} is ready as a {worker.role}"))
    except ClientError as error:
        problem = "its release cannot change roles" if error.status == 405 else explain(error)
        raise FatalError(f"{settings.url}: {problem}") from None
    return 0


async def _wait(client: Client, worker_id: str, settings: RoleSettings) -> Worker:
    """Raises FatalError if the change fails, or outlasts the timeout."""
    started, has_begun = time.monotonic(), False
    while True:
        worker = await asyncio.to_thread(client.worker, worker_id)
        waited, is_changing = time.monotonic() - started, worker.shown_state == CHANGING
        if worker.role == settings.role and worker.routable:
            return worker
        has_begun |= is_changing
        is_on_its_way = is_changing or (worker.role == settings.role and worker.state != "dead")
        if not is_on_its_way and (has_begun or waited > UNSEEN_S):
            raise FatalError(await asyncio.to_thread(_failure, client, worker))
        if waited > settings.timeout:
            raise FatalError(
                f"{worker.url} is not ready after {settings.timeout:g} s; it carries on"
            )
        await asyncio.sleep(POLL_S)


def _failure(client: Client, worker: Worker) -> str:
    balance = client.status().balance
    latest = next((c for c in (balance.changes if balance else ()) if c.worker == worker.url), None)
    if latest and latest.problem:
        return str(latest)
    return f"the {worker.role} {worker.url} has not changed, and is {worker.shown_state}"
