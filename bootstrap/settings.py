"""The flags of a registry, standalone or inside a router, under sglang-router's names."""

import math
import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationError, model_validator

from bootstrap.records import Dialect
from bootstrap.roles.balancer import BalanceRules, Mode
from bootstrap.specs import Word, WorkerSpec
from bootstrap.state.rules import ProbeRules
from pdcore.errors import first_problem
from pdcore.settings import Flag, Port, Seconds, Secret, ServiceSettings, Url
from pdcore.tls import client_tls


def _check_prefill(words: list[str]) -> list[str]:
    try:
        WorkerSpec.from_words("prefill", words)
    except ValidationError as error:
        raise ValueError(": ".join(first_problem(error)).removeprefix("url: ")) from None
    return words


def _check_label(text: str) -> str:
    if not (text.partition("=")[0] and "=" in text):
        raise ValueError(f"{text[:80]!r} is not KEY=VALUE")
    return text


def _as_path(text: str) -> str:
    return "/" + text.strip().lstrip("/")


def _split_labels(labels: list[str]) -> list[str]:
    return [_check_label(word) for text in labels for word in text.replace(",", " ").split()]


Selector = Annotated[
    list[str], AfterValidator(_split_labels), Flag(metavar="KEY=VALUE", words=True)
]


class TableSettings(ServiceSettings):
    """Where workers come from, and how they are probed."""

    prefill: Annotated[
        list[Annotated[list[str], AfterValidator(_check_prefill)]],
        Flag(metavar="URL [PORT]", words=True, grouped=True),
    ] = Field(
        default=[],
        description="A prefill worker, and its bootstrap port if not the one that it reports.",
    )
    decode: Annotated[list[Url], Flag(metavar="URL", words=True)] = Field(
        default=[], description="A decode worker."
    )
    worker_urls: Annotated[list[Url], Flag(metavar="URL", words=True)] = Field(
        default=[], description="Workers that do both prefill and decode."
    )
    dialect: Annotated[Dialect | None, Word] = Field(
        default=None, description="The dialect of third-party workers, instead of detecting it."
    )
    worker_api_key: Secret | None = Field(
        default=None, description="Bearer key for third-party workers that were given none."
    )
    worker_ca_file: Path | None = Field(
        default=None, description="Certificates to trust for https workers and registries."
    )
    state_file: Path | None = Field(
        default=None, description="Keeps workers that were posted by hand across restarts."
    )
    health_check_endpoint: Annotated[
        Annotated[str, AfterValidator(_as_path)] | None, Flag(metavar="PATH")
    ] = Field(
        default=None,
        description="What to probe on third-party workers. "
        "Default: /health_generate, or /health where that is missing.",
    )
    health_check_interval_secs: Seconds = Field(
        default=5, description="Time between probes of a third-party worker."
    )
    health_check_timeout_secs: Seconds = Field(default=5, description="Time for one probe.")
    health_failure_threshold: int = Field(
        default=3,
        ge=1,
        description="Failed probes in a row that take a worker out. A refusal needs only one.",
    )
    health_success_threshold: int = Field(
        default=2, ge=1, description="Good probes in a row that bring a dead worker back."
    )
    health_busy_timeout_secs: Seconds = Field(
        default=120, description="How long a worker that is alive but finishes nothing is busy."
    )
    disable_health_check: bool = Field(
        default=False, description="Probe a ready third-party worker only when a request fails."
    )
    worker_startup_timeout_secs: Seconds = Field(
        default=1800, description="When a listed worker that never came up is shown as dead."
    )
    worker_startup_check_interval: Seconds = Field(
        default=1, description="Time between probes of a worker that is not ready."
    )
    forget_dead_secs: Seconds = Field(
        default=300, description="How long a dead worker that had registered itself stays listed."
    )
    service_discovery: bool = Field(default=False, description="Find workers in Kubernetes.")
    service_discovery_namespace: str | None = Field(
        default=None, description="The namespace to look in. Default: all."
    )
    service_discovery_port: Port = Field(default=80, description="The port of discovered pods.")
    selector: Selector = Field(default=[], description="Labels of pods that do both roles.")
    prefill_selector: Selector = Field(default=[], description="Labels of prefill pods.")
    decode_selector: Selector = Field(default=[], description="Labels of decode pods.")
    service_discovery_resync_secs: Seconds = Field(
        default=30, description="Time between full listings, which heal a missed event."
    )
    kubeconfig: Path | None = Field(
        default=None, description="Default: the pod's service account, else the usual kubeconfig."
    )
    worker_api_key_file: Path | None = Field(
        default=None, description="A file with --worker-api-key."
    )
    read_only_token: Secret | None = Field(
        default=None,
        description="A token that can only read, for Prometheus, `pdgate status` and dashboards.",
    )
    read_only_token_file: Path | None = Field(
        default=None, description="A file with --read-only-token."
    )
    balance_roles: Mode | None = Field(
        default=None,
        description="Who chooses roles. By default `auto` workers are moved, and the rest only get "
        "advice. `on` also moves SGLang workers that allow it, and `advise` moves none.",
    )
    balance_window_secs: Seconds = Field(
        default=30, ge=0.3, description="The balancer's pace: its times are multiples of this."
    )

    @model_validator(mode="after")
    def _check_read_only_token(self) -> Self:
        if self.read_only_token and not self.cluster_token:
            raise ValueError("--read-only-token needs --cluster-token")
        return self

    @model_validator(mode="after")
    def _check_topology(self) -> Self:
        roles: dict[str, object] = {}
        for spec in self.listed_workers():
            if (role := roles.setdefault(spec.url, spec.worker_type)) != spec.worker_type:
                raise ValueError(f"{spec.url} is listed as {role} and as {spec.worker_type}")
        if self.service_discovery and not (
            self.selector or self.prefill_selector or self.decode_selector
        ):
            raise ValueError(
                "--service-discovery needs --prefill-selector and --decode-selector, or --selector"
            )
        return self

    def listed_workers(self) -> list[WorkerSpec]:
        return [
            *(WorkerSpec.from_words("prefill", words) for words in self.prefill),
            *(WorkerSpec.from_words("decode", [url]) for url in self.decode),
            *(WorkerSpec.from_words("both", [url]) for url in self.worker_urls),
        ]

    def probe_rules(self) -> ProbeRules:
        return ProbeRules(
            check_interval=math.inf
            if self.disable_health_check
            else self.health_check_interval_secs,
            check_timeout=self.health_check_timeout_secs,
            failure_threshold=self.health_failure_threshold,
            success_threshold=self.health_success_threshold,
            busy_timeout=self.health_busy_timeout_secs,
            startup_timeout=self.worker_startup_timeout_secs,
            retry_interval=self.worker_startup_check_interval,
            forget_dead=self.forget_dead_secs,
        )

    def balance_rules(self) -> BalanceRules:
        return BalanceRules(self.balance_roles, self.balance_window_secs)

    def engine_key(self) -> SecretStr | None:
        """The key of third-party workers that have none of their own."""
        return self.worker_api_key

    def worker_tls(self) -> ssl.SSLContext:
        """Built on first use, since loading certificates costs time and memory."""
        return client_tls(self.worker_ca_file, "--worker-ca-file")


class DirectorySettings(TableSettings):
    """What a router needs to find its workers."""

    registry: Annotated[list[Url], Flag(metavar="URL", words=True)] = Field(
        default=[], description="A registry to follow, instead of the router's own."
    )

    @model_validator(mode="after")
    def _check_state_file(self) -> Self:
        if self.registry and self.state_file:
            raise ValueError("with --registry, --state-file belongs on `pdgate bootstrap`")
        return self


class RegistrySettings(TableSettings):
    """Run a standalone registry: the list of workers, and which of them may get traffic."""

    port: Port = Field(default=8990, description="Port to listen on.")
    tls_cert_path: Path | None = Field(default=None, description="Serve https with this chain.")
    tls_key_path: Path | None = Field(default=None, description="Its private key.")
