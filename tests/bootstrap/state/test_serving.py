"""Whether a model can be served."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from bootstrap.api.status import links_of, status_of
from bootstrap.records import LinkStatus, Worker
from bootstrap.state.serving import Exclusions, model_status, models_of, sidelined
from tests.bootstrap.virtual import D, P, World, engine, id_of, incident

OTHER = "http://other:1"


def status(world, **excluded):
    table = world.table
    return status_of(table.workers, [], [], True, Exclusions(**excluded), table.lost.workers())


def served(world, **excluded):
    return {model.name: model.serving for model in status(world, **excluded).models}


WORKERS = st.builds(
    Worker,
    id=st.sampled_from("abcdef"),
    url=st.just("http://w:1"),
    role=st.sampled_from(["prefill", "prefill", "decode", "decode", "both"]),
    state=st.sampled_from(["ready", "ready", "suspect", "dead", "draining"]),
    model=st.just("m"),
    dialect=st.sampled_from(["sglang", "sglang", "native"]),
    kv_format=st.sampled_from(["", "a", "b"]),
    template_fingerprint=st.sampled_from(["", "x", "y"]),
)
IDS = st.sampled_from("abcdef")


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(
    st.lists(WORKERS, max_size=6, unique_by=lambda worker: worker.id),
    st.sets(IDS, max_size=2),
    st.sets(st.tuples(IDS, IDS)),
)
def test_a_model_is_served_exactly_if_some_worker_or_pair_can_take_a_request(workers, out, cut):
    usable = [worker for worker in workers if worker.routable and worker.id not in out]
    alone = any(w.role == "both" or (w.role, w.dialect) == ("decode", "native") for w in usable)
    paired = any(
        (p.role, d.role) == ("prefill", "decode") and p.pairs_with(d) and (p.id, d.id) not in cut
        for p, d in itertools.product(usable, usable)
    )
    result = model_status("m", workers, Exclusions(out, cut))
    assert result.serving == (alone or paired)
    assert result.serving or result.note
    assert models_of(workers, Exclusions(out, cut)) == ((result,) if workers else ())


def test_what_a_router_excludes_is_named():
    world = World()
    world.list(P, engine(P))
    world.list(D, engine(D, "decode"))
    world.run(1)
    [model] = status(world, workers={id_of(D)}).models
    assert (
        model.note == f"no decode is ready (decode {D} is ready, but this router cannot reach it)"
    )
    [model] = status(world, links={(id_of(P), id_of(D))}).models
    assert (model.serving, f"such as {P} to {D}" in model.note) == (False, True)


def test_an_adapter_is_served_only_by_the_workers_that_list_it():
    world = World()
    world.list(P, engine(P, "both", served_names=("m", "lora")))
    world.list(D, engine(D, "both", served_names=("m",)))
    world.run(1)
    assert served(world) == {"lora": True, "m": True}
    assert served(world, workers={id_of(P)}) == {"lora": False, "m": True}


def test_a_model_whose_last_worker_stopped_is_not_served_until_that_is_forgotten():
    world = World()
    world.hear(OTHER, role="both", model="other")
    world.hear(role="both", state="stopped")
    assert (status(world).serving, served(world)) == (False, {"m": False, "other": True})
    assert status(world).models[0].note == f"no worker is ready ({P} is stopped)"
    world.run(11, lambda: world.hear(OTHER, role="both", model="other"))
    assert (status(world).serving, served(world)) == (True, {"other": True})


def test_a_model_that_crashed_stays_unserved_until_it_has_a_worker_or_is_retired():
    world = World(forget_dead=1)
    for url, model in (P, "m"), (D, "retired"):
        world.hear(url, role="both", model=model, state="failed", incident=incident(0, url=url))
    world.run(5)
    assert (world.table.workers, served(world)) == ({}, {"m": False, "retired": False})
    assert "rank 0 failed in prefill: boom" in status(world).models[0].note
    assert f"DELETE /workers/{id_of(D)}" in status(world).problems[1]
    world.table.remove(id_of(D), world.now)
    world.hear(OTHER, role="both")
    assert (served(world), status(world).problems) == ({"m": True}, ())


def test_a_decode_that_fits_no_prefill_is_sidelined():
    world = World()
    world.hear(kv_format="old")
    world.hear(D, role="decode", kv_format="old")
    world.hear(OTHER, role="decode", kv_format="new")
    [(worker_id, why)] = sidelined(world.table.workers.values()).items()
    assert worker_id == id_of(OTHER)
    assert why.endswith(f"it has dialect native with new, but {P} has dialect native with old")


def test_a_broken_link_is_a_fault_only_while_its_prefill_is_ready():
    world = World()
    world.hear(D, role="decode", links=[LinkStatus(peer="p:2", peer_id=id_of(P), state="broken")])
    for boot, state, shown in [("1", "draining", 0), ("2", "starting", 0), ("2", "ready", 1)]:
        world.hear(boot=boot, state=state)
        assert len(links_of(world.table.workers)) == shown
