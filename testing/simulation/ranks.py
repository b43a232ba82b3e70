"""Ranks with a toy model, whose KV at a position is a digest of every token up to it.

Each step reads all the KV before it, so a slot that is missing, stale or foreign is caught. In a
recurrent cluster each layer also keeps the latest digest as its fixed state, which is checked too.
"""

from collections import deque

from testing.simulation.world import Broken, Pipe, Process
from workers import messages as m
from workers.rank.slots import Slots

VOCABULARY = 50
PROGRESS_INTERVAL_S = 0.25


def extend(digest, token):
    return (digest * 1_000_003 + token + 1) % 2_147_483_647


def reference(prompt, count):
    digest, answer = 0, []
    for token in prompt:
        digest = extend(digest, token)
    while len(answer) < count:
        answer.append(digest % VOCABULARY)
        digest = extend(digest, answer[-1])
    return answer


def cells(layers, kv_heads):
    return [(layer, head) for layer in range(*layers) for head in range(*kv_heads)]


class Pair:
    """The group of one prefill rank and one decode rank."""

    def __init__(self):
        self.ends, self.closed = {}, False
        self.muted = False
        """Its packets are lost in silence: nothing arrives, and nobody gets an error."""
        self.seconds = 0.0
        """How long a transfer takes, beyond the latency."""
        self.posted = {"prefill": deque(), "decode": deque()}


class RankLink:
    def __init__(self, op, pairs):
        self.side, self.number, self.pairs = op.side, op.link, pairs
        self.staging = {}
        self.jobs = deque([op])
        """The build and the transfers that it has yet to finish."""
        self.unmet = None
        """The routes that the first job still waits for."""
        self.posted = set()
        self.ended = False
        self.last_posted = 0


class Rank(Process):
    """With `serial`, as on NCCL, a link's work blocks the rank, one pair after the other."""

    def __init__(self, worker, shard):
        super().__init__(worker.world)
        self.worker, self.shard, self.serial = worker, shard, worker.serial
        local = shard.rank < worker.settings.ranks_per_node
        self.orders, self._reports = Pipe(self, local), Pipe(worker, local)
        self.memory = {cell: {} for cell in cells(shard.layers, shard.kv_heads)}
        self.states = {}
        """The digest in each state slot."""
        self.links, self.stalled = {}, False
        self.entered = self.finished = 0
        self._todo, self._outcomes = deque(), []
        self._computing = self._waiting = False
        self._blocked_on = None
        self._given_up = set()
        self._slot_table, self._drawn, self._undrawn = Slots(), {}, {}
        self.every(m.BEAT_INTERVAL_S * 2, self._beat)

    def report(self, report):
        self._reports.send(self.worker.reported, self.shard.rank, report)

    def _beat(self):
        phase = type(self._todo[0]).__name__.lower() if self._todo else "idle"
        self.report(m.Beat(phase, 0, self.entered, self.finished, self._waiting))

    def ordered(self, plan):
        for op in plan.ops:
            if isinstance(op, m.Disconnect):  # ahead of its turn, which the link may hold up
                self._given_up.add(op.link)
                self._end_link(self.links.get(op.link))
            elif isinstance(op, m.Transfer) and self._can_receive_now(op):
                self._transfer(self.links[op.link], op)
            self._todo.append(op)
        self._todo.append(plan.number)
        self.advance()

    def _can_receive_now(self, op):
        """On Gloo a receive is posted ahead of its turn, unless the buffers await a scatter."""
        link = self.links.get(op.link)
        if self.serial or not link or link.side != "decode" or link.ended:
            return False
        return not any(isinstance(x, m.Scatter) and x.link == op.link for x in self._todo)

    def _transfer(self, link, op):
        if op.sequence > link.last_posted:
            link.last_posted = op.sequence
            link.jobs.append(op)
            self._begin(link)

    def advance(self):
        while self._todo and not (self.stalled or self._computing or self.frozen) and self.alive:
            if (link := self._blocked_on) and link.jobs and not link.ended:
                return
            self._blocked_on, op = None, self._todo[0]
            if isinstance(op, m.Forward):
                self._enter(op)
                return
            self._execute(self._todo.popleft())

    def _execute(self, op):
        if isinstance(op, int):
            self.report(m.Done(op, self._outcomes))
            self._outcomes = []
        elif isinstance(op, m.Sample):
            self._keep_outcomes(self._draw_late(self._slot_table.drawing(d)) for d in op.draws)
        elif isinstance(op, m.Connect) and op.link not in self._given_up:
            self.links[op.link] = self._connect(op)
            self._begin(self.links[op.link])
        elif isinstance(op, m.Disconnect):
            self._end_link(self.links.pop(op.link, None))
        elif isinstance(op, m.Scatter):
            self._copy(self.links[op.link], op)
        elif (link := self.links.get(op.link)) and not link.ended:
            if isinstance(op, m.Transfer):
                self._transfer(link, op)
            else:
                self._copy(link, op)

    # The model

    def _enter(self, op):
        if self.entered == self.finished:
            self.entered += 1
            self.worker.nudge_ranks(self)
        ranks, tp_size = self.worker.ranks, self.worker.layout.tp_size
        first = self.shard.pp_rank * tp_size
        awaited = [rank for rank in ranks[first : first + tp_size] if rank.entered < self.entered]
        if first and ranks[self.shard.rank - tp_size].finished < self.entered:
            awaited.append(ranks[self.shard.rank - tp_size])
        self._waiting = bool(awaited)
        if any(not rank.alive for rank in awaited):
            self.stalled = True
            self.report(m.Failed("forward", "connection closed by peer", "", consequence=True))
        elif not awaited:
            self._computing = True
            self.later(self.worker.seconds_for(op), self._compute, op)

    def _compute(self, op):
        self._computing = False
        if self.stalled:
            return
        self.states |= {c.slot: self.states[c.restore] for c in op.chunks if c.restore is not None}
        self._keep_outcomes(map(self._forward, self._slot_table.chunks(op)))
        taken = [chunk for chunk in op.chunks if chunk.snapshot is not None]
        self.states |= {chunk.snapshot: self.states[chunk.slot] for chunk in taken}
        self.finished += 1
        self._todo.popleft()
        self.worker.nudge_ranks(self)
        self.advance()

    def _keep_outcomes(self, outcomes):
        outcomes = list(outcomes)
        if (self.shard.pp_rank, self.shard.tp_rank) == (self.worker.layout.pp_size - 1, 0):
            self._outcomes = outcomes

    def _slots(self, pages, start, end):
        size = self.worker.settings.page_size
        return [pages[at // size] * size + at % size for at in range(start, end)]

    def _forward(self, chunk):
        slots = self._slots(chunk.pages, 0, chunk.end)
        tokens = [token if token >= 0 else self._drawn.pop(~token) for token in chunk.tokens]
        for cell, memory in self.memory.items():
            digest = 0
            for at, slot in enumerate(slots[: chunk.start]):
                kv = memory.get(slot)
                if kv is None or kv != (cell, kv[1], digest := extend(digest, kv[1])):
                    raise Broken(4, f"{self.worker} read wrong KV at position {at} of {cell}")
            if self.worker.recurrent and chunk.start and self.states.get(chunk.slot) != digest:
                raise Broken(4, f"{self.worker} read a wrong state at position {chunk.start}")
            for slot, token in zip(slots[chunk.start :], tokens, strict=True):
                memory[slot] = (cell, token, digest := extend(digest, token))
        self.states[chunk.slot] = digest
        if chunk.late:
            self._undrawn[chunk.slot] = digest
        return self._draw(chunk, digest) if chunk.draw else m.Outcome()

    def _pick(self, chunk, digest):
        return digest % VOCABULARY

    def _draw_late(self, chunk):
        return self._draw(chunk, self._undrawn.pop(chunk.slot))

    def _draw(self, chunk, digest):
        token = self._pick(chunk, digest)
        if self.worker.layout.pp_size == 1:  # In a pipeline, the first stage never has it.
            self._drawn[chunk.slot] = token
        return m.Outcome(m.Token(token))

    # Links

    def _connect(self, op):
        own = [r for r in op.routes if getattr(r, f"{op.side}_rank") == self.shard.rank]
        groups = self.worker.groups[op.link]
        return RankLink(op, {route: groups.setdefault(route, Pair()) for route in own})

    def _copy(self, link, op):
        if any(isinstance(job, m.Transfer) for job in link.jobs):
            raise Broken(4, f"{self.worker} touched a staging buffer during its transfer")
        if isinstance(op, m.Gather):
            link.staging["states"] = [self.states[slot] for slot in op.states]
        else:
            self.states.update(zip(op.states, link.staging.get("states", ()), strict=True))
        for cell in {c for route in link.pairs for c in cells(route.layers, route.kv_heads)}:
            memory = self.memory[cell]
            if isinstance(op, m.Gather):
                slots = (
                    slot for part in op.parts for slot in self._slots(part.pages, *part.tokens)
                )
                link.staging[cell] = [memory.get(slot) for slot in slots]
                continue
            staged = iter(link.staging.get(cell, ()))
            for part in op.parts:
                values = [next(staged, None) for _ in range(*part.tokens)]
                if part.pages:
                    memory.update(zip(self._slots(part.pages, *part.tokens), values, strict=True))

    def _begin(self, link):
        self._blocked_on = link if self.serial else None
        self.later(PROGRESS_INTERVAL_S, self.moved, link, link.jobs[-1])
        self._work(link)

    def moved(self, link, job):
        if link.jobs and link.jobs[0] is job and not link.ended:
            self.report(m.Moving(link.number, getattr(job, "sequence", 0)))

    def _work(self, link):
        """Post the first job to its pairs, and report it when all have met."""
        while link.jobs and not link.ended:
            job = link.jobs[0]
            if link.unmet is None:
                link.unmet, link.posted = list(link.pairs), set()
            for route in link.unmet[:1] if self.serial else link.unmet:
                self._post(link, route, job)
            if link.unmet or link.ended:
                return
            link.unmet = None
            link.jobs.popleft()
            built = isinstance(job, m.Connect)
            self.report(
                m.Connected(link.number) if built else m.Transferred(link.number, job.sequence)
            )
            self.later(0, self.advance)

    def _post(self, link, route, job):
        pair = link.pairs[route]
        pair.ends[link.side] = (self, link)
        if pair.closed and not pair.muted:
            self._fail_link(link, "connection closed by peer")
        elif route not in link.posted:
            link.posted.add(route)
            pair.posted[link.side].append(job)
            if all(pair.posted.values()):
                jobs = pair.posted["prefill"].popleft(), pair.posted["decode"].popleft()
                seconds = pair.seconds if isinstance(job, m.Transfer) else 0.0
                self.world.after(self.world.latency(), _move, pair, route, *jobs, seconds)

    def met(self, link, route, error=""):
        if error:
            self._fail_link(link, error)
        elif not link.ended:
            link.unmet.remove(route)
            self._work(link)

    def _fail_link(self, link, error):
        if not link.ended:
            self.report(m.LinkFailed(link.number, error))
            self._end_link(link)

    def _end_link(self, link):
        if link and not link.ended:
            link.ended = True
            for pair in link.pairs.values():
                close_pair(pair)
            self.later(0, self.advance)

    def pair_closed(self, link):
        if link.jobs:
            self._fail_link(link, "connection closed by peer")

    def stall(self):
        """Its compute thread stops, outside any collective. Its other threads go on."""
        self.stalled, self._waiting = True, False

    def die(self):
        self.alive = self.frozen = False
        for link in self.links.values():
            self._end_link(link)
        self.worker.nudge_ranks(self)


def close_pair(pair):
    if not pair.closed:
        pair.closed = True
        for rank, link in () if pair.muted else pair.ends.values():
            rank.later(rank.world.latency(), rank.pair_closed, link)


def _move(pair, route, sent, awaited, seconds_left):
    (sender, source), (receiver, target) = pair.ends["prefill"], pair.ends["decode"]
    if pair.closed or pair.muted:
        return
    if seconds_left > 0:
        receiver.later(0, receiver.moved, target, awaited)
        seconds_left -= PROGRESS_INTERVAL_S
        receiver.world.after(PROGRESS_INTERVAL_S, _move, pair, route, sent, awaited, seconds_left)
        return
    error = ""
    if isinstance(sent, m.Transfer):
        stamps = [(op.epoch, op.sequence, op.manifest, op.states) for op in (sent, awaited)]
        error = "" if stamps[0] == stamps[1] and sent.tokens == awaited.tokens else "a wrong header"
        target.staging["states"] = source.staging["states"][: sent.states]
        for cell in cells(route.layers, route.kv_heads):
            target.staging[cell] = source.staging[cell][: sent.tokens]
    sender.later(0, sender.met, source, route)
    receiver.later(0, receiver.met, target, route, error)
