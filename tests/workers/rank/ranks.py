"""Real rank processes, with the test in the place of their node."""

import contextlib
import itertools
import multiprocessing
import queue
import random
import socket
import threading

import msgspec

from workers import messages as m
from workers.checkpoint import open_checkpoint
from workers.handoff.layout import Layout, routes

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["testing.preload"])
_links = itertools.count(1)
GREEDY = m.Draw(m.Sampling())
PATIENCE = 120


def layout_of(model, tp=1, pp=1):
    config = open_checkpoint(model).config
    return Layout(config.layers, config.heads, config.kv_heads, tp, pp)


def make_setup(model, layout=None, rank=0, **changes):
    checkpoint, layout = open_checkpoint(model), layout or layout_of(model)
    defaults = {
        "device": "cpu",
        "device_index": 0,
        "dtype": "float32",
        "threads": 1,
        "host": "127.0.0.1",
        "page_size": 4,
        "max_model_len": 256,
        "max_batch_tokens": 64,
        "max_batch_size": 8,
        "memory_fraction": 0.5,
        "max_links": 2,
        "piece_tokens": 64,
        "timeout": PATIENCE,
    }
    shard, sizes = layout.shard(rank), (layout.tp_size, layout.pp_size)
    return m.Setup(str(checkpoint.folder), checkpoint.config, shard, *sizes, **defaults | changes)


def _main(connection, prepare, rank):
    from workers.rank.main import main

    if prepare:
        prepare(rank)
    main(connection.detach())


class Ranks(contextlib.AbstractContextManager):
    """One worker's. `prepare(rank)` is picklable, and runs in each new process first."""

    def __init__(self, model, tp=1, pp=1, prepare=None, **changes):
        self.layout = layout_of(model, tp, pp)
        self.setups = [make_setup(model, self.layout, r, **changes) for r in range(tp * pp)]
        self.peers = {m.WORKER_GROUPS: self}
        self.processes, self.sockets, self.notices, self.beats = [], [], [], {}
        self._inboxes = [{"plans": queue.Queue(), "links": {}} for _ in self.setups]
        self._sending, self._plans = threading.Lock(), itertools.count(1)
        for rank, setup in enumerate(self.setups):
            ours, theirs = socket.socketpair()
            process = _context.Process(target=_main, args=(theirs, prepare, rank), daemon=True)
            process.start()
            theirs.close()
            ours.sendall(m.frame(setup))
            self.processes.append(process)
            self.sockets.append(ours)
        for rank in range(tp * pp):
            threading.Thread(target=self._read, args=(rank,), daemon=True).start()

    def __exit__(self, *_):
        for process, connection in zip(self.processes, self.sockets, strict=True):
            process.kill()
            process.join(PATIENCE)
            connection.close()

    def ready(self, pages=128):
        self.loaded = self.expect(m.Loaded)
        self.send(m.Allocate(pages))
        self.expect(m.Ready)
        return self

    def send(self, order, but=None):
        with self._sending:
            for rank, connection in enumerate(self.sockets):
                with contextlib.suppress(OSError):
                    if rank != but:
                        connection.sendall(m.frame(order))

    def next(self, rank, link=None):
        """That rank's next report about a link, or about itself."""
        return self._inbox(rank, link).get(timeout=PATIENCE)

    def is_silent(self, rank, link):
        return self._inbox(rank, link).empty()

    def expect(self, kind, link=None):
        reports = []
        for rank in range(self.layout.size):
            reports.append(report := self.next(rank, link))
            assert isinstance(report, kind), getattr(report, "traceback", report)
        return reports

    def plan(self, *ops):
        self.send(m.Plan(next(self._plans), list(ops)))

    def outcomes(self):
        return [outcome for done in self.expect(m.Done) for outcome in done.outcomes]

    def run(self, *ops):
        self.plan(*ops)
        return self.outcomes()

    def forward(self, chunks):
        return self.run(m.Forward(chunks))

    def _inbox(self, rank, link):
        inboxes = self._inboxes[rank]
        return inboxes["links"].setdefault(link, queue.Queue()) if link else inboxes["plans"]

    def _read(self, rank):
        decoder = msgspec.msgpack.Decoder(m.Report)
        with contextlib.suppress(OSError), self.sockets[rank].makefile("rb") as stream:
            while head := stream.read(m.FRAME_LENGTH.size):
                match report := decoder.decode(stream.read(*m.FRAME_LENGTH.unpack(head))):
                    case m.Beat():
                        self.beats[rank] = report
                    case m.Moving():
                        pass
                    case m.Notice():
                        self.notices.append(report.text)
                    case m.StorePut():
                        if peer := self.peers.get(report.link):
                            peer.send(report, but=rank if peer is self else None)
                    case _:
                        self._inbox(rank, getattr(report, "link", None)).put(report)
        self._inbox(rank, None).put("the rank's process has ended")


class Local:
    """A worker of one rank, in the test's own process."""

    def __init__(self, model, pages=128, **changes):
        from workers.rank.distributed.mailboxes import Mailboxes
        from workers.rank.executor import Executor
        from workers.rank.node import RankProgress

        self.reports = []
        setup = make_setup(model, **changes)
        self.executor = Executor(setup, self.reports.append, Mailboxes(), RankProgress())
        self.loaded = self.executor.measure()
        self.executor.allocate(pages)
        self.runner = self.executor.runner

    def forward(self, chunks):
        return self.executor.run(m.Plan(1, [m.Forward(chunks)])).outcomes


class Link:
    """Between two workers' ranks, under one number at both ends."""

    def __init__(self, prefill, decode, piece_tokens=64):
        self.prefill, self.decode, self.number = prefill, decode, next(_links)
        self._piece_tokens, self.sequence = piece_tokens, 0
        prefill.peers[self.number], decode.peers[self.number] = decode, prefill

    def connect_op(self, side, timeout=PATIENCE):
        pairs = routes(self.prefill.layout, self.decode.layout)
        return m.Connect(self.number, side, pairs, self._piece_tokens, timeout)

    def connect(self):
        self.prefill.plan(self.connect_op("prefill"))
        self.decode.plan(self.connect_op("decode"))
        for end in (self.prefill, self.decode):
            end.outcomes()
            end.expect(m.Connected, self.number)
        return self

    def transfer_op(self, tokens, timeout=PATIENCE):
        self.sequence += 1
        return m.Transfer(self.number, 1, self.sequence, 2**62 + self.sequence, tokens, timeout)

    def carry(self, sources, targets):
        transfer = self.transfer_op(sum(len(range(*part.tokens)) for part in sources))
        self.decode.run(transfer)
        self.prefill.run(m.Gather(self.number, sources), transfer)
        for end in (self.prefill, self.decode):
            end.expect(m.Transferred, self.number)
        self.decode.run(m.Scatter(self.number, targets))

    def disconnect(self):
        for end in (self.prefill, self.decode):
            end.run(m.Disconnect(self.number))


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 320) for _ in range(length)] for length in lengths]


def mask_of(tokens, vocab=320):
    """A grammar's bit mask that allows only these tokens."""
    return sum(1 << token for token in set(tokens)).to_bytes(-(-vocab // 32) * 4, "little")


def deal_pages(sequences, pages=128, seed=0):
    """A scattered share of the pool for each sequence."""
    order = random.Random(seed).sample(range(pages), pages)
    return [order[i::sequences] for i in range(sequences)]


def generate(worker, prompts, tables, count, computed=None, step=1000, draws=None):
    """`count` tokens after each prompt. Short prompts decode while long ones are in prefill."""
    tokens = [list(prompt) for prompt in prompts]
    computed, draws = list(computed or [0] * len(prompts)), draws or [GREEDY] * len(prompts)
    while live := [i for i, own in enumerate(tokens) if len(own) < len(prompts[i]) + count]:
        chunks = []
        for i in live:
            start, computed[i] = computed[i], min(computed[i] + step, len(tokens[i]))
            draw = draws[i] if computed[i] == len(tokens[i]) else None
            chunks.append(m.Chunk(start, tokens[i][start : computed[i]], tables[i], draw))
        for i, outcome in zip(live, worker.forward(chunks), strict=True):
            tokens[i] += [outcome.token.id] if outcome.token else []
    return [own[len(prompt) :] for own, prompt in zip(tokens, prompts, strict=True)]
