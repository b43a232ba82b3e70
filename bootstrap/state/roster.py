"""Workers' current records, and who is told when one changes."""

from collections.abc import Callable

from bootstrap.records import Worker

OnChange = Callable[[str, Worker | None], object]
"""Takes a worker's id, and its new record or None for gone."""


class Roster(dict[str, Worker]):
    """Records by worker id. Change them only through `show`, which calls `on_change`."""

    def __init__(self, on_change: OnChange) -> None:
        super().__init__()
        self._on_change = on_change

    def show(self, worker_id: str, worker: Worker | None) -> None:
        if self.get(worker_id) == worker:
            return
        if worker is None:
            del self[worker_id]
        else:
            self[worker_id] = worker
        self._on_change(worker_id, worker)
