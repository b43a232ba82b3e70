"""The router's flags, under sglang-router's names where it has them."""

import functools
import math
import re
import ssl
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from bootstrap.settings import DirectorySettings
from pdcore.errors import FatalError
from pdcore.settings import Flag, Host, Port, Seconds, Secret
from router.attempt.recovery import RetryRules
from router.attempt.state import Deadlines
from router.compat import IgnoredFlags, RefusedFlags, Switch
from router.placement.breaker import BreakerRules
from router.placement.policies import PolicyName
from router.tenants.sections import Sections

MOST_RUNNING = 16384


def _check_policy(value: object) -> object:
    if not isinstance(value, str):
        return value
    text, names = value.strip(), get_args(PolicyName)
    if re.fullmatch(r"[\w.]+:[\w.]+", text):
        return text
    if text.lower() not in names:
        raise ValueError(f"must be one of {', '.join(names)}, or package.module:function")
    return text.lower()


Policy = Annotated[PolicyName | str | None, BeforeValidator(_check_policy)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RouterSettings(IgnoredFlags, RefusedFlags, DirectorySettings):
    """Run the router: an OpenAI-compatible front for prefill and decode workers."""

    sections_model = Sections

    port: Port = Field(default=30000, description="Port to listen on.")
    processes: int = Field(
        default=1,
        ge=1,
        le=256,
        description="Processes that relay requests. With 2 or more, a further one schedules them.",
    )
    pd_disaggregation: Switch = False
    """Implied by the workers' roles."""
    backend: Annotated[Literal["sglang"], Flag(hidden=True)] = "sglang"
    any_model_name: bool = Field(
        default=False, description="With one model, send it requests that name any other."
    )

    policy: Annotated[PolicyName | str, BeforeValidator(_check_policy)] = Field(
        default="least_work",
        description="How workers are chosen. package.module:function names a policy of your own.",
    )
    prefill_policy: Policy = Field(default=None, description="Default: --policy.")
    decode_policy: Policy = Field(default=None, description="Default: --policy.")
    min_handoff_tokens: Count = Field(
        default=0,
        description="A prompt with fewer uncached tokens goes straight to a decode that can "
        "prefill. 0 hands off every prompt.",
    )
    disable_late_binding: bool = Field(
        default=False,
        description="Send every request on at once. By default, least_work holds requests while "
        "every prefill is busy, and so decides their order.",
    )
    cache_threshold: Number = Field(
        default=0.3, description="cache_aware: the least share of a prompt that counts as a hit."
    )
    balance_abs_threshold: Number = Field(
        default=64, description="cache_aware: the gap in requests at which load overrides hits."
    )
    balance_rel_threshold: Number = Field(
        default=1.5, description="cache_aware: the ratio that the loads must have as well."
    )

    request_timeout_secs: Seconds = Field(default=1800, description="Time for a whole request.")
    first_token_timeout_secs: Seconds = Field(
        default=300, description="Time for one attempt to reach its first token."
    )
    inter_token_timeout_secs: Seconds = Field(
        default=120, description="Longest silence in a stream, after which it is resumed elsewhere."
    )
    connect_timeout_secs: Seconds = Field(default=5, description="Time to connect to a worker.")
    path_timeout_secs: Seconds = Field(
        default=4,
        description="How long the path to a worker may lose every packet before its requests move.",
    )
    keep_alive_interval_secs: Seconds | None = Field(
        default=None,
        description="Send streams a keep-alive this often, from their arrival on. "
        "Errors after the first one come as events, with status 200.",
    )
    write_timeout_secs: Seconds = Field(
        default=60, description="How long a client may read nothing of a reply that waits for it."
    )
    shutdown_grace_period_secs: Number = Field(
        default=180, description="How long open requests may run after SIGTERM."
    )

    retry_max_retries: Count = Field(
        default=5, description="Attempts in all. Moving off a dead worker does not count."
    )
    retry_initial_backoff_ms: Number = Field(
        default=50, description="Wait before trying the same workers again. Others get no wait."
    )
    retry_max_backoff_ms: Number = Field(default=30000, description="The longest such wait.")
    retry_backoff_multiplier: Number = Field(default=1.5, description="How that wait grows.")
    retry_jitter_factor: Number = Field(default=0.2, le=1, description="Its random share.")
    disable_retries: bool = Field(default=False, description="Neither retry nor resume.")
    disable_text_resume: bool = Field(
        default=False, description="End a third-party engine's broken stream with an error."
    )
    disable_rethink: bool = Field(
        default=False,
        description="End with an error a third-party engine's stream that breaks inside its "
        "reasoning, if the reasoning would have to start again.",
    )
    stream_tool_calls: bool = Field(
        default=False,
        description="Pass on a third-party engine's tool calls as they come. "
        "A stream that breaks inside one then ends with an error.",
    )

    cb_failure_threshold: Positive = Field(
        default=10, description="Failed requests in a row that open a worker's or link's breaker."
    )
    cb_success_threshold: Positive = Field(
        default=3, description="Successes in a row that close it again."
    )
    cb_timeout_duration_secs: Seconds = Field(default=5, description="How long it stays open.")
    cb_window_duration_secs: Seconds = Field(
        default=120, description="How long it remembers a failure."
    )
    disable_circuit_breaker: bool = Field(
        default=False, description="Open no breaker for failed requests."
    )

    max_concurrent_requests: int = Field(
        default=MOST_RUNNING,
        description="Samples served at once; more wait in the queue. 0 or less is the default.",
    )
    queue_size: Count = Field(default=1024, description="Requests that may wait; more get a 429.")
    queue_timeout_secs: Seconds = Field(default=60, description="How long one may wait.")
    rate_limit_tokens_per_second: Number | None = Field(
        default=None, description="Requests admitted each second. Default: no limit."
    )
    max_payload_size: Positive = Field(default=64 * 2**20, description="Largest body, in bytes.")
    max_buffered_bytes: Positive = Field(
        default=4 * 2**30, description="Bytes of request bodies held at once; more get a 429."
    )

    api_key: Secret | None = Field(
        default=None,
        description="Bearer key that clients must send. Also the default of --worker-api-key.",
    )
    api_key_file: Path | None = Field(
        default=None, description="A file with --api-key. Keys on further lines are accepted too."
    )
    cors_allowed_origins: Annotated[list[str], Flag(metavar="ORIGIN", words=True)] = Field(
        default=[], description="Sites whose pages may call it, or *."
    )
    tls_cert_path: Path | None = Field(default=None, description="Serve https with this chain.")
    tls_key_path: Path | None = Field(default=None, description="Its private key.")
    client_cert_path: Path | None = Field(
        default=None, description="Certificate to present to https workers."
    )
    client_key_path: Path | None = Field(default=None, description="Its private key.")
    ca_cert_paths: Annotated[list[Path], Flag(metavar="PATH", words=True)] = Field(
        default=[], description="More certificates to trust for https workers."
    )

    access_log: bool = Field(default=False, description="Log every request, not only failures.")
    slow_request_secs: Seconds = Field(
        default=5, description="A request that waits longer for its first token is listed as slow."
    )
    enable_trace: bool = Field(
        default=False, description="Export OpenTelemetry spans; needs pdgate[otel]."
    )
    otlp_traces_endpoint: str | None = Field(
        default=None,
        description="The collector, which implies --enable-trace. "
        "Default: OTEL_EXPORTER_OTLP_ENDPOINT.",
    )
    request_id_headers: Annotated[list[str], Flag(metavar="NAME", words=True)] = Field(
        default=[], description="Headers to take a request's id from, before x-request-id."
    )
    prometheus_port: Port | None = Field(
        default=None, description="Serve /metrics on this port as well."
    )
    prometheus_host: Host | None = Field(default=None, description="Default: --host.")
    prometheus_duration_buckets: Annotated[list[Seconds], Flag(metavar="SECS", words=True)] = Field(
        default=[], description="Bounds of the request duration histogram."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.tls_key_path and not self.tls_cert_path:
            raise ValueError("--tls-key-path needs --tls-cert-path")
        if self.client_key_path and not self.client_cert_path:
            raise ValueError("--client-key-path needs --client-cert-path")
        return self

    def engine_key(self) -> SecretStr | None:
        return self.worker_api_key or self.api_key

    def worker_tls(self) -> ssl.SSLContext:
        certificate = self.client_cert_path, self.client_key_path
        return _extended(super().worker_tls(), tuple(self.ca_cert_paths), *certificate)

    def deadlines(self) -> Deadlines:
        return Deadlines(
            self.request_timeout_secs, self.first_token_timeout_secs, self.inter_token_timeout_secs
        )

    def longest_queue_wait(self) -> float:
        return min(self.queue_timeout_secs, self.request_timeout_secs)

    def retry_rules(self) -> RetryRules:
        return RetryRules(
            1 if self.disable_retries else self.retry_max_retries,
            self.retry_initial_backoff_ms / 1000,
            self.retry_max_backoff_ms / 1000,
            self.retry_backoff_multiplier,
            self.retry_jitter_factor,
        )

    def breaker_rules(self) -> BreakerRules:
        return BreakerRules(
            math.inf if self.disable_circuit_breaker else self.cb_failure_threshold,
            self.cb_success_threshold,
            self.cb_timeout_duration_secs,
            self.cb_window_duration_secs,
        )


@functools.cache
def _extended(
    context: ssl.SSLContext, trusted: tuple[Path, ...], chain: Path | None, key: Path | None
) -> ssl.SSLContext:
    for path in trusted:
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise FatalError(f"--ca-cert-paths: cannot read {path}: {error}") from None
    if chain:
        try:
            context.load_cert_chain(chain, key, password="")  # never prompt
        except OSError as error:
            raise FatalError(f"--client-cert-path: cannot load {chain}: {error}") from None
    return context
