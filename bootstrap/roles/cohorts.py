"""Groups the workers among which roles can be traded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from bootstrap.records import CHANGING, Worker

Side = Literal["prefill", "decode"]
SIDES: tuple[Side, Side] = ("prefill", "decode")


def other(side: Side) -> Side:
    return "decode" if side == "prefill" else "prefill"


@dataclass(slots=True)
class Cohort:
    """One model's prefills and decodes that can exchange KV. A rollout can make a second."""

    workers: list[Worker] = field(default_factory=list)
    """They are in any state, and in the order of their ids."""

    @property
    def model(self) -> str:
        return self.workers[0].model

    @property
    def key(self) -> tuple[object, ...]:
        return self.model, self.workers[0].pairing_key

    def ready(self, side: Side) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == side and worker.routable]

    def changing(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.shown_state == CHANGING]

    @property
    def active(self) -> list[Worker]:
        """The workers that are ready, or will be once they have changed."""
        return [w for w in self.workers if w.routable or w.shown_state == CHANGING]

    def count(self, side: Side) -> int:
        """The workers that this role will have once any change has ended."""
        return sum((worker.next_role or worker.role) == side for worker in self.active)


def cohorts_of(workers: Iterable[Worker]) -> Iterator[list[Cohort]]:
    """The cohorts of each model."""
    by_model: dict[str, list[Cohort]] = {}
    for worker in sorted(workers, key=lambda worker: worker.id):
        if worker.role == "both" or worker.node_rank != 0 or not (worker.model and worker.dialect):
            continue
        cohorts = by_model.setdefault(worker.model, [])
        cohort = next((each for each in cohorts if each.workers[0].pairs_with(worker)), None)
        if cohort is None:
            cohorts.append(cohort := Cohort())
        cohort.workers.append(worker)
    return (by_model[model] for model in sorted(by_model))
