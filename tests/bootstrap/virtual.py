"""A table on virtual time, with nodes that answer as a test says."""

import itertools

from bootstrap.records import Heartbeat, Identity, Worker
from bootstrap.specs import Listing, WorkerSpec
from bootstrap.state.leases import all_ranks
from bootstrap.state.probe_results import ProbeResult
from bootstrap.state.rules import ProbeRules
from bootstrap.state.table import Table
from pdcore.addresses import Endpoint
from pdcore.errors import Cause, Incident

P, D = "http://prefill:1", "http://decode:1"
REFUSED = ProbeResult("refused", "connection refused")
SILENT = ProbeResult("silent", "no answer")
_sequence = itertools.count(1)


def id_of(url):
    return Endpoint.parse(url).worker_id


def beat(url=P, boot="1", node=0, state="ready", tp=1, nnodes=1, role="prefill", late=(), **fields):
    """A heartbeat in which all ranks but the `late` ones are ready."""
    identity = Identity(
        url=url,
        boot_id=boot,
        version="0",
        role=role,
        model=fields.pop("model", "m"),
        kv_format=fields.pop("kv_format", ""),
        model_path="m",
        tp_size=tp,
        nnodes=nnodes,
        bootstrap_port=fields.pop("bootstrap_port", None),
    )
    ranks = [
        rank.model_copy(update={"state": "ready"})
        for rank in all_ranks(tp, 1, nnodes)
        if rank.rank not in late and node in (0, rank.node_rank)
    ]
    return Heartbeat(
        worker=identity,
        node_rank=node,
        node_url=f"{url}/node{node}" if node else url,
        sequence=next(_sequence),
        state=state,
        ranks=ranks,
        **fields,
    )


def incident(rank, error="boom", url=P, boot="1", then=()):
    cause = Cause(kind="exception", rank=rank, phase="prefill", error=error)
    consequences = [Cause(kind="exception", rank=other, error="peer gone") for other in then]
    return Incident(worker=url, boot_id=boot, at=1, cause=cause, consequences=consequences)


def native(*arguments, **fields):
    """What a probe of a native node finds."""
    return lambda: ProbeResult("healthy", heartbeat=beat(*arguments, **fields))


def engine(url=P, role="prefill", dialect="sglang", **fields):
    """What a probe of a healthy third-party engine finds."""
    worker = Worker(
        id=id_of(url), url=url, role=role, state="starting", model="m", dialect=dialect, **fields
    )
    return ProbeResult("healthy", described=worker)


def stub(url, role="prefill"):
    worker = Worker(id=id_of(url), url=url, role=role, state="follower", node_rank=None)
    return ProbeResult("follower", described=worker)


class World:
    """`answers` maps a URL to a result, or a function that gives one. Other URLs refuse."""

    def __init__(self, on_change=None, **policy):
        self.now, self.answers, self.probes, self.history = 0.0, {}, [], []
        self.table = Table(ProbeRules(**policy), on_change or self._changed, wall=lambda: self.now)
        self._waiting = []

    def _changed(self, worker_id, worker):
        self.history.append((worker_id, worker and worker.state))

    def __getitem__(self, url):
        return self.table.workers.get(id_of(url))

    def states(self, url):
        """Every state that it has been shown in, in order."""
        states = (state for worker_id, state in self.history if worker_id == id_of(url))
        return [state for state, _ in itertools.groupby(states)]

    @property
    def incidents(self):
        return self.table.incidents.newest_first()

    def hear(self, *arguments, **fields):
        return self.table.heartbeat(beat(*arguments, **fields), self.now)

    def list(self, url, answer=None, source="flag", **spec):
        if answer:
            self.answers[url] = answer
        self.table.enlist(Listing(WorkerSpec(url=url, **spec)), source, self.now)

    def run(self, seconds, each_half_second=None):
        for step in range(round(seconds * 10)):
            self.now = round(self.now + 0.1, 1)
            if each_half_second and step % 5 == 0:
                each_half_second()
            for probe in self.table.tick(self.now):
                self.probes.append(probe)
                answer = self.answers.get(probe.spec.url, REFUSED)
                result = answer() if callable(answer) else answer
                slow = result.verdict in ("silent", "busy")
                self._waiting.append((self.now + slow * probe.timeout, probe, result))
            for each in [each for each in self._waiting if each[0] <= self.now + 1e-6]:
                self._waiting.remove(each)
                self.table.report(*each[1:], self.now)
