"""A rank process and its links when things go wrong."""

import os
import signal
import socket
import subprocess

import msgspec
import psutil
import pytest

from pdcore.processes import python_command
from testing.models import reference, tiny_model
from testing.waiting import until
from tests.workers.rank.ranks import PATIENCE, Link, Ranks, deal_pages, generate, random_prompts
from workers import messages as m

MODEL, PROMPTS = tiny_model(), random_prompts(9)
CHUNK = m.Chunk(0, PROMPTS[0], deal_pages(1)[0])
PART = m.Part((0, 9), CHUNK.pages)


def still_serves(worker):
    expected = reference(MODEL).greedy_batch(PROMPTS, 3, ignore_eos=True)
    return generate(worker, PROMPTS, deal_pages(1), 3) == expected


@pytest.fixture(scope="module")
def pair():
    with Ranks(MODEL) as prefill, Ranks(MODEL) as decode:
        yield prefill.ready(), decode.ready()


def test_a_rank_beats_before_it_has_torch_ignores_signals_and_ends_with_its_socket():
    ours, theirs = socket.socketpair()
    command = python_command("workers.rank", str(theirs.fileno()))
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process, ours, theirs:
        ours.settimeout(PATIENCE)
        [size] = m.FRAME_LENGTH.unpack(ours.recv(4, socket.MSG_WAITALL))
        assert msgspec.msgpack.decode(ours.recv(size), type=m.Beat).phase == "load"
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGTERM)
        ours.close()
        assert process.wait(PATIENCE) == 0


def _break_rank_1(rank):
    from workers.rank.models.model import Layer

    forward = Layer.forward

    def failing(self, hidden, *rest):
        if rank == 1 and self.index == 2 and len(hidden) == 9:
            raise ZeroDivisionError("planted")
        return forward(self, hidden, *rest)

    Layer.forward = failing


async def test_an_exception_is_a_cause_and_a_collectives_error_a_consequence():
    with Ranks(MODEL, tp=2, prepare=_break_rank_1) as worker:
        worker.ready().plan(m.Forward([CHUNK]))
        cause = worker.next(1)
        assert (cause.phase, cause.error) == ("forward", "ZeroDivisionError: planted")
        assert not cause.consequence and "in failing" in cause.traceback
        beats = worker.beats
        await until(lambda: [(b.layer, b.plan) for b in beats.values()] == [(2, 1)] * 2)
        await until(lambda: beats[0].waiting and not beats[1].waiting)
        worker.processes[1].kill()
        consequence = worker.next(0)
        assert consequence.consequence
        assert ".cc:" not in consequence.error and "typically" not in consequence.error


def test_a_pool_that_cannot_be_allocated_names_the_flag():
    with Ranks(MODEL) as worker:
        worker.expect(m.Loaded)
        worker.send(m.Allocate(2**45))
        [failed] = worker.expect(m.Failed)
    assert failed.error.startswith("out of memory") and "--max-total-tokens" in failed.error


@pytest.mark.parametrize("field", ["epoch", "sequence", "manifest", "tokens"])
def test_a_transfer_other_than_the_expected_one_fails_the_link_alone(pair, field):
    prefill, decode = pair
    link = Link(prefill, decode).connect()
    expected = link.transfer_op(9)
    prefill.run(msgspec.structs.replace(expected, **{field: getattr(expected, field) + 1}))
    decode.run(expected)
    [failed] = decode.expect(m.LinkFailed, link.number)
    assert "wrong header" in failed.error
    decode.run(m.Scatter(link.number, [PART]), link.transfer_op(9))
    link.disconnect()
    assert still_serves(decode)


def test_a_transfer_that_nobody_joins_ends_at_its_deadline_and_holds_up_no_plan(pair):
    prefill, decode = pair
    patient, hasty = Link(prefill, decode).connect(), Link(prefill, decode).connect()
    decode.run(patient.transfer_op(9), hasty.transfer_op(9, timeout=0.05))
    assert "Timed out" in decode.expect(m.LinkFailed, hasty.number)[0].error
    assert still_serves(decode)
    patient.disconnect()
    hasty.disconnect()


def test_a_build_that_nobody_joins_ends_at_its_deadline(pair):
    link = Link(*pair)
    link.decode.run(link.connect_op("decode", timeout=0.05))
    assert "did not join in time" in link.decode.expect(m.LinkFailed, link.number)[0].error
    link.disconnect()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("survivor", ["prefill", "decode"])
def test_a_peers_end_in_mid_transfer_leaves_the_survivor_free_to_link_again(pair, survivor, fault):
    ours = pair[survivor == "decode"]
    with Ranks(MODEL) as doomed:
        link = Link(*((ours, doomed.ready()) if survivor == "prefill" else (doomed.ready(), ours)))
        ours.run(link.connect().transfer_op(9))
        os.kill(doomed.processes[0].pid, fault)
        if fault == signal.SIGKILL:
            ours.expect(m.LinkFailed, link.number)
        ours.run(m.Disconnect(link.number))
        fresh = Link(*pair).connect()
        fresh.carry([PART], [PART])
        fresh.disconnect()
    assert still_serves(ours)


async def test_links_leave_no_thread_or_socket_behind_in_whatever_phase_they_end():
    with Ranks(MODEL) as prefill, Ranks(MODEL) as decode:
        processes = [psutil.Process(end.ready().processes[0].pid) for end in (prefill, decode)]

        def held():
            return [(process.num_threads(), process.num_fds()) for process in processes]

        before = held()
        for phase in ["building", "up", "sending", "receiving", "carried"] * 3:
            link = Link(prefill, decode)
            if phase == "building":
                decode.run(link.connect_op("decode"))
            elif phase == "carried":
                link.connect().carry([PART], [PART])
            elif link.connect() and phase != "up":
                (prefill if phase == "sending" else decode).run(link.transfer_op(9))
            link.disconnect()
        await until(lambda: held() == before, "threads and files to be freed", 20)
