"""The metrics of tenants and aliases. Their names come only from the config file."""

from collections.abc import Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.placement.fleet import Fleet
from router.tenants.aliases import Aliases
from router.tenants.table import Tenants
from router.tenants.usage import usage_metrics


class TenantMetrics(Collector):
    """Counters start at zero, since Prometheus's rate() would miss their first increase."""

    def __init__(self, tenants: Tenants, aliases: Aliases, fleet: Fleet) -> None:
        self._tenants, self._aliases, self._fleet = tenants, aliases, fleet

    def collect(self) -> Iterator[Metric]:
        if self._tenants.are_listed:
            yield from self._of_tenants()
        if aliases := self._aliases.by_name:
            yield from usage_metrics("alias", {name: a.ledger for name, a in aliases.items()})

    def _of_tenants(self) -> Iterator[Metric]:
        tenants = {"": self._tenants.default} | self._tenants.by_name
        running = GaugeMetricFamily(
            "pdgate_router_tenant_requests_in_flight", "Samples, waiting or not.", labels=["tenant"]
        )
        for name, tenant in tenants.items():
            running.add_metric([name], tenant.limits.running)
            allowed = self._fleet.base_models if tenant.models is None else tenant.models
            for model in self._aliases.models_behind(allowed):
                tenant.ledger.account(model)
        yield running
        yield from usage_metrics("tenant", {name: t.ledger for name, t in tenants.items()})
