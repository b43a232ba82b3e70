"""The metrics of a router's processes."""

import os
from collections.abc import Iterator, Sequence

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdcore.logs import DroppedLines
from router.processes.child import Child

_CPU = "process_cpu_seconds"
_SUMMED = (_CPU, "process_resident_memory_bytes", "process_virtual_memory_bytes")
_PREFIX = "pdgate_router_process_"


class ProcessMetrics(Collector):
    """The usual `process_` metrics for the router as a whole, and a few for each of its processes.

    The open files are those of the process that has most, since each has its own limit.
    """

    def __init__(self, children: Sequence[Child]) -> None:
        self.restarts = self.dropped_lines = 0
        self._children, self._own = children, ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        whole = {family.name: family for family in self._own.collect()}
        cpu = CounterMetricFamily(
            _PREFIX + "cpu_seconds", "CPU time, by process.", labels=["process"]
        )
        clients = GaugeMetricFamily(
            _PREFIX + "connections", "Clients' connections, by edge process.", labels=["process"]
        )
        if _CPU in whole:  # other systems than Linux have none of these
            cpu.add_metric(["parent"], whole[_CPU].samples[0].value)
            times = os.times()  # the edges that have ended
            _add(whole[_CPU], times.children_user + times.children_system)
        for child in self._children:
            if child.is_serving:
                clients.add_metric([str(child.number)], child.connections)
            for name, value in _usage_of(child).items():
                if name in _SUMMED:
                    _add(whole[name], value)
                elif name == "process_open_fds":
                    _add(whole[name], max(0, value - whole[name].samples[0].value))
                if name == _CPU:
                    cpu.add_metric([str(child.number)], value)
        [dropped] = DroppedLines().collect()
        _add(dropped, self.dropped_lines)
        text = "Edge processes that were started again."
        yield CounterMetricFamily(_PREFIX + "restarts", text, self.restarts)
        yield from (*whole.values(), cpu, clients, dropped)


def _usage_of(child: Child) -> dict[str, float]:
    if child.process.returncode is not None:
        return {}
    families = ProcessCollector(pid=lambda: child.process.pid, registry=None).collect()
    return {family.name: family.samples[0].value for family in families}


def _add(family: Metric, more: float) -> None:
    sample = family.samples[0]
    family.samples[0] = sample._replace(value=sample.value + more)
