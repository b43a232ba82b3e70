"""What depends on an engine's release: whether it is supported, and which probes are safe."""

from bootstrap.records import Worker

OLDEST = {
    "sglang": ("SGLang", (0, 4, 6)),
    "vllm": ("vLLM", (0, 9, 0)),
    "trtllm": ("TensorRT-LLM", (1, 0, 0)),
}
"""Each engine's name, and the oldest release whose hand-off the router supports."""
_SGLANG_PROBES_WITH_A_ROOM = (0, 4, 10)


def too_old(worker: Worker) -> str:
    """Says that the worker's release is not supported. Empty if it is, or if it is unknown."""
    name, oldest = OLDEST.get(worker.metadata.get("engine", ""), ("", ()))
    if worker.release is None or worker.release >= oldest:
        return ""
    needed = ".".join(map(str, oldest))
    return f"{name} {worker.engine_version} is too old: pdgate supports {needed} and later"


def dies_of_health_generate(worker: Worker) -> bool:
    """Older SGLang picks a data-parallel rank by the request's room, and this probe has none.

    Its controller then raises, and the engine exits. An unknown release may be one of those.
    """
    if worker.metadata.get("engine") != "sglang" or worker.role == "both" or worker.dp_size == 1:
        return False
    return worker.release is None or worker.release < _SGLANG_PROBES_WITH_A_ROOM
