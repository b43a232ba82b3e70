"""The flags of `pdgate up`: its own, and those that it passes on to every worker."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pdcore.addresses import is_loopback, is_wildcard, join_host_port
from pdcore.settings import AnyCase, Flag, Host, Port, Secret, ServiceSettings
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
        default=1, ge=1, le=_MAX_WORKERS, description="Decode workers."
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

    @model_validator(mode="after")
    def _workers_can_register(self) -> Self:
        if not (self.cluster_token or is_loopback(self.host) or is_wildcard(self.host)):
            raise ValueError(
                f"--host {self.host} needs --cluster-token, since workers cannot register "
                "over loopback then; --host 0.0.0.0 needs none"
            )
        return self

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
        return (self.prefills + self.decodes) * self.ranks_per_worker
