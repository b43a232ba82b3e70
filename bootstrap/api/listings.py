"""The table in the shapes that others read: sglang-router's, and Prometheus's discovery."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from bootstrap.records import Node, Worker
from pdcore.addresses import Endpoint
from pdcore.errors import Incident

Json = dict[str, Any]


def worker(record: Worker) -> Json:
    theirs = {
        "model_id": record.model or "unknown",
        "worker_type": "regular" if record.role == "both" else record.role,
        "is_healthy": record.routable,
        "load": record.load.running + record.load.waiting,
        "priority": 50,
        "cost": 1.0,
        "connection_mode": "HTTP",
        "disable_health_check": False,
    }
    ours = record.model_dump(mode="json", exclude={"unheard", "held", "listed_bootstrap_port"})
    if record.bootstrap_port is None:
        del ours["bootstrap_port"]
    return ours | {"load_detail": ours["load"], "shown_state": record.shown_state} | theirs


def workers(records: Mapping[str, Worker], settled: bool) -> Json:
    roles = Counter(record.role for record in records.values() if record.node_rank == 0)
    return {
        "workers": [worker(record) for record in records.values()],
        "total": len(records),
        "stats": {
            "prefill_count": roles["prefill"],
            "decode_count": roles["decode"],
            "regular_count": roles["both"],
        },
        "settled": settled,
    }


def incidents(records: Iterable[Incident]) -> list[Json]:
    return [record.model_dump(mode="json") | {"summary": str(record)} for record in records]


def targets(records: Mapping[str, Worker]) -> list[Json]:
    """Every node that serves Prometheus metrics. TensorRT-LLM's `/metrics` is something else."""
    return [
        _target(record, node)
        for record in records.values()
        if record.node_rank == 0 and record.dialect != "trtllm"
        for node in record.nodes
    ]


def _target(record: Worker, node: Node) -> Json:
    endpoint = Endpoint.parse(node.url)
    labels = {
        "__scheme__": endpoint.scheme,
        "__metrics_path__": f"{endpoint.prefix}/metrics",
        "worker": record.url,
        "role": record.role,
        "node_rank": str(node.node_rank),
    }
    return {"targets": [endpoint.authority], "labels": labels}
