"""A worker's flags. Where SGLang has the same flag, ours has the same name."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from bootstrap.records import MAX_RANKS, Role
from pdcore.addresses import Endpoint, is_wildcard
from pdcore.settings import (
    AnyCase,
    Flag,
    Host,
    Port,
    Seconds,
    ServiceSettings,
    Settings,
    Url,
)

Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1, le=MAX_RANKS)]


def _host_and_port(text: str) -> str:
    endpoint = Endpoint.parse(text.lower().removeprefix("tcp://"))
    if not text.rstrip("/").endswith(f":{endpoint.port}"):
        raise ValueError("must be HOST:PORT")
    return endpoint.authority


class EngineSettings(Settings):
    """The flags that `pdgate up` passes on to every worker."""

    model_path: Annotated[str, Flag(aliases=("--model",))] = Field(
        min_length=1, max_length=500, description="A model's folder, or its name on the hub."
    )
    served_model_name: str | None = Field(
        default=None,
        min_length=1,
        max_length=500,
        description="The name that clients ask for, if not --model-path.",
    )
    tp_size: Annotated[Size, Flag(aliases=("--tp", "--tensor-parallel-size"))] = Field(
        default=1, description="Ranks that share each layer."
    )
    pp_size: Annotated[Size, Flag(aliases=("--pipeline-parallel-size",))] = Field(
        default=1, description="Pipeline stages."
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = Field(
        default="auto", description="Type of the weights and the KV."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = Field(
        default="auto", description="Where ranks compute."
    )
    page_size: Count = Field(default=16, le=1024, description="Tokens in a page of KV.")
    context_length: Annotated[int, Field(ge=2)] | None = Field(
        default=None, description="Longest prompt plus answer, if less than the model's own."
    )
    max_total_tokens: Annotated[int, Field(ge=2)] | None = Field(
        default=None,
        description="KV pool, in tokens. Unset: what fits a GPU; on a CPU 16,384 or a context.",
    )
    mem_fraction_static: float = Field(
        default=0.85, gt=0, le=1, description="Share of a device's memory for weights and KV."
    )
    max_running_requests: Count = Field(
        default=256, description="Sequences that hold pages at once."
    )
    max_queued_requests: int = Field(
        default=4096, ge=0, description="Sequences that may wait beyond those; more get a 429."
    )
    threads: Count | None = Field(
        default=None, description="Compute threads for each rank. Unset: the cores, shared out."
    )
    chunked_prefill_size: Count | None = Field(
        default=None, description="Prompt tokens in one step. Unset: 2,048 on a GPU, 512 on a CPU."
    )
    disable_radix_cache: Annotated[bool, Flag(aliases=("--disable-prefix-cache",))] = Field(
        default=False, description="Turn the prefix cache off."
    )
    disable_overlap_schedule: bool = Field(
        default=False, description="Plan each step only after the one before it has ended."
    )
    handoff_piece_tokens: Count = Field(
        default=2048, description="Tokens that a link's staging buffer holds."
    )
    max_links: Count = Field(
        default=16,
        le=1024,
        description="Peers linked at once. An idle link gives way to a new one.",
    )
    rank_timeout: Seconds = Field(
        default=3,
        ge=1,
        description="Seconds of silence or stall after which a rank, node or link is lost.",
    )
    watchdog_timeout: Seconds = Field(
        default=15, description="Seconds that a rank may spend on one layer before it is stuck."
    )
    link_timeout: Seconds = Field(
        default=20,
        description="Seconds for a link's build or transfer. On a CPU, progress extends it.",
    )
    room_timeout: Seconds = Field(
        default=30, description="Seconds that a leg waits for the other leg to arrive."
    )
    request_timeout: Seconds = Field(default=1800, description="Seconds for a request, in all.")
    drain_timeout: Seconds = Field(
        default=120, description="Seconds that requests get to finish after SIGTERM or a drain."
    )
    dist_timeout: Seconds = Field(
        default=1800, description="Seconds for every node to join, and again for ranks to load."
    )
    chat_template: str | None = Field(
        default=None, min_length=1, description="A Jinja file to use as the model's chat template."
    )
    tool_call_parser: str | None = Field(
        default=None,
        min_length=1,
        description="The format of the model's tool calls. Unset: detected from the chat template.",
    )
    reasoning_parser: str | None = Field(
        default=None,
        min_length=1,
        description="The format of the model's reasoning. Unset: detected from the chat template.",
    )


class WorkerSettings(EngineSettings, ServiceSettings):
    """Run one node of a prefill, decode or plain worker."""

    disaggregation_mode: Annotated[Literal["prefill", "decode", "auto", "null"], AnyCase] = Field(
        default="null",
        description="The worker's role; null does both, and auto is the cluster's choice.",
    )
    port: Port = Field(default=30001, description="Port to listen on.")
    advertise_host: Host | None = Field(
        default=None,
        description="The address that others dial. Unset: --host; for 0.0.0.0, this machine's.",
    )
    registry: Annotated[list[Url], Flag(metavar="URL")] = Field(
        default=[], description="A router or registry to send heartbeats to. Repeatable."
    )
    disaggregation_bootstrap_port: Port = Field(
        default=8998, description="Where a prefill takes links; for a decode, the port it assumes."
    )
    nnodes: Size = Field(default=1, description="Nodes in this worker.")
    node_rank: int = Field(default=0, ge=0, description="This node's number; 0 is the leader.")
    dist_init_addr: Annotated[
        Annotated[str, AfterValidator(_host_and_port)] | None, Flag(metavar="HOST:PORT")
    ] = Field(default=None, description="Where followers join the leader.")
    base_gpu_id: int = Field(
        default=0, ge=0, description="The first of the visible GPUs that this node's ranks take."
    )
    max_payload_size: Count = Field(default=64 * 2**20, description="Largest body, in bytes.")
    ssl_certfile: Path | None = Field(default=None, description="Serve --port over TLS with this.")
    ssl_keyfile: Path | None = Field(default=None, description="The certificate's key, if apart.")
    enable_trace: bool = Field(
        default=False, description="Export OpenTelemetry spans; needs pdgate[otel]."
    )
    otlp_traces_endpoint: str | None = Field(
        default=None,
        description="The collector; implies --enable-trace. Default: OTEL_EXPORTER_OTLP_ENDPOINT.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        ranks = self.tp_size * self.pp_size
        if ranks > MAX_RANKS:
            raise ValueError(f"--tp-size times --pp-size is {ranks}; the limit is {MAX_RANKS}")
        if ranks % self.nnodes:
            raise ValueError(
                f"--nnodes {self.nnodes} must divide --tp-size times --pp-size, {ranks}"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise ValueError("several nodes need --dist-init-addr HOST:PORT, on the leader")
        if self.advertise_host and is_wildcard(self.advertise_host):
            raise ValueError("--advertise-host must be an address that others can dial")
        if self.max_total_tokens and self.max_total_tokens < self.page_size:
            raise ValueError(f"--max-total-tokens must hold one page of {self.page_size} tokens")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self

    @property
    def role(self) -> Role:
        """The role at the start. `auto` starts as a decode, which can serve without a partner."""
        mode = self.disaggregation_mode
        return "both" if mode == "null" else "decode" if mode == "auto" else mode

    @property
    def bootstrap_port(self) -> int | None:
        """The port that the leader binds for links alone, if it has one."""
        needs_port = self.ssl_certfile or "disaggregation_bootstrap_port" in self.model_fields_set
        has_port = self.role == "prefill" or (self.disaggregation_mode == "auto" and needs_port)
        return self.disaggregation_bootstrap_port if has_port else None

    @property
    def link_port(self) -> int | None:
        """Where the worker takes links while it is a prefill. None if it can never be one.

        A plain worker has set no memory aside for links, and links cannot use a port with TLS.
        """
        shares_port = self.role == "decode" and not self.ssl_certfile
        return self.bootstrap_port or (self.port if shares_port else None)

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @property
    def ranks_per_node(self) -> int:
        return self.tp_size * self.pp_size // self.nnodes

    def ranks_of(self, node_rank: int) -> range:
        return range(node_rank * self.ranks_per_node, (node_rank + 1) * self.ranks_per_node)
