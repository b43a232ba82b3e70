"""Which model a request is for."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from bootstrap.records import Worker
from pdcore.errors import ApiError, bad_request
from router.placement.fleet import Fleet
from router.tenants.aliases import Alias, Aliases
from router.tenants.table import Tenant

_NO_MODEL = ("", "default", "unknown")
"""SGLang's clients and routers send these when no model was named."""
_MOST_LISTED = 8
_LONGEST_QUOTED = 200


class Registered(Protocol):
    """The part of `bootstrap.directory.Directory` that a fleet lacks."""

    @property
    def lost(self) -> Sequence[Worker]: ...

    @property
    def settled(self) -> bool: ...


class Models:
    """The names that clients may ask for: those that workers list, and the aliases."""

    def __init__(self, fleet: Fleet, directory: Registered, any_name: bool) -> None:
        self.aliases = Aliases()
        self._fleet, self._directory, self._any_name = fleet, directory, any_name
        self._serving: dict[str, bool] = {}

    def name_for(self, asked: str, tenant: Tenant | None) -> str:
        """The served model or the alias that a request's `model` stands for. Raises ApiError."""
        fleet = self._fleet
        if tenant and tenant.models is not None and asked not in tenant.models:
            return self._default_among(tenant.models, asked)
        if asked in fleet.pools or asked in self.aliases.by_name:
            return asked
        # A model whose workers crashed is down, and not unknown. Clients retry only the former.
        if any(asked in worker.names for worker in self._directory.lost):
            raise fleet.unserved(asked, self._directory.lost)
        if not fleet.pools:
            raise fleet.unserved(asked[:_LONGEST_QUOTED], self._directory.lost)
        bases, is_open = fleet.base_models, asked in _NO_MODEL or self._any_name
        if len(bases) == 1 and is_open and (not tenant or tenant.may_use(bases[0])):
            return bases[0]
        names = {*fleet.pools, *self.aliases.by_name}
        error = _not_served(asked, filter(tenant.may_use, names) if tenant else names)
        if error.status == 404 and not self._directory.settled:
            message = f"{error.message}, but this router may not know every worker yet"
            raise ApiError(503, "not_settled", message, param="model", owner="router")
        raise error

    def _default_among(self, allowed: frozenset[str], asked: str) -> str:
        """To a tenant, a model that it may not use looks like one that is not served."""
        defaults = allowed if len(allowed) == 1 else allowed.intersection(self._fleet.base_models)
        if len(defaults) == 1 and (asked in _NO_MODEL or self._any_name):
            return next(iter(defaults))
        raise _not_served(asked, allowed)

    def served_for(self, alias: Alias, conversation: bytes) -> list[str]:
        """The alias's models that can be served, best first. Raises ApiError if there is none."""
        ranked = alias.ranked(conversation)
        if served := list(filter(self.is_serving, ranked)):
            return served
        raise self._fleet.unserved(ranked[0], self._directory.lost)

    def is_serving(self, model: str) -> bool:
        """Pass only the model of an alias, since the answer is kept."""
        if model not in self._serving:
            self._serving[model] = self._fleet.status(model).serving
        return self._serving[model]

    def fleet_changed(self) -> None:
        self._serving.clear()


def _not_served(asked: str, names: Iterable[str]) -> ApiError:
    listed = ", ".join(map(repr, sorted(names)[:_MOST_LISTED])) or "no model"
    if asked in _NO_MODEL:
        return bad_request(f"model: name one of {listed}", "model")
    message = f"model: {asked[:_LONGEST_QUOTED]!r} is not served here; there is {listed}"
    return ApiError(404, "model_not_found", message, param="model")
