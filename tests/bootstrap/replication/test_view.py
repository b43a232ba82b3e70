"""What a router makes of a registry that restarts, errs or is gone."""

import pytest
from pydantic import SecretStr

from bootstrap.records import Changes
from bootstrap.replication.view import View
from bootstrap.running.feed import MAX_REMOVALS, Feed
from bootstrap.specs import Listing, WorkerSpec
from tests.bootstrap.virtual import REFUSED, SILENT, D, P, World, engine, id_of, native, stub

SPARE = "http://spare:1"


class Cluster:
    """A registry and a router, each with its own way to the workers."""

    def __init__(self):
        self.router = World(lambda worker_id, _: self.view.refresh(worker_id))
        self.view, self.history, self.cursor = View(self.router.table, self._changed), [], ""
        self.restart_registry()

    def _changed(self, _, worker):
        self.history.append(worker)

    def restart_registry(self):
        self.registry = World(lambda *change: self.feed.note(*change))
        self.feed = Feed(lambda: self.registry.table)

    def poll(self, settled=True):
        sent = self.feed.changes(self.cursor, settled=settled, keys=True)
        changes = Changes.model_validate_json(sent.model_dump_json(exclude_defaults=True))
        self.view.apply(changes, self.router.now)
        self.cursor = changes.cursor
        return changes

    def run(self, seconds, settled=True, beats=()):
        for _ in range(round(seconds * 10)):
            for url in beats:
                self.registry.hear(url)
            self.registry.run(0.1)
            self.poll(settled)
            self.router.run(0.1)

    def state(self, url):
        return (worker := self.view.workers.get(id_of(url))) and worker.state

    def never_lost(self):
        return all(worker and worker.routable for worker in self.history)


@pytest.fixture
def cluster():
    cluster = Cluster()
    cluster.router.answers = {P: native(), SPARE: native(SPARE), D: engine(D, "decode")}
    cluster.registry.list(D, engine(D, "decode"), source="hand", api_key="sesame")
    cluster.run(1, beats=[P, SPARE])
    assert [cluster.state(url) for url in (P, SPARE, D)] == ["ready"] * 3
    cluster.history.clear()
    return cluster


def test_a_router_with_a_working_registry_probes_nothing(cluster):
    cluster.run(20, beats=[P, SPARE])
    assert (cluster.router.probes, cluster.poll().workers) == ([], ())


def test_a_router_with_no_registry_follows_deaths_and_returns_by_itself(cluster):
    cluster.view.lose_registry(cluster.router.now)
    cluster.router.run(60)
    assert cluster.never_lost()
    assert cluster.view.workers[id_of(D)].api_key == SecretStr("sesame")
    cluster.router.answers |= {P: REFUSED, D: REFUSED}
    cluster.router.run(6)
    assert (cluster.state(P), cluster.state(D)) == ("dead", "dead")
    cluster.router.answers |= {P: native(boot="2"), D: engine(D, "decode")}
    cluster.router.run(3)
    assert (cluster.state(P), cluster.state(D)) == ("ready", "ready")


def test_a_registry_that_missed_a_restart_does_not_bring_back_the_old_start(cluster):
    cluster.registry.answers[P] = REFUSED
    cluster.registry.table.drain(id_of(P), cluster.registry.now)
    cluster.poll()
    cluster.view.lose_registry(cluster.router.now)
    cluster.router.answers[P] = native(boot="2")
    cluster.router.run(6)
    assert cluster.state(P) == "ready"
    cluster.history.clear()

    cluster.poll()
    assert cluster.never_lost() and cluster.view.workers[id_of(P)].boot_id == "2"

    cluster.registry.hear(P, boot="2")
    cluster.poll()
    assert cluster.never_lost() and cluster.router.table.workers == {}


def test_a_drained_engine_stays_out_while_the_registry_is_down(cluster):
    cluster.registry.table.drain(id_of(D), cluster.registry.now)
    cluster.poll()
    cluster.view.lose_registry(cluster.router.now)
    cluster.router.run(60)
    assert cluster.state(D) == "draining"


def test_a_registry_that_has_just_started_changes_nothing_that_the_router_knows(cluster):
    cluster.restart_registry()
    cluster.registry.hear(P, tp=2, nnodes=2, node=1)
    cluster.registry.list(D, engine(D, "decode"))
    cluster.run(1, settled=False)
    cluster.run(1, settled=False, beats=[P, SPARE])
    cluster.run(1, beats=[P, SPARE])
    assert cluster.never_lost()
    assert cluster.router.table.workers == {}


def test_a_new_worker_is_used_before_the_registry_has_settled(cluster):
    cluster.restart_registry()
    cluster.router.answers["http://new:1"] = native("http://new:1")
    cluster.run(0.2, settled=False, beats=["http://new:1"])
    assert cluster.state("http://new:1") == "ready"


def test_what_a_new_registry_leaves_out_is_gone_unless_it_is_the_last_of_its_kind(cluster):
    cluster.restart_registry()
    cluster.run(10, beats=[P])
    assert [cluster.state(url) for url in (P, SPARE, D)] == ["ready", None, "ready"]
    assert [worker.url for worker in cluster.view.kept()] == [D]
    cluster.router.answers[D] = REFUSED
    cluster.run(6, beats=[P])
    assert cluster.state(D) is None


def test_an_operators_removal_of_the_last_one_is_obeyed_even_after_a_lost_connection(cluster):
    cluster.view.lose_registry(cluster.router.now)
    cluster.registry.table.remove(id_of(D), cluster.registry.now)
    cluster.cursor = ""
    cluster.poll()
    assert cluster.state(D) is None


@pytest.mark.parametrize("cut", [SILENT, REFUSED])
def test_a_registry_that_is_cut_off_from_the_workers_takes_none_of_them_down(cluster, cut):
    cluster.registry.answers = dict.fromkeys([P, SPARE, D], cut)
    cluster.run(320)
    assert (cluster.registry[P], cluster.registry[D].state) == (None, "dead")
    assert cluster.never_lost()


def test_a_registry_that_is_cut_off_from_a_follower_does_not_take_its_leader_down():
    cluster, follower = Cluster(), "http://follower:1"
    cluster.router.answers = {P: engine(nnodes=2), follower: stub(follower)}
    cluster.registry.list(P, engine(nnodes=2))
    cluster.registry.list(follower, stub(follower), leader=P)
    cluster.run(1)
    cluster.history.clear()
    cluster.registry.answers[follower] = SILENT
    cluster.run(60)
    assert cluster.registry[P].state == "dead"
    assert "path from the registry" in cluster.registry[P].reason
    assert all(worker.routable for worker in cluster.history if worker.url == P)


def test_a_new_registry_that_meets_another_pod_behind_a_url_shows_no_restart():
    cluster = Cluster()
    cluster.router.answers[D] = engine(D, "both", boot_id="1")
    cluster.registry.list(D, engine(D, "both", boot_id="1"))
    cluster.run(1)
    cluster.restart_registry()
    cluster.registry.list(D, engine(D, "both", boot_id="2"))
    cluster.run(1, settled=False)
    cluster.run(6)
    assert {worker.boot_id for worker in cluster.history} <= {"", "1"}
    cluster.registry.answers[D] = engine(D, "both", boot_id="3")
    cluster.run(6)
    assert cluster.view.workers[id_of(D)].boot_id == "3"


def test_the_routers_own_look_adds_little_to_the_time_that_a_freeze_takes(cluster):
    cluster.registry.answers[P] = cluster.router.answers[P] = SILENT
    cluster.run(4.8, beats=[SPARE])
    assert cluster.state(P) == "dead"


def test_a_cursor_older_than_the_remembered_removals_gets_everything(cluster):
    for number in range(MAX_REMOVALS + 1):
        cluster.registry.list(url := f"http://passing-{number}:1")
        cluster.registry.table.remove(id_of(url), cluster.registry.now)
    changes = cluster.poll()
    assert (changes.whole, len(changes.workers), len(changes.removed)) == (True, 3, MAX_REMOVALS)


@pytest.mark.parametrize(("listed", "shown"), [(None, 9001), (7000, 7000)])
def test_with_no_registry_a_new_start_has_its_own_bootstrap_port_unless_one_was_listed(
    listed, shown
):
    cluster = Cluster()
    cluster.registry.list(P, native(bootstrap_port=8998), bootstrap_port=listed)
    cluster.run(1)
    cluster.view.lose_registry(cluster.router.now)
    cluster.router.answers[P] = native(boot="2", bootstrap_port=9001)
    cluster.router.run(3)
    worker = cluster.view.workers[id_of(P)]
    assert (worker.boot_id, worker.bootstrap_port) == ("2", shown)


@pytest.mark.parametrize("answer", [engine(), native()])
def test_a_worker_that_kubernetes_holds_back_stays_so_with_no_registry(answer):
    cluster, spec = Cluster(), WorkerSpec(url=P)
    cluster.registry.answers = cluster.router.answers = {P: answer}
    cluster.registry.table.enlist(Listing(spec, "starting", "node 1 has no pod"), "kubernetes", 0)
    cluster.run(5)
    cluster.view.lose_registry(cluster.router.now)
    cluster.router.run(30)
    assert cluster.state(P) == "starting"
    cluster.registry.table.enlist(Listing(spec), "kubernetes", cluster.registry.now)
    cluster.run(1)
    assert cluster.state(P) == "ready"
