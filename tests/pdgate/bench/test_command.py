"""The whole command, against a server that fails on demand."""

import asyncio
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from aiohttp import web

from pdcore.errors import ApiError, FatalError
from pdcore.serving import json_errors, listen, serving
from pdcore.settings import flag_name, load
from pdgate.bench import BenchSettings, run
from testing.waiting import free_port, until
from tests.pdgate.bench.test_figures import DONE, event


class Server:
    """Request n is answered as `faults[n]` says; past their end, in full."""

    def __init__(self):
        self.models, self.faults, self.requests = ["m"], [], []
        self.open = self.most_open = 0
        self.gate = asyncio.Event()

    async def list_models(self, request):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def generate(self, request):
        body = await request.json()
        fault = self.faults.pop(0) if self.faults else ""
        self.requests.append((request, body, time.perf_counter()))
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._answer(request, body, fault)
        finally:
            self.open -= 1

    async def _answer(self, request, body, fault):
        if fault == "refuse":
            raise ApiError(429, "overloaded", "the queue is full")
        if fault == "proxy":
            return web.Response(status=502, text="<h1>Bad\nGateway</h1>")
        if fault == "whole":
            return web.json_response({"choices": [{"text": "a", "finish_reason": "stop"}]})
        if fault == "vanish":
            request.transport.abort()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"text": "a"}) * (body["max_tokens"] - 1))
        if fault == "hold":
            await self.gate.wait()
        if fault == "reset":
            request.transport.abort()
        if fault == "error":
            await response.write(event(error={"code": "link_broken", "message": "gone"}) + DONE)
        elif fault != "end":
            await response.write(event({"text": "z", "finish_reason": "length"}) + DONE)
        return response


@pytest.fixture
async def server():
    server, listener = Server(), listen("127.0.0.1", 0)
    app = web.Application(middlewares=[json_errors])
    app.router.add_get("/v1/models", server.list_models)
    app.router.add_post("/v1/{route:.*}", server.generate)
    server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with serving(app, listener):
        yield server


@pytest.fixture
def bench(capsys):
    async def bench(url, flags=""):
        status = await run(load(BenchSettings, "bench", [url, *flags.split()], {}))
        output = capsys.readouterr()
        bench.progress = output.err
        return status, json.loads(output.out) if "--format json" in flags else output.out

    return bench


async def test_a_clean_run_is_reported_as_a_table(server, bench):
    status, table = await bench(server.url + "/v1/", "--num-prompts 20 --output-len 7")
    assert status == 0
    assert "20 completed, 0 failed" in table and "2,560 in (0 cached), 140 out" in table
    assert "First token (TTFT)" in table and "Failures" not in table
    assert f"[{'#' * 24}] 20/20, 0 open, 0 failed" in bench.progress
    request, body, _ = server.requests[0]
    assert request.path == "/v1/completions" and body["model"] == "m" and body["ignore_eos"]


async def test_every_failure_is_counted_by_its_cause(server, bench):
    server.faults = ["refuse", "refuse", "proxy", "whole", "vanish", "reset", "end", "error"]
    status, report = await bench(server.url, "--num-prompts 10 --format json")
    assert (status, report["completed"], report["output_tokens"]) == (1, 2, 128)
    assert {cause: found["count"] for cause, found in report["failures"].items()} == {
        "HTTP 429 overloaded": 2,
        "HTTP 502": 1,
        "not a stream": 1,
        "no reply": 1,
        "cut stream": 2,
        "error event link_broken": 1,
    }
    assert report["failures"]["HTTP 429 overloaded"]["example"] == "the queue is full"


async def test_a_silent_server_times_out_and_an_absent_one_is_named(server, bench):
    server.faults = ["hold"]
    _, report = await bench(server.url, "--num-prompts 1 --timeout 0.1 --format json")
    assert list(report["failures"]) == ["timeout"]
    absent = f"http://127.0.0.1:{free_port()}"
    _, report = await bench(absent, "--num-prompts 3 --model m --format json")
    assert report["failures"]["cannot connect"]["count"] == 3
    with pytest.raises(FatalError, match=f"cannot reach {absent}/v1/models"):
        await bench(absent)


async def test_the_model_must_be_named_unless_there_is_one(server, bench):
    server.models = ["a", "b"]
    with pytest.raises(FatalError, match="choose a model with --model: a, b"):
        await bench(server.url)
    server.models = []
    with pytest.raises(FatalError, match="lists no model"):
        await bench(server.url)


async def test_flags_shape_the_request(server, bench):
    flags = '--endpoint chat --api-key k --disable-ignore-eos --extra-body {"temperature":1}'
    await bench(server.url, flags + " --num-prompts 1 --input-len 9")
    [(request, body, _)] = server.requests
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer k")
    assert len(body["messages"][0]["content"].split()) == 9
    assert body["temperature"] == 1 and "ignore_eos" not in body


@pytest.mark.parametrize(
    ("flags", "most"), [("--request-rate 500", 150), ("--max-concurrency 4", 4)]
)
async def test_arrivals_wait_for_no_answer_unless_concurrency_is_capped(server, bench, flags, most):
    server.faults = ["hold"] * most
    running = asyncio.create_task(bench(server.url, f"{flags} --num-prompts 150 --format json"))
    await until(lambda: server.open == most)
    server.gate.set()
    _, report = await running
    assert (report["completed"], report["most_open"], server.most_open) == (150, most, most)


async def test_a_trace_is_never_played_early(server, bench, tmp_path):
    rows = [{"timestamp": 2000 * n, "input_length": 5, "output_length": n + 1} for n in range(3)]
    (trace := tmp_path / "trace.json").write_text(json.dumps(rows))
    _, facts = await bench(server.url, f"--trace {trace} --speedup 20 --dry-run --format json")
    assert (facts["arrivals_s"], facts["output_tokens"], server.requests) == (0.2, 6, [])
    started = time.perf_counter()
    await bench(server.url, f"--trace {trace} --speedup 20")
    arrivals = {body["max_tokens"]: at - started for _, body, at in server.requests}
    assert arrivals[2] >= 0.1 and arrivals[3] >= 0.2


async def test_ctrl_c_closes_what_is_open_and_reports_what_has_ended(server, bench):
    server.faults = ["", "", "hold"]
    running = asyncio.create_task(bench(server.url, "--max-concurrency 1 --format json"))
    await until(lambda: len(server.requests) == 3)
    os.kill(os.getpid(), signal.SIGINT)
    status, report = await running
    assert (status, report["interrupted"], report["requests"]) == (130, True, 2)
    await until(lambda: server.open == 0)


async def test_the_examples_in_the_docs_work(server):
    page = (Path(__file__).parents[3] / "docs/bench.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert (await names["measure"](server.url)).completed == 8
    for line in re.findall(r"^pdgate bench (.*)", page, re.MULTILINE):
        load(BenchSettings, "bench", line.split(), {})
    flags = {flag_name(name) for name in BenchSettings.model_fields}
    assert set(re.findall(r"--[a-z-]+\b", page)) - flags == {"--help", "--format", "--dtype"}
