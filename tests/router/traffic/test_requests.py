"""Phases, spans and kept requests at a real router, in front of engines that tell nothing."""

import asyncio
import json
import signal
import sys

import pytest

from pdcore.serving import listen
from pdcore.settings import load
from pdgate import status
from testing.waiting import free_port, until
from tests.router.puppets import answer, hold
from tests.router.tenants.config_file import ConfigFile, key
from tests.router.traffic.collector import CLIENTS_SPAN, QUICK, TRACE, TRACEPARENT, Collector
from tests.router.traffic.reading import record_of, server_timing

SECRET = "what-the-user-wrote"


async def retried(stage, name, **headers):
    """A stream whose first decode fails with a message that quotes the prompt."""
    stage.script("decode", hold)
    call = stage.ask(stream=True, prompt=SECRET, headers={"x-request-id": name} | headers)
    leg = await stage.next_leg("decode")
    await asyncio.sleep(0.002)  # the header has no phase of under a millisecond
    leg.refuse(500, f"<b>\x1b[31m{SECRET}")
    (await stage.next_leg("decode")).finish(SECRET)
    assert (await call).text == SECRET
    stage.script("decode", answer)
    return call


async def test_a_retry_shows_in_the_header_the_log_and_the_command(stage, capsys):
    await stage.start("--access-log", "--log-format", "json", layout="PDD")
    timing = server_timing((await retried(stage, "a/b")).headers)
    assert timing.pop("total") == pytest.approx(sum(timing.values()))
    assert {"failed"} <= timing.keys() <= {"read", "queue", "failed", "unknown", "decode", "write"}

    record = await record_of(stage.router, "a%2Fb")
    [line] = [json.loads(line) for line in stage.router.log.splitlines() if '"phases"' in line]
    assert sum(line["phases"].values()) == pytest.approx(line["seconds"], abs=0.001)
    first, second = line["attempts"]
    assert first["failure"] == record["attempts"][0]["failure"]["code"] and "failure" not in second
    assert [first["decode"], second["decode"]] == [
        leg.puppet.url for leg in stage.legs if leg.puppet.role == "decode"
    ]

    async def command(*flags):
        code = await status.run(load(status.StatusSettings, "", [stage.url, *flags], {}))
        return code, "".join(capsys.readouterr())

    code, listed = await command("--requests")
    assert code == 0 and "a/b" in listed and "retried" in listed
    code, shown = await command("--request", "a/b")
    assert code == 0 and f"-> {second['decode']}" in shown and "Lost to failed attempts" in shown
    assert "decode_failed (decode)" in shown and SECRET not in shown + listed
    code, refusal = await command("--request", "other")
    assert code == 2 and "no record of request 'other'" in refusal


@pytest.mark.parametrize("status", [400, 500])
async def test_kept_requests_hold_no_text_of_a_workers_error(stage, status):
    await stage.start("--disable-retries", layout="B")
    stage.script("null", lambda leg: leg.refuse(status, SECRET))
    assert SECRET in (await stage.ask()).error["message"]

    listed = await stage.router.get("/requests")

    assert [each["status"] for each in listed.json()["requests"]] == [status]
    assert SECRET not in listed.text


async def test_only_operators_may_read_the_traffic(stage, services, tmp_path):
    tokens = ("--cluster-token", "admin", "--read-only-token", "reader", "--api-key", "sk-any")
    await stage.start(*tokens, *ConfigFile(tmp_path / "c.yaml").write(search={}), layout="B")
    keyed = await services.start("router", "--api-key", "sk-any").answers()
    await stage.ask(headers=key("search", **{"x-request-id": "r"}))
    reader = {"headers": {"Authorization": "Bearer reader"}}
    assert (await record_of(stage.router, "r", **reader))["tenant"] == "search"

    async def charted():
        return list((await stage.router.get("/traffic", **reader)).json()["tenants"])

    assert await until(charted) == ["search"]
    for query in ("limit=-1", "since=nan", "until=soon"):
        assert (await stage.router.get(f"/requests?{query}", **reader)).status_code == 400

    elsewhere = key("any", **{"X-Forwarded-For": "192.0.2.1"})
    for path in ("/traffic", "/requests", "/requests/r"):
        for headers, expected in ({}, 401), (key("any"), 401), (key("search"), 403):
            assert (await stage.router.get(path, headers=headers)).status_code == expected
        assert (await keyed.get(path, headers=elsewhere)).status_code == 403
    assert (await keyed.get("/status", headers=elsewhere)).status_code == 200
    assert (await keyed.get("/traffic")).status_code == 200


async def test_spans_go_out_by_grpc_and_other_engines_get_their_attempts_context(stage):
    async with (collector := Collector()).over_grpc() as flags:
        await stage.start(*flags, layout="PDD", env=QUICK | {"OTEL_SERVICE_NAME": "ours"})
        unsampled = {"traceparent": f"00-{'e' * 32}-{CLIENTS_SPAN}-00"}
        await stage.ask(headers=unsampled)
        await stage.next_leg("decode")
        await retried(stage, "r", **TRACEPARENT, TraceState="vendor=1")
        await stage.ask(headers={"traceparent": "garbage", "x-request-id": "own"})
        await until(lambda: collector.under(""), "the span that begins a trace")
    [request], [root] = collector.under(CLIENTS_SPAN), collector.under("")
    _queue, failed, served = collector.under(request.id)
    assert (request.service, request.trace, request.failed) == ("ours", TRACE, False)
    assert (failed.failed, served.failed, served.name) == (True, False, "text_completion m")
    assert request.attributes["gen_ai.usage.input_tokens"] == 5
    assert root.attributes["pdgate.request_id"] == "own"
    assert {span.trace for span in collector.spans} == {TRACE, root.trace}
    assert SECRET.encode() not in collector.raw
    assert "no meaning" not in stage.router.log

    first, *ours, last = [leg.headers for leg in stage.legs if leg.puppet.role == "decode"]
    assert [(each["traceparent"], each["tracestate"]) for each in ours] == [
        (f"00-{TRACE}-{span.id}-01", "vendor=1") for span in (failed, served)
    ]
    assert first["traceparent"].endswith("-00") and root.trace in last["traceparent"]


async def test_a_collector_that_never_answers_harms_no_request_and_no_shutdown(stage):
    with listen("127.0.0.1", port := free_port()):
        small = {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}
        endpoint = f"127.0.0.1:{port}/v1/traces"
        await stage.start("--otlp-traces-endpoint", endpoint, env=QUICK | small | patient)
        calls = await asyncio.gather(*(stage.ask() for _ in range(30)))
        assert {(call.status, call.text) for call in calls} == {(200, "ok")}
        stage.router.signal(signal.SIGTERM)
        assert await stage.router.exited() == 0
    assert stage.router.log.count("from OpenTelemetry") == 1


def without_the_sdk():
    sys.modules["opentelemetry"] = None


@pytest.mark.parametrize("asks", [False, True])
async def test_without_the_sdk_the_clients_context_goes_on_unchanged(stage, asks):
    flags = ("--otlp-traces-endpoint", f"127.0.0.1:{free_port()}") * asks
    await stage.start(*flags, layout="B", prepare=without_the_sdk)
    assert (await stage.ask(headers=TRACEPARENT)).status == 200
    assert stage.legs[0].headers["traceparent"] == TRACEPARENT["traceparent"]
    assert ("pdgate[otel]" in stage.router.log) == asks
