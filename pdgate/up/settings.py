"""The flags of `pdgate up`: its own, and those that it passes on to every worker."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pdcore.addresses import is_loopback, is_wildcard, join_host_port
from pdcore.settings import AnyCase, Flag, Host, Port, Seconds, Secret, ServiceSettings
from workers.settings import EngineSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_WORKERS = 64


class UpSettings(EngineSettings, ServiceSettings):
    """Start a router, prefill workers and decode workers on this machine, and keep them running."""

    model_path: Annotated[str, Flag(aliases=("--model",))] = Field(
        default=DEFAULT_MODEL,
        min_length=1,
        max_length=500,
        description="A model's folder, or its name on the hub.",
    )
    prefills: Annotated[int, Flag(metavar="N")] = Field(
        default=1,
        ge=0,
        le=_MAX_WORKERS,
        description="Prefill workers. With 0, the other workers do both roles.",
    )
    decodes: Annotated[int, Flag(metavar="N")] = Field(
        default=1, ge=0, le=_MAX_WORKERS, description="Decode workers."
    )
    auto_workers: Annotated[int, Flag(metavar="N", aliases=("--auto",))] = Field(
        default=0,
        ge=0,
        le=_MAX_WORKERS,
        description="Workers whose roles follow the load. The two counts above then default to 0.",
    )
    balance_window_secs: Seconds = Field(
        default=10, description="Seconds of load that a change of role is judged on."
    )
    host: Host = Field(
        default="127.0.0.1", description="The router's address. Workers stay on loopback."
    )
    port: Port = Field(default=30000, description="The router's port.")
    check: bool = Field(
        default=False, description="Exit after the sample answer: 0 if it came, else 1."
    )
    api_key: Secret | None = Field(default=None, description="Bearer key that clients must send.")
    api_key_file: Path | None = Field(default=None, description="A file with --api-key.")
    log_level: Annotated[Literal["debug", "info", "warn", "warning", "error"], AnyCase] = Field(
        default="warning", description="Least severe level that the services log."
    )
    shutdown_grace_period_secs: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="How long open requests may run after Ctrl-C. Default: --drain-timeout.",
    )
    enable_trace: bool = Field(
        default=False, description="Export OpenTelemetry spans; needs pdgate[otel]."
    )
    otlp_traces_endpoint: str | None = Field(
        default=None,
        description="The collector; implies --enable-trace. Default: OTEL_EXPORTER_OTLP_ENDPOINT.",
    )

    @model_validator(mode="after")
    def _something_decodes(self) -> Self:
        if not (self.counts["decode"] or self.auto_workers):
            raise ValueError("--decodes must be at least 1, unless there are --auto-workers")
        return self

    @model_validator(mode="after")
    def _workers_can_register(self) -> Self:
        if not (self.cluster_token or is_loopback(self.host) or is_wildcard(self.host)):
            raise ValueError(
                f"--host {self.host} needs --cluster-token, since workers cannot register "
                "over loopback then; --host 0.0.0.0 needs none"
            )
        return self

    @property
    def counts(self) -> dict[str, int]:
        """How many workers to start in each mode. Workers that do both roles count as decodes."""
        given = self.model_fields_set
        return {
            "prefill": self.prefills if "prefills" in given or not self.auto_workers else 0,
            "decode": self.decodes if "decodes" in given or not self.auto_workers else 0,
            "auto": self.auto_workers,
        }

    @property
    def hands_off(self) -> bool:
        """Whether the cluster has a prefill, or will make one."""
        counts = self.counts
        return bool(counts["prefill"] or (counts["auto"] and sum(counts.values()) > 1))

    @property
    def follows_load(self) -> bool:
        """Whether load can change a role. That takes a third worker, as each role keeps one."""
        return bool(self.auto_workers) and sum(self.counts.values()) > 2

    @property
    def url(self) -> str:
        """Where this machine reaches the router."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{join_host_port(host, self.port)}"

    @property
    def grace_period(self) -> float:
        given = self.shutdown_grace_period_secs
        return self.drain_timeout if given is None else given

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    @property
    def ranks_per_worker(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def ranks(self) -> int:
        return sum(self.counts.values()) * self.ranks_per_worker
