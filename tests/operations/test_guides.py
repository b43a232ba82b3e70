"""The guides' commands for machines, the systemd units and the nginx site."""

import asyncio
import contextlib
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from pdcore import VERSION
from pdgate.client import Client
from testing.cluster import complete
from testing.models import tiny_model
from testing.traffic import Traffic
from testing.waiting import free_port, until
from tests.operations.machine import UNITS, Machine, commands, nginx
from tests.operations.programs import DEPLOY, run
from tests.router.conftest import stage  # noqa: F401
from tests.router.puppets import hold

pytestmark = pytest.mark.programs
ROUTERS = {"a": 30000, "b": 30010}
REGISTRIES = {"a": 8990, "b": 8991}
WORKERS = {1: "prefill", 2: "decode", 3: "decode"}


def start_the_release(machine, model):
    registries = ",".join(f"127.0.0.1:{port}" for port in REGISTRIES.values())
    machine.configure(
        "cluster", host="127.0.0.1", cluster_token="first", registry=registries, threads=1
    )
    machine.write("/etc/pdgate/router.yaml", "version: 1\n")
    for name, port in REGISTRIES.items():
        machine.configure(f"registry-{name}", port=port)
        machine.start(f"pdgate-registry@{name}")
    for name, port in ROUTERS.items():
        machine.configure(f"router-{name}", port=port, config="/etc/pdgate/router.yaml")
        machine.start(f"pdgate-router@{name}")
    for number, role in WORKERS.items():
        machine.configure(
            f"worker-{number}",
            port=30000 + number,
            model_path=model,
            served_model_name="chat",
            dtype="float32",
            disaggregation_mode=role,
            disaggregation_bootstrap_port=9000 + number,
        )
        machine.start(f"pdgate-worker@{number}")


async def get(url, token=None):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        with contextlib.suppress(httpx.TransportError):
            return await http.get(url, headers={"Authorization": f"Bearer {token}"})
    return httpx.Response(599)


async def roles_at(machine, port, token):
    """The role of each ready worker, by its number."""
    reply = await get(f"http://{machine.host}:{port}/workers", token)
    workers = reply.json()["workers"] if reply.status_code == 200 else []
    return {int(w["url"][-1]): w["role"] for w in workers if w["state"] == "ready"}


async def routers_list(machine, roles, token):
    async def check():
        return [await roles_at(machine, port, token) for port in ROUTERS.values()] == [roles] * 2

    await until(check, f"both routers to list {roles}", 240)


@pytest.mark.timeout(900)
async def test_every_guide_in_turn_from_the_release_loses_no_request(tmp_path):
    machine, model = Machine(tmp_path), tiny_model()
    front = f"http://{machine.host}:8080"
    ask = partial(complete, front, model="chat")
    traffic = Traffic(SimpleNamespace(model=model), clients=2, urls=[front], model="chat")

    async def follow(heading):
        script = commands(heading, helm=False)
        printed = await machine.run(
            script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
        )
        await traffic.goes_on()
        return printed

    async with machine.booted():
        start_the_release(machine, model)
        await routers_list(machine, WORKERS, "first")
        with Client(f"{machine.host}:30000", "first") as client:
            assert client.status().version == "0.1.0"
        async with traffic.running():
            await follow("A rolling upgrade")
            for port in [*ROUTERS.values(), *REGISTRIES.values()]:
                status = await get(f"http://{machine.host}:{port}/status", "first")
                assert (status.json()["version"], status.json()["incidents"]) == (VERSION, [])

            await follow("Rotating secrets")
            token = machine.path("/etc/pdgate/token").read_text().strip()
            assert (await get(f"http://{machine.host}:30000/status", "first")).status_code == 401

            # The second model has the same weights, so the canary's answers can be checked too.
            with machine.path("/etc/pdgate/cluster.env").open("a") as shared:
                shared.write("PDGATE_DTYPE=float32\n")
            await follow("A second model")
            await routers_list(machine, WORKERS | {4: "both"}, token)
            assert (await ask("Hello", model="chat-v2")).finish_reason == "length"

            await follow("A canary")

            async def the_canary_gets_a_share():
                answer = await ask(f"Hello {traffic.answered}")
                return answer.headers["x-pdgate-decode"].endswith("30004")

            await until(the_canary_gets_a_share)

            assert "SERVING" in await follow("Scaling")
            await routers_list(machine, {2: "decode", 3: "prefill", 4: "both"}, token)
            await traffic.goes_on()
        assert (await get(f"{front}/metrics")).status_code == 404


def test_the_units_pass_systemds_own_check(tmp_path):
    units = []
    for unit in UNITS.glob("*.service"):
        text = unit.read_text().replace("/opt/pdgate/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
        units.append(tmp_path / unit.name.replace("@", "@a"))
    assert len(units) == 3
    # Without this option, a misspelt key is only a warning.
    verify = ("systemd-analyze", "verify", "--recursive-errors=no", "--man=no")
    run(*verify, *units)

    (tmp_path / "typo.service").write_text(text.replace("RestartSec", "RestartSecs"))
    assert "RestartSecs" in run(*verify, tmp_path / "typo.service", check=False)


async def test_nginx_cuts_a_long_wait_for_a_first_token_only_without_keep_alives(stage, tmp_path):  # noqa: F811
    """This takes the minute that nginx waits by default."""
    site = (DEPLOY / "nginx" / "pdgate.conf").read_text()
    flags = site.splitlines()[0].split("routers with ")[1].rstrip(".").split()
    [worker] = await stage.start(*flags, layout="B")
    worker.script = hold
    kept = stage.url
    await stage.start(layout="")
    fronts = {router: free_port() for router in (kept, stage.url)}
    with contextlib.ExitStack() as stack:
        calls = []
        for router, port in fronts.items():
            local = site.replace("listen 8080", f"listen 127.0.0.1:{port}")
            for shipped in ROUTERS.values():
                local = local.replace(f"127.0.0.1:{shipped}", router.removeprefix("http://"))
            stack.enter_context(nginx(tmp_path / str(port), local))
            stage.url = f"http://127.0.0.1:{port}"

            async def listens():
                return (await get(f"{stage.url}/v1/models")).status_code == 200

            await until(listens, "nginx")
            calls.append(stage.ask(stream=True))
            await until(lambda: len(worker.legs) == len(calls), "the request to reach the worker")

        with_keep_alives, without = calls
        await asyncio.wait_for(without.task, 120)
        assert without.status == 504
        worker.legs[0].finish("late")
        await with_keep_alives
        assert (with_keep_alives.status, with_keep_alives.text) == (200, "late")
