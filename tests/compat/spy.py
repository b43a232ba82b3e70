"""Makes a service show all of its routes and metrics. Run as a script, it is `pdgate` with that."""

import sys

from aiohttp import web
from prometheus_client import CollectorRegistry

ROUTE_MARK = "serves the route "
_SUFFIXES = {"counter": "_total", "histogram": "_count"}


def install():
    setup, collect = web.AppRunner.setup, CollectorRegistry.collect

    async def setup_and_log_routes(runner):
        await setup(runner)
        for route in runner.app.router.routes():
            print(f"{ROUTE_MARK}{route.method} {route.resource.canonical}", flush=True)

    def collect_with_every_label(registry):
        """A family with no samples would show no labels, so it is given one sample."""
        for family in collect(registry):
            if not family.samples and (labels := getattr(family, "_labelnames", None)):
                name = family.name + _SUFFIXES.get(family.type, "")
                family.add_sample(name, dict.fromkeys(labels, "none"), 0)
            yield family

    web.AppRunner.setup = setup_and_log_routes
    CollectorRegistry.collect = collect_with_every_label


if __name__ == "__main__":
    from pdgate.cli import main

    install()
    sys.exit(main())
