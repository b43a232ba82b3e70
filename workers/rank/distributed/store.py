"""The store through which a group's ranks find each other.

A TCPStore whose master is frozen blocks its clients past any timeout. This one has no master:
keys go out through the node, and every wait is our own.
"""

from dataclasses import dataclass
from datetime import timedelta

from torch._C._distributed_c10d import Store

from workers.messages import StorePut
from workers.rank.distributed.mailboxes import Mailbox
from workers.rank.node import Reporter


@dataclass(frozen=True)
class Relay:
    """What the groups of one link share while they are built."""

    link: int
    mailbox: Mailbox
    report: Reporter
    deadline: float


class RelayStore(Store):
    """One group's keys. torch holds it weakly, so keep it for as long as the group."""

    def __init__(self, relay: Relay, group: str) -> None:
        super().__init__()
        self.relay, self.group = relay, group

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self.relay.mailbox.put(f"{self.group}/{key}", data)
        self.relay.report(StorePut(self.relay.link, f"{self.group}/{key}", data))

    def get(self, key: str) -> bytes:
        return self.relay.mailbox.get(f"{self.group}/{key}", self.relay.deadline)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(f"{self.group}/{key}" in self.relay.mailbox for key in keys)

    def clone(self) -> "RelayStore":
        return self
