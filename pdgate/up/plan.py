"""Decides which services to start, on which devices and with which flags. It does no I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pdcore.addresses import join_host_port
from pdcore.config.keyring import values_of
from pdcore.errors import FatalError
from pdcore.settings import flag_name, variable_name
from pdgate.up.settings import UpSettings
from router.compat import IgnoredFlags
from workers.settings import EngineSettings, WorkerSettings

WORKER_HOST = "127.0.0.1"
_READ_BY_UP = frozenset(map(variable_name, ("config", "cluster_token_file", "api_key_file")))
"""`up` reads these files itself, and passes on what they hold."""
_REPORTING = {"log_level", "log_format", "enable_trace", "otlp_traces_endpoint"}


@dataclass(frozen=True)
class Machine:
    """The hardware that the cluster may use."""

    cores: int
    gpus: int


@dataclass(frozen=True)
class Service:
    """One process to start."""

    name: str
    url: str
    command: str
    flags: Mapping[str, object]
    """Values by the name of their setting. None and False are left out."""
    hidden_variables: frozenset[str] = frozenset()
    """Variables that are meant for other services, which this one must not inherit."""

    def arguments(self) -> list[str]:
        return [self.command] + [
            flag_name(name) if value is True else f"{flag_name(name)}={value}"
            for name, value in self.flags.items()
            if value is not None and value is not False
        ]


@dataclass(frozen=True)
class Plan:
    """The whole cluster to start."""

    router: Service
    workers: list[Service]
    devices: str
    """A description of the devices, for the user."""
    secrets: Mapping[str, str]
    """These are passed as variables, since anyone on the machine can read a command line."""


def make_plan(settings: UpSettings, machine: Machine, free_port: Callable[[], int]) -> Plan:
    """Raises FatalError if the machine lacks the GPUs that were asked for."""
    on_gpus = settings.device != "cpu" and machine.gpus >= settings.ranks
    shortage = f"{settings.ranks} ranks need a GPU each, and torch sees {machine.gpus}"
    if settings.device == "cuda" and not on_gpus:
        raise FatalError(f"--device cuda: {shortage}")
    threads = settings.threads or max(1, machine.cores // settings.ranks)
    devices = f"the CPU, {_count(threads, 'thread')} for each rank"
    if on_gpus:
        devices = _count(settings.ranks, "GPU")
    elif machine.gpus and settings.device == "auto":
        devices += f" ({shortage})"

    reporting = settings.model_dump(include=_REPORTING)
    shared = settings.model_dump(include=set(EngineSettings.model_fields), exclude_unset=True)
    shared |= reporting | {
        "model_path": settings.model_path,
        "device": "cuda" if on_gpus else "cpu",
        "threads": threads,
        "host": WORKER_HOST,
        "registry": settings.url,
    }
    workers = []
    for place, (name, mode) in enumerate(_roles(settings)):
        port = free_port()
        own = {
            "disaggregation_mode": mode,
            "port": port,
            "disaggregation_bootstrap_port": free_port() if mode == "prefill" else None,
            "base_gpu_id": place * settings.ranks_per_worker if on_gpus else None,
        }
        url = f"http://{join_host_port(WORKER_HOST, port)}"
        workers.append(Service(name, url, "worker", shared | own, _READ_BY_UP))

    address = {"host": settings.host, "port": settings.port}
    times = {
        "request_timeout_secs": shared.get("request_timeout"),
        "shutdown_grace_period_secs": settings.grace_period,
        "balance_window_secs": settings.balance_window_secs,
    }
    # The router accepts some of the workers' flags only to warn that it ignores them.
    for_workers = IgnoredFlags.model_fields.keys() & WorkerSettings.model_fields.keys()
    hidden = _READ_BY_UP | frozenset(map(variable_name, for_workers))
    router = Service("router", settings.url, "router", address | times | reporting, hidden)
    keys = {"cluster_token": settings.cluster_token, "api_key": settings.api_key}
    secrets = {variable_name(name): "\n".join(values_of(key)) for name, key in keys.items() if key}
    return Plan(router, workers, devices, secrets)


def _roles(settings: UpSettings) -> list[tuple[str, str]]:
    """Each worker's name and `--disaggregation-mode`."""
    counts = settings.counts
    if not (counts["prefill"] or counts["auto"]):
        return [(f"worker-{number}", "null") for number in range(counts["decode"])]
    return [(f"{role}-{number}", role) for role in counts for number in range(counts[role])]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
