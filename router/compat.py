"""sglang-router's flags that have no meaning here, accepted so that its command lines work."""

from typing import Annotated, Self

from pydantic import model_validator

from pdcore.settings import Flag, Settings, flag_name

Switch = Annotated[bool, Flag(hidden=True)]
Value = Annotated[str | None, Flag(hidden=True)]
Values = Annotated[tuple[str, ...], Flag(hidden=True, words=True)]


class IgnoredFlags(Settings):
    """Each of these flags gives a warning."""

    mini_lb: Switch = False
    dp_aware: Switch = False
    enable_igw: Switch = False
    bucket_adjust_interval_secs: Value = None
    eviction_interval_secs: Value = None
    max_tree_size: Value = None
    max_idle_secs: Value = None
    assignment_mode: Value = None
    log_dir: Value = None
    enable_trace: Switch = False  # `RouterSettings` gives this and the next a meaning
    otlp_traces_endpoint: Value = None
    control_plane_audit_enabled: Switch = False
    # For its gRPC mode.
    model_path: Value = None
    tokenizer_path: Value = None
    chat_template: Value = None
    tokenizer_cache_enable_l0: Switch = False
    tokenizer_cache_l0_max_entries: Value = None
    tokenizer_cache_enable_l1: Switch = False
    tokenizer_cache_l1_max_memory: Value = None
    reasoning_parser: Value = None
    tool_call_parser: Value = None
    # For its Responses API.
    mcp_config_path: Value = None
    history_backend: Value = None
    oracle_wallet_path: Value = None
    oracle_tns_alias: Value = None
    oracle_connect_descriptor: Value = None
    oracle_username: Value = None
    oracle_password: Value = None
    oracle_pool_min: Value = None
    oracle_pool_max: Value = None
    oracle_pool_timeout_secs: Value = None
    postgres_db_url: Value = None
    postgres_pool_max: Value = None
    redis_url: Value = None
    redis_pool_max: Value = None
    redis_retention_days: Value = None

    def ignored_flags(self) -> list[str]:
        given = self.model_fields_set - {"enable_trace", "otlp_traces_endpoint"}
        return [flag_name(name) for name in IgnoredFlags.model_fields if name in given]


class RefusedFlags(Settings):
    """Ignoring these would leave an operator trusting a guard that is not there."""

    control_plane_api_keys: Values = ()
    jwt_issuer: Value = None
    jwt_audience: Value = None
    jwt_jwks_uri: Value = None
    jwt_role_mapping: Values = ()

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        for name in RefusedFlags.model_fields:
            if getattr(self, name):
                raise ValueError(
                    f"{flag_name(name)} is not supported: guard admin routes with --cluster-token"
                )
        return self
