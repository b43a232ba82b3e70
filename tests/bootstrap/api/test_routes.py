"""The registry over HTTP: its shapes, its guards, and input as people type it."""

import codecs
import json
from urllib.parse import quote

import httpx
import pytest
from pydantic import SecretStr

from bootstrap.client import Heartbeats
from bootstrap.records import LinkStatus, Load
from bootstrap.settings import DirectorySettings
from pdcore.errors import FatalError
from pdcore.settings import load
from testing.waiting import free_port, until
from tests.bootstrap.servers import RegistryServer, RouterSide, Scripted, sglang
from tests.bootstrap.virtual import beat, id_of, incident

TOKEN = {"Authorization": "Bearer t0ken"}


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


async def put(registry, heartbeat, **options):
    return await registry.call("PUT", "/ranks", content=heartbeat.model_dump_json(), **options)


async def live_node(start, registry, **fields):
    """A node that has registered, and answers probes with the same."""
    node = await start(Scripted({}))
    told = beat(node.url, **fields)
    node.routes["/server_info"] = {"pdgate": told.model_dump(mode="json")}
    assert (await put(registry, told)).status_code == 200
    return node


async def test_a_posted_worker_is_listed_in_sglang_routers_shape_and_can_be_removed(start):
    registry, engine = await start(RegistryServer()), await start(Scripted(sglang(tp_size=2)))
    reply = await registry.call("POST", "/workers", json={"url": engine.url, "api_key": "sesame"})
    location = f"/workers/{id_of(engine.url)}"
    assert (reply.status_code, reply.headers["Location"]) == (202, location)
    await registry.shows(engine.url, "ready")
    listing = (await registry.call("GET", "/workers")).json()
    assert listing["stats"] == {"prefill_count": 0, "decode_count": 1, "regular_count": 0}
    [worker] = listing["workers"]
    expected = {"model_id": "m", "worker_type": "decode", "is_healthy": True, "load": 0}
    assert expected.items() <= worker.items()
    assert [(rank["tp_rank"], rank["state"]) for rank in worker["ranks"]] == [
        (0, "ready"),
        (1, "ready"),
    ]
    for path in ("/workers", location, "/status", "/metrics", "/watch", "/targets"):
        assert "sesame" not in (await registry.call("GET", path)).text
    assert (await registry.call("DELETE", location)).status_code == 202
    for method in ("GET", "DELETE"):
        assert (await registry.call(method, location)).json()["error"]["code"] == "worker_not_found"


async def test_every_spelling_of_a_worker_gives_the_same_listing(start):
    registry, port = await start(RegistryServer()), free_port()
    clean = {"url": f"http://localhost:{port}", "worker_type": "prefill", "bootstrap_port": port}
    text = json.dumps(clean)
    bodies = [
        json.dumps(clean | {"url": f"localhost:{port}"}),
        json.dumps(clean | {"url": f" HTTP://LOCALHOST:{port}/ "}),
        json.dumps(clean | {"worker_type": "PREFILL", "bootstrap_port": f" {port} "}),
        json.dumps(clean | {"api_key": None, "leader": "", "priority": 50, "labels": {}}),
        json.dumps({"URL": clean["url"], "role": "Prefill", "bootstrap-port": port}),
        codecs.BOM_UTF8 + text.encode(),
        text.encode("utf-16"),
    ]
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for body in bodies:
        reply = await registry.call("POST", "/workers", content=body, headers=form)
        assert reply.json()["worker_id"] == id_of(clean["url"])
        [listing] = registry.registry.table.listed_by("hand").values()
        assert listing.spec.revealed() == clean
    for name in (id_of(clean["url"]).upper(), f"localhost:{port}", quote(clean["url"], safe="")):
        assert (await registry.call("GET", f"/workers/{name}")).json()["url"] == clean["url"]


async def test_bad_input_is_refused_by_name_and_changes_nothing(start):
    registry, url = await start(RegistryServer()), nowhere()
    for body, named in [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "url: Field required"),
        ('{"url": 5}', "url: "),
        ('{"url": "ftp://worker"}', "http or https"),
        ('{"url": "worker:99999"}', "url: "),
        (json.dumps({"url": f"{url}/{'x' * 400}"}), "at most 400 characters"),
        ('{"url": "http://me:hunter2@worker"}', "give the key separately"),
        (json.dumps({"url": url, "worker_type": "encode"}), "'prefill', 'decode' or 'both'"),
        (json.dumps({"url": url, "bootstrap_port": 0}), "bootstrap_port: "),
        (json.dumps({"url": url, "bootstrap_port": True}), "bootstrap_port: "),
        (json.dumps({"url": url, "api_key": "hunter2\nX: y"}), "api_key: "),
        (json.dumps({"url": url, "leader": url}), "cannot follow itself"),
        (json.dumps({"url": url, "model_id": "x" * 2**20}), "over the limit"),
    ]:
        reply = await registry.call("POST", "/workers", content=body)
        assert reply.status_code in (400, 413)
        assert named in reply.json()["error"]["message"]
        assert "hunter2" not in reply.text
    reply = await registry.call("PUT", "/ranks", json={"node_rank": 0})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "worker")
    assert (await registry.call("GET", "/watch?wait=nan")).status_code == 400
    assert (await registry.call("GET", "/route")).status_code == 400
    assert registry.workers == {}


async def test_fields_that_have_no_effect_are_named(start, caplog):
    registry = await start(RegistryServer())
    extra = {"priority": 9, "Cost": 2, "labels": {"a": "b"}, "weight": 3, "runtime": None}
    reply = (await registry.call("POST", "/workers", json={"url": nowhere()} | extra)).json()
    assert reply["ignored_fields"] == ["cost", "labels", "priority", "weight"]
    assert "no effect in pdgate: cost, labels, priority, weight" in reply["message"]
    assert "cost, labels, priority, weight" in caplog.text
    reply = await registry.call("PUT", reply["location"], json={"Role": "decode"})
    assert (reply.status_code, "ignored_fields" in reply.json()) == (202, False)


async def test_an_update_keeps_what_it_does_not_name(start):
    registry, url = await start(RegistryServer()), nowhere()
    await registry.call("POST", "/workers", json={"url": url, "worker_type": "decode"})
    await registry.call("PUT", f"/workers/{id_of(url)}", json={"api_key": "new"})
    [listing] = registry.registry.table.listed_by("hand").values()
    assert listing.spec.revealed() == {"url": url, "worker_type": "decode", "api_key": "new"}


def test_flags_take_sglang_routers_forms():
    words = [
        "--prefill",
        "P:1",
        "9",
        "--prefill",
        "http://p:2/",
        "none",
        "--decode",
        "d:1",
        "d:2",
        "--prefill",
        "p:3",
    ]
    specs = load(DirectorySettings, "", words, {}).listed_workers()
    assert [(spec.url[7:], spec.worker_type, spec.bootstrap_port) for spec in specs] == [
        ("p:1", "prefill", 9),
        ("p:2", "prefill", None),
        ("p:3", "prefill", None),
        ("d:1", "decode", None),
        ("d:2", "decode", None),
    ]
    for words, said in [
        ("--prefill p:1 x", "--prefill: bootstrap_port"),
        ("--prefill p:1 --decode p:1/", "listed as prefill and as decode"),
        ("--service-discovery", "needs --prefill-selector"),
        ("--selector app", "is not KEY=VALUE"),
    ]:
        with pytest.raises(FatalError, match=said):
            load(DirectorySettings, "", words.split(), {})


def changes(url):
    return [
        ("POST", "/workers", {"url": url}),
        ("PUT", f"/workers/{id_of(url)}", {}),
        ("POST", f"/workers/{id_of(url)}/check", {}),
        ("POST", f"/workers/{id_of(url)}/drain", None),
        ("PUT", "/ranks", beat(url).model_dump(mode="json")),
        ("DELETE", f"/workers/{id_of(url)}", None),
    ]


READS = ("/workers", "/incidents", "/status", "/targets", "/watch", "/route?worker=x", "/workers/x")


async def test_a_token_guards_every_route_that_holds_or_changes_anything(start):
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    for method, path, body in [*changes(nowhere()), *(("GET", path, None) for path in READS)]:
        for wrong in ({}, {"Authorization": "Bearer other"}):
            assert (await registry.call(method, path, json=body, headers=wrong)).status_code == 401
        reply = await registry.call(method, path, json=body, headers=TOKEN)
        assert reply.status_code in ((200, 404, 503) if method == "GET" else (200, 202))
    for path in ("/health", "/metrics", "/dashboard"):
        assert (await registry.call("GET", path)).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "192.0.2.7"},
        {"Origin": "http://elsewhere.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
async def test_without_a_token_only_programs_on_this_machine_change_things(start, headers):
    registry, url = await start(RegistryServer()), nowhere()
    for method, path, body in changes(url):
        reply = await registry.call(method, path, json=body, headers=headers)
        assert (reply.status_code, "--cluster-token" in reply.text) == (403, True)
    assert registry.workers == {}
    await registry.call("POST", "/workers", json={"url": (await start(Scripted(sglang()))).url})
    reply = await registry.call("GET", "/watch?keys=true", headers=headers)
    assert (reply.status_code, "keys" in reply.json()) == (200, False)


async def test_a_routers_key_keeps_other_machines_from_reading(start):
    router = RouterSide()
    router.api_key, remote = SecretStr("t0ken"), {"X-Forwarded-For": "192.0.2.7"}
    await start(router)
    replies = [
        await router.call("GET", "/workers", headers=h) for h in (remote, remote | TOKEN, {})
    ]
    assert [reply.status_code for reply in replies] == [401, 200, 200]


async def test_a_worker_on_another_machine_may_not_advertise_loopback(start, monkeypatch):
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    monkeypatch.setattr("aiohttp.web.BaseRequest.remote", "192.0.2.7")
    reply = await put(registry, beat(nowhere()), headers=TOKEN)
    assert (reply.status_code, "--advertise-host" in reply.text) == (400, True)


async def test_route_names_missing_ranks_and_then_answers_both_of_sglangs_forms(start):
    registry = await start(RegistryServer())
    node = await live_node(start, registry, tp=2, nnodes=2, late=[1])
    path = f"/route?worker={id_of(node.url)}"
    reply = await registry.call("GET", path)
    assert (reply.status_code, "rank 1 on node 1 (missing)" in reply.text) == (503, True)
    await put(registry, beat(node.url, tp=2, nnodes=2))
    current = "&prefill_dp_rank={0}&prefill_cp_rank={0}&target_tp_rank={1}&target_pp_rank={0}"
    older = "&target_dp_group={0}&engine_rank={1}&target_pp_rank={0}"
    for form, size in (current, "attn_tp_size"), (older, "prefill_attn_tp_size"):
        assert (await registry.call("GET", path + form.format(-1, -1))).json()[size] == 2
        assert (await registry.call("GET", path + form.format(0, 1))).json()["node_rank"] == 1
        assert (await registry.call("GET", path + form.format(0, 2))).status_code == 404
        assert (await registry.call("GET", path + form.format(0, "x"))).status_code == 400


async def test_the_closing_of_a_nodes_connection_has_it_probed_before_its_lease_ends(start):
    registry, url = await start(RegistryServer()), nowhere()
    registry.registry.clock = lambda: 0.0
    async with httpx.AsyncClient(trust_env=False) as node:
        await node.put(f"{registry.url}/ranks", content=beat(url).model_dump_json())
        assert registry.find(url).state == "ready"
    assert "connection refused" in (await registry.shows(url, "dead")).reason


async def test_a_node_finds_a_late_or_restarted_registry_and_hears_of_a_drain(start):
    registry, url, drains = RegistryServer(), nowhere(), []
    urls = [nowhere(), registry.url]
    async with Heartbeats(urls, None, lambda: beat(url), lambda: drains.append(1)) as heartbeats:
        await heartbeats.flush()
        await (await start(registry)).shows(url, "ready")
        await registry.stop()
        await (await registry.start()).shows(url, "ready")
        await registry.call("POST", f"/workers/{id_of(url)}/drain")
        assert await until(lambda: drains) == [1]


async def test_a_node_knows_when_every_registry_that_answers_refuses_its_token(start):
    strict, absent = await start(RegistryServer("--cluster-token", "t0ken")), RegistryServer()
    url = nowhere()
    async with Heartbeats([strict.url, absent.url], None, lambda: beat(url), list) as heartbeats:
        await heartbeats.flush(30)
        assert heartbeats.problems == {strict.url: "refused", absent.url: "unreachable"}
        assert strict.url in heartbeats.locked_out and "--cluster-token" in heartbeats.locked_out
        assert "heartbeats_refused_total 0" not in (await strict.call("GET", "/metrics")).text
        await start(absent)
        await until(lambda: heartbeats.accepted_by(absent.url))
        assert "heartbeats_refused_total 0" in (await absent.call("GET", "/metrics")).text
        assert (heartbeats.locked_out, heartbeats.accepted_by(strict.url)) == ("", False)


async def test_a_long_poll_waits_for_a_change_and_returns_only_that(start):
    registry = await start(RegistryServer())
    await live_node(start, registry)
    await until(lambda: registry.registry.settled)
    first = (await registry.call("GET", "/watch?wait=30")).json()
    assert (first["whole"], first["settled"], len(first["workers"])) == (True, True, 1)
    path = f"/watch?cursor={first['cursor']}"
    assert (await registry.call("GET", f"{path}&wait=0.05")).json()["workers"] == []
    second = await live_node(start, registry)
    news = (await registry.call("GET", f"{path}&wait=30")).json()
    assert (news["whole"], [worker["url"] for worker in news["workers"]]) == (False, [second.url])


async def test_incidents_metrics_and_targets_follow_the_table(start):
    registry = await start(RegistryServer())
    prefill = await live_node(start, registry, tp=2, nnodes=2)
    await put(registry, beat(prefill.url, tp=2, nnodes=2, node=1))
    link = LinkStatus(peer="p:1", peer_id=id_of(prefill.url), state="broken")
    decode = await live_node(start, registry, role="decode", links=[link], load=Load(running=3))
    await until(lambda: registry.registry.settled)
    targets = (await registry.call("GET", "/targets")).json()
    urls = [f"http://{each['targets'][0]}{each['labels']['__metrics_path__']}" for each in targets]
    nodes = [prefill.url, f"{prefill.url}/node1", decode.url]
    assert urls == [f"{node}/metrics" for node in nodes]
    assert [each["labels"]["node_rank"] for each in targets] == ["0", "1", "0"]
    broken = f'link_state{{decode="{decode.url}",prefill="{prefill.url}",state="broken"}} 1.0'
    assert broken in (await registry.call("GET", "/metrics")).text
    cause = incident(1, url=prefill.url)
    await put(registry, beat(prefill.url, tp=2, nnodes=2, state="failed", incident=cause))
    [told] = (await registry.call("GET", "/incidents")).json()["incidents"]
    assert told["summary"] == f"worker {prefill.url}: rank 1 failed in prefill: boom"
    metrics = (await registry.call("GET", "/metrics")).text
    assert f'rank_state{{node_rank="1",rank="1",state="failed",worker="{prefill.url}"}}' in metrics
    assert 'pdgate_registry_incidents_total{kind="exception"} 1.0' in metrics
    assert 'pdgate_registry_ranks{state="ready"} 1.0' in metrics
    assert broken not in metrics
