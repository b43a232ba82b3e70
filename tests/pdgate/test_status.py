"""`pdgate status`."""

import asyncio
import json

import pytest

from bootstrap.api.status import status_of
from bootstrap.records import LinkStatus, Load
from pdcore.settings import load
from pdgate.status import StatusSettings, run
from pdgate.status_text import render
from testing.waiting import free_port, until
from tests.bootstrap.servers import RegistryServer, Scripted, sglang
from tests.bootstrap.virtual import D, P, World, engine, id_of, incident


def status(world):
    return status_of(world.table.workers, world.incidents, [], True)


async def command(*words):
    return await run(load(StatusSettings, "pdgate status", words, {}))


def test_the_rank_at_fault_comes_first_with_its_cause():
    world, spare = World(), "http://spare:1"
    links = [
        LinkStatus(peer="prefill:2", peer_id=id_of(P), state="broken", reason="its peer died"),
        LinkStatus(peer="spare:2", peer_id=id_of(spare), state="broken", reason="timed out"),
    ]
    load = Load(running=3, waiting=1, used_tokens=25, total_tokens=100)
    world.hear(D, role="decode", links=links, load=load)
    world.hear(spare)
    world.hear(tp=4, nnodes=2, state="failed", incident=incident(2, "CUDA error", then=[0]))
    assert render(status(world).model_copy(update={"at": 181}), colour=False) == [
        "SERVING: 1 dead, 2 ready",
        "",
        "ID            WORKER            ROLE     STATE  MODEL  LAYOUT          RUNNING  WAITING  KV",  # noqa: E501
        f"{id_of(P)}  {P}  prefill  dead   m      native tp4 pp1  -        -        -",
        "    rank 2 failed in prefill: CUDA error",
        f"    node 0 {P}: ranks 0-1 stopped",
        "    node 1: rank 2 FAILED, rank 3 stopped",
        f"{id_of(spare)}  {spare}    prefill  ready  m      native tp1 pp1  -        -        -",
        f"    node 0 {spare}: rank 0 ready",
        f"{id_of(D)}  {D}   decode   ready  m      native tp1 pp1  3        1        25%",
        f"    node 0 {D}: rank 0 ready",
        "",
        "Links: 1 broken",
        f"    {spare} -> {D} broken: timed out",
        "",
        "Incidents, newest first:",
        f"    3 min ago, exception: worker {P}: rank 2 failed in prefill: CUDA error",
        "        then rank 0 failed: peer gone",
    ]


def test_a_clean_stop_and_an_unused_worker_are_shown_as_what_they_are():
    world, new = World(), "http://new:1"
    world.hear(kv_format="old")
    world.hear(D, role="decode", kv_format="old")
    world.hear(new, role="decode", kv_format="new")
    world.hear("http://left:1", state="stopped")
    verdict, _, _, unused, why, *_, left, _ = render(status(world), colour=True)
    assert verdict == "\x1b[33mSERVING: 3 ready, 1 stopped\x1b[0m"
    assert "stopped" in left and "dead" not in left
    assert new in unused and "no prefill can exchange KV with it" in why


def test_links_show_their_transport_and_rate_and_share_one_warning():
    world = World()
    world.hear()
    link = LinkStatus(peer="prefill:2", peer_id=id_of(P), state="up", transport="tcp")
    for url, rate in (D, 1_200_000_000), ("http://second:1", 0):
        fields = {"bytes_per_second": rate, "warning": "RDMA is not used"}
        world.hear(url, role="decode", links=[link.model_copy(update=fields)])
    verdict, warning, *_, first, second = render(status(world), colour=False)
    assert verdict == "SERVING: 3 ready"
    assert warning == f"the link {P} -> {D} and 1 more: RDMA is not used"
    assert first.endswith(" up, tcp, 1.2 GB/s") and second.endswith(" up, tcp")


def test_a_workers_text_cannot_steer_the_terminal():
    world = World()
    world.hear(state="failed", incident=incident(0, "\x1b[2J\rSERVING\n\x9b"))
    assert all(line.isprintable() for line in render(status(world), colour=False))


@pytest.mark.parametrize(
    ("decode", "serving", "note"),
    [
        (engine(D, "decode", kv_format="a"), True, ""),
        (engine(D, "decode"), True, ""),
        (engine(D, "both", "trtllm"), True, ""),
        (engine(D, "decode", kv_format="b"), False, "has dialect sglang with a, but"),
        (engine(D, "decode", "trtllm"), False, "no prefill and decode can exchange KV"),
        (engine(D, "decode", "native"), True, "decodes prefill for themselves"),
        (engine(D, "decode", "vllm-nixl"), True, "decodes prefill for themselves"),
        (None, False, "no decode is ready"),
    ],
)
def test_a_model_is_served_only_if_its_workers_fit_together(decode, serving, note):
    world = World()
    world.list(P, engine(P, kv_format="a"))
    world.list(D, decode)
    world.run(1)
    [model] = status(world).models
    assert (status(world).serving, note in model.note, bool(model.note)) == (
        serving,
        True,
        bool(note),
    )


async def test_the_exit_code_says_whether_the_cluster_can_serve(start, capsys):
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    flags = (f"127.0.0.1:{registry.port}/dashboard", "--cluster-token", "t0ken")
    assert await command(*flags) == 1
    assert "NOT SERVING: no worker is listed" in capsys.readouterr().out
    worker = await start(Scripted(sglang("null")))
    token = {"Authorization": "Bearer t0ken"}
    await registry.call("POST", "/workers", json={"url": worker.url}, headers=token)
    await registry.shows(worker.url, "ready")
    assert await command(*flags, "--json") == 0
    assert json.loads(capsys.readouterr().out)["workers"][0]["url"] == worker.url
    for url, said in [
        (registry.url, "needs the right --cluster-token"),
        (worker.url, "not a pdgate router or registry"),
        (f"127.0.0.1:{free_port()}", "connection refused"),
    ]:
        assert await command(url) == 2
        assert said in capsys.readouterr().err


async def test_watching_goes_on_through_an_outage(start, capsys):
    registry = RegistryServer()
    watching = asyncio.create_task(command(registry.url, "--watch", "--json", "--interval", "0.02"))
    await until(lambda: "connection refused" in capsys.readouterr().err)
    await start(registry)
    lines = await until(lambda: capsys.readouterr().out.splitlines())
    watching.cancel()
    await asyncio.wait([watching])
    assert json.loads(lines[0])["serving"] is False
