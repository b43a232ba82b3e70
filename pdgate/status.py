"""`pdgate status`: the cluster as a router or a registry sees it."""

import asyncio
import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from bootstrap.api.status import Status
from bootstrap.calls import Caller, CallError
from pdcore.auth import bearer
from pdcore.logs import printable
from pdcore.settings import Flag, Seconds, Secret, Settings, Url
from pdcore.tls import client_tls
from pdgate.status_text import render

SERVING, NOT_SERVING, UNKNOWN = 0, 1, 2
TIMEOUT_S = 5.0
MAX_STATUS_BYTES = 2**28
_CLEAR = "\x1b[H\x1b[2J"
_PASTED = ("/dashboard", "/status")
"""Paths that come along when the address is copied from a browser."""


class StatusSettings(Settings):
    """Show workers, ranks, links and incidents. Exits 0 if the cluster can serve, 1 if it cannot,
    and 2 if that cannot be found out."""

    url: Annotated[Url, Flag(positional=True)] = Field(
        default="http://127.0.0.1:30000", description="A router or a registry."
    )
    watch: bool = Field(default=False, description="Keep showing it until Ctrl-C.")
    interval: Seconds = Field(default=1, description="Seconds between updates of --watch.")
    as_json: Annotated[bool, Flag(aliases=("--json",))] = Field(
        default=False, description="Print JSON; with --watch, one line for each update."
    )
    cluster_token: Secret | None = Field(default=None, description="The cluster's token.")
    cluster_token_file: Path | None = Field(default=None, description="A file with that token.")
    read_only_token: Secret | None = Field(
        default=None, description="The read-only token, which is enough."
    )
    read_only_token_file: Path | None = Field(default=None, description="A file with that token.")
    api_key: Secret | None = Field(
        default=None, description="The router's key, in a cluster that has no token."
    )
    ca_file: Path | None = Field(default=None, description="Certificates to trust for https.")


async def run(settings: StatusSettings) -> int:
    async with Caller(lambda: client_tls(settings.ca_file, "--ca-file"), keep_alive=True) as caller:
        while True:
            code = await _show(settings, caller)
            if not settings.watch:
                return code
            await asyncio.sleep(settings.interval)


async def _show(settings: StatusSettings, caller: Caller) -> int:
    terminal = sys.stdout.isatty()
    redraws = settings.watch and terminal and not settings.as_json
    try:
        status = await _fetch(settings, caller)
    except CallError as error:
        problem = printable(str(error).replace("--worker-ca-file", "--ca-file"))
        print(f"{_CLEAR * redraws}pdgate status: {settings.url}: {problem}", file=sys.stderr)
        return UNKNOWN
    if settings.as_json:
        lines = [status.model_dump_json(indent=None if settings.watch else 2)]
    else:
        lines = render(status, colour=terminal and not os.environ.get("NO_COLOR"))
    if redraws:  # The most important lines come first, and must not scroll away.
        lines = lines[: shutil.get_terminal_size().lines - 2]
    try:
        print(_CLEAR * redraws + "\n".join(lines), flush=True)
    except BrokenPipeError:  # The reader has left, as in `pdgate status | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(SERVING if status.serving else NOT_SERVING) from None
    return SERVING if status.serving else NOT_SERVING


async def _fetch(settings: StatusSettings, caller: Caller) -> Status:
    url = functools.reduce(str.removesuffix, _PASTED, settings.url)
    headers = bearer(settings.read_only_token or settings.cluster_token or settings.api_key)
    reply = await caller.call("GET", f"{url}/status", TIMEOUT_S, headers, limit=MAX_STATUS_BYTES)
    if reply.status == 401:
        token = "--read-only-token" if settings.read_only_token else "--cluster-token"
        flag = "--api-key" if "invalid_api_key" in reply.text() else token
        raise CallError("misconfigured", f"needs the right {flag}")
    try:
        return Status.model_validate_json(reply.body)
    except ValidationError:
        message = f"not a pdgate router or registry (GET /status: {reply.problem()})"
        raise CallError("failing", message) from None
