"""A router inside another program, and a policy of one's own."""

import asyncio
import math
import signal
from pathlib import Path

import pytest

from pdcore.errors import FatalError
from router.main import running_router
from router.upstream import Upstreams
from testing.waiting import until
from tests.router.puppets import hold

QUICK = ("--worker-startup-check-interval", 0.05, "--health-success-threshold", 1)
FAULTS = {
    "raises": lambda choice: 1 / 0,
    "exits": lambda choice: exit(1),
    "nothing": lambda choice: None,
    "a-target": lambda choice: choice.targets[0],
    "too-few": lambda choice: choice.targets.clear() or [],
    "endless": lambda choice: iter(lambda: 1, 0),
    "nan": lambda choice: [math.nan] * len(choice.targets),
    "words": lambda choice: ["best"] * len(choice.targets),
}


def named_worker(choice):
    """Prefers the worker whose URL is the routing key, unless that names a fault."""
    if fault := FAULTS.get(key := choice.request.routing_key):
        return fault(choice)
    return [target.worker.url != key for target in choice.targets]


async def awaited(choice):
    return []


async def test_a_policy_of_ones_own_chooses_and_its_faults_cost_no_request(stage, caplog):
    urls = [(await stage.add("null")).url for _ in range(3)]
    policy = ("--policy", "tests.router.test_embedding:named_worker")
    async with running_router("--worker-urls", *urls, *policy, *QUICK) as router:
        stage.url = router.url
        await until(lambda: sum(w.routable for w in router.directory.workers.values()) == 3)
        for url in urls * 2:
            call = await stage.ask(headers={"x-smg-routing-key": url})
            assert call.headers["x-pdgate-decode"] == url
        for fault in FAULTS:
            assert (await stage.ask(headers={"x-smg-routing-key": fault})).text == "ok"
        async with stage.http.get(router.url + "/metrics") as reply:
            assert f"policy_failures_total {len(FAULTS)}.0" in await reply.text()
    assert caplog.text.count("least_work chose instead") == 1 and "ZeroDivisionError" in caplog.text


async def test_the_policy_in_the_manual_works(stage, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "scheduling.md").read_text()
    (tmp_path / "mine.py").write_text(page.partition("```python")[2].partition("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    workers = [await stage.add("null") for _ in range(2)]
    stage.script("null", hold)
    flags = ("--policy", "mine:fewest_requests", "--worker-urls", *(w.url for w in workers))
    async with running_router(*flags, *QUICK, "--shutdown-grace-period-secs", 0) as router:
        stage.url = router.url
        await until(lambda: sum(w.routable for w in router.directory.workers.values()) == 2)
        for _ in range(6):
            stage.ask()
        await until(lambda: len(stage.legs) == 6)
        assert [len(worker.legs) for worker in workers] == [3, 3]
        async with stage.http.get(router.url + "/metrics") as reply:
            assert "policy_failures_total 0.0" in await reply.text()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("no_such_package.module:choose", "No module named 'no_such_package'.*PYTHONPATH"),
        ("math:choose", "has no attribute 'choose'"),
        ("math:pi", "not a callable"),
        ("math:pow", "missing a required argument"),
        ("tests.router.test_embedding:awaited", "must not be async"),
        ("policies/mine.py:choose", "--decode-policy: .*package.module:function"),
    ],
)
async def test_a_policy_that_cannot_be_loaded_stops_the_start(name, problem):
    with pytest.raises(FatalError, match=problem):
        async with running_router("--decode-policy", name):
            pass


async def test_an_embedded_router_drains_and_leaves_nothing_behind(stage, tmp_path):
    worker = await stage.add("null")
    worker.script = hold
    (path := tmp_path / "router.yaml").write_text(f"worker_urls: [{worker.url}]\n")
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)]

    async with running_router("--config", path, *QUICK) as router:
        await router.ready()
        assert handlers == [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)]
        stage.url = router.url
        call = stage.ask(stream=True)
        leg = await stage.next_leg("null")
        asyncio.get_running_loop().call_soon(leg.finish, "ok")

    assert (await call).text == "ok"
    await leg.closed()
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", int(router.url.rpartition(":")[2]))


async def test_waiting_for_a_model_ends_with_the_reason():
    async with running_router() as router:
        with pytest.raises(FatalError, match="no worker can serve"):
            await router.ready(timeout=0)


async def test_the_block_is_interrupted_if_the_router_can_no_longer_keep_deadlines(monkeypatch):
    with pytest.raises(FatalError, match="stopped after an internal error"):
        async with asyncio.timeout(60), running_router():
            monkeypatch.setattr(Upstreams, "sweep", lambda upstreams, now: 1 / 0)
            await asyncio.Event().wait()


async def test_a_timeout_of_the_programs_own_is_not_taken_for_a_fault_of_the_router():
    with pytest.raises(TimeoutError):
        async with running_router(), asyncio.timeout(0):
            await asyncio.Event().wait()


async def test_a_router_with_no_workers_repeats_only_the_start_of_a_huge_model_name(stage):
    async with running_router() as router:
        stage.url = router.url
        call = await stage.ask(model="m" * 2**20)
    assert call.error["code"] == "no_worker_available" and len(call.raw) < 2**10
