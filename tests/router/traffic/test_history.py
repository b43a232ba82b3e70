"""From the recorders of several processes to one router's charts and list."""

import time

import pytest

from pdcore.errors import ApiError, Cause, Incident
from router.request.calls import Call
from router.request.timeline import AttemptTimes, ErrorSummary
from router.scheduler.shares import Share
from router.settings import RouterSettings
from router.traffic import history
from router.traffic.history import Traffic
from router.traffic.recorder import Recorder
from router.traffic.sums import OTHERS


class Router:
    """Its clock stands 30 s after the real time, at which its recorders' requests end."""

    def __init__(self):
        self.now = time.time() - 100
        self.traffic = Traffic(lambda: self.now)
        self.now += 130
        self.recorders = [Recorder(RouterSettings(), self.traffic.add) for _ in range(2)]

    def finish(self, name="r", model="m", tenant="", wait=0.1, status=200, process=0):
        now = time.monotonic()
        call = Call(name, now - wait - 1, now, None, model=model, share=Share(tenant))
        timeline = call.timeline
        timeline.read_at, timeline.prompt_tokens, timeline.cached_tokens = call.arrived, 60, 15
        timeline.attempts.append(AttemptTimes(0, "p", "d", call.arrived + wait / 2, ended=now))
        timeline.first_token_came(timeline.attempts[0], now - 1)
        failed = None if status == 200 else ApiError(status, "code", "it quotes the prompt")
        self.recorders[process].finish("/generate", call, failed, now)

    def flush(self):
        for recorder in self.recorders:
            recorder.flush()
        return self.traffic


def test_the_charts_speak_for_every_process_and_can_be_filtered():
    router = Router()
    for number in range(1, 101):
        router.finish(tenant="ab"[number % 2], wait=number / 100, process=number % 3 % 2)
    router.finish(model="other", tenant="a", status=502)
    router.finish(model="other", tenant="a", status=429)
    router.finish(model="other", tenant="a", status=499)
    traffic = router.flush()

    def total(charts, name):
        return sum(getattr(point, name) for point in charts.points if point) * charts.step

    everything = traffic.charts()
    assert [total(everything, name) for name in ("requests", "errors", "refusals")] == [103, 1, 1]
    assert total(traffic.charts(tenant="a"), "requests") == 53
    assert total(traffic.charts("m", "a"), "prompt_tokens") == 50 * 60
    assert (list(everything.models), list(everything.tenants)) == (["m", "other"], ["a", "b"])
    assert everything.points[0] is None and len(everything.points) == history.POINTS
    figures = everything.models["m"]
    assert (figures.cache_hits, figures.first_token.slowest) == (0.25, 1)
    assert figures.first_token.median == pytest.approx(0.5, rel=0.052)
    assert figures.first_token.p95 == pytest.approx(0.95, rel=0.052)
    assert figures.queue.median == pytest.approx(0.25, rel=0.052)


def test_the_routers_own_error_is_not_kept_if_it_quotes_a_workers_crash():
    cause = Cause(kind="exception", error="it quotes the prompt")
    incident = Incident(worker="http://w:1", boot_id="1", at=0, cause=cause)
    error = ApiError(503, "no_worker_available", str(cause), owner="router", incident=incident)
    assert ErrorSummary.of(error) == (503, "no_worker_available", "router", "")


def test_a_flood_of_refusals_and_names_pushes_nothing_out_and_is_bounded():
    router = Router()
    router.finish("slow", wait=6)
    router.finish("failed", status=503)
    for second in range(10):
        for number in range(200):
            router.finish(f"{second}-{number}", tenant=f"\udcff{second}-{number}", status=429)
        traffic = router.flush()
    assert traffic.find("slow").is_slow and traffic.find("failed").failure.message
    assert traffic.find("9-0").failure.message == ""
    assert len(traffic.requests()) <= history.MOST_RECORDS + 2 + 2 * history.SLOWEST_LISTED
    charts = traffic.charts()
    points = [point for point in charts.points if point and point.requests]
    assert sum(point.requests for point in points) * charts.step == pytest.approx(2002)
    assert OTHERS in charts.tenants
    assert len(charts.tenants) <= len(points) * (history.MOST_POINT_GROUPS + 1)


def test_a_tenants_refusals_take_one_line_and_can_each_be_opened():
    router = Router()
    for number in range(5):
        router.finish(str(number), status=429)
    traffic = router.flush()
    assert [record.id for record in traffic.requests()] == ["4"] and traffic.find("1")


def test_the_slowest_request_of_a_point_is_kept_for_as_long_as_the_point():
    router = Router()
    for name, wait in ("quick", 0.1), ("slowest", 0.9), ("middling", 0.5):
        router.finish(name, wait=wait)
    traffic = router.flush()
    [record] = traffic.requests()
    assert (record.id, record.is_slow) == ("slowest", False)
    assert not traffic.requests(since=record.ended_at + history.STEP_S)
    assert not traffic.requests(model="x")
    router.now += history.STEP_S * history.POINTS
    assert traffic.find("slowest") is None
