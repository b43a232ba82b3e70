"""To see a failing seed's history: python -m benchmarks.promises.simulation --replay SEED."""

import logging
import os
import subprocess
import sys

import pytest

from testing.simulation.bugs import BUGS, first_seed_to_catch
from testing.simulation.scenario import FAULTS, PHASES, simulate


@pytest.fixture(autouse=True)
def no_logs():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_three_hundred_histories_keep_every_promise():
    faults, changes = [], []
    for seed in range(300):
        try:
            cluster = simulate(seed)
        except Exception as error:
            error.add_note(f"in seed {seed}")
            raise
        faults += cluster.faults
        changes += cluster.changes

    assert {fault.kind for fault in faults} == set(FAULTS)
    assert {fault.phase for fault in faults} == set(PHASES)
    assert {change.phase for change in changes} == {*PHASES, "balancer"}


@pytest.mark.parametrize("seed", [5821, 22020])
def test_rare_histories_keep_every_promise(seed):
    """Two heartbeats outlive their worker; every worker changes its role with the registry away."""
    assert simulate(seed).router.requests


def test_a_router_that_cannot_learn_of_any_new_decode_refuses_requests_and_then_recovers():
    cluster = simulate(28865)
    assert any(change.blinded_the_router for change in cluster.changes)
    requests = cluster.router.requests
    assert any(request.found_no_worker for request in requests)
    assert requests[-1].ends == ["finished"]


def test_a_seed_replays_exactly_even_in_another_process():
    program = "from testing.simulation.scenario import simulate as s; print(s(11).world.digest)"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}

    other = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, check=True
    )

    assert int(other.stdout) == simulate(11).world.digest != simulate(12).world.digest


@pytest.mark.parametrize("name", BUGS)
def test_the_checker_catches_a_planted_bug(name):
    assert first_seed_to_catch(name, range(300)) is not None
