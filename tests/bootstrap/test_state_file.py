import codecs
import json
import shutil

import pytest
from pydantic import SecretStr

from bootstrap.running.state_file import StateFile
from pdcore.errors import ApiError, FatalError
from testing.waiting import until
from tests.bootstrap.servers import RegistryServer, Scripted, sglang
from tests.bootstrap.virtual import beat, id_of

CLEAN = json.dumps({"version": 1, "workers": [{"url": "http://d:1", "worker_type": "decode"}]})


async def test_what_was_done_by_hand_survives_a_restart_and_nothing_else_is_kept(start, tmp_path):
    kept, drained, removed, flagged = [await start(Scripted(sglang())) for _ in range(4)]
    path = tmp_path / "new folder" / "state.json"
    registry = await start(RegistryServer("--state-file", path, "--decode", flagged.url))
    for engine in (kept, drained, removed):
        await registry.call("POST", "/workers", json={"url": engine.url, "api_key": "sesame"})
    await registry.call("POST", f"/workers/{id_of(drained.url)}/drain")
    await registry.call("DELETE", f"/workers/{id_of(removed.url)}")
    await registry.stop()
    assert (path.stat().st_mode & 0o777, json.loads(path.read_text())["version"]) == (0o600, 1)
    registry = await start(RegistryServer("--state-file", path))
    assert (await registry.shows(kept.url, "ready")).api_key == SecretStr("sesame")
    assert {worker.url: worker.state for worker in registry.workers.values()} == {
        kept.url: "ready",
        drained.url: "draining",
    }
    assert list(path.parent.iterdir()) == [path]


async def test_a_drain_that_the_engines_restart_has_ended_does_not_come_back(start, tmp_path):
    engine, path = await start(Scripted(sglang())), tmp_path / "state.json"
    flags = ("--decode", engine.url, "--health-check-interval-secs", 0.1)
    registry = await start(RegistryServer("--state-file", path, *flags))
    await registry.call("POST", f"/workers/{id_of(engine.url)}/drain")
    assert StateFile(path).load().drained == {id_of(engine.url)}
    await engine.stop()
    await until(lambda: not StateFile(path).load().drained)


async def test_a_change_that_cannot_be_saved_is_not_made(start, tmp_path):
    engine = await start(Scripted(sglang()))
    registry = await start(RegistryServer("--state-file", tmp_path / "disk" / "state.json"))
    shutil.rmtree(tmp_path / "disk")
    reply = await registry.call("POST", "/workers", json={"url": engine.url})
    assert (reply.status_code, registry.workers) == (507, {})


async def test_a_change_that_needs_no_saving_needs_no_disk(start, tmp_path):
    engine, node = await start(Scripted(sglang())), await start(Scripted({}))
    registry = await start(RegistryServer("--state-file", tmp_path / "disk" / "state.json"))
    await registry.call("POST", "/workers", json={"url": engine.url})
    await registry.shows(engine.url, "ready")
    shutil.rmtree(tmp_path / "disk")
    assert (await registry.call("POST", f"/workers/{engine.url}/drain")).status_code == 507
    assert (await registry.call("POST", "/workers", json={"url": engine.url})).status_code == 202
    node.routes["/server_info"] = lambda _: {"pdgate": beat(node.url).model_dump(mode="json")}
    await registry.registry.heartbeat(beat(node.url))
    assert (await registry.call("POST", f"/workers/{node.url}/drain")).status_code == 202
    assert (await registry.registry.heartbeat(beat(node.url))).drain
    assert (await registry.call("DELETE", f"/workers/{node.url}")).status_code == 202


def test_an_empty_file_is_reported_and_a_missing_one_is_not(tmp_path, caplog):
    path = tmp_path / "state.json"
    assert (StateFile(path).load().workers, caplog.text) == ((), "")
    path.touch()
    assert StateFile(path).load().workers == ()
    assert f"{path} is empty" in caplog.text


async def test_a_change_that_was_saved_and_then_refused_leaves_the_file(
    start, tmp_path, monkeypatch
):
    def full(*_):
        raise ApiError(503, "registry_full", "no room")

    engine, path = await start(Scripted(sglang())), tmp_path / "state.json"
    registry = await start(RegistryServer("--state-file", path))
    monkeypatch.setattr(registry.registry.table, "enlist", full)
    assert (await registry.call("POST", "/workers", json={"url": engine.url})).status_code == 503
    await until(lambda: not StateFile(path).load().workers)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode() + b"\r\n",
        CLEAN.encode("utf-16"),
        b'{"version": "1", "drained": null, "workers": [{"URL": "D:1/", "role": "DECODE"}]}',
    ],
)
def test_a_file_edited_by_hand_reads_the_same(tmp_path, saved):
    (path := tmp_path / "state.json").write_bytes(saved)
    assert [spec.revealed() for spec in StateFile(path).load().workers] == json.loads(CLEAN)[
        "workers"
    ]


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (CLEAN[:-5], "not valid JSON"),
        ('{"workers": []}', 'no "version"'),
        ('{"version": 2}', "version 2, and this release reads 1"),
        ('{"version": 1, "workers": [{"url": "ftp://d"}]}', "workers.0.url"),
    ],
)
def test_a_file_that_cannot_be_read_stops_the_start_and_is_left_alone(tmp_path, saved, said):
    (path := tmp_path / "state.json").write_text(saved)
    with pytest.raises(FatalError, match=said):
        StateFile(path).load()
    assert path.read_text() == saved
