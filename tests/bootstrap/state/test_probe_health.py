"""Third-party engines and their followers in the table."""

import itertools
import math

import pytest

from bootstrap.specs import Listing, WorkerSpec
from bootstrap.state.groups import ASSUMED
from bootstrap.state.probe_results import ProbeResult
from bootstrap.state.schedule import MAX_STARTS
from pdcore.errors import ApiError
from tests.bootstrap.virtual import REFUSED, SILENT, D, P, World, engine, id_of, stub

P1, Q, Q1 = "http://prefill-1:1", "http://other:1", "http://other-1:1"
FAILING = ProbeResult("failing", "GET /health_generate: status 503")
TWO_NODES = {"tp_size": 2, "nnodes": 2}


@pytest.fixture
def world():
    world = World()
    world.list(P, engine(**TWO_NODES), worker_type="prefill")
    world.run(0.2)
    assert world[P].state == "ready"
    return world


def working(verdict):
    counter = itertools.count()
    return lambda: ProbeResult(verdict, "slow", work_done=next(counter))


def test_one_refusal_takes_it_out_and_two_good_probes_bring_it_back(world):
    world.answers[P] = REFUSED
    world.run(5)
    assert (world[P].state, world[P].incident.cause.kind) == ("dead", "unreachable")
    world.answers[P], before = engine(), len(world.probes)
    while world[P].state == "dead":
        world.run(0.1)
    assert len(world.probes) - before == 2
    assert (world[P].incident, len(world.incidents)) == (None, 1)


@pytest.mark.parametrize(("result", "kind"), [(FAILING, "stuck"), (SILENT, "silent")])
def test_three_failures_in_a_row_take_it_out(world, result, kind):
    answers = iter([result, result, engine(), result, result, result])
    world.answers[P], before = lambda: next(answers, REFUSED), len(world.probes)
    while world[P].state == "ready":
        world.run(0.1)
    assert len(world.probes) - before in (6, 7)
    world.run(10)
    assert [incident.cause.kind for incident in world.incidents] == [kind]
    assert result.reason in world[P].reason


@pytest.mark.parametrize("verdict", ["busy", "failing"])
def test_an_engine_that_fails_its_checks_while_it_computes_is_never_ejected(world, verdict):
    world.answers[P] = working(verdict)
    world.run(1000)
    assert world.states(P) == ["starting", "ready"]
    assert world[P].reason == "busy: slow"


def test_an_engine_that_shows_life_but_finishes_nothing_is_stuck_until_it_does(world):
    world.answers[P] = ProbeResult("busy", "slow", work_done=7)
    world.run(115)
    assert world[P].state == "ready"
    world.run(100)
    assert world.states(P)[-2:] == ["ready", "dead"]
    assert "finished no work for 120 s" in world[P].reason
    world.answers[P] = working("busy")
    world.run(20)
    assert world[P].state == "ready"


def test_an_engine_that_shuts_down_keeps_its_streams_and_leaves_no_incident(world):
    world.answers[P] = working("unready")
    world.run(200)
    assert world[P].state == "draining"
    world.answers[P] = REFUSED
    world.run(1)
    assert (world[P].state, world[P].reason, world.incidents) == ("dead", "stopped", ())


def test_one_that_never_comes_up_says_why_and_may_still_come():
    world = World(startup_timeout=10)
    world.list(P)
    world.run(9)
    assert (world[P].state, world[P].reason) == ("starting", "connection refused")
    world.run(2)
    assert (world[P].reason, world.incidents) == ("not up after 10 s: connection refused", ())
    world.answers[P] = engine()
    world.run(3)
    assert world[P].state == "ready"


def test_a_wrong_role_is_reported_until_the_listing_is_put_right(world):
    world.list(P, source="hand", worker_type="decode")
    world.run(0.2)
    assert world[P].state == "misconfigured"
    assert world[P].reason == "it is listed as decode, but runs as prefill"
    world.list(P, source="hand", worker_type="prefill")
    world.run(0.2)
    assert world[P].state == "ready"


def test_a_drain_holds_until_the_engine_restarts_or_is_posted_again(world):
    def restart():
        world.answers[P] = engine(boot_id="2")

    world.answers[P] = engine(boot_id="1")
    for undo in (lambda: world.list(P, source="hand", worker_type="prefill"), restart):
        world.table.drain(id_of(P), world.now)
        world.run(60)
        assert world[P].state == "draining"
        undo()
        world.run(6)
        assert world[P].state == "ready"


def test_with_checks_disabled_only_a_suspicion_causes_a_probe():
    world = World(check_interval=math.inf)
    world.list(P, engine())
    world.run(1)
    world.answers[P] = REFUSED
    world.run(100)
    assert (world[P].state, len(world.probes)) == ("ready", 1)
    world.table.suspect(id_of(P), world.now)
    world.run(0.1)
    assert world[P].state == "dead"


def test_the_answer_to_a_probe_of_a_removed_worker_is_dropped(world):
    [probe] = world.table.tick(10)
    world.table.remove(id_of(P), 10)
    world.table.report(probe, engine(), 10)
    assert world[P] is None


def test_a_long_list_is_probed_over_several_ticks_and_none_is_left_out():
    world = World()
    for url in (urls := [f"http://engine-{number}:1" for number in range(1000)]):
        world.list(url, engine(url))
    world.run(0.1)
    assert len(world.probes) == MAX_STARTS
    world.run(0.9)
    assert all(world[url].state == "ready" for url in urls)


def test_a_follower_is_a_node_of_the_only_worker_that_lacks_one_and_its_death_ends_that(world):
    world.list(D, engine(D, "decode", **TWO_NODES), worker_type="decode")
    world.list(P1, stub(P1), worker_type="prefill")
    world.run(1)
    assert (world[P1].state, world[P1].leader, world[P1].routable) == ("follower", id_of(P), False)
    assert [node.url for node in world[P].nodes] == [P, P1]
    world.answers[P1] = REFUSED
    world.run(60)
    assert (world[P].state, world[D].state) == ("dead", "ready")
    assert [rank.state for rank in world[P].ranks] == ["stopped", "failed"]
    assert [str(each) for each in world.incidents] == [
        f"worker {P}: node 1 failed: its follower at {P1} is gone: connection refused"
    ]
    world.answers[P1] = stub(P1)
    world.run(4)
    assert world[P].state == "ready"


def test_a_follower_that_dies_as_its_leader_is_delisted_does_not_bring_that_back(world):
    world.list(P1, stub(P1), worker_type="prefill")
    world.run(1)
    world.table.suspect(id_of(P1), world.now)
    [probe] = [each for each in world.table.tick(world.now + 1) if each.spec.url == P1]
    world.table.delist(id_of(P), "flag", world.now)
    world.table.report(probe, REFUSED, world.now + 1)
    world.run(400)
    assert world[P] is None


def test_a_leader_that_restarts_is_not_held_down_by_its_old_follower(world):
    world.list(P1, stub(P1), worker_type="prefill")
    world.run(1)
    world.answers[P1] = REFUSED
    world.run(2)
    world.answers[P] = REFUSED
    world.run(2)
    world.answers[P] = engine(**TWO_NODES)
    world.list(Q1, stub(Q1), worker_type="prefill")
    world.run(3)
    assert (world[P].state, len(world.incidents)) == ("ready", 1)


def test_with_two_possible_leaders_none_is_guessed_until_one_is_named(world):
    world.list(Q, engine(Q, **TWO_NODES), worker_type="prefill")
    for url in P1, Q1:
        world.list(url, stub(url), worker_type="prefill")
    world.run(1)
    assert (world[P1].leader, world[Q1].leader) == ("", "")
    assert 'post it again with "leader"' in world[P1].reason
    world.list(Q1, source="hand", worker_type="prefill", leader=Q)
    world.run(1)
    assert (world[P1].leader, world[Q1].leader) == (id_of(P), id_of(Q))


def test_a_leader_deduced_for_certain_survives_the_coming_of_another(world):
    world.list(P1, stub(P1), worker_type="prefill")
    world.run(1)
    world.list(Q, engine(Q, **TWO_NODES), worker_type="prefill")
    world.list(Q1, stub(Q1), worker_type="prefill")
    world.run(1)
    assert (world[P1].leader, world[Q1].leader) == (id_of(P), id_of(Q))


def test_a_guess_made_while_another_leader_was_still_starting_is_withdrawn(world):
    world.list(Q, worker_type="prefill")
    world.list(Q1, stub(Q1), worker_type="prefill")
    world.run(1)
    world.answers[Q] = engine(Q, **TWO_NODES)
    world.run(2)
    assert world[Q1].leader == ""


def test_a_follower_that_opens_no_port_takes_nothing_out(world):
    world.list(P1, leader=P)
    world.run(2000)
    assert (world[P].state, world[P1].state, world.incidents) == ("ready", "follower", ())
    with pytest.raises(ApiError, match=f"drain its leader, {P}"):
        world.table.drain(id_of(P1), world.now)


def test_a_vllm_decode_that_shows_no_connector_takes_that_of_its_models_prefills():
    world = World()
    world.list(D, engine(D, "decode", "vllm-nixl", metadata={ASSUMED: "true"}))
    world.list(P, engine(P, "prefill", "vllm-mooncake"))
    world.run(1)
    assert world[D].dialect == "vllm-mooncake"


def test_kubernetes_can_hold_a_healthy_worker_back_and_owns_what_it_lists(world):
    spec = WorkerSpec(url=P, worker_type="prefill")
    world.table.reconcile([Listing(spec, "starting", "no pod", (1,))], "kubernetes", world.now)
    assert (world[P].state, world[P].reason) == ("starting", "no pod")
    assert [rank.state for rank in world[P].ranks] == ["ready", "missing"]
    with pytest.raises(ApiError, match="drain it, or delete its pod"):
        world.table.remove(id_of(P), world.now)
    world.table.reconcile([], "kubernetes", world.now)
    assert world[P].state == "ready"
