"""The tracing SDK is not ours, so a fault in recording a request must leave nothing held."""

import pytest

from router.main import running_router
from router.traffic.recorder import Recorder
from tests.router.tenants.config_file import ConfigFile, key

QUICK = ("--worker-startup-check-interval", 0.05, "--health-success-threshold", 1)


def fail(*_):
    raise RuntimeError("a fault in the tracing SDK")


def fail_at_each_attempt(recorder, route, call, headers):
    call.timeline.trace_attempt = fail


@pytest.mark.parametrize(
    ("method", "fault", "status"),
    [("finish", fail, 200), ("begin", fail, 500), ("begin", fail_at_each_attempt, 500)],
    ids=["at the end", "at the start", "at an attempt"],
)
async def test_a_recorder_that_raises_costs_no_quota_and_no_booking(
    stage, tmp_path, monkeypatch, caplog, method, fault, status
):
    worker = await stage.add("null")
    tenants = ConfigFile(tmp_path / "router.yaml").write(narrow={"max_concurrent": 1})
    flags = ("--worker-urls", worker.url, "--shutdown-grace-period-secs", 0)
    async with running_router(*flags, *tenants, *QUICK) as router:
        await router.ready()
        stage.url, router.recorder.traces = router.url, True
        monkeypatch.setattr(Recorder, method, fault)

        assert [(await stage.ask(headers=key("narrow"))).status for _ in range(2)] == [status] * 2

        async with stage.http.get(router.url + "/get_loads") as reply:
            assert [load["requests"] for load in (await reply.json())["workers"]] == [0]
    assert "a fault in the tracing SDK" in caplog.text
