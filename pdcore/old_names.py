"""Where the names of earlier releases are now. `pdcore.aliases` keeps each of them working.

Add a line here whenever a released name moves or changes. `tests/compat` fails until you do.
"""

MODULES = {
    "bootstrap.app": "bootstrap.api.app",
    "bootstrap.checkups": "bootstrap.state.probe_health",
    "bootstrap.dashboard": "bootstrap.api.dashboard",
    "bootstrap.engines": "bootstrap.probing.engines",
    "bootstrap.entries": "bootstrap.state.entries",
    "bootstrap.feed": "bootstrap.replication.feed",
    "bootstrap.findings": "bootstrap.state.probe_results",
    "bootstrap.following": "bootstrap.replication.following",
    "bootstrap.groups": "bootstrap.state.groups",
    "bootstrap.incidents": "bootstrap.state.incidents",
    "bootstrap.kubernetes": "bootstrap.discovery.kubernetes",
    "bootstrap.leases": "bootstrap.state.leases",
    "bootstrap.listings": "bootstrap.api.listings",
    "bootstrap.metrics": "bootstrap.api.metrics",
    "bootstrap.pods": "bootstrap.discovery.pods",
    "bootstrap.probes": "bootstrap.probing.probes",
    "bootstrap.replicas": "bootstrap.replication.replicas",
    "bootstrap.roster": "bootstrap.state.roster",
    "bootstrap.rules": "bootstrap.state.rules",
    "bootstrap.schedule": "bootstrap.state.schedule",
    "bootstrap.status": "bootstrap.state.status",
    "bootstrap.table": "bootstrap.state.table",
    "bootstrap.view": "bootstrap.replication.view",
    "router.admission": "router.server.admission",
    "router.attempts": "router.attempt.runner",
    "router.batches": "router.server.batches",
    "router.bodies": "router.request.bodies",
    "router.calls": "router.request.calls",
    "router.dispatch": "router.attempt.dispatch",
    "router.edge": "router.server.edge",
    "router.events": "router.stream.events",
    "router.failures": "router.attempt.failures",
    "router.placement.seats": "router.placement.targets",
    "router.progress": "router.stream.progress",
    "router.prompts": "router.request.prompts",
    "router.recovery": "router.attempt.recovery",
    "router.relay": "router.stream.relay",
    "router.replies": "router.server.replies",
    "router.resume": "router.stream.resume",
    "router.routes": "router.server.routes",
    "workers.rank.channel": "workers.rank.distributed.channel",
    "workers.rank.checks": "workers.rank.attention.checks",
    "workers.rank.cpu_step": "workers.rank.attention.cpu",
    "workers.rank.cuda.step": "workers.rank.cuda.attention",
    "workers.rank.gloo": "workers.rank.distributed.gloo",
    "workers.rank.link": "workers.rank.transfer.link",
    "workers.rank.mailboxes": "workers.rank.distributed.mailboxes",
    "workers.rank.model": "workers.rank.models.model",
    "workers.rank.readout": "workers.rank.sampling.readout",
    "workers.rank.rope": "workers.rank.models.rope",
    "workers.rank.sampler": "workers.rank.sampling.sampler",
    "workers.rank.staging": "workers.rank.transfer.staging",
    "workers.rank.step": "workers.rank.attention.backend",
    "workers.rank.store": "workers.rank.distributed.store",
    "workers.rank.weights": "workers.rank.models.weights",
}
"""Old module paths, and the modules that they now import."""

NAMES = {
    "bootstrap.records:PREFILLS_FOR_ITSELF": "bootstrap.capabilities:PREFILLS_FOR_ITSELF",
    "bootstrap.state.probe_health:Checkup": "ProbeHealth",
    "bootstrap.state.probe_results:Finding": "ProbeResult",
    "router.attempt.runner:Means": "AttemptDeps",
    "router.placement.targets:Facts": "PlacementRequest",
    "router.placement.targets:Seat": "Target",
    "workers.rank.attention.backend:Step": "AttentionBackend",
    "workers.rank.attention.cpu:CpuStep": "CpuAttention",
    "workers.rank.cuda.attention:CudaStep": "CudaAttention",
}
"""Old names within today's modules, in one of three forms:

- `module:Name` gives its new name, which is `other.module:Name` if it has moved.
- `module:Class.attribute` gives the new name of that attribute or method.
- `module:function(argument)` gives the new name of that argument. It also works for a class or a
  method, under the name which that has today.
"""
