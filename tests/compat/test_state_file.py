"""A state file goes from the release to today's registry, and back, with nothing lost."""

import json

import pytest

from bootstrap.running.state_file import StateFile
from pdcore.addresses import Endpoint
from testing.waiting import free_port
from tests.compat.record import registry_with, write_state_file
from tests.compat.release import RECORDS, released

RELEASED = (RECORDS / "state.json").read_text()


def on_our_own_ports(text):
    """A registry probes what the file lists, and the recorded ports may be anyone's by now."""
    for worker in json.loads(text)["workers"]:
        old, new = Endpoint.parse(worker["url"]), Endpoint("127.0.0.1", free_port())
        text = text.replace(old.url, new.url).replace(old.worker_id, new.worker_id)
        if port := worker.get("bootstrap_port"):
            text = text.replace(f": {port}", f": {free_port()}")
    return text


async def assert_opened_whole(services, path, **options):
    """The registry lists every worker, and writes all of it back at its next change."""
    saved = json.loads(path.read_text())
    urls = {worker["url"] for worker in saved["workers"]}
    added = {"url": f"http://127.0.0.1:{free_port()}"}
    async with registry_with(services, path, urls, **options) as registry:
        listed = (await registry.get("/workers")).json()["workers"]
        assert (await registry.post("/workers", added)).status_code == 202

    assert {worker["url"] for worker in listed} == urls and saved["drained"]
    assert json.loads(path.read_text()) == saved | {"workers": [*saved["workers"], added]}


def test_every_field_of_the_releases_file_is_read(tmp_path):
    (path := tmp_path / "state.json").write_text(RELEASED)
    state, saved = StateFile(path).load(), json.loads(RELEASED)

    assert [spec.revealed() for spec in state.workers] == saved["workers"]
    assert sorted(state.drained) == saved["drained"] != []


async def test_todays_registry_opens_the_releases_file(services, tmp_path):
    (path := tmp_path / "state.json").write_text(on_our_own_ports(RELEASED))

    await assert_opened_whole(services, path)


@pytest.mark.programs
async def test_the_released_registry_opens_todays_file(services, tmp_path):
    await write_state_file(services, tmp_path / "state.json")

    await assert_opened_whole(services, tmp_path / "state.json", **released())
