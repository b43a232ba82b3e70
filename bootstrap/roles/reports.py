"""The records that the balancer shows to people, and those that it exchanges with routers."""

from typing import Literal

from pydantic import Field

from bootstrap.records import Demand, Name, Record, Role, RoleRequest

AdviceVerdict = Literal["measuring", "balanced", "move", "add"]
ChangeOutcome = Literal["begun", "done", "failed"]


class Need(Record):
    """The workers of one role."""

    ready: int
    needed: float | None = None
    """This includes headroom, and is at least 1. None while the load is unknown."""


class Advice(Record):
    """How one model's prefills and decodes fit its load."""

    model: str
    prefill: Need
    decode: Need
    queued_tokens: int
    verdict: AdviceVerdict
    text: str
    is_for_operator: bool = False
    """Whether it asks for something that the cluster will not do by itself."""


class RoleChange(Record):
    """One worker's change of role, whoever asked for it."""

    at: float
    worker: str
    """The worker's URL."""
    model: str
    old_role: Role
    role: Role
    reason: str
    outcome: ChangeOutcome = "begun"
    problem: str = ""

    def __str__(self) -> str:
        verb = {"begun": "is becoming", "done": "became", "failed": "did not become"}[self.outcome]
        why = self.problem or self.reason
        return f"the {self.old_role} {self.worker} {verb} a {self.role}{why and f': {why}'}"


class Balance(Record):
    """The balancer's part of `GET /status`."""

    advice: tuple[Advice, ...] = ()
    changes: tuple[RoleChange, ...] = ()
    """The latest changes, with the newest first."""


class DemandReport(Record):
    """`PUT /demand`: what a router that follows a registry knows of the load."""

    router: Name
    """Any id that no other router has."""
    models: Demand = Field(max_length=10_000)


class DemandReply(Record):
    """The registry's answer to a `DemandReport`."""

    balance: Balance
    interval: float
    """The seconds until the next report."""
    switches: dict[str, RoleRequest] = Field(default={})
    """By worker id, the third-party workers that its balancer is draining for a change. The router
    passes these on, since other registries must stop their traffic too."""
