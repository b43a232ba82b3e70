"""Native workers in the table."""

import pytest

from bootstrap.records import LinkStatus, Load
from bootstrap.state.incidents import MAX_INCIDENTS
from bootstrap.state.probe_results import ProbeResult
from pdcore.errors import ApiError, Cause
from tests.bootstrap.virtual import SILENT, D, P, World, beat, engine, id_of, incident, native

ALIAS = "http://alias:1"


@pytest.fixture
def world():
    return World()


def test_a_worker_that_beats_stays_ready_and_is_never_probed(world):
    world.run(60, world.hear)
    assert (world.states(P), world.probes) == (["ready"], [])


def test_a_worker_is_ready_only_with_every_rank_and_names_the_rest(world):
    world.hear(tp=4, nnodes=2, late=(2, 3))
    assert world[P].state == "starting"
    assert world[P].reason == "waiting for rank 2 on node 1 (missing), rank 3 on node 1 (missing)"
    world.hear(tp=4, nnodes=2)
    assert world[P].state == "ready"


def test_a_follower_can_neither_make_its_worker_ready_nor_keep_it_alive(world):
    world.hear(tp=2, nnodes=2, node=1)
    assert (world[P].state, world[P].reason) == ("starting", "waiting for its leader, node 0")
    world.hear(tp=2, nnodes=2)
    assert [node.node_rank for node in world[P].nodes] == [0, 1]
    world.run(3, lambda: world.hear(tp=2, nnodes=2, node=1))
    assert world[P].state == "dead"
    assert [rank.state for rank in world[P].ranks] == ["failed", "stopped"]


def test_a_frozen_leader_is_suspect_after_2_s_and_dead_within_5(world):
    world.hear()
    world.answers[P] = SILENT
    world.run(1.9)
    assert world[P].state == "ready"
    world.run(2.5)
    assert (world[P].state, world[P].routable) == ("suspect", True)
    world.run(0.2)
    assert (world[P].state, world[P].incident.cause.kind) == ("dead", "silent")
    world.hear()
    assert world[P].state == "ready"
    assert len(world.incidents) == 1


def test_a_killed_leader_is_dead_at_the_tick_after_a_suspicion(world):
    world.hear()
    world.table.suspect(id_of(P), world.now)
    world.run(0.1)
    assert world[P].reason == "node 0 failed: connection refused"


def test_a_worker_whose_heartbeats_are_lost_but_that_answers_stays_routable(world):
    world.hear()
    world.answers[P] = native()
    world.run(30)
    assert world.states(P) == ["ready", "suspect", "ready"]


@pytest.mark.parametrize("verdict", ["failing", "misconfigured", "unready", "void"])
def test_a_passing_error_is_no_death(world, verdict):
    world.hear()
    world.answers[P] = ProbeResult(verdict, "hiccup")
    world.table.suspect(id_of(P), world.now)
    world.run(4)
    world.hear()
    assert "dead" not in world.states(P)


def test_a_probe_that_began_before_a_heartbeat_does_not_count(world):
    world.hear()
    [probe] = world.table.tick(2.0)
    world.table.heartbeat(beat(), 2.1)
    world.table.report(probe, ProbeResult("refused", "connection refused"), 2.2)
    assert world[P].state == "ready"


def test_a_storm_of_suspicion_costs_few_probes(world):
    world.hear()
    world.answers[P] = native()
    for _ in range(10):
        for _ in range(1000):
            world.table.suspect(id_of(P), world.now)
        world.run(0.1)
    assert 0 < len(world.probes) <= 10


def test_a_late_heartbeat_undoes_no_newer_one(world):
    early = beat(load=Load(running=1))
    world.hear(state="draining")
    world.table.heartbeat(early, world.now)
    assert (world[P].state, world[P].load.running) == ("draining", 0)


def test_the_later_start_wins_and_inherits_nothing(world):
    world.hear(boot="1", links=[LinkStatus(peer="x:1", state="broken")])
    world.table.drain(id_of(P), world.now)
    assert not world.hear(boot="2").drain
    with pytest.raises(ApiError, match="has started again"):
        world.hear(boot="1", state="failed", incident=incident(0))
    assert (world[P].boot_id, world[P].state, world[P].links) == ("2", "ready", ())
    assert world.incidents == (incident(0),)


def test_a_restart_with_the_clock_set_back_is_believed_after_a_probe(world):
    world.hear(boot="5")
    world.answers[P] = native(boot="3")
    with pytest.raises(ApiError):
        world.hear(boot="3")
    world.run(0.1)
    world.hear(boot="3")
    assert (world[P].boot_id, world[P].state) == ("3", "ready")
    assert world.incidents[0].cause.error == "it started again without having said why"


def test_the_first_cause_stands_and_gains_its_consequences(world):
    world.hear(tp=3)
    for account in incident(1), incident(1, then=[0, 2]), incident(0, "cancelled"), incident(1):
        world.hear(tp=3, state="failed", incident=account)
    world.hear(tp=3)
    world.run(10)
    assert world.incidents == (incident(1, then=[0, 2]),)
    assert [rank.state for rank in world[P].ranks] == ["stopped", "failed", "stopped"]


def test_the_leaders_account_replaces_a_probes_and_a_followers(world):
    shape = {"tp": 2, "nnodes": 2}
    world.hear(**shape)
    world.run(2.1)
    assert world.incidents[0].cause.kind == "unreachable"
    world.hear(**shape, node=1, state="failed", incident=incident(0, "leader gone"))
    assert world.incidents == (incident(0, "leader gone"),)
    world.hear(**shape, state="failed", incident=incident(1))
    assert world.incidents == (incident(1),)
    assert [rank.state for rank in world[P].ranks] == ["stopped", "failed"]


def test_a_leader_that_thaws_cannot_blame_the_follower_that_gave_up_on_it(world):
    shape = {"tp": 2, "nnodes": 2}
    world.hear(**shape)
    silence = Cause(kind="silent", rank=0, node_rank=0, error="silent for 3 s")
    world.hear(
        **shape, node=1, state="failed", incident=incident(0).model_copy(update={"cause": silence})
    )
    world.hear(**shape, state="failed", incident=incident(1, "its node is gone"))
    assert [each.cause for each in world.incidents] == [silence]


def test_an_incident_that_a_router_saw_ends_that_start_alone(world):
    world.answers[P] = native(boot="2")
    world.hear(boot="2")
    world.table.suspect(id_of(P), world.now, incident(0, boot="1"))
    assert world[P].state == "ready"
    world.table.suspect(id_of(P), world.now, incident(0, boot="2"))
    assert world[P].reason == "rank 0 failed in prefill: boom"


@pytest.mark.parametrize("says_so", [True, False])
def test_a_drain_ends_with_no_incident_and_the_worker_is_soon_forgotten(world, says_so):
    world.hear()
    world.table.drain(id_of(P), world.now)
    assert (world[P].state, world.hear().drain) == ("draining", True)
    world.hear(state="stopped" if says_so else "draining")
    world.run(13)
    assert world.states(P) == ["ready", "draining", "dead", None]
    assert world.incidents == ()


def test_a_worker_that_sends_no_heartbeats_is_told_to_drain_by_a_probe(world):
    world.list(P, native())
    world.run(1)
    world.table.drain(id_of(P), world.now)
    world.answers[P] = native(state="draining")
    world.run(2)
    assert [probe.drain for probe in world.probes].count(True) == 1


def test_a_dead_worker_expires_unless_someone_listed_it(world):
    world.hear(P)
    world.hear(D, role="decode")
    world.list(D)
    world.run(299)
    assert world[P].state == "dead"
    world.run(5)
    assert (world[P], world[D].state) == (None, "dead")
    assert len(world.incidents) == 2


def test_a_removed_worker_stays_out_until_it_restarts_or_is_posted(world):
    for comes_back in (lambda: world.list(P, source="hand"), lambda: world.hear(boot="2")):
        world.hear()
        world.table.remove(id_of(P), world.now)
        with pytest.raises(ApiError, match="an operator has removed"):
            world.hear()
        assert world[P] is None
        comes_back()
        assert world[P].state == "ready"


def test_a_listed_worker_is_followed_through_a_restart_by_probes_alone(world):
    world.list(P, native(boot="1"))
    world.run(5)
    del world.answers[P]
    world.run(0.6)
    assert world[P].state == "dead"
    world.answers[P] = native(boot="2")
    world.run(1.1)
    assert world.states(P) == ["starting", "ready", "dead", "ready"]


def test_another_engine_may_take_over_a_listed_address(world):
    world.list(P, native())
    world.run(1)
    world.answers[P] = engine()
    world.run(7)
    assert (world[P].state, world[P].dialect) == ("ready", "sglang")


def test_a_worker_listed_under_a_second_name_is_shown_once(world):
    world.list(ALIAS, native(), source="hand")
    world.hear(D, role="decode", links=[LinkStatus(peer="p:2", peer_id=id_of(P), state="up")])
    world.run(0.2)
    world.hear(D, role="decode", links=world[D].links)
    assert (world[ALIAS].url, world[D].links[0].peer_id) == (ALIAS, id_of(ALIAS))
    world.hear()
    assert (world[ALIAS], world[P].state) == (None, "ready")
    assert world.table.resolve(id_of(ALIAS)) == id_of(P)
    world.table.remove(id_of(ALIAS), world.now)
    world.run(1)
    assert (world[ALIAS], world[P], world.table.listed_by("hand")) == (None, None, {})


def test_a_listed_native_follower_is_shown_under_its_leader(world):
    shape = {"tp": 2, "nnodes": 2}
    world.list(f"{P}/node1", native(**shape, node=1), worker_type="prefill")
    world.run(0.3)
    assert world[f"{P}/node1"].reason == f"its leader, {P}, is not listed"
    world.answers[P] = native(**shape)
    world.hear(**shape)
    world.run(0.3)
    follower = world[f"{P}/node1"]
    assert (follower.state, follower.leader, follower.node_rank) == ("follower", id_of(P), 1)
    assert [node.url for node in world[P].nodes] == [P, f"{P}/node1"]


def test_a_wrong_role_is_reported_and_keeps_out_only_a_worker_that_was_merely_listed(world):
    world.list(P, native(), worker_type="decode")
    world.run(0.2)
    assert world[P].state == "misconfigured"
    world.hear()
    assert (world[P].state, world[P].role) == ("ready", "prefill")
    assert world[P].reason == "it is listed as decode, but runs as prefill"


def test_workers_and_incidents_are_bounded():
    world = World(max_workers=2)
    for boot in range(1000, 1000 + 2 * MAX_INCIDENTS):
        world.hear(boot=str(boot), state="failed", incident=incident(0, boot=str(boot)))
    assert len(world.incidents) == MAX_INCIDENTS
    assert world.incidents[0].boot_id == str(boot)
    world.hear(D)
    with pytest.raises(ApiError, match="limit of 2 workers"):
        world.hear(ALIAS)


def test_a_thousand_workers_are_asked_to_beat_less_and_need_no_probe(world):
    urls = [f"http://worker-{number}:1" for number in range(1000)]
    for _ in range(3):
        replies = [world.hear(url, tp=2, nnodes=2) for url in urls]
        world.run(replies[-1].interval)
    assert {reply.interval for reply in replies} == {1.0}
    assert world.hear(urls[0], tp=2, nnodes=2, node=1).interval == 2.0
    assert {worker.state for worker in world.table.workers.values()} == {"ready"}
    assert world.probes == []


@pytest.mark.parametrize("delays", [[0.5], [0.5, 0, 1], [5]])
def test_heartbeats_that_were_on_their_way_do_not_revive_a_killed_worker(delays):
    world = World()
    world.hear()
    world.table.suspect(id_of(P), world.now)
    for delay in delays:
        world.run(delay)
        world.hear()
        assert world[P].state == "dead"
    world.run(3)
    world.hear()
    assert world[P].state == "ready"


def test_a_worker_that_refused_one_probe_is_ready_as_soon_as_it_answers_another():
    world = World()
    world.hear()
    world.table.suspect(id_of(P), world.now)
    world.run(0.5)
    assert world[P].state == "dead"
    world.answers[P] = native()
    world.run(1.5, world.hear)
    assert world[P].state == "ready"


def test_a_listed_name_stands_only_for_the_worker_that_last_answered_there(world):
    pods = [f"http://pod-{number}:1" for number in range(3)]
    for boot, pod in enumerate(pods):
        world.list(ALIAS, native(pod, boot=str(boot)))
        world.run(1)
    assert [world.table.resolve(id_of(pod)) == id_of(ALIAS) for pod in pods] == [False, False, True]
