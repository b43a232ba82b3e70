"""One start of a worker: the real engine and watchdog, on simulated wires."""

import itertools

from bootstrap.records import HEARTBEAT_INTERVAL_S, Heartbeat, Identity
from pdcore.addresses import Endpoint
from pdcore.errors import ApiError, Incident
from testing.simulation.checker import require
from testing.simulation.ranks import VOCABULARY, Rank
from testing.simulation.world import Pipe, Process
from workers import messages as m
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.snapshots import Snapshots
from workers.engine.watchdog import Watchdog
from workers.handoff import protocol
from workers.handoff.layout import Layout
from workers.planner import Engine, needs_step
from workers.roles import Roles

TICK_S = 0.25
LAYERS, HEADS, KV_HEADS = 2, 4, 2


class Connection:
    """A link's WebSocket. Its ends are (worker, link number); the prefill's may never come."""

    def __init__(self, decode, number):
        self.ends, self.pipes = {"decode": (decode, number)}, {"decode": Pipe(decode)}
        self.groups = {}

    def send(self, to, action, *arguments):
        if to in self.pipes:
            self.pipes[to].send(self._arrive, to, action, arguments)

    def _arrive(self, to, action, arguments):
        if to in self.ends:
            action(*self.ends[to], *arguments)

    def close(self, *ends):
        for end in ends:
            self.send(end, Worker.link_closed)


class Worker(Process):
    def __init__(self, cluster, settings, boot):
        super().__init__(cluster.world)
        self.cluster, self.settings = cluster, settings
        self.url = Endpoint(settings.host, settings.port).url
        self.serial, self.step_s = cluster.serial, self.world.rng.choice([0.002, 0.01, 0.04])
        self.layout = Layout(LAYERS, HEADS, KV_HEADS, settings.tp_size, settings.pp_size)
        backend = "nccl" if self.serial else "gloo"
        self.identity = Identity(
            url=self.url,
            boot_id=f"{boot:04}",
            version="0",
            role=settings.role,
            model="toy",
            model_path="toy",
            kv_format=backend,
            bootstrap_port=settings.link_port if settings.role == "prefill" else None,
            auto_role=settings.disaggregation_mode == "auto",
            can_change_role=settings.link_port is not None,
            **settings.model_dump(include={"tp_size", "pp_size", "nnodes", "page_size"}),
        )
        self.id, boot_id = self.identity.id, self.identity.boot_id
        self.recurrent = cluster.recurrent
        links = (settings.handoff_piece_tokens, self.serial, "", 2 if self.recurrent else 0)
        me = protocol.Hello(self.url, self.id, boot_id, backend, self.layout, *links)
        pool = PagePool(settings.max_total_tokens // settings.page_size, settings.page_size)
        running, chunk = settings.max_running_requests, settings.chunked_prefill_size
        limits = SchedulerLimits(1000, running, chunk, settings.pp_size, VOCABULARY)
        snapshots = Snapshots(range(running, running + 2), pool.page_size, least_gain=2, tail=1)
        scheduler = Scheduler(pool, limits, snapshots if self.recurrent else None)
        self.engine, self.watchdog = Engine(me, settings, scheduler, self), Watchdog(settings)
        self.roles = Roles(self.engine, self.url)
        self.ranks = [Rank(self, self.layout.shard(rank)) for rank in range(self.layout.size)]
        for rank in range(self.layout.size):
            self.watchdog.started(rank, rank)
            self.watchdog.heard(rank, m.Loaded("cpu", "float32", backend, 1, 1), 0.0)
            self.watchdog.heard(rank, m.Ready(), 0.0)
        self.state, self.incident = "ready", None
        self.connections, self.groups, self.legs, self.unaccepted = {}, {}, {}, []
        self.links_of_old_roles, self._sides = set(), {}
        self._sequence, self._step_due = itertools.count(), False
        self.every(TICK_S, self._tick)
        self.every(HEARTBEAT_INTERVAL_S, self._send_heartbeat)

    def __str__(self):
        return self.settings.host

    @property
    def role(self):
        return self.roles.current

    def _turn(self):
        """The time for a call into the engine, which a step then follows."""
        if not self._step_due:
            self._step_due = True
            self.later(0, self._step)
        return self.clock()

    def _step(self):
        self._step_due, now = False, self.clock()
        if (resume_at := self.engine.step(now)) is not None:
            self.later(resume_at - now + 1e-6, self._turn)

    def _tick(self):
        self._judge()
        self.engine.tick(now := self._turn())
        if self.roles.tick(now):
            self.world.note(f"{self} is a {self.role}")
            self.links_of_old_roles = set(self.groups)
            self._send_heartbeat()
            self.cluster.change_ended()
            self.world.on_phase("changed", self)
        if self.engine.stopped:
            self._end("stopped")

    # Legs

    def submit(self, leg):
        self.world.on_phase("submit", self)
        try:
            self.roles.check(leg.job, now := self._turn())
            self.legs[leg] = self.engine.submit(leg.job, leg.reply, now)
        except ApiError as error:
            leg.reply(error)

    def cancel(self, leg):
        if sequence := self.legs.pop(leg, None):
            self._turn()
            self.engine.cancel(sequence)

    # Ranks

    def to_ranks(self, plan):
        if isinstance(plan, m.StorePut):  # simulated pairs need no store
            return
        for rank in self.ranks:
            rank.orders.send(rank.ordered, plan)
        for op in plan.ops:
            self.world.on_phase(type(op).__name__, self)
            if type(op) is m.Disconnect:
                self._sides.pop(op.link, None)
            elif type(op) is m.Connect:
                self._sides[op.link] = op.side
                # On NCCL, two workers that each send to the other can deadlock.
                require(len(set(self._sides.values())) == 1, 1, f"{self} sends and receives")

    def seconds_for(self, forward):
        return self.world.rng.random() * self.step_s

    def nudge_ranks(self, mover):
        for rank in self.ranks:
            if rank is not mover:
                rank.later(0, rank.advance)

    def reported(self, rank, report):
        self.watchdog.heard(rank, report, self.clock())
        if type(report) is m.Failed:
            self._judge()
        elif needs_step(report):
            self.engine.reported(rank, report, self._turn())

    def lost(self, rank):
        self.watchdog.lost(rank, "exit", "its process was ended by SIGKILL")
        self._judge()

    def _judge(self):
        if not self.engine.stopped and (cause := self.watchdog.verdict(self.engine, self.clock())):
            boot_id = self.identity.boot_id
            self.incident = Incident(
                worker=self.url, boot_id=boot_id, at=self.world.now, cause=cause
            )
            self.engine.fail(self.incident, self.clock())
            self._end("failed")

    # Links

    def dial(self, link, host, port):
        self._attach(link, connection := Connection(self, link))
        prefill = self.cluster.current[host]
        if prefill.alive:
            connection.pipes["prefill"] = Pipe(prefill)
            connection.pipes["prefill"].send(prefill.accept, connection)
            prefill.unaccepted.append(connection)
        else:
            connection.close("decode")

    def accept(self, connection):
        self.unaccepted.remove(connection)
        if self.engine.stopped:
            connection.close("decode")
            return
        if self.role != "prefill":
            connection.send("decode", Worker.link_received, self.roles.farewell())
            connection.close("decode")
            return
        link = self.engine.end.new_link("?", self._turn()).number
        connection.ends["prefill"] = (self, link)
        self._attach(link, connection)

    def _attach(self, link, connection):
        require(link not in self.groups, 4, f"{self} has had two links numbered {link}")
        self.connections[link], self.groups[link] = connection, connection.groups

    def to_peer(self, link, data):
        self.connections[link].send(self.engine.end.other, Worker.link_received, data)

    def hang_up(self, link):
        self.connections.pop(link).close(self.engine.end.other)

    def link_received(self, link, data):
        message = protocol.decode(data)[1]
        if not isinstance(message, protocol.Ping):
            self.world.absorb(data)
            if self.world.echo:
                print(f"{self.world.now:9.4f} {self} link {link} got {message}")
            self.world.on_phase(type(message).__name__, self)
        self.engine.end.received(link, data, self._turn())

    def link_closed(self, link):
        self.engine.end.closed(link, "its connection closed", self._turn())

    # The registry, and the end

    def heartbeat(self):
        beat = Heartbeat(
            worker=self.identity,
            node_rank=0,
            node_url=self.url,
            sequence=next(self._sequence),
            state=self.state,
            incident=self.incident,
            ranks=self.watchdog.statuses(),
            links=self.engine.links(),
            load=self.engine.load(),
        )
        return self.roles.shown_in(beat)

    def _send_heartbeat(self):
        self.cluster.registry.send(self.heartbeat())

    def change_role(self, wish):
        """Raises ApiError if it refuses."""
        self.roles.request(wish, self._turn())
        self.world.note(f"{self} is asked to be a {wish.role}: {wish.reason}")
        self._send_heartbeat()
        self.world.on_phase("changing", self)

    def drain(self):
        if self.state == "ready":
            self.state = "draining"
            self.engine.drain(self._turn())
            self._send_heartbeat()

    def _end(self, state):
        if self.state in ("ready", "draining"):
            self.world.note(f"{self} {state}: {self.incident}")
            self.state = state
            self._send_heartbeat()
            self.later(0.5 if self.incident else 0, self.exit)

    def exit(self):
        """As the kernel does: end the ranks and close every socket."""
        if not self.alive:
            return
        self.alive = self.frozen = False
        for rank in self.ranks:
            rank.die()
        for connection in self.connections.values():
            connection.close(self.engine.end.other)
        for connection in self.unaccepted:
            connection.close("decode")
        self.cluster.exited(self)
