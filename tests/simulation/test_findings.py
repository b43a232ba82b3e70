"""Faults that the simulation has found. Any change alters a seed's history, so each has a test."""

import json

from pdcore.errors import ApiError
from router.dialects.errors import read_failure
from tests.router.scheduler.virtual import Cluster


def test_an_expired_room_is_not_blamed_on_the_worker_that_came():
    error = ApiError(504, "room_expired", "the prefill leg never joined", owner="router")

    failure = read_failure("decode", "http://d1:1", 504, json.dumps(error.body()).encode())

    assert failure.owner == "link"


def test_nothing_is_held_while_no_speed_is_known():
    cluster = Cluster("p1", "d1").warm()
    cluster.placer.fleet.pools["m"].rate = 0.0

    for _ in range(20):
        cluster.ask(10_000)

    assert not cluster.scheduler.waiting
