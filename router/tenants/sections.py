"""The `tenants` and `models` sections of the router's config file."""

import hashlib
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr

from pdcore.settings import Secret

HASHED = "sha256:"
MOST_TENANTS = 10_000
MAX_PRIORITY = 1000
"""Priorities lie between this and its negative."""


def digest_of(key: SecretStr) -> bytes:
    """The SHA-256 of a key, whether the file gives the key itself or its hash."""
    text = key.get_secret_value()
    if text.lower().startswith(HASHED):
        return bytes.fromhex(text[len(HASHED) :])
    return hashlib.sha256(text.encode()).digest()


def _check_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().lower()
    if text.startswith(HASHED) and not re.fullmatch(HASHED + "[0-9a-f]{64}", text):
        raise ValueError(f"{HASHED} must be followed by the 64 hex digits of a key's hash")
    return key


_Name = Annotated[str, Field(min_length=1, max_length=500)]
Limit = Annotated[int, Field(ge=1, le=10**15)]


class TenantConfig(BaseModel):
    """One tenant. A limit that is left out does not apply."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: list[Annotated[Secret, AfterValidator(_check_key)]]
    weight: float = Field(default=1, ge=0.001, le=10**6)
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrent: Limit | None = None
    models: list[_Name] | None = None
    private_cache: bool = False


def _check_tenants(tenants: dict[str, TenantConfig]) -> dict[str, TenantConfig]:
    owners: dict[bytes, str] = {}
    for name, tenant in tenants.items():
        for key in tenant.keys:
            if (owner := owners.setdefault(digest_of(key), name)) != name:
                raise ValueError(f"{owner!r} and {name!r} have a key in common")
    return tenants


def _check_split(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("an alias needs a model whose weight is above 0")
    return weights


def _check_aliases(aliases: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """An alias that lists its own name stands in front of the served model of that name."""
    for alias, weights in aliases.items():
        for model in weights:
            if model in aliases and model not in aliases[model]:
                raise ValueError(f"{alias!r} lists the alias {model!r}; list served models")
    return aliases


_Weight = Annotated[float, Field(ge=0, le=10**9)]
_Split = Annotated[dict[_Name, _Weight], Field(max_length=64), AfterValidator(_check_split)]

TenantsSection = Annotated[
    dict[_Name, TenantConfig], Field(max_length=MOST_TENANTS), AfterValidator(_check_tenants)
]
ModelsSection = Annotated[dict[_Name, _Split], AfterValidator(_check_aliases)]


class Sections(BaseModel):
    """What the router's file holds besides flags."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tenants: TenantsSection | None = None
    """None if the file has no such section. An empty one lets no tenant in."""
    models: ModelsSection | None = None
