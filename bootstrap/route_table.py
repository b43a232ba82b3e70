"""`GET /route`: a worker's layout and rank table, in both of SGLang's query forms."""

from collections.abc import Mapping
from typing import Any

from bootstrap.records import Heartbeat, RankStatus, Worker
from bootstrap.state.leases import waiting_for, worker_of
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError, bad_request

CURRENT_FORM = ("prefill_dp_rank", "prefill_cp_rank", "target_tp_rank", "target_pp_rank")
OLDER_FORM = ("target_dp_group", "engine_rank", "target_pp_rank")


def route_table(beat: Heartbeat, query: Mapping[str, str]) -> dict[str, Any]:
    """The reply of a leader's bootstrap port. Raises ApiError: 503 names the missing ranks."""
    table = route_of(worker_of(beat, beat.worker.id), query)
    return table | {"worker": beat.worker.model_dump(mode="json")}


def route_of(worker: Worker, query: Mapping[str, str]) -> dict[str, Any]:
    """The address of the rank in the query; or the whole layout, if it names none or only -1."""
    wanted = _wanted(query)
    if worker.state not in ("ready", "suspect", "draining") or waiting_for(worker.ranks):
        waiting = "" if worker.state == "dead" else waiting_for(worker.ranks)
        details = "; ".join(dict.fromkeys(filter(None, (waiting, worker.reason))))
        message = f"worker {worker.url} is not ready: {details or worker.state}"
        raise ApiError(503, "not_ready", message, incident=worker.incident)
    if all(number == -1 for number in wanted):
        return _layout(worker)
    *groups, tp_rank, pp_rank = wanted
    for rank in worker.ranks:
        if (rank.tp_rank, rank.pp_rank) == (tp_rank, pp_rank) and not any(groups):
            return _address(worker, rank)
    shape = f"{worker.tp_size} tensor ranks in each of {worker.pp_size} stages"
    raise ApiError(404, "rank_not_found", f"no such rank: the worker has {shape}")


def _wanted(query: Mapping[str, str]) -> list[int]:
    form = OLDER_FORM if any(name in query for name in OLDER_FORM[:2]) else CURRENT_FORM
    if not any(name in query for name in form):
        return []
    numbers = []
    for name in form:
        try:
            numbers.append(int(query[name]))
        except (KeyError, ValueError):
            raise bad_request(f"{name} must be given, as a rank or -1", name) from None
    return numbers


def _address(worker: Worker, rank: RankStatus) -> dict[str, Any]:
    """Ranks listen on no port of their own: every link starts at the leader."""
    leader = Endpoint.parse(worker.url)
    where = {"rank_ip": leader.host, "rank_port": worker.bootstrap_port or leader.port}
    return where | rank.model_dump(mode="json")


def _layout(worker: Worker) -> dict[str, Any]:
    return {
        "worker_id": worker.id,
        "boot_id": worker.boot_id,
        "kv_format": worker.kv_format,
        "tp_size": worker.tp_size,
        "nnodes": worker.nnodes,
        "ranks": [rank.model_dump(mode="json") for rank in worker.ranks],
        # These are SGLang's current names.
        "attn_tp_size": worker.tp_size,
        "attn_cp_size": 1,
        "dp_size": worker.dp_size,
        "pp_size": worker.pp_size,
        "page_size": worker.page_size,
        "kv_cache_dtype": "auto",
        "follow_bootstrap_room": True,
        # These are its older names.
        "prefill_attn_tp_size": worker.tp_size,
        "prefill_dp_size": worker.dp_size,
        "prefill_pp_size": worker.pp_size,
    }
