"""Today's services have every route, reply field and metric that the release's had."""

import asyncio

import pytest

from testing.cluster import Cluster
from tests.compat import spy
from tests.compat.release import recorded
from tests.compat.surface import Survey, fields_of, lost, parse


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("survey")) as cluster:
        return asyncio.run(Survey(cluster, prepare=spy.install).run())


@pytest.mark.parametrize("kind", ["routes", "replies", "metrics"])
def test_nothing_that_the_release_served_is_lost(today, kind):
    missing = lost(parse(recorded(f"{kind}.txt")), getattr(today, kind))

    assert not missing, "\n".join(f"{subject}: {facts}" for subject, facts in missing.items())


@pytest.mark.parametrize(
    ("reply", "missing"),
    [
        ({"id": "b", "note": "now set", "items": [{"n": 2.5, "more": 1}]}, []),
        ({"id": 7, "note": None, "items": [{"n": 1}]}, [".id=str"]),
        ({"id": "a", "items": [{"n": 1}]}, [".note"]),
        ({"id": "a", "note": None, "items": [{"m": 1}]}, [".items[].n", ".items[].n=num"]),
    ],
)
def test_the_guard_tells_a_lost_field_from_a_new_one(reply, missing):
    old = {"GET /": set(fields_of({"id": "a", "note": None, "items": [{"n": 1}]}))}

    assert lost(old, {"GET /": set(fields_of(reply))}).get("GET /", []) == missing
    assert lost(old, {}) == {"GET /": ["it is gone"]}
