"""Records what the release offers into `released/`: `make record-release`.

For a later release, change `COMMIT` in `release.py` and run this again.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from pdcore.addresses import Endpoint
from testing.cluster import Cluster
from testing.waiting import free_port
from tests.compat import release
from tests.compat.surface import Survey, as_lines

HERE = Path(__file__).parent


@contextlib.asynccontextmanager
async def registry_with(services, path, urls, **options):
    """A registry on this state file, whose probes of `urls` stay open. A refusal ends a drain."""
    with contextlib.ExitStack() as listeners:
        for url in urls:
            listeners.enter_context(socket.create_server(("127.0.0.1", Endpoint.parse(url).port)))
        flags = "--state-file", path, "--health-check-timeout-secs", 600
        registry = await services.start("bootstrap", *flags, **options).answers()
        yield registry
        registry.kill()


async def write_state_file(services, path, **options):
    """Have a registry save workers that use every field, and one drain."""
    prefill, decode, follower = (f"http://127.0.0.1:{free_port()}" for _ in range(3))
    specs = [
        {"url": prefill, "worker_type": "prefill", "bootstrap_port": free_port()}
        | {"dialect": "sglang", "model_id": "modèle/7B", "api_key": "not-a-real-key"},
        {"url": decode, "worker_type": "decode", "dialect": "vllm-nixl"},
        {"url": follower, "leader": prefill, "node_rank": 1},
    ]
    async with registry_with(services, path, [decode], **options) as registry:
        for spec in specs:
            (await registry.post("/workers", spec)).raise_for_status()
        (await registry.post(f"/workers/{decode}/drain")).raise_for_status()


def _record_script(name):
    path = os.pathsep.join(map(str, (release.source(), Path(sys.prefix) / "triton")))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1"}
    text = subprocess.check_output([sys.executable, "-P", HERE / f"{name}.py"], env=environment)
    (release.RECORDS / f"{name}.txt").write_bytes(text)


def _without_implied(facts):
    """A field's type already says that the field exists."""
    return facts - {fact.partition("=")[0] for fact in facts if "=" in fact}


async def _record_services(folder):
    with Cluster(folder) as cluster:
        await write_state_file(cluster, folder / "state.json", **release.released())
        shutil.copyfile(folder / "state.json", release.RECORDS / "state.json")
        survey = await Survey(cluster, **release.released(HERE / "spy.py")).run()
    for name in ("routes", "replies", "metrics"):
        described = {key: _without_implied(facts) for key, facts in getattr(survey, name).items()}
        (release.RECORDS / f"{name}.txt").write_text("\n".join(as_lines(described)) + "\n")


if __name__ == "__main__":
    _record_script("python_api")
    _record_script("flags")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_record_services(Path(scratch)))
