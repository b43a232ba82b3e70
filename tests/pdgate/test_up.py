"""`pdgate up`, with real child processes."""

import asyncio
import itertools
import json
import os
import re
import signal

import aiohttp
import psutil
import pytest
from aiohttp import web

from pdcore.errors import FatalError
from pdcore.logs import printable
from pdcore.settings import load
from pdgate.up import UpSettings
from pdgate.up.plan import Machine, make_plan
from pdgate.up.sample import Sample
from router.main import RouterSettings
from testing.cluster import complete, is_running
from testing.models import reference, tiny_model
from testing.waiting import until
from tests.bootstrap.servers import Scripted
from workers.settings import WorkerSettings


def plan(flags, cores=8, gpus=0):
    """The plan, and each service's settings as the service itself would read them."""
    settings = load(UpSettings, "up", flags.split(), {})
    made = make_plan(settings, Machine(cores, gpus), itertools.count(40_000).__next__)
    load(RouterSettings, "router", made.router.arguments()[1:], made.secrets)
    workers = [load(WorkerSettings, "", w.arguments()[1:], made.secrets) for w in made.workers]
    return made, workers


def test_the_cores_are_shared_out_and_worker_flags_are_passed_on():
    _, workers = plan("--prefills 1 --decodes 2 --tp 2 --disable-radix-cache", cores=13)
    assert [worker.role for worker in workers] == ["prefill", "decode", "decode"]
    assert {(w.device, w.threads, w.tp_size, w.disable_radix_cache) for w in workers} == {
        ("cpu", 2, 2, True)
    }
    assert {worker.model_path for worker in workers} == {"HuggingFaceTB/SmolLM2-135M-Instruct"}
    assert [(w.role, w.threads) for w in plan("--prefills 0 --decodes 2", 1)[1]] == [
        ("both", 1)
    ] * 2


def test_auto_workers_stand_alone_or_beside_those_that_were_counted():
    def modes(flags):
        return [worker.disaggregation_mode for worker in plan(flags)[1]]

    assert modes("--auto-workers 3") == ["auto"] * 3
    assert modes("--auto 1 --decodes 1") == ["decode", "auto"]
    with pytest.raises(FatalError, match="--decodes must be at least 1"):
        plan("--decodes 0")


@pytest.mark.parametrize(
    ("flags", "can"),
    [("--auto 3", True), ("--auto 1 --prefills 1 --decodes 1", True), ("--auto 2", False)],
)
def test_a_load_can_change_roles_only_if_there_is_a_worker_to_spare(flags, can):
    assert load(UpSettings, "up", flags.split(), {}).follows_load == can


async def test_the_sample_shows_a_models_reasoning_which_comes_with_no_content():
    deltas = {"reasoning_content": "Hm. "}, {"reasoning_content": "So: ", "content": "Paris"}
    events = [json.dumps({"choices": [{"delta": each, "token_ids": [1]}]}) for each in deltas]
    stream = "".join(f"data: {data}\n\n" for data in (*events, "[DONE]"))
    reply = web.Response(text=stream, headers={"x-pdgate-prefill": "p", "x-pdgate-decode": "d"})
    router, written = await Scripted({"/v1/chat/completions": reply}).start(), []
    sample = Sample(load(UpSettings, "up", ["--port", str(router.port)], {}), chat=True)
    try:
        async with aiohttp.ClientSession() as http:
            answer = await sample.stream(http, written.append)
    finally:
        await router.stop()
    assert ("".join(written), answer.tokens) == ("Hm. So: Paris", 2)


def test_the_router_keeps_to_the_workers_timeouts():
    made, _ = plan("--drain-timeout 5 --request-timeout 3600")
    router = load(RouterSettings, "router", made.router.arguments()[1:], {})
    assert (router.shutdown_grace_period_secs, router.request_timeout_secs) == (5, 3600)


def test_the_routers_grace_period_can_be_set_by_its_own_variable():
    settings = load(UpSettings, "up", [], {"PDGATE_SHUTDOWN_GRACE_PERIOD_SECS": "7"})
    made = make_plan(settings, Machine(2, 0), itertools.count(40_000).__next__)

    assert load(RouterSettings, "", made.router.arguments()[1:], {}).shutdown_grace_period_secs == 7


def test_gpus_are_used_if_every_rank_can_have_its_own():
    _, workers = plan("--pp-size 2", gpus=4)
    assert [(worker.device, worker.base_gpu_id) for worker in workers] == [("cuda", 0), ("cuda", 2)]
    made, workers = plan("--pp-size 2", gpus=3)
    assert {worker.device for worker in workers} == {"cpu"} and "sees 3" in made.devices
    assert {worker.device for worker in plan("--device cpu", gpus=4)[1]} == {"cpu"}
    with pytest.raises(
        FatalError, match="--device cuda: 2 ranks need a GPU each, and torch sees 1"
    ):
        plan("--device cuda", gpus=1)


def test_only_the_router_is_exposed_and_no_secret_is_on_a_command_line():
    made, workers = plan("--host 0.0.0.0 --port 81 --cluster-token hush --api-key shush")
    assert {(w.host, *w.registry) for w in workers} == {("127.0.0.1", "http://127.0.0.1:81")}
    assert {worker.cluster_token.get_secret_value() for worker in workers} == {"hush"}
    assert "hush" not in str([service.arguments() for service in (made.router, *made.workers)])
    with pytest.raises(FatalError, match="needs --cluster-token"):
        plan("--host example.test")


def start(services, *flags, **options):
    return services.start("up", "--model-path", tiny_model(), "--device", "cpu", *flags, **options)


async def says(up, words, times=1):
    def check():
        assert up.status is None, up.log
        return len(re.findall(words, up.log)) >= times

    await until(check, f"{words!r} from pdgate up", timeout=180)


def family(up):
    return psutil.Process(up.pid).children(recursive=True)


def child(up, flag):
    [found] = [
        process for process in psutil.Process(up.pid).children() if flag in process.cmdline()
    ]
    return found


async def gone(processes):
    await until(lambda: not any(is_running(p.pid) for p in processes), "every process to end")


async def test_it_shows_an_answer_restarts_what_dies_and_stops_on_ctrl_c(services):
    up = start(services, "--served-model-name", "tiny")
    await says(up, r"\ncurl .*\n")
    sample = reference(tiny_model()).text(
        [{"role": "user", "content": "What is the capital of France?"}], 48
    )
    assert "\n".join(map(printable, sample.split("\n"))) in up.log
    assert re.search(r"prefill-0 \S+ ready", up.log) and "prefill-0 -> decode-0" in up.log
    assert "cannot be reached" not in up.log and "ERROR" not in up.log
    line = re.search(r"\n(curl .*)\n", up.log)[1]
    curl = await asyncio.create_subprocess_shell(f"{line} -s", stdout=asyncio.subprocess.PIPE)
    assert (await curl.communicate())[0].endswith(b"data: [DONE]\n\n")

    expected = (await complete(up.url, "Hello")).tokens
    decode, router = child(up, "--disaggregation-mode=decode"), child(up, "router")
    ranks = decode.children()
    decode.kill()
    router.kill()
    await gone(ranks)
    await says(up, "decode-0 was ended by SIGKILL; starting it again")
    await says(up, "router was ended by SIGKILL; starting it again")
    await says(up, r"decode-0 \S+ ready", times=2)
    answer = await complete(up.url, "Hello")
    assert answer.tokens == expected

    processes = family(up)
    assert len(ranks) == 1 and len(processes) == 5
    os.killpg(up.pid, signal.SIGINT)  # as a terminal does
    assert await up.exited() == 0
    assert not [process for process in processes if is_running(process.pid)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
async def test_no_process_outlives_it_even_while_it_starts(services, number):
    up = start(services, "--prefills", 0, "--check")
    await until(lambda: len(family(up)) == 3, "a router, a worker and its rank", timeout=120)
    processes = family(up)
    up.signal(number)
    await gone(processes)
    assert await up.exited() == (130 if number == signal.SIGINT else -number)


async def test_check_exits_after_the_answer_with_secrets_too(services):
    flags = "--check", "--prefills", 0, "--cluster-token", "hush", "--api-key", "shush"
    up = start(services, *flags, env={"PDGATE_MODEL_PATH": tiny_model()})
    await until(lambda: up.status is not None, "the check to end", timeout=180)
    assert up.status == 0 and up.log.endswith("The check passed.\n") and "hush" not in up.log
    assert "is ignored" not in up.log  # The router did not inherit the workers' variable.


@pytest.mark.programs
async def test_auto_workers_take_their_roles_and_then_hand_off(services):
    up = start(services, "--check", "--auto-workers", 2, "--balance-window-secs", 1)
    await until(lambda: up.status is not None, "the check to end", timeout=180)
    assert up.status == 0 and "ready as a prefill: no prefill is ready" in up.log
    assert re.search(r"auto-\d -> auto-\d", up.log)


async def test_check_fails_if_the_answer_came_without_a_hand_off(services):
    up = start(services, "--check", env={"PDGATE_MIN_HANDOFF_TOKENS": "1000"})
    await until(lambda: up.status is not None, "the check to end", timeout=180)
    assert up.status == 1 and up.log.endswith("the hand-off does not work\n")


async def test_a_worker_that_cannot_start_ends_it_with_the_workers_reason(services):
    up = start(services, "--prefills", 0, "--context-length", 10**6)
    assert await up.exited() == 1
    assert re.fullmatch(
        r"pdgate up: worker-0 exited with status 1: .*--context-length.*", up.log.splitlines()[-1]
    )
