"""Whole workers in the test's own process, which makes it cheap to try many models.

The planner, the executors and the Gloo links are the real ones. Ranks are threads, and a queue
takes the place of the sockets.
"""

import contextlib
import itertools
import queue
import threading
import time

import msgspec
import torch

from pdcore.errors import ApiError
from workers import messages as m
from workers.checkpoint import open_checkpoint
from workers.engine.jobs import Job, RoomAddress
from workers.handoff.layout import piece_states
from workers.handoff.protocol import Hello
from workers.node.model import Model, layout_of
from workers.planner import Engine
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.executor import Executor
from workers.rank.node import RankProgress
from workers.settings import WorkerSettings

PATIENCE = 120
DEFAULTS = {
    "device": "cpu",
    "dtype": "float32",
    "context_length": 256,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "chunked_prefill_size": 32,
    "handoff_piece_tokens": 24,
    "room_timeout": PATIENCE,
    "link_timeout": PATIENCE,
    "dist_timeout": PATIENCE,
}
GREEDY = m.Sampling(logprobs=0)


def _as_sent(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class Rank:
    def __init__(self, worker, setup):
        self._worker, self._setup = worker, setup
        self._orders, self._mailboxes = queue.SimpleQueue(), Mailboxes()
        self.executor = None
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def send(self, order):
        if isinstance(order, m.StorePut):
            self._mailboxes.deliver(order)
            return
        if isinstance(order, m.Plan):
            self._mailboxes.preview(order.ops)
        self._orders.put(order)

    def _report(self, report):
        self._worker.loop.call(self._worker.reported, self._setup.shard.rank, report)

    def _run(self):
        try:
            self.executor = Executor(self._setup, self._report, self._mailboxes, RankProgress())
            self._report(self.executor.measure())
            while order := self._orders.get():
                if isinstance(order, m.Plan):
                    self._report(self.executor.run(order))
                    continue
                self.executor.allocate(order.pages, order.states)
                with torch.inference_mode():  # A layer that reads a stale state must be caught.
                    self.executor.runner.pool.states.fill_(torch.nan)
                self._report(m.Ready())
        except Exception as error:
            self._worker.loop.call(_raise, error)


def _raise(error):
    raise error


class Worker:
    """A leader with its ranks. It is its engine's `Wires`."""

    def __init__(self, loop, folder, role, tp, pp, **flags):
        self.loop, self.engine, self.loaded, self._ready, self._peers = loop, None, {}, 0, {}
        self.settings = settings = WorkerSettings(
            model_path=folder, disaggregation_mode=role, tp_size=tp, pp_size=pp, **DEFAULTS | flags
        )
        checkpoint = open_checkpoint(folder)
        layout = layout_of(checkpoint, settings)
        self._model = Model(settings, checkpoint, None, layout, settings.context_length)
        setup = msgspec.structs.replace(self._model.setup(), model_dir=folder, host="127.0.0.1")
        self.ranks = [
            Rank(self, _as_sent(msgspec.structs.replace(setup, shard=layout.shard(rank)), m.Order))
            for rank in range(layout.size)
        ]

    @property
    def counts(self):
        return self.engine.scheduler.counts + (self.engine.end.counts if self.engine.end else {})

    def reported(self, rank, report):
        match report:
            case m.StorePut(link=m.WORKER_GROUPS):
                self.to_ranks(report)
            case m.Notice(text):
                raise AssertionError(text)
            case m.Loaded():
                self.loaded[rank] = report
                if len(self.loaded) == len(self.ranks):
                    self.to_ranks(self._model.allocation(list(self.loaded.values())))
            case m.Ready():
                self._ready += 1
                if self._ready == len(self.ranks):
                    self._start_engine()
            case _:
                self.engine.reported(rank, report, time.monotonic())

    def _start_engine(self):
        model, loaded, name = self._model, list(self.loaded.values()), self.settings.role
        kv_format, piece_tokens = model.kv_format(loaded), self.settings.handoff_piece_tokens
        states = piece_states(model.checkpoint.config)
        me = Hello(name, name, "1", kv_format, model.layout, piece_tokens, piece_states=states)
        scheduler = model.scheduler(model.allocation(loaded), "cpu")
        self.engine = Engine(me, self.settings, scheduler, self)

    def to_ranks(self, order):
        for rank in self.ranks:
            rank.send(_as_sent(order, m.Order))

    def dial(self, link, host, port):
        prefill = self.loop.workers[port]
        theirs = prefill.engine.end.new_link("decode", time.monotonic()).number
        self._peers[link], prefill._peers[theirs] = (prefill, theirs), (self, link)

    def to_peer(self, link, data):
        peer, theirs = self._peers[link]
        self.loop.call(lambda: peer.engine.end.received(theirs, data, time.monotonic()))

    def hang_up(self, link):
        del self._peers[link]


class Answer:
    """A job's steps at the worker that answers it."""

    def __init__(self, job):
        self.job, self.steps, self.sequence = job, [], None

    def add(self, step):
        if isinstance(step, ApiError):
            raise step
        self.steps.append(step)

    @property
    def done(self):
        return bool(self.steps and self.steps[-1].finish)

    @property
    def tokens(self):
        return [step.token.id for step in self.steps]


class Workers(contextlib.AbstractContextManager):
    """The event loop of some workers of one model. It runs only within `until`."""

    def __init__(self, folder):
        self.folder, self.workers = folder, []
        self._events, self._rooms = queue.SimpleQueue(), itertools.count(1)

    def __exit__(self, *_):
        for worker in self.workers:
            links = worker.engine.end.links if worker.engine and worker.engine.end else ()
            worker.to_ranks(m.Plan(0, [m.Disconnect(link) for link in links]))
            for rank in worker.ranks:
                rank.send(None)

    def add(self, role, tp=1, pp=1, **flags):
        self.workers.append(worker := Worker(self, self.folder, role, tp, pp, **flags))
        self.until(lambda: worker.engine)
        return worker

    def call(self, function, *arguments):
        self._events.put((function, arguments))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            now = time.monotonic()
            assert now < deadline, "the workers did not get there in time"
            wakes = [w.engine.step(now) for w in self.workers if w.engine]
            wake = min(filter(None, wakes), default=now + 0.05)
            with contextlib.suppress(queue.Empty):
                function, arguments = self._events.get(timeout=max(wake - now, 0))
                function(*arguments)

    def start(self, prefill, decode, prompt, count, output=()):
        """Start a greedy job. With no `prefill`, the decode does it alone."""
        room = prefill and RoomAddress("127.0.0.1", self.workers.index(prefill), next(self._rooms))
        answer = Answer(job := Job(prompt, count, GREEDY, list(output), room=room))
        if prefill:
            prefill.engine.submit(job, Answer(job).add, time.monotonic())
        answer.sequence = decode.engine.submit(job, answer.add, time.monotonic())
        return answer

    def finish(self, *answers):
        """Wait for these answers, and until no worker holds anything."""
        self.until(lambda: not any(worker.engine.scheduler.live for worker in self.workers))
        assert all(answer.done for answer in answers)
        assert not any(worker.engine.scheduler.pool.in_use for worker in self.workers)
        return answers
