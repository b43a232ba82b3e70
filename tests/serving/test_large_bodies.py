"""A body that is costly to read takes no worker out, and other streams go on beside it."""

import asyncio
import json

import psutil
import pytest

from tests.workers.api.answers import COMPLETIONS

WRONG_ENTRIES = b'{"prompt": "hi", "rid": [%b]}' % b",".join([b"1"] * 2_000_000)
FAN_OUT = json.dumps({"prompt": [7] * 1_000_000, "n": 128}, separators=(",", ":")).encode()


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


@pytest.mark.skipif(not psutil.LINUX, reason="It reads peak memory from /proc.")
@pytest.mark.parametrize("body", [WRONG_ENTRIES, FAN_OUT], ids=["wrong entries", "fan-out"])
async def test_it_is_refused_in_little_memory_and_nobody_else_notices(shared, body):
    other = asyncio.create_task(shared.complete("Meanwhile", max_tokens=200))
    leader = shared.decode.leader
    before = peak_bytes(leader.pid)
    assert (await leader.request("POST", COMPLETIONS, content=body)).status_code == 400
    assert peak_bytes(leader.pid) - before < 64 * 2**20
    assert (await shared.router.request("POST", COMPLETIONS, content=body)).status_code == 400
    assert len((await other).tokens) == 200
    assert await shared.incidents() == []
