"""Builds from the settings the parts that each of a router's processes has."""

import inspect
import pkgutil
from collections.abc import Callable
from random import Random
from time import monotonic
from typing import cast

from pydantic import SecretStr

from bootstrap.records import Worker
from pdcore.config.keyring import snapshot
from pdcore.errors import FatalError, describe
from pdcore.tasks import Tasks
from router.attempt.bookings import Bookings
from router.attempt.dispatch import Dispatcher
from router.attempt.runner import AttemptDeps
from router.placement.fleet import Fleet
from router.placement.own_policy import OwnPolicy
from router.placement.placer import Placer
from router.placement.policies import CacheAware, Policy, PolicyName, policy_named
from router.server.admission import Admission
from router.settings import MOST_RUNNING, RouterSettings
from router.upstream import Upstreams


def placer_for(settings: RouterSettings) -> Placer:
    """Raises FatalError if a policy of the operator's own cannot be loaded."""
    cache_aware = CacheAware(
        settings.cache_threshold, settings.balance_abs_threshold, settings.balance_rel_threshold
    )
    prefill, decode = (
        _load(name) if ":" in name else policy_named(cast(PolicyName, name), cache_aware, Random())
        for name in (
            settings.prefill_policy or settings.policy,
            settings.decode_policy or settings.policy,
        )
    )
    return Placer(Fleet(settings.breaker_rules()), prefill, decode, settings.min_handoff_tokens)


def _load(name: str) -> Policy:
    try:
        function = pkgutil.resolve_name(name)
        inspect.signature(function).bind("a choice")
        if inspect.iscoroutinefunction(function):
            raise TypeError("it must not be async")
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        hint = "install it, or set PYTHONPATH" if is_missing else "a policy takes one Choice"
        raise FatalError(f"cannot load the policy {name}: {describe(error)} ({hint})") from None
    return OwnPolicy(name, function)


def admission_for(settings: RouterSettings) -> Admission:
    running = settings.max_concurrent_requests
    return Admission(
        running if running > 0 else MOST_RUNNING,
        settings.queue_size,
        settings.max_buffered_bytes,
        settings.rate_limit_tokens_per_second,
    )


class Workers:
    """One process's records of the workers, its connections to them and its attempts on them."""

    def __init__(
        self,
        settings: RouterSettings,
        tasks: Tasks,
        placer: Placer,
        on_path: Callable[[str, bool], None],
        bookings: Bookings,
    ) -> None:
        self._settings, self._fleet = settings, placer.fleet
        self.upstreams = Upstreams(
            tasks,
            settings.worker_tls,
            settings.connect_timeout_secs,
            settings.path_timeout_secs,
            on_path,
        )
        self.dispatcher = Dispatcher(
            AttemptDeps(
                self.upstreams, placer, settings.deadlines(), not settings.stream_tool_calls
            ),
            settings.retry_rules(),
            lambda worker_id, incident: None,  # the bookings report failures
            resume_from_text=not settings.disable_text_resume,
            rethink=not settings.disable_rethink,
            bookings=bookings,
        )

    def update(self, worker_id: str, worker: Worker | None) -> None:
        if worker is None:  # its open requests may finish
            self._fleet.remove(worker_id)
            self.upstreams.remove(worker_id)
            return
        old = self._fleet.worker(worker_id) or worker
        self.upstreams.update(worker_id, worker.url, self._key_for(worker))
        self._fleet.update(worker, monotonic())
        restarted = old.boot_id and worker.boot_id and old.boot_id != worker.boot_id
        if old.state != "dead" and (worker.state == "dead" or restarted):
            self.upstreams.origins[worker_id].close_idle()  # a lost machine sends no reset
            self.dispatcher.worker_died(worker)

    def close(self) -> None:
        """Close the idle connections, which a program that embeds the router would keep."""
        for worker_id in list(self.upstreams.origins):
            self.upstreams.remove(worker_id)

    def refresh_keys(self) -> None:
        for worker_id, (target, *_) in self._fleet.targets.items():
            self.upstreams.update(worker_id, target.worker.url, self._key_for(target.worker))

    def _key_for(self, worker: Worker) -> SecretStr | None:
        if worker.capabilities.takes_cluster_token:
            return snapshot(self._settings.cluster_token)
        return worker.api_key or snapshot(self._settings.engine_key())
