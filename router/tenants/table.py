"""The tenants of the config file, and those that a header names when the file has none."""

import hashlib
from collections.abc import Iterable, Mapping

from router.scheduler.shares import ANYONE, Share
from router.tenants.limits import Limits
from router.tenants.sections import TenantConfig, digest_of
from router.tenants.usage import Ledger

MOST_NAMED = 256
"""The most tenants named by a header that can have open requests at once."""
LONGEST_NAME = 128


class Tenant:
    """It outlives reloads of the file, and so do its limits and its usage."""

    def __init__(self, name: str) -> None:
        self.name, self.share = name, Share(name, tenant_priority=0)
        self.models: frozenset[str] | None = None
        """The names that it may ask for. None allows all."""
        self.has_private_cache = False
        self.limits, self.ledger = Limits(), Ledger()

    def configure(self, config: TenantConfig, now: float) -> None:
        self.share = Share(self.name, config.weight, config.priority, config.priority)
        self.models = None if config.models is None else frozenset(config.models)
        self.has_private_cache = config.private_cache
        self.limits.configure(config, now)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Tenants:
    """The tenants of the config file."""

    def __init__(self) -> None:
        self.are_listed = False
        """Whether the file has a `tenants` section. Every request then needs a key."""
        self.by_name: dict[str, Tenant] = {}
        self.default = Tenant("")
        """Whoever presents --api-key beside listed tenants. It has the default of each field."""
        self._by_digest: dict[bytes, Tenant] = {}

    def configure(self, section: Mapping[str, TenantConfig] | None, now: float) -> None:
        """Open requests keep their tenant, even if it is no longer listed."""
        old, self.by_name, self._by_digest = self.by_name, {}, {}
        self.are_listed = section is not None
        for name, config in (section or {}).items():
            tenant = self.by_name[name] = old.get(name) or Tenant(name)
            tenant.configure(config, now)
            self._by_digest |= dict.fromkeys(map(digest_of, config.keys), tenant)

    def with_key(self, keys: Iterable[bytes]) -> Tenant | None:
        """Only hashes are compared, so the time that this takes gives no key away."""
        for key in keys:
            if tenant := self._by_digest.get(hashlib.sha256(key).digest()):
                return tenant
        return None


class NamedShares:
    """Equal shares for the names in headers. A name is kept only while it has open requests."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}

    def take(self, name: str) -> Share:
        """If the table is full, a new name shares one turn with the requests that have none."""
        name = name[:LONGEST_NAME]
        if name not in self._open and len(self._open) >= MOST_NAMED:
            return ANYONE
        self._open[name] = self._open.get(name, 0) + 1
        return Share(name)

    def release(self, share: Share) -> None:
        if share.name:
            self._open[share.name] -= 1
            if not self._open[share.name]:
                del self._open[share.name]
