"""Changes of role through running registries and routers, against scripted workers."""

import asyncio
import logging

import pytest
from aiohttp import web

from bootstrap.calls import Caller
from bootstrap.client import Heartbeats
from bootstrap.probing.probe_client import ProbeClient
from bootstrap.probing.switching import SwitchError, switch_sglang
from bootstrap.records import ModelDemand
from bootstrap.replication import replicas
from bootstrap.roles.reports import Advice, Balance, DemandReply, Need
from bootstrap.running import switch_runner
from bootstrap.settings import TableSettings
from bootstrap.specs import WorkerSpec
from bootstrap.state.probe_results import Probe
from pdcore.errors import FatalError
from pdcore.settings import load
from pdgate import role, status
from testing.waiting import until
from tests.bootstrap.servers import HANG, RegistryServer, RouterSide, Scripted, sglang
from tests.bootstrap.virtual import beat, id_of

QUICK = ("--balance-window-secs", 0.6)


class Native(Scripted):
    """An `auto` leader, which sends real heartbeats and changes as soon as it is asked."""

    def __init__(self, *registries, role="decode"):
        super().__init__({"/role": self._change})
        self.role, self.asked = role, []
        self.beats = Heartbeats([each.url for each in registries], None, self._beat, list)

    async def start(self):
        await super().start()
        await self._stack.enter_async_context(self.beats)
        return self

    def _beat(self):
        told = beat(self.url, role=self.role, role_changes=len(self.asked))
        identity = told.worker.model_copy(update={"auto_role": True, "can_change_role": True})
        reason = self.asked[-1]["reason"] if self.asked else ""
        return told.model_copy(update={"worker": identity, "role_reason": reason})

    async def _change(self, request):
        self.asked.append(await request.json())
        self.role = self.asked[-1]["role"]
        self.beats.wake()
        return 202


class Sglang(Scripted):
    """Like the real one, it goes on reporting its first role among its flags."""

    def __init__(self, role):
        flags = {"enable_pd_role_switch": True, "disaggregation_transfer_backend": "mooncake"}
        super().__init__(routes := sglang(role, **flags))
        self.role, self.running, self.refusal, info = role, 0, None, routes["/server_info"]
        routes["/server_info"] = lambda _: info | {"internal_states": [self._state()]}
        routes |= {"/v1/loads": self._loads, "/pd_role_switch": self._switch}

    def _state(self):
        return {"disaggregation_mode": self.role}

    def _loads(self, _):
        rank = {"num_running_reqs": self.running, "max_total_num_tokens": 1000}
        return {"loads": [rank | {"disaggregation": {"mode": self.role}}]}

    async def _switch(self, request):
        if self.refusal:
            return web.json_response({"success": False} | self.refusal, status=400)
        self.role = (await request.json())["new_role"]
        return {"success": True}


class Replica(Scripted):
    """A registry as a router's reports meet it. It answers each with these fields."""

    def __init__(self, **fields):
        reply = DemandReply(**{"balance": Balance(), "interval": 0.02} | fields)
        super().__init__({"/demand": reply.model_dump(mode="json"), "/workers/w/role": 202})

    async def gets_more_reports(self):
        reports = self.calls("/demand")
        await until(lambda: self.calls("/demand") > reports + 5, "more reports")


async def ask(server, worker, role):
    return await server.call("POST", f"/workers/{worker.url}/role", json={"role": role})


async def command(module, settings, *words):
    return await module.run(load(settings, "", words, {}))


async def series(server, name):
    lines = (await server.call("GET", "/metrics")).text.splitlines()
    return [line.partition(name)[2] for line in lines if line.startswith(f"pdgate_registry_{name}")]


async def test_two_registries_make_one_prefill_and_the_second_takes_over(start, caplog):
    caplog.set_level(logging.INFO, "bootstrap.running.roles")
    first, second = await start(RegistryServer(*QUICK)), await start(RegistryServer(*QUICK))
    prefill = await start(Native(second, first, role="prefill"))
    await asyncio.gather(*(each.shows(prefill.url, "ready") for each in (first, second)))
    workers = [await start(Native(second, first)) for _ in range(3)]

    def named():
        return [worker.balancer for each in (first, second) for worker in each.workers.values()]

    await until(lambda: named() == [first.registry.roles.balancer.own_id] * 8, "the older to lead")
    await prefill.stop()
    await until(lambda: all(each.registry.balance.changes for each in (first, second)))
    [chosen] = [worker for worker in workers if worker.asked]
    assert chosen.asked == [{"role": "prefill", "if_changes": 0, "reason": "no prefill is ready"}]
    assert f"the decode {chosen.url} became a prefill: no prefill is ready" in caplog.text

    await first.stop()
    await chosen.stop()
    await until(lambda: sum(len(worker.asked) for worker in workers) == 2, "another prefill")


async def test_a_standalone_registry_sums_routers_queues_and_no_series_outlasts_its_model(
    start, capsys
):
    engines = [await start(Sglang(role)) for role in ("prefill", "decode", "decode")]
    registry = await start(RegistryServer(*QUICK))
    routers = [await start(RouterSide("--registry", registry.url)) for _ in range(2)]
    for router in routers:
        busy = {id_of(engines[0].url): 1000}
        router.demand = {"m": ModelDemand(held_tokens=4000, computing=busy, prefill_rate=1000)}
    for engine in engines:
        await registry.call("POST", "/workers", json={"url": engine.url})

    async def shows(server, name, *lines):
        async def does():
            return set(lines) <= set(found := await series(server, name)) and (lines or not found)

        await until(does, f"{name} to be {lines}")

    await shows(routers[1], "queued_prompt_tokens", '{model="m"} 10000.0')
    await shows(routers[1], "workers_needed", '{model="m",role="prefill"} 4.18')

    async def advises_a_move():
        return '"verdict":"move"' in (await routers[0].call("GET", "/status")).text

    await until(advises_a_move)
    assert await command(status, status.StatusSettings, routers[0].url) == 0
    advice = "with 10,000 prompt tokens queued. One decode should become a prefill. To do that, run"
    assert advice in capsys.readouterr().out
    assert not any(engine.calls("/pd_role_switch") for engine in engines)

    for engine in engines:
        await registry.call("DELETE", f"/workers/{engine.url}")
    for name in "workers_needed", "workers_ready", "queued_prompt_tokens":
        await shows(routers[1], name)


async def test_a_switch_that_one_registry_begins_drains_the_engine_at_every_registry(start):
    engines = sorted([await start(Sglang("decode")) for _ in "ab"], key=lambda e: id_of(e.url))
    engines[0].running = 1
    listed = ("--decode", *(engine.url for engine in engines), *QUICK)
    acting = await start(RegistryServer(*listed, "--balance-roles", "on"))
    other = await start(RegistryServer(*listed, "--balance-roles", "advise"))
    await other.shows(engines[0].url, "ready")
    router = await start(RouterSide("--registry", other.url, acting.url))
    await until(lambda: (w := router.find(engines[0].url)) and w.shown_state == "changing")
    polls = engines[0].calls("/v1/loads")
    await until(lambda: engines[0].calls("/v1/loads") > polls + 4)
    assert not engines[0].calls("/pd_role_switch")
    assert (await ask(router, engines[0], "decode")).json()["error"]["code"] == "role_changing"

    engines[0].running = 0
    for server in acting, other, router:
        assert (await server.shows(engines[0].url, "ready")).role == "prefill"
    assert not engines[1].calls("/pd_role_switch")


@pytest.mark.parametrize("failure", [HANG, 503, 409], ids=["silent", "busy", "not ready"])
async def test_a_switch_is_passed_on_again_but_only_to_the_registry_that_missed_it(
    start, monkeypatch, failure
):
    monkeypatch.setattr(replicas, "TIMEOUT_S", 1.0)
    acting = await start(Replica(switches={"w": {"role": "prefill"}}))
    quick, late = await start(Replica()), await start(Replica())
    path, answers = "/workers/w/role", [failure]
    late.routes[path] = lambda _: answers.pop() if answers else 202
    await start(RouterSide("--registry", acting.url, quick.url, late.url))
    await until(lambda: late.calls(path) > 1, "a second try")
    report, acting.routes["/demand"] = acting.routes["/demand"], 503  # It misses some reports.
    await late.gets_more_reports()
    acting.routes["/demand"] = report
    await late.gets_more_reports()
    assert [each.calls(path) for each in (acting, quick, late)] == [0, 1, 2]


async def test_workers_needed_stays_when_the_first_of_two_registries_restarts(start, monkeypatch):
    monkeypatch.setattr(replicas, "STRAGGLER_S", 10)

    def balance(needed):
        sides = dict.fromkeys(("prefill", "decode"), Need(ready=1, needed=needed))
        return Balance(advice=[Advice(model="m", queued_tokens=0, verdict="add", text="", **sides)])

    first, second = [await start(Replica(balance=balance(needed))) for needed in (2, 3)]
    router = await start(RouterSide("--registry", first.url, second.url))
    await first.gets_more_reports()
    assert '{model="m",role="prefill"} 2.0' in await series(router, "workers_needed")
    for restarted in Replica(), Replica(balance=balance(None)):  # unsettled, and then measuring
        first.routes = restarted.routes
        await first.gets_more_reports()
        assert '{model="m",role="prefill"} 3.0' in await series(router, "workers_needed")


@pytest.mark.parametrize("silence", [HANG, 504], ids=["no answer", "a proxy's timeout"])
async def test_an_engine_that_does_not_show_its_load_is_not_taken_for_idle(start, silence):
    engine = await start(Sglang("decode"))
    patient = ("--health-check-timeout-secs", 0.3, "--disable-health-check")
    registry = await start(RegistryServer("--decode", engine.url, *QUICK, *patient))
    await registry.shows(engine.url, "ready")
    loads, engine.routes["/v1/loads"] = engine.routes["/v1/loads"], silence
    polls = engine.calls("/v1/loads")
    await ask(registry, engine, "prefill")
    await until(lambda: engine.calls("/v1/loads") > polls + 2 or engine.role == "prefill")
    assert not engine.calls("/pd_role_switch")

    engine.routes["/v1/loads"] = loads
    assert (await registry.shows(engine.url, "ready")).role == "prefill"


@pytest.mark.parametrize(
    ("refusal", "state", "said"),
    [
        ({"message": "no headroom", "safe_to_restore": True}, "ready", "SGLang says: no headroom"),
        ({"message": "not idle", "safe_to_restore": True}, "ready", "still held requests"),
        ({"message": "rebuild failed"}, "draining", "no traffic until it restarts"),
    ],
)
async def test_after_a_failed_switch_it_serves_on_only_if_sglang_says_that_is_safe(
    start, monkeypatch, refusal, state, said
):
    monkeypatch.setattr(switch_runner, "DRAIN_S", 0.3)
    monkeypatch.setattr(role, "UNSEEN_S", 0.5)
    engine = await start(Sglang("decode"))
    engine.refusal = refusal
    registry = await start(RegistryServer("--decode", engine.url, *QUICK))
    await registry.shows(engine.url, "ready")
    with pytest.raises(FatalError):
        await command(role, role.RoleSettings, engine.url, "prefill", "--url", registry.url)
    [change] = await until(lambda: [c for c in registry.registry.balance.changes if c.problem])
    assert said in change.problem
    assert (await registry.shows(engine.url, state)).role == "decode"
    assert '{outcome="failed",role="prefill"} 1.0' in await series(registry, "role_changes_total")


async def test_an_engine_that_becomes_the_last_of_its_role_while_it_drains_serves_on(start):
    engine, peer = [await start(Sglang("decode")) for _ in range(2)]
    engine.running = 1
    registry = await start(RegistryServer("--decode", engine.url, peer.url, *QUICK))
    for each in engine, peer:
        await registry.shows(each.url, "ready")
    await ask(registry, engine, "prefill")
    await registry.call("DELETE", f"/workers/{peer.url}")
    assert (await registry.shows(engine.url, "ready")).role == "decode"
    assert registry.registry.balance.changes[0].problem == "it has since become the last decode"


async def test_an_engine_whose_answer_to_a_switch_is_lost_serves_in_its_new_role(start):
    engine = await start(Sglang("decode"))
    engine.routes["/pd_role_switch"] = lambda _: setattr(engine, "role", "prefill") or 504
    registry = await start(RegistryServer("--decode", engine.url, *QUICK))
    await registry.shows(engine.url, "ready")
    await ask(registry, engine, "prefill")
    assert (await registry.shows(engine.url, "ready")).role == "prefill"


async def test_a_switch_that_fails_its_tls_handshake_never_reached_the_engine(start):
    spec = WorkerSpec(url=(await start(Sglang("decode"))).url.replace("http:", "https:"))
    async with Caller() as caller:
        client = ProbeClient(Probe(spec.id, spec, 0, 30), TableSettings(), caller, 30)
        with pytest.raises(SwitchError, match="TLS failed") as raised:
            await switch_sglang(client, "prefill", 0)
    assert raised.value.is_safe


async def test_a_switch_that_someone_else_made_is_noticed(start):
    engine = await start(Sglang("decode"))
    registry = await start(RegistryServer("--decode", engine.url))
    worker = await registry.shows(engine.url, "ready")
    engine.role = "prefill"
    registry.registry.suspect(worker.id)
    await until(lambda: registry.find(engine.url).role == "prefill", timeout=20)
    assert registry.find(engine.url).state == "ready"


async def test_the_command_changes_a_worker_through_a_router_and_explains_refusals(start, capsys):
    registry = await start(RegistryServer())
    router = await start(RouterSide("--registry", registry.url))
    worker = await start(Native(registry))
    await router.shows(worker.url, "ready")
    assert await command(role, role.RoleSettings, worker.url, "Prefill", "--url", router.url) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{worker.url}: it is becoming a prefill; open requests finish; m will have no decode left",
        f"{worker.url} is ready as a prefill",
    ]
    assert worker.asked == [{"role": "prefill", "if_changes": 0, "reason": "an operator asked"}]

    error = {"status": 409, "code": "role_changed", "message": "someone was first"}
    worker.routes["/role"] = lambda _: web.json_response({"error": error}, status=409)
    for words, said in [
        ((worker.url, "decode"), "someone was first"),
        (("nobody:1", "decode"), "no worker has the id or URL"),
        ((worker.url, "both"), "and then prefill or decode"),
    ]:
        with pytest.raises(FatalError, match=said):
            await command(role, role.RoleSettings, *words, "--url", router.url)
    for bad in "both", 3, None:
        assert (await ask(router, worker, bad)).json()["error"]["param"] == "role"


async def test_only_the_cluster_token_may_change_a_role_or_report_a_demand(start):
    registry = await start(RegistryServer("--cluster-token", "all", "--read-only-token", "look"))
    calls = ("POST", "/workers/a:1/role", {"role": "decode"}), ("PUT", "/demand", {"router": "r"})
    for method, path, body in calls:
        replies = await asyncio.gather(
            *(
                registry.call(method, path, json=body, headers={"Authorization": f"Bearer {key}"})
                for key in ("look", "all")
            )
        )
        assert [reply.status_code for reply in replies] == [401, 404 if method == "POST" else 400]
