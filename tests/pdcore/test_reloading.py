"""A running router follows its config file and its secret files."""

import signal
from types import SimpleNamespace

import pytest

from bootstrap.settings import RegistrySettings
from pdcore.config import reloading
from pdcore.settings import load
from pdgate import status as status_command
from testing.processes import Services
from testing.waiting import free_port, until

RELOADS, IS_GOOD = "pdgate_config_reloads_total", "pdgate_config_last_reload_successful"


def _look_often():
    reloading.POLL_S = reloading.SETTLE_S = 0.02


def _look_only_when_asked():
    reloading.POLL_S, reloading.SETTLE_S = 3600, 0


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as services:
        yield services


def save(path, text):
    (draft := path.with_suffix(".draft")).write_text(text)
    draft.replace(path)


async def status(service, path, key, method="GET"):
    reply = await service.request(method, path, headers={"Authorization": f"Bearer {key}"})
    return reply.status_code


async def accepts(service, path, key):
    await service.answers(path, headers={"Authorization": f"Bearer {key}"}, timeout=30)


async def test_a_bad_file_changes_nothing_until_it_is_mended(services, tmp_path):
    path, tenant = tmp_path / "router.yaml", "tenants: {a: {keys: [%s]}}\n"
    save(path, "cluster_token: first\n" + tenant % "sk-1")
    router = await services.start("router", "--config", path, prepare=_look_often).answers()
    assert await status(router, "/v1/models", "sk-2") == 401

    for count, (text, cause) in enumerate(
        [
            ("cluster_token: second\ntenants: {a: {kyes: [sk-2]}}", "line 2: kyes is not"),
            ("cluster_token: second\n", "nobody would need a key"),
            (tenant % "sk-2", "cluster_token is gone"),
            ("", "is empty"),
            (None, "No such file"),
        ],
        start=1,
    ):
        path.unlink() if text is None else save(path, text)
        await until(lambda cause=cause: cause in router.log, cause)
        assert await router.metric(RELOADS, result="rejected") == count
        assert await router.metric(IS_GOOD) == 0
        assert await status(router, "/v1/models", "sk-1") == 200
        assert await status(router, "/workers", "first") == 200
        assert await status(router, "/workers", "second") == 401

    save(path, "cluster_token: second\nqueue_size: 5\n" + tenant % "sk-2")
    await accepts(router, "/v1/models", "sk-2")
    assert await status(router, "/v1/models", "sk-1") == 401
    assert await status(router, "/workers", "second") == 200
    assert await router.metric(IS_GOOD) == 1
    assert await router.metric("pdgate_config_settings_awaiting_restart") == 1
    assert "a restart is needed to change queue_size" in router.log
    assert not any(secret in router.log for secret in ("first", "second", "sk-1", "sk-2"))


async def test_a_swapped_symlink_is_seen_as_kubernetes_makes_it(services, tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "key").write_text(f"{name}\n")
    (tmp_path / "..data").symlink_to("old")
    (key := tmp_path / "key").symlink_to("..data/key")
    router = services.start("router", "--api-key-file", key, prepare=_look_often)
    await accepts(router, "/v1/models", "old")

    (tmp_path / "..data_tmp").symlink_to("new")
    (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    await accepts(router, "/v1/models", "new")
    assert await status(router, "/v1/models", "old") == 401


async def test_sighup_reloads_and_can_close_an_open_registry(services, tmp_path):
    save(path := tmp_path / "registry.yaml", "version: 1\n")
    registry = services.start("bootstrap", "--config", path, prepare=_look_only_when_asked)
    await accepts(registry, "/workers", "anything")

    save(path, "cluster_token: closed\n")
    registry.signal(signal.SIGHUP)

    await registry.answers("/workers", 401, timeout=30)
    assert await status(registry, "/workers", "closed") == 200


async def test_a_file_that_is_written_in_two_steps_is_taken_only_when_whole(tmp_path, monkeypatch):
    """The second half arrives while the reloader waits for the file to settle."""
    save(path := tmp_path / "token", "old\n")
    settings = load(RegistrySettings, "pdgate", ["--cluster-token-file", str(path)], {})
    taken, steps = [], ["new-tok", "new-token\n"]
    settings.reloader.subscribe(lambda _: taken.append(settings.cluster_token.get_secret_value()))
    writer = SimpleNamespace(sleep=lambda _: steps and save(path, steps.pop(0)))
    monkeypatch.setattr(reloading, "time", writer)
    monkeypatch.setattr(reloading, "POLL_S", 0.02)

    save(path, "new")
    async with settings.reloader:
        await until(lambda: len(taken) > 1)

    assert taken == ["old", "new-token"]


async def test_the_read_only_token_changes_nothing_and_reveals_no_key(services, tmp_path):
    save(path := tmp_path / "config.yaml", "cluster_token: admin\nread_only_token: reader\n")
    service = await services.start("router", "--config", path).answers()
    admin, reader = ({"Authorization": f"Bearer {token}"} for token in ("admin", "reader"))
    spec = {"url": f"http://127.0.0.1:{free_port()}", "api_key": "hunter2"}
    worker = (await service.post("/workers", spec, headers=admin)).json()["location"]
    await accepts(service, "/targets", "reader")

    assert "hunter2" in (await service.get("/watch?keys=true", headers=admin)).text
    for route in ("/status", "/targets", "/workers", worker, "/incidents", "/watch?keys=true"):
        reply = await service.get(route, headers=reader)
        assert reply.status_code == 200 and "hunter2" not in reply.text, route
    changes = [("PUT", "/ranks"), ("POST", "/workers"), ("PUT", worker), ("DELETE", worker)]
    changes += [("POST", f"{worker}/drain"), ("POST", f"{worker}/check"), ("POST", "/flush_cache")]
    for method, route in changes:
        assert await status(service, route, "reader", method) == 401, route
    asked = status_command.StatusSettings(url=service.url, read_only_token="reader")
    assert await status_command.run(asked) == status_command.NOT_SERVING
