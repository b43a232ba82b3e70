"""What an edge and its parent tell each other: a few messages for a request, and none for a token.

Both run the same installation, so the format has no version. Times are those of `monotonic`, which
is one clock for all of a machine's processes.
"""

from typing import Any, Self

from msgspec import Struct

from bootstrap.records import Worker
from pdcore.errors import ApiError, Incident, Owner
from router.failures import Failure, Kind, Lack, LegRole
from router.metrics import Counts
from router.placement.requests import Placement, PlacementRequest
from router.server.open_calls import Paid, UsageReport
from router.tenants.sections import Sections

LONGEST_TEXT = 8192
"""Each text of an error is cut to this, since a worker's refusal may repeat what a client sent."""


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Error(Struct, array_like=True):
    """An ApiError, in a form that can be sent."""

    status: int
    code: Any
    message: Any
    param: Any
    owner: Owner | None
    incident: Incident | None
    headers: dict[str, str]

    @classmethod
    def of(cls, error: ApiError) -> Self:
        values: list[Any] = [getattr(error, name) for name in cls.__struct_fields__]
        cut: list[Any] = [v[:LONGEST_TEXT] if isinstance(v, str) else v for v in values]
        return cls(*cut)

    def restored(self) -> ApiError:
        return ApiError(**{name: getattr(self, name) for name in self.__struct_fields__})


class Failed(Struct, array_like=True):
    """A Failure, in a form that can be sent."""

    kind: Kind
    owner: Owner
    error: Error
    lack: tuple[LegRole, Lack] | None

    @classmethod
    def of(cls, failure: Failure) -> Self:
        return cls(failure.kind, failure.owner, Error.of(failure.error), failure.lack)

    def restored(self) -> Failure:
        return Failure(self.kind, self.owner, self.error.restored(), self.lack)


# From an edge: the methods of `Quotas`. `call` is the request's number at that edge.


class Open(Message):
    call: int
    id: str
    trace_id: str
    route: str
    arrived: float
    tenant: str | None
    name: str


class Hold(Message):
    call: int
    size: int


class Pay(Message):
    call: int
    paid: Paid
    priority: int


class Enter(Message):
    call: int
    model: str
    rid: str
    weight: int


class Leave(Message):
    call: int
    is_answered: bool


class PassOver(Message):
    call: int
    alias: str
    status: int


class Close(Message):
    call: int
    """0 if the request was refused before it was opened."""
    route: str
    model: str
    alias: str
    status: int
    owner: str
    seconds: float
    usage: UsageReport | None


# From an edge: questions, each of which gets an `Answer` unless its call is ended.


class Confirm(Message):
    call: int
    question: int


class Book(Message):
    call: int
    question: int
    request: PlacementRequest


class BookAgain(Message):
    call: int
    question: int
    request: PlacementRequest
    retries: int
    """A number that is the same in all the retries of one sample."""
    is_heavy: bool
    last: Placement
    room: int
    failed: Failed
    can_repeat: bool


class Withdraw(Message):
    question: int


# From an edge: the other methods of `Bookings` and `Retries`.


class Prefilled(Message):
    booking: int


class Decoded(Message):
    gaps: list[tuple[int, float]]


class Release(Message):
    booking: int
    made: int | None


class Settle(Message):
    retries: int
    succeeded: bool
    """False means that the sample has ended, so the parent forgets its retries."""


# From an edge: news of the process.


class PathChanged(Message):
    worker_id: str
    is_reachable: bool


class Connections(Message):
    change: int


class TrafficSummary(Message):
    data: bytes


class Pong(Message):
    counts: dict[str, Counts]
    dropped_lines: int


# From the parent.


class Answer(Message):
    question: int
    placement: Placement | None = None
    error: Error | None = None


class End(Message):
    """A step of the call was refused, or the call was aborted or evicted."""

    call: int
    error: Error


class Spent(Message):
    """What a tenant has used of its limits, for the headers of the reply that follows."""

    tenant: str
    requests: float
    tokens: float


class Configure(Message):
    secrets: dict[str, tuple[str, ...]]
    sections: Sections


class WorkerChanged(Message):
    worker_id: str
    worker: Worker | None
    api_key: str = ""


class Overview(Message):
    """What an edge must know of the router, besides its workers and its configuration."""

    settled: bool
    lost: tuple[Worker, ...]
    unreachable: frozenset[str]
    draining: bool


class CutShort(Message):
    error: Error


class Ping(Message):
    wants_counts: bool
    wants_traffic: bool
    spare_connections: int
    """How many connections the edge has beyond its share."""


Step = Open | Hold | Pay | Enter | Leave | PassOver | Confirm | Book | BookAgain
"""These take effect in order, so one that has to wait holds back the later ones of its call."""
AboutRequests = Step | Close | Withdraw | Prefilled | Decoded | Release | Settle
ToParent = AboutRequests | PathChanged | Connections | TrafficSummary | Pong
ToEdge = Answer | End | Spent | Configure | WorkerChanged | Overview | CutShort | Ping
