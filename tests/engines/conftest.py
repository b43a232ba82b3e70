"""A test that takes `fleet` runs for each dialect, against its fake and its real engine.

`@pytest.mark.dialects(...)` narrows the dialects; with `real=False`, to their fakes. With
`agent=True`, the real engines serve a model that reasons and calls tools, as the fakes always can.
"""

import ssl
from pathlib import Path

import openai
import pytest

from tests.engines.fleet import RECIPES, Fleet
from tests.engines.front import Router, listing

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and quick to make
NEEDS_A_GPU = {"trtllm"}
REAL = [pytest.mark.engines, pytest.mark.timeout(1800)]


def pytest_generate_tests(metafunc):
    if "fleet" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("dialects") or pytest.mark.dialects().mark
    dialects = mark.args or list(RECIPES)
    kinds = [pytest.param((dialect, False, False), id=f"fake-{dialect}") for dialect in dialects]
    if mark.kwargs.get("real", True):
        runnable = (dialect for dialect in dialects if dialect not in NEEDS_A_GPU)
        agent = mark.kwargs.get("agent", False)
        kinds += [pytest.param((d, True, agent), id=f"real-{d}", marks=REAL) for d in runnable]
    metafunc.parametrize("fleet", kinds, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Runs the tests of one fleet in a row, so that its engines are started once."""
    places = [i for i, item in enumerate(items) if "_fleets" in getattr(item, "fixturenames", ())]
    ordered = sorted((items[i] for i in places), key=lambda item: item.callspec.params["fleet"])
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def _fleets():
    """The fleet that is running, by its kind."""
    running = {}
    yield running
    _stop(running)


def _stop(running):
    while running:
        running.popitem()[1].__exit__()


@pytest.fixture
def fleet(request, _fleets, tmp_path_factory):
    dialect, real, agent = kind = request.param
    if real and not _has_only_loopback():
        pytest.fail("real engines listen on every interface; run them with `make test-engines`")
    if kind not in _fleets:
        _stop(_fleets)
        _fleets[kind] = Fleet(tmp_path_factory.mktemp(dialect), dialect, real, agent=agent)
    yield _fleets[kind]
    for engine in _fleets[kind].engines:  # pytest shows this if the test failed
        print(f"--- {engine.log_path}, exit status {engine.status}\n{engine.log[-1000:]}")


@pytest.fixture
async def front(fleet, services):
    """Starts a router with these engines in its flags, and by default waits until all are ready."""
    async with openai.DefaultAsyncHttpxClient(verify=_TLS, trust_env=False) as http:

        async def start(*engines, flags=(), wait=True):
            listed = [word for engine in engines for word in listing(engine)]
            router = Router(services.folder, http, engines[0].fleet, *listed, *flags)
            services.all.append(router.start())
            await router.answers("/liveness")
            await router.finds("ready", *engines if wait else ())
            return router

        yield start


def _has_only_loopback():
    _heading, *routes = Path("/proc/net/route").read_text().splitlines() or [""]
    return not routes
