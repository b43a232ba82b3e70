"""Engine processes. A fake is started with the same command line as the engine it stands for.

with Fleet(tmp_path, "vllm-nixl") as fleet:
    prefill, decode = await fleet.get()
"""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import psutil

from testing import models
from testing.processes import Service
from testing.waiting import free_port, until
from tests.engines import agent_model
from tests.engines.fakes import model
from tests.engines.real.install import python_of
from workers.checkpoint import open_checkpoint

MODEL = "smol"
MAX_MODEL_LEN = 2048
START_S = 900

_COMMON = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MC_FORCE_TCP": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def _sglang(role, checkpoint, side_port):
    mode = "null" if role == "both" else role
    flags = f"""--served-model-name {MODEL} --disaggregation-mode {mode} --enable-metrics
        --device cpu --dtype float32 --attention-backend torch_native --disable-overlap-schedule
        --max-total-tokens 4096 --context-length {MAX_MODEL_LEN} --sleep-on-idle""".split()
    if role == "prefill":
        flags += ["--disaggregation-bootstrap-port", side_port]
    else:
        # The default needs CUDA.
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    return ["--model-path", checkpoint, *flags], {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "MOONCAKE_PROTOCOL": "tcp",
        # So long that no test can pass by waiting for the engine to notice a closed connection.
        "SGLANG_REQUEST_STATE_WAIT_TIMEOUT": "600",
    }


def _vllm(connector, role, checkpoint, side_port):
    transfer = {
        "kv_connector": connector,
        "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer", "both": "kv_both"}[role],
        "kv_buffer_device": "cpu",
        # So long that no test can pass by waiting for a lease to run out.
        "kv_connector_extra_config": {"kv_lease_duration": 600, "mooncake_protocol": "tcp"},
    }
    flags = f"""--served-model-name {MODEL} --dtype float32 --enforce-eager --block-size 32
        --max-model-len {MAX_MODEL_LEN} --kv-cache-memory-bytes 400000000""".split()
    flags += ["-cc", '{"custom_ops":["none"]}', "--kv-transfer-config", json.dumps(transfer)]
    return ["serve", checkpoint, *flags], {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port),
        "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(side_port),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "UCX_RCACHE_MAX_UNRELEASED": "1024",
    }


def _trtllm(role, checkpoint, side_port):
    flags = ["--served-model-name", MODEL, "--max_seq_len", MAX_MODEL_LEN]
    return ["serve", checkpoint, *flags], {"FAKE_TRANSCEIVER_PORT": str(side_port)}


RECIPES = {
    "sglang": _sglang,
    "vllm-nixl": partial(_vllm, "NixlConnector"),
    "vllm-mooncake": partial(_vllm, "MooncakeConnector"),
    "trtllm": _trtllm,
}


def _become_real(program, arguments):
    python, script = python_of(program), Path(__file__).parent / "real" / f"cpu_{program}.py"
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    os.execv(python, [python, "-P", script, *arguments])


def _become_fake(program, arguments):
    sys.exit(importlib.import_module(f"tests.engines.fakes.{program}").main(arguments))


class Engine(Service):
    """One node of a third-party engine. `side_port` is its bootstrap or side-channel port."""

    def __init__(self, fleet, role, *flags, env=None):
        self.fleet, self.dialect, self.real, self.role = fleet, fleet.dialect, fleet.real, role
        self.program, self.side_port = self.dialect.split("-")[0], free_port()
        checkpoint = open_checkpoint(fleet.model).folder if self.real else MODEL
        recipe, variables = RECIPES[self.dialect](role, checkpoint, self.side_port)
        recipe += agent_model.PARSERS[self.program] if fleet.agent else []
        name = f"{self.dialect}-{role}"
        super().__init__(fleet.folder, name, env=_COMMON | variables | (env or {}))
        arguments = [*map(str, [*recipe, *flags]), "--host", self.host, "--port", str(self.port)]
        become = _become_real if self.real else _become_fake
        self._prepare = partial(become, self.program, arguments)

    async def ready(self):
        return await self.answers("/ready" if self.program == "sglang" else "/health", 200, START_S)

    async def holdings(self):
        """Its own figures of requests and KV, less those that are zero."""
        if self.program == "vllm":
            names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
            figures = {name: await self.metric(f"vllm:{name}") for name in names}
        elif self.program == "sglang":
            (load,) = (await self.get("/v1/loads?include=core,disagg")).json()["loads"]
            names = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens")
            figures = {name: load[name] for name in names}
            figures |= {k: n for k, n in load["disaggregation"].items() if k.endswith("_reqs")}
        else:
            (stats,) = (await self.get("/metrics")).json()
            figures = {"running": stats["numActiveRequests"]}
            figures |= {"blocks": stats["kvCacheStats"]["usedNumBlocks"]}
        return {name: figure for name, figure in figures.items() if figure}

    async def kv_moved(self):
        """In its own unit. SGLang counts this on the prefill, the others on the decode."""
        if self.program == "vllm":
            name = "vllm:prompt_tokens_by_source_total"
            return await self.metric(name, source="external_kv_transfer")
        if self.program == "sglang":
            return await self.metric("sglang:kv_transfer_total_mb_sum")
        return (await self.get("/metrics")).json()[0]["kvCacheStats"]["receivedNumBlocks"]

    async def has_running(self, count):
        async def has():
            return (
                sum(n for name, n in (await self.holdings()).items() if "running" in name) == count
            )

        await until(has, f"the {self.role} to be running {count} requests")

    async def has_made_tokens(self):
        """Waits for one request under `slowed`. A real engine starts it with a token."""

        async def is_paused():
            return self.real or (await self.get("/fake/paused")).json()

        await self.has_running(1)
        await until(is_paused, "the answer's tenth token")

    async def at_rest(self):
        async def holds_nothing():
            return not await self.holdings()

        try:
            await until(holds_nothing)
        except AssertionError:
            raise AssertionError(f"the {self.role} still has {await self.holdings()}") from None

    async def requests(self):
        """What a fake has been sent: the `path`, `headers` and `body` of each POST."""
        return (await self.get("/fake/requests")).json()

    @contextlib.asynccontextmanager
    async def slowed(self):
        """A fake's answers wait after their tenth token. A real engine is slow enough as it is."""
        if not self.real:
            await self.post("/fake/pause", {"after": 10})
        try:
            yield
        finally:
            if not self.real and self.status is None:
                await self.post("/fake/pause", {"after": None})

    @contextlib.contextmanager
    def frozen(self, but_for_http=False):
        """Stops every process of this node, or only those behind its HTTP server."""
        server = psutil.Process(self.pid)
        members = server.children(recursive=True) + ([] if but_for_http else [server])
        for member in members:
            member.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGCONT)

    def kill(self):
        """Ends all its processes at one stroke, also those that outlive a crashed server."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        super().kill()


class Fleet(contextlib.AbstractContextManager):
    """The engines of one dialect. A real one is slow to start, so tests share what still lives."""

    def __init__(self, folder, dialect, real=False, model=models.DEFAULT_MODEL, agent=False):
        """With `agent`, real engines serve a model that reasons and calls tools."""
        self.folder, self.dialect, self.real, self.model = folder, dialect, real, model
        self.engines, self._shared, self.agent = [], [], agent
        if agent:
            self.model = agent_model.write(folder / "model")

    @property
    def reference(self):
        return models.reference(self.model) if self.real else model.Reference()

    @property
    def health_flags(self):
        """For a test that waits until the router finds a freeze. Real engines get the defaults."""
        flags = "--health-check-interval-secs 0.1 --health-check-timeout-secs 0.5"
        flags += " --health-failure-threshold 2 --worker-startup-check-interval 0.05"
        return [] if self.real else flags.split()

    def start(self, role, *flags, env=None):
        """An engine of the caller's own."""
        self.engines.append(Engine(self, role, *flags, env=env))
        return self.engines[-1].start()

    async def older(self, version, roles=("prefill", "decode")):
        """Ready fakes of the caller's own, which play an older release."""
        engines = [self.start(role, env={"FAKE_VERSION": version}) for role in roles]
        return await asyncio.gather(*(engine.ready() for engine in engines))

    async def get(self, prefills=1, decodes=1):
        """That many ready engines of each role, prefills first."""
        chosen = []
        for role, count in ("prefill", prefills), ("decode", decodes):
            alive = [one for one in self._shared if one.role == role and one.status is None]
            started = [self.start(role) for _ in range(count - len(alive))]
            self._shared += started
            chosen += (alive + started)[:count]
        return await asyncio.gather(*(engine.ready() for engine in chosen))

    def __exit__(self, *_):
        while self.engines:
            self.engines.pop().kill()
