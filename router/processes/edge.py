"""An edge process. It serves the connections that its parent gives it, until their channel ends."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from aiohttp import web
from pydantic import SecretStr

from bootstrap.records import Worker
from pdcore import output
from pdcore.config.fields import secret_fields
from pdcore.config.keyring import Keyring
from pdcore.processes import settle_heap
from pdcore.serving import http_server, json_errors
from pdcore.tasks import Tasks
from pdcore.tls import server_tls
from router.client_apis import CLIENT_APIS
from router.metrics import Tallies
from router.placement.fleet import Fleet
from router.placement.placer import Placer
from router.placement.policies import least_work
from router.processes import messages as m
from router.processes.channel import Channel
from router.processes.clients import Clients
from router.processes.remote import Questions, RemoteBookings, RemoteQuotas
from router.server.edge import Edge
from router.settings import RouterSettings
from router.traffic.recorder import Recorder
from router.wiring import Workers

SETTINGS_VARIABLE = "PDGATE_EDGE_SETTINGS"
_ONLY_THE_PARENTS = ("prefill", "decode", "worker_urls", "registry")


def settings_for_edges(settings: RouterSettings) -> str:
    """The value of SETTINGS_VARIABLE. Secrets follow in messages, since they can change."""
    left_out = {*secret_fields(RouterSettings), *_ONLY_THE_PARENTS}
    return settings.model_dump_json(exclude=left_out, exclude_defaults=True)


def settings_from_parent() -> RouterSettings:
    settings = RouterSettings.model_validate_json(os.environ[SETTINGS_VARIABLE])
    return settings.model_copy(update={name: Keyring(()) for name in secret_fields(RouterSettings)})


class EdgeProcess:
    """The parts of an edge, with its copies of what the parent knows."""

    _clients: Clients

    def __init__(self, settings: RouterSettings, tasks: Tasks) -> None:
        self.settled = False
        self.lost: Sequence[Worker] = ()
        self._settings, self._tasks, self._stop = settings, tasks, asyncio.Event()
        self._is_configured = self._is_out_of_step = False
        self._channel = channel = Channel(m.ToEdge, self._handle, self._stop.set, self._lost)
        self._fleet, self._tallies = Fleet(settings.breaker_rules()), Tallies()
        questions = Questions(channel)
        quotas = RemoteQuotas(questions)
        self._workers = Workers(
            settings,
            tasks,
            Placer(self._fleet, least_work, least_work),  # attempts only read its records
            lambda worker_id, is_reachable: channel.send(m.PathChanged(worker_id, is_reachable)),
            RemoteBookings(questions, channel),
        )
        dispatcher = self._workers.dispatcher
        self._recorder = Recorder(settings, lambda data: channel.send(m.TrafficSummary(data)))
        self._edge = Edge(
            settings, self, self._fleet, quotas, dispatcher, self._tallies, tasks, self._recorder
        )
        self._dropped_lines, soon = 0, asyncio.get_running_loop().call_soon
        self._handlers: dict[type, Callable[[Any], object]] = {
            m.Answer: questions.answered,
            m.End: quotas.ended,
            m.Spent: self._spent,
            m.Configure: self._configure,
            # A task that an earlier answer has woken must first see the workers as they were then.
            m.WorkerChanged: lambda message: soon(self._worker_changed, message),
            m.Overview: lambda message: soon(self._overview, message),
            m.CutShort: lambda message: dispatcher.cut_short(message.error.restored()),
            m.Ping: self._ping,
        }

    async def serve(self, messages: socket.socket, sockets: socket.socket) -> int:
        """Returns the exit status."""
        settings, send = self._settings, self._channel.send
        tls = server_tls(settings.tls_cert_path, settings.tls_key_path)
        async with self._recorder, http_server(self._app()) as server, Tasks() as handshakes:
            self._clients = Clients(
                sockets, server, tls, handshakes, lambda change: send(m.Connections(change))
            )
            with contextlib.closing(self._clients):
                self._edge.attach(server)
                self._edge.keeps_connection = self._keeps_connection
                # Without the sweep no deadline holds, so the edge would have to start again.
                sweep = self._tasks.start(self._workers.dispatcher.sweep_forever(), "sweep")
                sweep.add_done_callback(lambda _: self._stop.set())
                settle_heap()
                await self._channel.connect(messages)
                await self._stop.wait()
                return int(sweep.done() or self._is_out_of_step)

    def _app(self) -> web.Application:
        async def forward(request: web.Request) -> web.Response:
            return await self._clients.forward(request)

        app = web.Application(middlewares=[json_errors])
        for path in CLIENT_APIS:
            app.router.add_post(path, partial(self._edge.generate, path))
        app.router.add_route("*", "/{path:.*}", forward)
        return app

    def _keeps_connection(self, request: web.BaseRequest) -> bool:
        """Close connections while the parent is behind, so that clients must wait for it.

        A refused request does not wait for the parent, and a flood of them would fill the channel.
        """
        return self._clients.keeps(request) and not self._channel.is_backed_up

    def _handle(self, message: m.Message) -> None:
        if not self._is_out_of_step:
            self._handlers[type(message)](message)

    def _lost(self, message: m.Message | None) -> None:
        """An edge that may have missed its keys ends, so that the parent starts another."""
        if message is None or isinstance(message, m.Configure):
            self._is_out_of_step = True
            self._channel.close()

    def _spent(self, message: m.Spent) -> None:
        if tenant := self._edge.tenants.by_name.get(message.tenant):
            tenant.limits.copy_spent(message.requests, message.tokens, monotonic())

    def _configure(self, message: m.Configure) -> None:
        for name, values in message.secrets.items():
            getattr(self._settings, name).values = values
        self._edge.tenants.configure(message.sections.tenants, monotonic())
        self._edge.models.aliases.configure(message.sections.models)
        self._workers.refresh_keys()
        self._is_configured = True

    def _worker_changed(self, message: m.WorkerChanged) -> None:
        worker = message.worker
        if worker and message.api_key:
            worker = worker.model_copy(update={"api_key": SecretStr(message.api_key)})
        self._workers.update(message.worker_id, worker)
        self._edge.models.fleet_changed()

    def _overview(self, message: m.Overview) -> None:
        self.settled, self.lost = message.settled, message.lost
        self._fleet.unreachable = set(message.unreachable)
        self._edge.draining = message.draining
        self._edge.models.fleet_changed()

    def _ping(self, message: m.Ping) -> None:
        if not self._is_configured:  # the first answer makes the parent deal connections to it
            return
        self._clients.spare = message.spare_connections
        before, self._dropped_lines = self._dropped_lines, output.dropped_lines()
        counts = self._tallies.take() if message.wants_counts else {}
        if message.wants_traffic:
            self._recorder.flush()
        self._channel.send(m.Pong(counts, self._dropped_lines - before))


async def run(settings: RouterSettings, messages: socket.socket, sockets: socket.socket) -> int:
    async with Tasks() as tasks:
        return await EdgeProcess(settings, tasks).serve(messages, sockets)
