"""Engine processes. A fake is started with the same command line as the engine it stands for."""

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

from tests.engines.real.install import python_of
from tests.support.processes import Service
from tests.support.waiting import free_port

MODEL = "smol"
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    flags = f"""--served-model-name {MODEL} --disaggregation-mode {role} --enable-metrics
        --device cpu --dtype float32 --attention-backend torch_native --disable-overlap-schedule
        --max-total-tokens 4096 --context-length {MAX_MODEL_LEN} --sleep-on-idle""".split()
    if role == "prefill":
        flags += ["--disaggregation-bootstrap-port", side_port]
    else:
        flags += [
            "--disaggregation-decode-retraction-backup",
            "cpu_tensor",
        ]  # the default is CUDA's
    return ["--model-path", checkpoint, *flags], {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "MOONCAKE_PROTOCOL": "tcp",
    }


def _vllm(connector, role, checkpoint, side_port):
    transfer = {
        "kv_connector": connector,
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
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
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "UCX_RCACHE_MAX_UNRELEASED": "1024",
    }


def _trtllm(role, checkpoint, side_port):
    return ["serve", checkpoint, "--served-model-name", MODEL], {}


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

    def __init__(self, folder, dialect, real, role, *flags, checkpoint=CHECKPOINT, env=None):
        self.dialect, self.real, self.role, self.side_port = dialect, real, role, free_port()
        self.program = dialect.split("-")[0]
        recipe, variables = RECIPES[dialect](role, checkpoint, self.side_port)
        super().__init__(folder, f"{dialect}-{role}", env=_COMMON | variables | (env or {}))
        arguments = [*map(str, [*recipe, *flags]), "--host", self.host, "--port", str(self.port)]
        self._prepare = partial(_become_real if real else _become_fake, self.program, arguments)

    async def ready(self):
        return await self.answers("/ready" if self.program == "sglang" else "/health", 200, START_S)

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
        """Also ends the children that outlive a server which has crashed."""
        if self._process is not None and self.status is None:
            super().kill()
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


class Fleet(contextlib.AbstractContextManager):
    """The engines of one dialect. A real one is slow to start, so tests share what still lives."""

    def __init__(self, folder, dialect, real):
        self.folder, self.dialect, self.real = folder, dialect, real
        self._shared, self._all = [], []

    def start(self, role, *flags, **options):
        """An engine of the caller's own."""
        self._all.append(Engine(self.folder, self.dialect, self.real, role, *flags, **options))
        return self._all[-1].start()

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
        for engine in self._all:
            engine.kill()
