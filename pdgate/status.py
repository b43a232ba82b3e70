"""`pdgate status`: the cluster as a router or a registry sees it."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from pdcore.logs import printable
from pdcore.settings import Flag, Seconds, Secret, Settings, Url
from pdgate import requests_text
from pdgate.calling import connect, explain
from pdgate.client import Client, ClientError
from pdgate.status_text import render
from router.traffic.records import Requests

SERVING, NOT_SERVING, UNKNOWN = 0, 1, 2
TIMEOUT_S = 5.0
_CLEAR = "\x1b[H\x1b[2J"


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
    requests: bool = Field(
        default=False, description="List a router's recent slow and failed requests instead."
    )
    request: Annotated[str | None, Flag(metavar="ID")] = Field(
        default=None, description="Show where one of those spent its time, by request or trace id."
    )


async def run(settings: StatusSettings) -> int:
    token = settings.read_only_token or settings.cluster_token or settings.api_key
    try:
        client = connect(settings.url, token, settings.ca_file, TIMEOUT_S)
    except ClientError as error:
        print(f"pdgate status: {printable(str(error))}", file=sys.stderr)
        return UNKNOWN
    with client:
        while True:
            code = await _show(settings, client)
            if not settings.watch:
                return code
            await asyncio.sleep(settings.interval)


async def _show(settings: StatusSettings, client: Client) -> int:
    terminal = sys.stdout.isatty()
    redraws = settings.watch and terminal and not settings.as_json
    colour = terminal and not os.environ.get("NO_COLOR")
    try:
        record, lines, code = await asyncio.to_thread(_fetch, settings, client, colour)
    except ClientError as error:
        problem = _explain(error, settings)
        print(f"{_CLEAR * redraws}pdgate status: {settings.url}: {problem}", file=sys.stderr)
        return UNKNOWN
    if settings.as_json:
        lines = [record.model_dump_json(indent=None if settings.watch else 2)]
    if redraws:  # The most important lines come first, and must not scroll away.
        lines = lines[: shutil.get_terminal_size().lines - 2]
    try:
        print(_CLEAR * redraws + "\n".join(lines), flush=True)
    except BrokenPipeError:  # The reader has left, as in `pdgate status | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(code) from None
    return code


def _fetch(
    settings: StatusSettings, client: Client, colour: bool
) -> tuple[BaseModel, list[str], int]:
    """What was asked for, the same as text, and the exit status."""
    if settings.request:
        record = client.request(settings.request.strip())
        return record, requests_text.render_request(record), 0
    if settings.requests:
        listed = client.call("GET", "/requests", Requests)
        return listed, requests_text.render_list(listed.requests), 0
    status = client.status()
    return status, render(status, colour=colour), SERVING if status.serving else NOT_SERVING


def _explain(error: ClientError, settings: StatusSettings) -> str:
    if error.code == "not_found" and (settings.request or settings.requests):
        return "only a router of this release keeps requests"
    if error.code == "not_found":
        return f"not a pdgate router or registry ({printable(str(error))})"
    return explain(error, "--read-only-token" if settings.read_only_token else "--cluster-token")
