"""Node 0, which starts the worker, reads every rank's reports and decides when it has failed."""

import asyncio
import logging
from collections.abc import Callable

from bootstrap.records import Heartbeat, Identity, Load, RankStatus, RoleRequest, new_boot_id
from bootstrap.state.leases import waiting_for
from pdcore import VERSION
from pdcore.errors import ApiError, Cause, FatalError
from pdcore.processes import settle_heap
from workers.engine.watchdog import Watchdog
from workers.handoff.layout import piece_states
from workers.handoff.protocol import Hello
from workers.messages import (
    WORKER_GROUPS,
    Allocate,
    Beat,
    Failed,
    Loaded,
    Notice,
    Order,
    Report,
    StorePut,
)
from workers.node.decider import Decider
from workers.node.followers import Followers
from workers.node.model import Model
from workers.node.network import protocol
from workers.node.node import TICK_S, Node
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)

CONSEQUENCES_S = 0.5
"""How long a failed worker listens for the ranks that failed because of the first."""
POLLED_WITHIN_S, LINGER_S = 3.0, 2.0
"""A worker that is being polled drains for at least `LINGER_S`.

A poller that never saw it draining would take the closed port for a crash.
"""


class Leader(Node):
    """The node that serves requests and makes every decision for its worker."""

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self.identity = Identity(
            url=self.url,
            boot_id=new_boot_id(),
            version=VERSION,
            role=settings.role,
            model=settings.model_name,
            model_path=settings.model_path,
            bootstrap_port=settings.link_port if settings.role == "prefill" else None,
            tp_size=settings.tp_size,
            pp_size=settings.pp_size,
            nnodes=settings.nnodes,
            page_size=settings.page_size,
            auto_role=settings.disaggregation_mode == "auto",
            can_change_role=settings.link_port is not None,
        )
        self.watchdog = Watchdog(settings)
        self.followers = Followers(self)
        self.model: Model | None = None
        self.loaded: dict[int, Loaded] = {}
        self.decider: Decider | None = None
        self.open_requests = 0
        """Replies still being written. The engine may have finished with them already."""
        self._status_sent_at = self._linger_until = 0.0

    # Starting

    async def start(self) -> None:
        settings = self.settings
        self.model = model = await self.open_model()
        for rank, pid in zip(settings.ranks_of(0), self.ranks.pids, strict=True):
            self.watchdog.started(rank, pid)
        await self._until(lambda: len(self.followers) == settings.nnodes - 1)
        self.followers.send(protocol.Start(model.setup()))
        self.ranks.set_up(model.setup(), model, self.rank_host)
        await self._until(lambda: len(self.loaded) == model.layout.size)
        loaded = [self.loaded[rank] for rank in range(model.layout.size)]
        facts = {
            "fingerprint": model.checkpoint.fingerprint,
            "template_fingerprint": model.text.template_fingerprint,
            "kv_format": model.kv_format(loaded),
            "max_model_len": model.max_model_len,
        }
        self.identity = self.identity.model_copy(update=facts)
        self._to_ranks(allocation := model.allocation(loaded))
        await self._until(lambda: all(rank.state == "ready" for rank in self.rank_statuses()))
        self.decider = self._decider(model, allocation, loaded[0])
        settle_heap()
        self.enter("ready")
        self._tell_followers()
        log.info(
            "%s worker %s is ready: %s in %s on %s, with KV for %d tokens",
            *("plain" if settings.role == "both" else settings.role, self.url, settings.model_name),
            *(loaded[0].dtype, loaded[0].device, allocation.pages * settings.page_size),
        )
        running = self.decider.engine.scheduler.limits.max_running
        if running < settings.max_running_requests:
            log.info("at most %d sequences run at once, as each holds a recurrent state", running)

    async def _until(self, condition: Callable[[], bool]) -> None:
        deadline = self.clock() + self.settings.dist_timeout
        while not condition():
            if self.clock() >= deadline:
                limit = f"--dist-timeout, {self.settings.dist_timeout:g} s"
                raise FatalError(f"still {self.reason()} after {limit}")
            await asyncio.sleep(TICK_S / 5)

    def _decider(self, model: Model, allocation: Allocate, loaded: Loaded) -> Decider:
        settings, identity = self.settings, self.identity
        me = Hello(
            url=self.url,
            worker_id=identity.id,
            boot_id=identity.boot_id,
            kv_format=identity.kv_format,
            layout=model.layout,
            piece_tokens=settings.handoff_piece_tokens,
            serial=loaded.serial,
            template_fingerprint=identity.template_fingerprint,
            piece_states=piece_states(model.checkpoint.config),
        )
        return Decider(self, me, model.scheduler(allocation, loaded.device), self._to_ranks)

    def terms(self) -> dict[str, str]:
        self.require("starting")
        if self.model is None:
            raise ApiError(503, "not_ready", "the leader is still opening the model")
        return self.model.terms()

    # Running

    def running(self) -> Decider:
        """Return the running engine. Raises ApiError if the worker is still starting."""
        if self.decider is None:
            self.require("ready")
        assert self.decider is not None
        return self.decider

    def _to_ranks(self, order: Order) -> None:
        self.ranks.send(order)
        self.followers.send(protocol.Ordered(order))

    def reported(self, rank: int, report: Report) -> None:
        self.watchdog.heard(rank, report, self.clock())
        match report:
            case Beat():
                pass
            case StorePut() if report.link == WORKER_GROUPS:
                self._to_ranks(report)
            case Loaded():
                self.loaded[rank] = report
            case Notice(text):
                log.warning("rank %d: %s", rank, text)
            case Failed():
                self.judge()
            case _ if self.decider:
                self.decider.reported(rank, report)

    def lost(self, rank: int, error: str, last_words: str) -> None:
        self.watchdog.lost(rank, "exit", error, last_words)
        self.judge()

    def tick(self, now: float) -> None:
        if self.ended:
            return
        self.followers.tick(now)
        self.judge()
        if now - self._status_sent_at >= protocol.PING_INTERVAL_S:
            self._tell_followers()
        if self.decider:
            engine = self.decider.engine
            with self.decider.turn():
                engine.tick(now)
                if self.decider.roles.tick(now):
                    self._announce()
            finished = not self.open_requests and now >= self._linger_until
            if engine.stopped and (finished or now >= engine.drain_deadline):
                self.enter("stopped")

    def role(self) -> str:
        return self.decider.roles.current if self.decider else self.settings.role

    def change_role(self, asked: RoleRequest) -> None:
        """Raises ApiError if the worker is not ready, or refuses."""
        self.require("ready")
        self.running().roles.request(asked, self.clock())
        self._announce()

    def _announce(self) -> None:
        self.heartbeats.wake()
        self._tell_followers()

    def _tell_followers(self) -> None:
        self._status_sent_at = self.clock()
        if self.followers:
            self.followers.send(protocol.Status(self.heartbeat().model_dump_json()))

    # Ending

    def judge(self) -> None:
        engine = self.decider.engine if self.decider else None
        if not self.ended and (cause := self.watchdog.verdict(engine, self.clock())):
            self.fail(cause)

    def fail(self, cause: Cause) -> None:
        if self.ended:
            return
        self.incident = self.incident_of(cause)
        self.enter("failed")
        self._tell_followers()
        if self.decider:
            self.decider.engine.fail(self.incident, self.clock())

    def drain(self) -> None:
        if self.decider is None:
            self.enter("stopped")
        elif self.state == "ready":
            log.info("draining, for at most %g s", self.settings.drain_timeout)
            self.decider.engine.drain(now := self.clock())
            if now - self.polled_at < POLLED_WITHIN_S:
                self._linger_until = now + LINGER_S
            self.enter("draining")
            self._tell_followers()

    async def wind_down(self) -> None:
        if self.incident:
            await asyncio.sleep(CONSEQUENCES_S if self.loaded else 0)
            consequences = self.watchdog.consequences()
            self.incident = self.incident.model_copy(update={"consequences": consequences})
        self._tell_followers()
        self.followers.close()

    # Status

    def rank_statuses(self) -> tuple[RankStatus, ...]:
        return self.watchdog.statuses()

    def age(self) -> float:
        return self.clock() - self.watchdog.oldest_report()

    def reason(self) -> str:
        if self.incident:
            return str(self.incident.cause)
        if self.state != "starting":
            return ""
        return waiting_for(self.rank_statuses()) if self.model else "opening the model"

    def heartbeat(self) -> Heartbeat:
        engine = self.decider.engine if self.decider else None
        beat = Heartbeat(
            worker=self.identity,
            node_rank=0,
            node_url=self.url,
            sequence=next(self.sequence),
            state=self.state,
            reason=self.reason(),
            ranks=self.rank_statuses(),
            links=engine.links() if engine else (),
            load=engine.load() if engine else Load(),
            cache_epoch=engine.cache_epoch if engine else 0,
            incident=self.incident,
        )
        return self.decider.roles.shown_in(beat) if self.decider else beat
