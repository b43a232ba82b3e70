"""Reading what third-party engines say of themselves. Any field may be absent or of any type."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from bootstrap.records import MAX_RANKS, Dialect, Load, Role, Worker
from bootstrap.specs import WorkerSpec
from bootstrap.state.groups import ASSUMED

Json = dict[str, Any]
Engine = Literal["sglang", "vllm", "trtllm", "unknown"]

_OWNERS: dict[str, Engine] = {"sglang": "sglang", "vllm": "vllm", "tensorrt_llm": "trtllm"}
_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "null": "both"}
_SAMPLE = re.compile(
    r"^(process_start_time_seconds|vllm:(?:num_requests_running|num_requests_waiting"
    r"|kv_cache_usage_perc|gpu_cache_usage_perc|prompt_tokens_total|generation_tokens_total))"
    r"(?:\{.*\})? (\S+)",
    re.MULTILINE,
)
_CACHE_CONFIG = re.compile(r"^vllm:cache_config_info\{(.*)\}", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(frozen=True, slots=True)
class Vitals:
    load: Load | None = None
    work_done: float | None = None
    boot_id: str = ""


def engine_of(info: Json, card: Json) -> Engine:
    """From `/server_info` or `/model_info`, and the first entry of `/v1/models`."""
    if engine := _OWNERS.get(_text(card.get("owned_by")).lower()):
        return engine
    return "sglang" if {"disaggregation_mode", "model_path"} & info.keys() else "unknown"


def first_card(models: Json) -> Json:
    return next(iter(_objects(models.get("data"))), {})


def describe(
    spec: WorkerSpec, engine: Engine, info: Json, card: Json, metrics: str, forced: Dialect | None
) -> Worker:
    """The worker that these answers describe. Its dialect is None if nothing tells it."""
    role = _ROLES.get(_text(info.get("disaggregation_mode"))) or spec.worker_type or "both"
    names = (info.get("served_model_name"), card.get("id"), spec.model_id, info.get("model_path"))
    told = {
        "engine": engine,
        "version": _text(info.get("version")),
        "model_path": _text(info.get("model_path")) or _text(card.get("root")),
    }
    dialect = spec.dialect or forced or _dialect(engine, role, metrics)
    if dialect is None and engine == "vllm":
        dialect, told[ASSUMED] = "vllm-nixl", "true"
    port = _count(info.get("disaggregation_bootstrap_port"), 0, 65535) or None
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
        page_size=_count(info.get("page_size")) or _count(_cache_config(metrics).get("block_size")),
        max_model_len=_count(card.get("max_model_len")) or _count(info.get("context_length")),
        metadata={name: value for name, value in told.items() if value},
    )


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
    return Vitals(load, work_done, _boot_id(loads.get("process_start_time")))


def vllm_vitals(metrics: str) -> Vitals:
    """From `/metrics`. A long prompt moves no token counter for a while, but it fills the cache."""
    sums: dict[str, float] = {}
    for name, value in _SAMPLE.findall(metrics):
        name = name.removeprefix("vllm:").replace("gpu_cache", "kv_cache")
        sums[name] = sums.get(name, 0.0) + _number(value)
    boot_id = _boot_id(sums.get("process_start_time_seconds"))
    if "num_requests_running" not in sums:
        return Vitals(boot_id=boot_id)
    config, usage = _cache_config(metrics), sums.get("kv_cache_usage_perc", 0.0)
    size = _count(config.get("block_size")) * _count(config.get("num_gpu_blocks"))
    load = Load(
        running=_count(sums["num_requests_running"]),
        waiting=_count(sums.get("num_requests_waiting")),
        used_tokens=_count(usage * size),
        total_tokens=size,
    )
    tokens = sums.get("prompt_tokens_total", 0.0) + sums.get("generation_tokens_total", 0.0)
    return Vitals(load, tokens + usage, boot_id)


def _cache_config(metrics: str) -> dict[str, str]:
    found = _CACHE_CONFIG.search(metrics)
    return dict(_LABEL.findall(found[1])) if found else {}


def _boot_id(started: object) -> str:
    return f"{seconds:.2f}" if 0 < (seconds := _number(started)) < 1e15 else ""


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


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
