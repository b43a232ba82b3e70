"""Pods as listings: which are workers, and how a LeaderWorkerSet groups them. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bootstrap.records import MAX_RANKS, Role
from bootstrap.specs import Listing, WorkerSpec
from pdcore.addresses import Endpoint, parse_host

BOOTSTRAP_PORT = "sglang.ai/bootstrap-port"
LWS = "leaderworkerset.sigs.k8s.io/"


@dataclass(frozen=True, slots=True)
class Pod:
    """The fields of a pod that discovery uses."""

    namespace: str
    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    created: str
    ip: str
    """Empty before it has one, and once it has ended: by then another pod may have it."""
    unready: str
    """Why it is not Running and Ready."""
    terminating: bool

    @classmethod
    def read(cls, pod: Mapping[str, Any]) -> "Pod":
        """From the API's JSON."""
        meta, status = pod["metadata"], pod.get("status") or {}
        phase = status.get("phase") or "Pending"
        conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
        unready = "" if conditions.get("Ready") == "True" else "not Ready"
        return cls(
            namespace=meta.get("namespace", ""),
            name=meta["name"],
            labels=meta.get("labels") or {},
            annotations=meta.get("annotations") or {},
            created=meta.get("creationTimestamp") or "",
            ip="" if phase in ("Failed", "Succeeded") else status.get("podIP") or "",
            unready=unready if phase == "Running" else phase,
            terminating=bool(meta.get("deletionTimestamp")),
        )

    @property
    def index(self) -> int:
        """Its node rank: 0 for a leader, and for a pod that is in no group."""
        return _number(self.labels.get(LWS + "worker-index"), MAX_RANKS - 1)

    @property
    def group(self) -> tuple[str, ...] | None:
        names = (self.labels.get(LWS + "name"), self.labels.get(LWS + "group-index"))
        key = self.labels.get(LWS + "group-key")
        if key is None and None in names:
            return None
        return self.namespace, *(part or "" for part in (*names, key))

    def matches(self, selector: Sequence[str]) -> bool:
        wanted = (label.partition("=") for label in selector)
        return bool(selector) and all(self.labels.get(key) == value for key, _, value in wanted)


def listings_of(
    pods: Iterable[Pod], selectors: Mapping[Role | None, Sequence[str]], port: int
) -> list[Listing]:
    """A leader that matches a selector is listed with the rest of its group, matching or not."""
    # Of two pods with one address or one place in a group, the live and newer one counts.
    ordered = sorted(pods, key=lambda pod: (not pod.terminating, pod.created, pod.name))
    groups: dict[tuple[str, ...] | None, dict[int, Pod]] = {}
    for pod in ordered:
        if pod.index and pod.group:
            groups.setdefault(pod.group, {})[pod.index] = pod
    listings: dict[str, Listing] = {}
    for pod in ordered:
        roles = [role for role, selector in selectors.items() if pod.matches(selector)]
        if roles and pod.ip and not pod.index:
            for listing in _worker(pod, groups.get(pod.group, {}), roles[0], port):
                listings[listing.spec.url] = listing
    return list(listings.values())


def _worker(leader: Pod, followers: dict[int, Pod], role: Role | None, port: int) -> list[Listing]:
    url = _url(leader, port)
    annotated = _number(leader.annotations.get(BOOTSTRAP_PORT), 65535) if role == "prefill" else 0
    spec = WorkerSpec(url=url, worker_type=role, bootstrap_port=annotated or None)
    listed = [
        Listing(
            WorkerSpec(url=_url(pod, port), worker_type=role, leader=url, node_rank=index),
            hold="draining" if pod.terminating else None,
        )
        for index, pod in followers.items()
        if pod.ip and pod.ip != leader.ip
    ]
    size = _number(leader.annotations.get(LWS + "size"), MAX_RANKS)
    ranks = sorted({*range(1, size), *followers})
    late = {rank: why for rank in ranks if (why := _why_late(followers.get(rank)))}
    if leaving := [pod.name for pod in (leader, *followers.values()) if pod.terminating]:
        own = Listing(spec, "draining", f"pod {leaving[0]} is being deleted")
    elif late:
        waiting = ", ".join(f"node {rank} ({why})" for rank, why in list(late.items())[:16])
        own = Listing(spec, "starting", f"waiting for {waiting}", tuple(late))
    elif leader.unready:
        own = Listing(spec, "starting", f"pod {leader.name} is {leader.unready}")
    else:
        own = Listing(spec)
    return [own, *listed]


def _why_late(follower: Pod | None) -> str:
    if follower is None:
        return "it has no pod"
    return follower.unready and f"pod {follower.name} is {follower.unready}"


def _url(pod: Pod, port: int) -> str:
    return Endpoint(parse_host(pod.ip), port).url


def _number(text: str | None, most: int) -> int:
    """0 for anything that is not a number up to `most`."""
    text = (text or "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 and int(text) <= most else 0
