"""Whatever a client sends to the registry, it costs a bounded amount and gets a typed answer."""

import asyncio
import codecs
import contextlib
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from bootstrap.api import listings, pacing
from bootstrap.api.app import MAX_HEARTBEAT_VALUES
from bootstrap.api.pacing import MAX_WAITING, Pacer
from bootstrap.api.status import Status, status_of
from bootstrap.records import Heartbeat, LinkStatus, Load, Suspicion
from bootstrap.specs import Listing, WorkerSpec, ignored_fields
from pdcore.bodies import parse_object, validate
from pdcore.errors import ApiError
from pdcore.serving import json_response
from pdgate.status_text import render
from tests.bootstrap.api.test_routes import nowhere, put
from tests.bootstrap.servers import RegistryServer
from tests.bootstrap.virtual import P, World, beat, id_of, incident

LINK = LinkStatus(peer="p:1", peer_id=id_of(P), state="broken")
BEAT = beat(tp=2, links=[LINK], load=Load(total_tokens=1), incident=incident(0, then=[1]))
SPEC = {"url": P, "role": "decode", "bootstrap_port": 1, "leader": "l:1", "node_rank": 1}
SPEC |= {"dialect": "sglang", "api_key": "k", "model_id": "m", "generates": True, "cost": 1}
WORDS = ["failed", "stopped", "draining", "both", "none", "missing", "x" * 5000, "\x1b\n"]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([*WORDS, -1, 0, 256, 2**63 - 1, 10**400, 1e308, -1e308])
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=2,
)
QUICK = settings(max_examples=200, deadline=None, database=None, derandomize=True)


def places(value):
    """Every container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def spoilt(draw, good):
    """A good body, with a few of its values replaced."""
    fields = json.loads(json.dumps(good))
    for _ in range(draw(st.integers(1, 2))):
        spots = list(places(fields))
        container, key = spots[draw(st.integers(0, len(spots) - 1))]
        container[key] = draw(VALUES)
    return json.dumps(fields).encode()


@contextlib.contextmanager
def taken_or_refused(world):
    """Either the body is refused as the client's fault, or every view of the table still works."""
    try:
        yield
    except ApiError as error:
        assert 400 <= error.status < 500
        assert len(error.message) < 1000
    world.run(0.2)
    json_response(listings.workers(world.table.workers, True))
    status = status_of(world.table.workers, world.incidents, [], True)
    lines = render(Status.model_validate_json(status.model_dump_json()), colour=False)
    assert all(line.isprintable() for line in lines)
    assert all(len(worker.ranks) <= 256 for worker in world.table.workers.values())


@QUICK
@given(spoilt(BEAT.model_dump(mode="json")))
def test_any_heartbeat_is_taken_or_refused(raw):
    with taken_or_refused(world := World()):
        world.table.heartbeat(validate(Heartbeat, parse_object(raw)), 0)


@QUICK
@given(spoilt(SPEC) | st.binary(max_size=20))
def test_any_posted_worker_is_taken_or_refused(raw):
    with taken_or_refused(world := World()):
        spec = validate(WorkerSpec, fields := parse_object(raw))
        assert set(ignored_fields(fields)) <= {"cost"}
        assert WorkerSpec.model_validate(spec.revealed()) == spec
        world.table.enlist(Listing(spec), "hand", 0)


@QUICK
@given(spoilt({"incident": incident(0, then=[1]).model_dump(mode="json")}))
def test_any_suspicion_is_taken_or_refused(raw):
    with taken_or_refused(world := World()):
        world.hear()
        world.table.suspect(id_of(P), 0, validate(Suspicion, parse_object(raw)).incident)


@pytest.mark.parametrize("path", ["ranks", "links", "incident.consequences"])
def test_a_list_of_wrong_entries_makes_errors_for_the_first_only(path):
    fields = BEAT.model_dump(mode="json")
    (fields["incident"] if "." in path else fields)[path.rpartition(".")[2]] = [5] * 200
    with pytest.raises(ValidationError) as raised:
        Heartbeat.model_validate(fields)
    assert raised.value.error_count() == 1


async def test_sizes_are_checked_before_the_work_is_done(start, monkeypatch):
    registry, url = await start(RegistryServer()), nowhere()
    full = beat(url, tp=256, links=[LINK] * 4096, incident=incident(0, then=range(256)))
    assert (await put(registry, full)).status_code == 200
    fields = beat(url).model_dump(mode="json")
    for change, said in [
        ({"worker": fields["worker"] | {"tp_size": 256, "pp_size": 256}}, "at most 256"),
        ({"load": {"used_tokens": 10**30}}, "load.used_tokens"),
    ]:
        reply = await registry.call("PUT", "/ranks", json=fields | change)
        assert (reply.status_code, said in reply.text) == (400, True)
    monkeypatch.delattr(pacing, "parse_object")
    body = json.dumps(fields | {"ranks": [0] * MAX_HEARTBEAT_VALUES})
    for method, path in [
        ("PUT", "/ranks"),
        ("POST", "/workers"),
        ("PUT", f"/workers/{url}"),
        ("POST", f"/workers/{url}/check"),
    ]:
        reply = await registry.call(method, path, content=body)
        assert (reply.status_code, "JSON values" in reply.text) == (413, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_a_heartbeat_is_accepted_in_any_encoding_and_with_nulls(start, encoding):
    registry, url = await start(RegistryServer()), nowhere()
    text = json.dumps(beat(url).model_dump(mode="json") | {"load": None, "later": [1.5]})
    reply = await registry.call("PUT", "/ranks", content=codecs.encode(text, encoding))
    assert (reply.status_code, registry.find(url).model) == (200, "m")


async def test_a_flood_of_costly_work_leaves_the_loop_turns_and_its_queue_is_bounded():
    def costly():
        until = time.thread_time() + 2 * pacing.FREE_S
        while time.thread_time() < until:
            pass
        order.append("costly")

    async def heartbeats():
        while True:
            order.append("heartbeat")
            await asyncio.sleep(0)

    pacer, order, beating = Pacer(), [], asyncio.create_task(heartbeats())
    flood = [asyncio.create_task(pacer.run(costly)) for _ in range(MAX_WAITING + 2)]
    await flood[4]
    for task in (beating, *flood):
        task.cancel()
    *_, refused = await asyncio.gather(beating, *flood, return_exceptions=True)
    assert (refused.status, refused.code) == (503, "registry_busy")
    assert "costly costly" not in " ".join(order)
