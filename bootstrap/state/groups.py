"""How listed addresses relate: aliases of one worker, followers, and shared dialects."""

import itertools
from collections.abc import Callable, Collection, Mapping

from bootstrap.records import Role, Worker
from bootstrap.state.entries import Entry
from pdcore.addresses import Endpoint

ASSUMED = "dialect_assumed"
"""In a worker's metadata: the engine did not report its KV connector, so it was guessed."""


class UrlAliases:
    """Native workers that are listed under another URL than the one that they advertise."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._listed_as: dict[str, str] = {}
        """Maps a worker's own id to the id under which it is listed."""

    def __bool__(self) -> bool:
        return bool(self._listed_as)

    def add(self, alias: Entry, own_id: str) -> None:
        if self._listed_as.get(own_id) != alias.id:
            self.forget(alias)
            self._listed_as[own_id] = alias.id

    def forget(self, alias: Entry) -> None:
        self._listed_as = {own: key for own, key in self._listed_as.items() if key != alias.id}

    def find(self, worker_id: str) -> Entry | None:
        return self._entries.get(worker_id) or self._entries.get(self._listed_as.get(worker_id, ""))

    def resolve(self, worker_id: str) -> str:
        entry = self.find(worker_id)
        return (self.twin(entry) or entry).id if entry else worker_id

    def of(self, entry: Entry) -> list[Entry]:
        """The entries that list this worker under another URL."""
        alias = self._entries.get(self._listed_as.get(entry.id, ""))
        return [alias] if alias and alias.lease and alias.lease.told.url == entry.url else []

    def twin(self, entry: Entry) -> Entry | None:
        """The same worker under its own URL, if this entry lists it under another."""
        lease = entry.lease
        if lease is None or lease.told.url == entry.url:
            return None
        twin = self._entries.get(Endpoint.parse(lease.told.url).worker_id)
        if twin is None or twin.lease is None:
            return None
        return twin if twin.lease.told.boot_id == lease.told.boot_id or not lease.alive else None

    def with_shown_peers(self, worker: Worker) -> Worker:
        """The record, with each link naming its prefill by the id under which that is shown."""
        links = tuple(
            link.model_copy(update={"peer_id": self.resolve(link.peer_id)}) for link in worker.links
        )
        return worker.model_copy(update={"links": links})


class Groups:
    """Matches followers with their leaders."""

    def __init__(self, find: Callable[[str], Entry | None]) -> None:
        self._find = find
        self._deduced: dict[Entry, Entry] = {}
        """Each follower's leader, where only one was possible. Later workers do not change it."""

    def regroup(self, entries: Collection[Entry]) -> set[Entry]:
        """Give each follower its leader. Returns the entries whose records may have changed."""
        touched = {entry for entry in entries if entry.leader or entry.followers}
        for entry in touched:
            entry.leader, entry.followers = None, {}
        followers = [entry for entry in entries if entry.is_follower]
        deduced, self._deduced = self._deduced, {}
        loose: dict[Role | None, list[Entry]] = {}
        for follower in sorted(followers, key=lambda entry: (_rank(entry) is None, entry.url)):
            if url := _named_leader(follower):
                _attach(follower, self._find(url))
            elif (leader := deduced.get(follower)) and self._find(leader.url) is leader:
                self._deduced[follower] = leader
                _attach(follower, leader)
            else:
                loose.setdefault(follower.spec.worker_type, []).append(follower)
        for role, stubs in loose.items():
            self._deduce(role, stubs, entries)
        for entry in touched:
            entry.health.lost_followers &= {follower.id for follower in entry.followers.values()}
        leaders = {follower.leader for follower in followers if follower.leader}
        return touched | leaders | set(followers) | _share_dialects(entries)

    def _deduce(self, role: Role | None, stubs: list[Entry], entries: Collection[Entry]) -> None:
        """Attach followers that name no leader, if exactly one worker lacks a node."""
        short, unknown = [], False
        for entry in entries:
            if entry.lease or entry.is_follower:
                continue
            if (worker := entry.health.described) is None:
                unknown |= role is None or entry.spec.worker_type in (None, role)
            elif role in (None, worker.role) and len(entry.followers) < worker.nnodes - 1:
                short.append((entry, worker.nnodes - 1 - len(entry.followers)))
        if len(short) != 1:
            return
        [(leader, lacking)] = short
        if len(stubs) > lacking:  # A dead follower may have been replaced at another address.
            stubs = [stub for stub in stubs if stub.health.up]
        for stub in stubs if len(stubs) <= lacking else ():
            _attach(stub, leader)
            if not unknown:
                self._deduced[stub] = leader


def _named_leader(follower: Entry) -> str | None:
    described = follower.health.described
    return follower.spec.leader or (described.metadata.get("leader_url") if described else None)


def _rank(follower: Entry) -> int | None:
    described = follower.health.described
    return (described.node_rank if described else None) or follower.spec.node_rank


def _attach(follower: Entry, leader: Entry | None) -> None:
    if leader is None or leader.is_follower:
        return
    rank = _rank(follower)
    if rank is None or rank in leader.followers:
        rank = next(free for free in itertools.count(1) if free not in leader.followers)
    follower.leader, leader.followers[rank] = leader, follower


def _share_dialects(entries: Collection[Entry]) -> set[Entry]:
    """A vLLM decode may show no sign of its connector, but the prefills of its model do."""
    described = [(entry, worker) for entry in entries if (worker := entry.health.described)]
    dialects: dict[str, set[str | None]] = {}
    for _, worker in described:
        if worker.role == "prefill" and (worker.dialect or "").startswith("vllm"):
            dialects.setdefault(worker.model, set()).add(worker.dialect)
    changed = set()
    for entry, worker in described:
        shares = ASSUMED in worker.metadata and dialects.get(worker.model) == {"vllm-mooncake"}
        if shares != bool(entry.dialect_of_peers):
            entry.dialect_of_peers = "vllm-mooncake" if shares else None
            changed.add(entry)
    return changed
