"""Which model a request is for."""

from bootstrap.directory import Directory
from pdcore.errors import ApiError, bad_request
from router.placement.fleet import Fleet

_NO_MODEL = ("", "default", "unknown")
"""SGLang's clients and routers send these when no model was named."""
_MOST_LISTED = 8


def model_for(asked: str, fleet: Fleet, directory: Directory, any_name: bool) -> str:
    """The served model that a request's `model` stands for. Raises ApiError."""
    if asked in fleet.pools:
        return asked
    # A model whose workers crashed is down, and not unknown. Clients retry only the former.
    if not fleet.pools or any(asked in worker.names for worker in directory.lost):
        raise fleet.unserved(asked, directory.lost)
    if len(fleet.base_models) == 1 and (asked in _NO_MODEL or any_name):
        return fleet.base_models[0]
    served = ", ".join(map(repr, sorted(fleet.pools)[:_MOST_LISTED]))
    if asked in _NO_MODEL:
        raise bad_request(f"model: name one of {served}", "model")
    message = f"model: {asked[:200]!r} is not served here; there is {served}"
    if not directory.settled:
        message += ", but this router may not know every worker yet"
        raise ApiError(503, "not_settled", message, param="model", owner="router")
    raise ApiError(404, "model_not_found", message, param="model")
