"""Real grammar processes: what is lost when one crashes, stalls or is killed."""

import asyncio
import contextlib
import itertools
import os
from pathlib import Path

import psutil
import pytest

from pdcore.tasks import Tasks
from testing.cluster import is_running
from testing.models import EOS, tiny_model
from testing.schemas import hostile_schemas, reference_chain
from testing.waiting import until
from workers.grammar import limits
from workers.grammar.compiler import Compiler, next_mask
from workers.grammar.messages import Tokens
from workers.grammar.pool import GrammarPool
from workers.grammar.spec import Concat, Ebnf, Exact, Grammar, Json, OneOf, Regex

TOKENS = Tokens((Path(tiny_model()) / "tokenizer.json").read_text(), 320, [EOS])
DIGITS = Grammar(Regex("[0-9]{2}"), "regex")
DIGIT = 20
SLOW = Grammar(Ebnf("\n" * 1_000_000), "ebnf")
"""Telling Lark from GBNF takes time in the square of the number of blank lines."""


def expected(tokens):
    return next_mask(Compiler(TOKENS).compile(DIGITS), tokens)


class Client:
    def __init__(self, tasks, tokens=TOKENS):
        self._futures = {}
        self.pool = GrammarPool(lambda: tokens, self._deliver, tasks)

    def _deliver(self, key, result):
        self._futures.pop(key).set_result(result)

    def ask(self, key, grammar, tokens=()):
        self._futures[key] = future = asyncio.get_running_loop().create_future()
        self.pool.advance(key, grammar, list(tokens))
        self.pool.flush()
        return future

    @property
    def server(self):
        return psutil.Process(self.pool._forks._process.pid)


@pytest.fixture
async def client():
    errors = []
    async with Tasks(errors.append) as tasks:
        yield (client := Client(tasks))
        pids = [process.pid for process in (client.server, *client.server.children())]
    await until(lambda: not any(map(is_running, pids)), "the processes to end with the pool")
    assert errors == []


async def test_a_grammar_that_crashes_the_library_costs_only_its_own_sequences(client):
    assert await client.ask(0, DIGITS) == expected([])
    [bystander] = client.server.children()
    crash = Grammar(Json.of(reference_chain(), "response_format"), "response_format")

    errors = await asyncio.gather(*(client.ask(key, crash) for key in (1, 2, 3)))

    assert {(e.status, e.param) for e in errors} == {(400, "response_format")}
    assert "the grammar library crashed" in errors[0].message
    assert await client.ask(0, DIGITS, [DIGIT]) == expected([DIGIT]) != expected([DIGIT] * 2)
    assert is_running(bystander.pid)


async def test_a_slow_grammar_loses_its_priority_while_others_go_on_and_ends_with_its_request(
    client,
):
    await client.ask(0, DIGITS)
    [bystander], slow = client.server.children(), client.ask(1, SLOW)
    await until(lambda: len(client.server.children()) == 2, "its process")

    assert await client.ask(2, DIGITS, [DIGIT]) == expected([DIGIT])
    assert not slow.done()
    lower = min(19, os.nice(0) + limits.SLOW_NICENESS)
    await until(lambda: lower in niceness(client), "it to lose its priority")
    assert bystander.nice() == os.nice(0)
    client.pool.release(1)
    await until(lambda: client.server.children() == [bystander], "its process to end")


async def test_the_slowest_grammar_is_shed_when_too_many_are_slow(client, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_PROCESSES", 1)
    monkeypatch.setattr(limits, "SLOW_NICENESS", 0)  # The second must not overtake the first.
    await client.ask(0, DIGITS)
    first = client.ask(1, SLOW)
    await until(lambda: client.pool._processes[SLOW].answer_cpu_s > 0.6, "it to be slow")

    second = client.ask(2, Grammar(SLOW.answer, "another"))

    assert (await first).status == 429
    assert not second.done()


async def test_a_slow_first_mask_does_not_get_the_allowance_for_compiling(client, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_PROCESSES", 0)
    monkeypatch.setattr(limits, "SLOW_COMPILE_S", limits.CPU_LIMIT_S)

    error = await client.ask(0, Grammar(Json.of(hostile_schemas()["nested repeats"], ""), ""))

    assert error.status == 429


async def test_a_grammar_of_many_tools_keeps_its_priority(client, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_PROCESSES", 0)
    tools = [
        {"type": "object", "properties": {f"p{tool}_{n}": {"type": "string"} for n in range(8)}}
        for tool in range(128)
    ]

    calls = [Concat((Exact(f"f{n}="), Json.of(tool, ""))) for n, tool in enumerate(tools)]

    mask = await client.ask(0, Grammar(OneOf(tuple(calls)), "tools"))

    assert isinstance(mask, bytes)
    assert niceness(client) == [os.nice(0)]


async def test_a_large_process_is_not_kept_idle_and_is_shed_when_memory_is_short(
    client, monkeypatch
):
    large = Grammar(Json.of(hostile_schemas()["a huge enum"], ""), "")
    monkeypatch.setattr(limits, "IDLE_MEMORY_BYTES", 2**22)
    await client.ask(0, DIGITS)
    small = client.server.children()

    assert (await client.ask(1, large)).status == 400
    client.pool.release(1)
    await until(lambda: client.server.children() == small, "the large process to end")

    monkeypatch.setattr(limits, "TOTAL_MEMORY_BYTES", 2**22)
    error = await client.ask(2, large)
    assert error.status == 429 and "too much memory" in error.message
    assert await client.ask(0, DIGITS, [DIGIT]) == expected([DIGIT])


def niceness(client):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child.nice() for child in client.server.children()]
    return []


@pytest.mark.parametrize("victim", ["process", "server"])
async def test_a_process_that_is_killed_from_outside_is_replaced_unnoticed(client, victim):
    await client.ask(0, DIGITS)
    await client.ask(1, DIGITS, [DIGIT])

    for tokens in ([DIGIT], [DIGIT] * 2):
        [child] = client.server.children()
        (child if victim == "process" else client.server).kill()
        await until(lambda child=child: not is_running(child.pid), "it to die")
        assert await client.ask(0, DIGITS, [DIGIT]) == expected(tokens)
    assert await client.ask(1, DIGITS, [DIGIT]) == expected([DIGIT] * 2)


async def test_a_replacement_that_is_asked_for_no_mask_holds_up_no_other_grammar(client):
    client.pool._turns = asyncio.Semaphore(1)
    await client.ask(0, DIGITS)
    [killed] = client.server.children()
    killed.kill()
    await until(lambda: client.server.children() not in ([], [killed]), "its replacement")
    client.pool.release(0)

    assert isinstance(await asyncio.wait_for(client.ask(1, Grammar(Exact("1"), "")), 10), bytes)


async def test_a_frozen_process_is_replaced(client, monkeypatch):
    await client.ask(0, DIGITS)
    [frozen] = client.server.children()
    frozen.suspend()
    monkeypatch.setattr(limits, "ANSWER_TIMEOUT_S", 1)

    assert await client.ask(0, DIGITS, [DIGIT]) == expected([DIGIT])
    await until(lambda: not is_running(frozen.pid), "the frozen one to be killed")


@pytest.mark.programs
async def test_a_grammar_that_takes_too_much_cpu_time_is_refused(client):
    error = await client.ask(0, SLOW)

    assert error.status == 400 and "too complex" in error.message


async def test_only_a_few_idle_processes_are_kept_and_they_are_used_again(client):
    grammars = [Grammar(Exact(str(n)), "") for n in range(limits.IDLE_PROCESSES + 5)]
    keys = itertools.count()

    async def use(grammar):
        key = next(keys)
        assert isinstance(await client.ask(key, grammar), bytes)
        client.pool.release(key)

    await asyncio.gather(*map(use, grammars))
    await use(DIGITS)
    await until(lambda: len(client.server.children()) == limits.IDLE_PROCESSES, "some to end")
    kept = client.server.children()
    await use(DIGITS)

    assert client.server.children() == kept


async def test_a_tokenizer_that_the_library_cannot_read_is_named_as_the_cause():
    async with Tasks() as tasks:
        error = await Client(tasks, Tokens("{}", 320, [EOS])).ask(0, DIGITS)

    assert error.status == 400 and "this model's tokenizer does not work" in error.message
