"""Models whose last worker crashed and has been forgotten. They still count as not served."""

from collections.abc import Iterable

from bootstrap.records import Worker

MAX_LOST_MODELS = 100


class LostModels:
    """Keeps a short record of each such worker, until its model has another or it is deleted."""

    def __init__(self) -> None:
        self._by_model: dict[str, Worker] = {}

    def workers(self) -> tuple[Worker, ...]:
        return tuple(self._by_model.values())

    def forgotten(self, worker: Worker, remaining: Iterable[Worker]) -> None:
        """A dead worker has left the table."""
        if worker.incident is None or not worker.model:
            return
        if any(other.model == worker.model and _may_serve_again(other) for other in remaining):
            return
        cause = worker.incident.cause.model_copy(update={"last_words": ""})
        incident = worker.incident.model_copy(update={"cause": cause, "consequences": ()})
        brief = {"incident": incident, "ranks": (), "links": (), "nodes": ()}
        self._by_model[worker.model] = worker.model_copy(update=brief)
        if len(self._by_model) > MAX_LOST_MODELS:
            del self._by_model[next(iter(self._by_model))]

    def listed(self, worker: Worker) -> None:
        """A worker is in the table. It replaces the lost one of its model or of its address."""
        if self._by_model and worker.model and _may_serve_again(worker):
            self._by_model.pop(worker.model, None)
            self.retire(worker.id)

    def holds(self, worker_id: str) -> bool:
        return any(worker.id == worker_id for worker in self._by_model.values())

    def retire(self, worker_id: str) -> None:
        self._by_model = {m: w for m, w in self._by_model.items() if w.id != worker_id}


def _may_serve_again(worker: Worker) -> bool:
    return worker.shown_state not in ("stopped", "follower")
