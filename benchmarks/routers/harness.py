"""What the rigs share: starting a router under test, and describing a pretend engine to it."""

import contextlib
import json
import math
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence

MODEL = "rig-model"
USAGE = {"prompt_tokens": 8, "completion_tokens": 1, "total_tokens": 9}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def completion(text: str, finish: str | None, **extra: object) -> bytes:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}
    head = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1, "model": MODEL}
    return json.dumps({**head, "choices": [choice], **extra}).encode()


def description(path: str, role: str) -> bytes | None:
    """An SGLang engine's answer to a health or information route; None for any other path."""
    if path.startswith("/health"):
        return b""
    if path == "/v1/models":
        models = [{"id": MODEL, "object": "model", "owned_by": "sglang"}]
        return json.dumps({"object": "list", "data": models}).encode()
    if path.endswith(("server_info", "model_info")):
        info = {"model_path": MODEL, "served_model_name": MODEL, "is_generation": True}
        shape = {"tp_size": 1, "pp_size": 1, "dp_size": 1, "nnodes": 1, "node_rank": 0}
        mode = {"disaggregation_mode": role, "disaggregation_bootstrap_port": 8998}
        return json.dumps({**info, **shape, **mode, "version": "0.5.6"}).encode()
    return None


@contextlib.contextmanager
def router(
    command: str, prefills: Sequence[int], decodes: Sequence[int], core: int | None = None
) -> Iterator[tuple[str, int]]:
    """Run a router in front of engines on these ports. Yields its URL and its process group."""
    port = free_port()
    words = [] if core is None else ["taskset", "-c", str(core)]
    words += shlex.split(command.format(port=port, metrics_port=free_port()))
    words.append("--pd-disaggregation")
    for engine in prefills:
        words += ["--prefill", f"http://127.0.0.1:{engine}", "8998"]
    for engine in decodes:
        words += ["--decode", f"http://127.0.0.1:{engine}"]
    quiet = subprocess.DEVNULL
    # Some routers fetch the model's tokenizer: keep them on a closed local port.
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    process = subprocess.Popen(words, stdout=quiet, stderr=quiet, env=env, start_new_session=True)
    try:
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def print_table(results: dict[str, dict[str, float]]) -> None:
    print(f"{'':24}" + "".join(f"{key:>20}" for key in next(iter(results.values()))))
    for name, row in results.items():
        print(f"{name:24}" + "".join(f"{value:20.2f}" for value in row.values()), flush=True)


def with_ratios(results: dict[str, dict[str, float]], ours: str) -> dict[str, dict[str, float]]:
    """Adds a row of our figures over each other's, which is what carries over to other machines."""
    others = [name for name in results if name != ours and ours in results]
    return results | {
        f"{ours} / {name}": {
            key: value / (results[name][key] or math.nan) for key, value in results[ours].items()
        }
        for name in others
    }
