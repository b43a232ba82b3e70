"""Reading what third-party engines say of themselves. Any field may be absent or of any type."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from bootstrap.records import MAX_RANKS, MAX_SERVED_NAMES, Dialect, Load, Role, Worker
from bootstrap.specs import WorkerSpec
from bootstrap.state.groups import ASSUMED

Json = dict[str, Any]
Engine = Literal["sglang", "vllm", "trtllm", "unknown"]

_OWNERS: dict[str, Engine] = {"sglang": "sglang", "vllm": "vllm", "tensorrt_llm": "trtllm"}
_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "null": "both"}
_WANTED_METRICS = (
    "process_start_time_seconds",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:cache_config_info",
)
_MAX_PARSED_CHARS = 2**19
GRAPH_GB = "decode_graph_gb"
"""In a worker's metadata: the memory that SGLang's decode graphs take."""


@dataclass(frozen=True, slots=True)
class Vitals:
    """An engine's load, its progress and its start time, as far as it reports them."""

    load: Load | None = None
    work_done: float | None = None
    boot_id: str = ""
    role: Role | None = None


def engine_of(info: Json, card: Json) -> Engine:
    """From `/server_info` or `/model_info`, and the first entry of `/v1/models`."""
    if engine := _OWNERS.get(_text(card.get("owned_by")).lower()):
        return engine
    return "sglang" if {"disaggregation_mode", "model_path"} & info.keys() else "unknown"


def first_card(models: Json) -> Json:
    return next(iter(_objects(models.get("data"))), {})


def served_names(models: Json) -> tuple[str, ...]:
    """The names in `/v1/models`. One that is too long is left out, since a cut one is no use."""
    ids = (card.get("id") for card in _objects(models.get("data")))
    return tuple(
        dict.fromkeys(name for name in ids if isinstance(name, str) and 0 < len(name) <= 500)
    )


def describe(
    spec: WorkerSpec, engine: Engine, info: Json, card: Json, metrics: str, forced: Dialect | None
) -> Worker:
    """The worker that these answers describe. Its dialect is None if they do not show it."""
    # After a switch, SGLang's own field keeps the role that it started in, and its ranks' do not.
    states = _objects(info.get("internal_states"))
    role = _role_of(states) or _role_of([info]) or spec.worker_type or "both"
    graph_gb = max((_number(each.get("decode_cuda_graph_memory_gb")) for each in states), default=0)
    names = (info.get("served_model_name"), card.get("id"), spec.model_id, info.get("model_path"))
    told = {
        "engine": engine,
        "version": _text(info.get("version")),
        "model_path": _text(info.get("model_path")) or _text(card.get("root")),
        "low_priority_first": "true" if info.get("schedule_low_priority_values_first") else "",
        GRAPH_GB: str(graph_gb) if graph_gb > 0 else "",
    }
    dialect = spec.dialect or forced or _dialect(engine, role, metrics)
    if dialect is None and engine == "vllm":
        dialect, told[ASSUMED] = "vllm-nixl", "true"
    port = _count(info.get("disaggregation_bootstrap_port"), 0, 65535) or None
    cache = _cache_config(_samples(metrics))
    tp_size = _count(info.get("tp_size"), 1, MAX_RANKS)
    dp_size = _count(info.get("dp_size"), 1, MAX_RANKS) * _count(info.get("attn_dp_size"), 1, 64)
    return Worker(
        id=spec.id,
        url=spec.url,
        role=role,
        state="starting",
        model=next(filter(None, map(_text, names)), "unknown"),
        dialect=dialect,
        bootstrap_port=spec.bootstrap_port or (port if role == "prefill" else None),
        kv_format=_sglang_kv_format(info) if engine == "sglang" else "",
        dp_size=min(dp_size, MAX_RANKS),
        tp_size=tp_size,
        pp_size=_count(info.get("pp_size"), 1, MAX_RANKS // tp_size),
        nnodes=_count(info.get("nnodes"), 1, MAX_RANKS),
        page_size=_count(info.get("page_size")) or _count(cache.get("block_size")),
        max_model_len=_count(card.get("max_model_len")) or _count(info.get("context_length")),
        engine_version=told["version"][:100],
        metadata={name: value for name, value in told.items() if value},
        can_change_role=engine == "sglang" and role != "both" and _allows_switch(info),
    )


def _role_of(reports: list[Json], field: str = "disaggregation_mode") -> Role | None:
    return _ROLES.get(_text(reports[0].get(field))) if reports else None


def _allows_switch(info: Json) -> bool:
    backend = _text(info.get("disaggregation_transfer_backend"))
    return info.get("enable_pd_role_switch") is True and backend.startswith(("mooncake", "mori"))


def _dialect(engine: Engine, role: Role, metrics: str) -> Dialect | None:
    if engine == "sglang" or engine == "trtllm":
        return engine
    if "vllm:mooncake_" in metrics:
        return "vllm-mooncake"
    # A worker that does both roles needs no connector, and vLLM's requests are the plainest.
    return "vllm-nixl" if "vllm:nixl_" in metrics or role == "both" else None


def _sglang_kv_format(info: Json) -> str:
    """SGLang's decode throws, rather than refuses, when one of these differs from the prefill's."""
    keys = ("disaggregation_transfer_backend", "page_size", "kv_cache_dtype")
    if any(info.get(key) is None for key in keys):
        return ""
    backend, page_size, dtype = (str(info[key])[:40] for key in keys)
    return f"{backend}, page size {page_size}, KV dtype {dtype}"


def sglang_vitals(loads: Json) -> Vitals:
    """From `/v1/loads`. Requests can queue at a stuck engine, so its queue is no sign of work."""
    ranks = _objects(loads.get("loads"))
    if not ranks:
        return Vitals()

    def total(name: str) -> int:
        return sum(_count(rank.get(name)) for rank in ranks)

    load = Load(
        running=total("num_running_reqs"),
        waiting=total("num_waiting_reqs"),
        waiting_tokens=total("num_waiting_uncached_tokens"),
        used_tokens=total("num_used_tokens"),
        total_tokens=total("max_total_num_tokens"),
        max_running=total("max_running_requests"),
    )
    work_done = load.used_tokens + load.running / 2**20
    role = _role_of(_objects([ranks[0].get("disaggregation")]), "mode")
    return Vitals(load, work_done, _boot_id(loads.get("process_start_time")), role)


def vllm_vitals(metrics: str) -> Vitals:
    """From `/metrics`. A long prompt moves no token counter for a while, but it fills the cache."""
    sums: dict[str, float] = {}
    samples = list(_samples(metrics))
    for sample in samples:
        name = sample.name.removeprefix("vllm:")
        sums[name] = sums.get(name, 0.0) + _number(sample.value)
    boot_id = _boot_id(sums.get("process_start_time_seconds"))
    if "num_requests_running" not in sums:
        return Vitals(boot_id=boot_id)
    # Each data-parallel engine gives its own share, but the count of blocks covers them all.
    shares = [_number(each.value) for each in samples if each.name.endswith("_cache_usage_perc")]
    config, usage = _cache_config(samples), sum(shares) / max(1, len(shares))
    size = _count(config.get("block_size")) * _count(config.get("num_gpu_blocks"))
    load = Load(
        running=_count(sums["num_requests_running"]),
        waiting=_count(sums.get("num_requests_waiting")),
        used_tokens=_count(usage * size),
        total_tokens=size,
    )
    tokens = sums.get("prompt_tokens_total", 0.0) + sums.get("generation_tokens_total", 0.0)
    return Vitals(load, tokens + usage, boot_id)


def _samples(metrics: str) -> Iterator[Sample]:
    """Only the wanted lines are parsed, since vLLM's histograms run to thousands of lines."""
    parsed = 0
    for line in metrics.split("\n"):
        if line.startswith(_WANTED_METRICS):
            if (parsed := parsed + len(line)) > _MAX_PARSED_CHARS:
                return
            with contextlib.suppress(ValueError, IndexError):  # One bad line spoils no other.
                for family in text_string_to_metric_families(line):
                    yield from family.samples


def _cache_config(samples: Iterable[Sample]) -> dict[str, str]:
    return next((each.labels for each in samples if each.name == "vllm:cache_config_info"), {})


def _boot_id(started: object) -> str:
    return f"{seconds:.2f}" if 0 < (seconds := _number(started)) < 1e15 else ""


def _objects(value: object) -> list[Json]:
    items = value[:MAX_SERVED_NAMES] if isinstance(value, list) else []
    return [item for item in items if isinstance(item, dict)]


def _text(value: object) -> str:
    return value[:500] if isinstance(value, str) else ""


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return number if math.isfinite(number) else 0.0


def _count(value: object, least: int = 0, most: int = 2**40) -> int:
    return max(least, min(most, int(_number(value))))
