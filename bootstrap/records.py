"""What workers tell the registry, and what the registry tells routers."""

import os
import re
import time
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from bootstrap.capabilities import Capabilities, capabilities_of
from bootstrap.capabilities import Dialect as Dialect
from pdcore.addresses import Endpoint
from pdcore.errors import Incident
from pdcore.settings import Port, Url

HEARTBEAT_INTERVAL_S = 0.5
MAX_RANKS = 256
MAX_SERVED_NAMES = 1024
STOPPED = "stopped"
"""The reason of a dead worker that left as planned."""
CHANGING = "changing"
"""How a worker is shown while it takes no traffic because it is changing its role."""

Role = Literal["prefill", "decode", "both"]
RankState = Literal["missing", "starting", "ready", "failed", "stopped"]
"""In a dead worker, only the ranks of the first cause are `failed`. The rest are `stopped`."""
LinkState = Literal["connecting", "up", "broken"]
NodeState = Literal["starting", "ready", "draining", "stopped", "failed"]
WorkerState = Literal[
    "starting", "ready", "suspect", "draining", "dead", "follower", "misconfigured"
]
Name = Annotated[str, Field(max_length=500)]
Reason = Annotated[str, Field(max_length=4000)]
Integer = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
"""JSON allows integers of any length, which would overflow where they are divided."""
Count = Annotated[int, Field(ge=0, le=2**53)]
Measure = Annotated[float, Field(ge=0, le=1e12)]
_RELEASE = re.compile(r"v?([0-9]+)\.([0-9]+)\.([0-9]+)")
"""Builds with no tag report "0.1.dev5" or "0.0.0", neither of which counts as a release."""


def wall_time() -> float:
    """The clock that dates incidents. Tests and the simulation give the table their own."""
    return time.time()


def new_boot_id() -> str:
    """Boot ids sort by the time of the start."""
    return f"{time.time_ns() // 1000:014x}-{os.urandom(3).hex()}"


class Record(BaseModel):
    """Unknown fields are ignored, so that releases can be mixed during an upgrade."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class RankStatus(Record):
    """Where one rank runs, and its state."""

    rank: Integer
    node_rank: Integer
    tp_rank: Integer
    pp_rank: Integer
    pid: Integer | None = None
    state: RankState
    plan: Integer = 0
    """The number of the last plan that the rank finished."""


class LinkStatus(Record):
    """A decode's report on its link to one prefill. A link that is not listed is routable."""

    peer: Name
    """The prefill's bootstrap address, as `host:port`."""
    peer_id: Name = ""
    """The prefill's worker id, once it has answered."""
    state: LinkState
    epoch: Integer = 0
    reason: Reason = ""
    transport: Name = ""
    """What carries the KV: `tcp`, `rdma`, `p2p` (NVLink or PCIe) or `shm`. Empty if unknown."""
    bytes_per_second: Integer = 0
    """The rate of recent transfers while they ran, or 0 before the first."""
    warning: Reason = ""
    """Set for a link that works but is needlessly slow, as one between GPUs over plain TCP is."""

    @property
    def standing(self) -> tuple[str, str, LinkState, int, str]:
        """What decides whether the link is used. The other fields change with its traffic."""
        return self.peer, self.peer_id, self.state, self.epoch, self.reason


class Load(Record):
    """The requests and the KV that a worker holds."""

    running: Integer = 0
    waiting: Integer = 0
    waiting_tokens: Integer = 0
    """Prompt tokens still to be computed."""
    used_tokens: Integer = 0
    """KV held by requests. Tokens that only the prefix cache holds count as free."""
    total_tokens: Integer = 0
    max_running: Integer = 0


class Identity(Record):
    """What a native worker is. All its nodes send the same, and only a restart or a new role
    changes it."""

    url: Url
    boot_id: Annotated[str, Field(min_length=1, max_length=64)]
    version: Name
    role: Role
    model: Name
    model_path: Name
    bootstrap_port: Port | None = None
    tp_size: int = Field(default=1, ge=1, le=MAX_RANKS)
    pp_size: int = Field(default=1, ge=1, le=MAX_RANKS)
    nnodes: int = Field(default=1, ge=1, le=MAX_RANKS)
    page_size: Integer = 16
    max_model_len: Integer = 0
    fingerprint: Name = ""
    kv_format: Name = ""
    """Link protocol, backend, dtype and model fingerprint. A pair needs equal formats."""
    template_fingerprint: Name = ""
    """Identifies the chat template. The two legs of a pair must render the same prompt."""
    auto_role: bool = False
    """It was started with `--disaggregation-mode auto`, so the cluster may choose its role."""
    can_change_role: bool = False

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.tp_size * self.pp_size > MAX_RANKS:
            raise ValueError(f"tp_size times pp_size may be at most {MAX_RANKS}")
        return self

    @property
    def id(self) -> str:
        return Endpoint.parse(self.url).worker_id


class Heartbeat(Record):
    """`PUT /ranks`: one node's report on itself. Its `/server_info` has the same under `pdgate`.

    A leader lists every rank of the worker and a follower its own. Only a leader's `links`,
    `load` and `cache_epoch` mean anything.
    """

    worker: Identity
    node_rank: int = Field(ge=0, lt=MAX_RANKS)
    node_url: Url
    sequence: Integer
    """Rises with each heartbeat of this node, so that a late one cannot undo a newer."""
    state: NodeState
    reason: Reason = ""
    ranks: tuple[RankStatus, ...] = Field(max_length=MAX_RANKS, fail_fast=True)
    links: tuple[LinkStatus, ...] = Field(default=(), max_length=4096, fail_fast=True)
    load: Load = Load()
    cache_epoch: Integer = 0
    """Rises when the prefix cache is flushed."""
    incident: Incident | None = None
    next_role: Role | None = None
    """The role that it is changing to. Until it is done, `worker.role` is the old one."""
    role_changes: Integer = 0
    """The changes of role that it has begun since it started."""
    role_reason: Reason = ""
    """The reason that was given for its latest change of role."""
    balancer: Name = ""
    """The one registry that may choose this worker's role. `Heartbeats` fills this in."""


class RoleRequest(Record):
    """The body of `POST /role` at a native leader, and of a registry's `/workers/{id}/role`."""

    role: Literal["prefill", "decode"]
    if_changes: Integer | None = None
    """If this is given, the worker refuses unless it equals its `role_changes`."""
    reason: Reason = ""


class HeartbeatReply(Record):
    """What a registry asks of the node whose heartbeat it has accepted."""

    drain: bool = False
    interval: float = HEARTBEAT_INTERVAL_S
    """Seconds until the next routine heartbeat. A registry of many nodes asks for a longer time."""
    balancer: Name = ""
    """The registry's id, if it offers to choose roles. A node follows the lowest on offer."""


class Suspicion(Record):
    """`POST /workers/{id}/check`: a request failed there, perhaps with the worker's own cause."""

    incident: Incident | None = None


class ModelDemand(Record):
    """What one router knows of a model's load, and its workers do not."""

    held_requests: Count = 0
    held_tokens: Count = 0
    """The requests that wait in the router, and their uncached prompt tokens."""
    computing: dict[Name, Count] = {}
    """By a prefill's id, the uncached tokens that keep it busy. A prompt that waited for a full
    decode is counted late, once it has been computed."""
    prefill_rate: Measure = 0.0
    """The tokens that a busy prefill computes in a second. 0 until that is known."""
    token_gaps: dict[Name, Measure] = {}
    """By a decode's id, the seconds between tokens of the streams that it has now."""


Demand = dict[str, ModelDemand]
"""By model."""


class Node(Record):
    """The address of one of a worker's nodes."""

    node_rank: int
    url: str


class Worker(Record):
    """A worker as the registry sees it, and all that a router needs to use it."""

    id: str
    url: str
    role: Role
    state: WorkerState
    reason: str = ""
    model: str = ""
    """Empty until it is known."""
    dialect: Dialect | None = None
    """None until it is detected; a ready worker has one."""
    boot_id: str = ""
    """Changes when the worker restarts. Empty if its engine does not let us tell."""
    bootstrap_port: int | None = None
    listed_bootstrap_port: int | None = None
    """The port given in its listing. Unlike the port that it reports, this survives a restart."""
    fingerprint: str = ""
    """Identifies a native worker's model. A stream resumes only on an equal fingerprint."""
    kv_format: str = ""
    """A prefill and a decode of one model and dialect pair unless both have one and they differ."""
    dp_size: int = 1
    tp_size: int = 1
    pp_size: int = 1
    nnodes: int = 1
    page_size: int = 0
    max_model_len: int = 0
    nodes: tuple[Node, ...] = ()
    """The nodes whose address is known."""
    node_rank: int | None = 0
    """Not 0 for a follower that was listed as if it were a worker; None if its rank is unknown."""
    leader: str = ""
    """A follower's leader, by id, where that is known."""
    ranks: tuple[RankStatus, ...] = ()
    links: tuple[LinkStatus, ...] = ()
    load: Load = Load()
    cache_epoch: int = 0
    incident: Incident | None = None
    """Why it is dead, where that is known."""
    unheard: bool = False
    """The registry could not reach it, which may be the network's fault, so a router probes it."""
    held: bool = False
    """Kubernetes keeps it `starting`, and a router's own probe must not make it ready."""
    metadata: dict[str, str] = {}
    api_key: SecretStr | None = Field(default=None, exclude=True)
    """What a third-party engine wants as a bearer token. Native workers get the cluster token."""
    engine_version: str = ""
    """The engine's release as it reports it, such as "0.4.9.post2". Empty if it reports none."""
    served_names: tuple[str, ...] = ()
    """Every name in the engine's `/v1/models`, adapters included, up to MAX_SERVED_NAMES."""
    generates: bool = True
    """False for a worker that only embeds or reranks."""
    template_fingerprint: str = ""
    """Identifies a native worker's chat template. Like `kv_format`, it must match in a pair."""
    auto_role: bool = False
    """A native worker whose role the cluster may choose."""
    can_change_role: bool = False
    next_role: Role | None = None
    role_changes: int = 0
    role_reason: str = ""
    balancer: str = ""
    """The last four fields are as in `Heartbeat`. Only a native worker counts its changes."""

    @property
    def pairing_key(self) -> tuple[str | None, str, str]:
        """Everything that `pairs_with` looks at. Workers with equal keys have the same partners."""
        return self.dialect, self.kv_format, self.template_fingerprint

    @property
    def names(self) -> tuple[str, ...]:
        """The names that requests may use for this worker, with `model` first."""
        names = (self.model, *(name for name in self.served_names if name != self.model))
        return names if self.model else ()

    @property
    def release(self) -> tuple[int, ...] | None:
        """The engine's release, such as (0, 4, 9). None if it is unknown or an untagged build."""
        found = _RELEASE.match(self.engine_version or self.metadata.get("version", ""))
        numbers = tuple(map(int, found.groups())) if found else ()
        return numbers if any(numbers) else None

    @property
    def shown_state(self) -> str:
        """The state for people. On the wire a planned stop is `dead` and a change of role is
        `starting`, which every release reads."""
        if self.next_role and self.state == "starting":
            return CHANGING
        planned = self.state == "dead" and self.incident is None and self.reason == STOPPED
        return STOPPED if planned else self.state

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.dialect)

    @property
    def routable(self) -> bool:
        """A suspect worker has only missed heartbeats, which may be the registry's own fault."""
        return self.state in ("ready", "suspect")

    def pairs_with(self, other: "Worker") -> bool:
        """Whether they can exchange KV. An engine that reports no format is assumed to fit."""
        formats = {self.kv_format, other.kv_format} - {""}
        templates = {self.template_fingerprint, other.template_fingerprint} - {""}
        return self.dialect == other.dialect and len(formats) <= 1 and len(templates) <= 1


class Changes(Record):
    """`GET /watch`: what has changed since a cursor."""

    cursor: str
    settled: bool
    """False while a registry that has just started may not know every worker yet."""
    whole: bool
    """`workers` is the whole table, so any worker that it leaves out is gone."""
    workers: tuple[Worker, ...]
    removed: tuple[str, ...] = ()
    incidents: tuple[Incident, ...] | None = None
    """Every incident that the registry remembers, or None if they have not changed."""
    keys: dict[str, str] = Field(default={}, repr=False)
    """Engines' keys by worker id, for a router that may have them."""
    lost: tuple[Worker, ...] = ()
    """For each model that has no worker listed, its last worker, if that one crashed."""
    started: float = 0.0
    """When the registry started, and so began to record incidents. 0 if it does not say."""
