"""A link's receives do not wait for the decode's step, and a closed link leaves nothing behind."""

import gc
import threading
import time
import weakref

import psutil
import pytest

from pdcore.errors import ApiError
from testing.models import reference, tiny_model
from tests.workers.rank.ranks import Local, random_prompts
from tests.workers.state.threads import PATIENCE, Workers
from workers import messages as m
from workers.rank.device import Device

MODEL = tiny_model()


@pytest.fixture
def workers():
    with Workers(MODEL) as workers:
        workers.add("prefill", chunked_prefill_size=64)
        workers.add("decode", tp=2)
        yield workers


@pytest.mark.parametrize(("length", "first_tokens"), [(20, 1), (40, 0)], ids=["one", "two pieces"])
def test_a_prompt_arrives_during_a_step_but_never_over_kv_that_awaits_it(
    workers, monkeypatch, length, first_tokens
):
    prefill, decode = workers.workers
    warm, running, prompt = random_prompts(5, 5, length)
    workers.finish(workers.start(prefill, decode, warm, 2))
    step_may_end, before = threading.Event(), decode.counts["handoff_tokens"]
    for rank in decode.ranks:
        runner = rank.executor.runner

        def held(op, launch=runner.launch):
            step_may_end.wait(PATIENCE)
            return launch(op)

        monkeypatch.setattr(runner, "launch", held)
    stream = workers.start(None, decode, running, 4)
    workers.until(lambda: stream.sequence.planned)

    answer = workers.start(prefill, decode, prompt, 4)
    [link] = prefill.engine.end.links.values()
    workers.until(lambda: answer.steps or (link.sequence == 3 and link.awaited))

    assert (len(stream.steps), len(answer.steps)) == (0, first_tokens)
    assert decode.counts["handoff_tokens"] - before == min(length, 24)
    step_may_end.set()
    found = [each.tokens for each in workers.finish(stream, answer)]
    assert found == reference(MODEL).greedy_batch([running, prompt], 4, ignore_eos=True)


def test_a_gpu_receives_beside_its_step_unless_a_scatter_is_still_queued(monkeypatch):
    """A GPU's transfer waits for the stream that posts it, so the test notes which that is."""
    posted, aside, device_is_done = [], threading.local(), []

    class Channel:
        on_compute_thread, transport = True, ""
        connect = wait = interrupt = close = lambda *_: None

        def post(self, sizes):
            posted.append("aside" if getattr(aside, "entered", False) else "behind the step")

    class Aside:
        def __enter__(self):
            aside.entered = True

        def __exit__(self, *_):
            aside.entered = False

    executor = Local(MODEL).executor
    monkeypatch.setattr(Device, "channel", lambda *_: Channel())
    monkeypatch.setattr(Device, "aside", lambda _: Aside())
    monkeypatch.setattr(Device, "mark", lambda _: lambda: bool(device_is_done))
    monkeypatch.setattr("workers.rank.transfer.staging.Staging.check", lambda *_: None)
    receives = [m.Transfer(1, 1, sequence, 0, 1, PATIENCE) for sequence in (1, 2, 3)]
    connect = m.Connect(1, "decode", [m.Route(0, 0, (0, 4), (0, 2))], 8, PATIENCE)

    for op in (connect, receives[0], m.Scatter(1, []), receives[1]):
        executor.execute(op)
    device_is_done.append(True)
    for op in (receives[2], m.Disconnect(1)):
        executor.execute(op)

    assert posted == ["aside", "behind the step", "aside"]


def test_ends_that_swap_roles_link_again_and_free_their_old_buffers_threads_and_sockets(workers):
    prefill, decode = workers.workers
    process, buffers = psutil.Process(), weakref.WeakSet()
    at_rest = process.num_threads(), process.num_fds()
    gc.disable()  # A rank collects rarely, so a cycle would keep a GPU's buffer for long.
    try:
        for prompt in random_prompts(30, 30, 30):
            [answer] = workers.finish(workers.start(prefill, decode, prompt, 3))
            assert answer.tokens == reference(MODEL).greedy(prompt, 3, ignore_eos=True)
            for rank in (*prefill.ranks, *decode.ranks):
                buffers.update(b for link in rank.executor._links.values() for b in link._buffers)
            assert len(buffers) == 4

            for worker in (prefill, decode):
                assert worker.engine.end.idle
                worker.engine.swap_end(ApiError(503, "draining", "a new role"), time.monotonic())
            prefill, decode = decode, prefill

            def is_freed():
                now = process.num_threads(), process.num_fds()
                return not buffers and now[0] <= at_rest[0] and now[1] <= at_rest[1]

            workers.until(is_freed)
    finally:
        gc.enable()
    assert prefill.counts["links_built"] == decode.counts["handoffs"] == 3
