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
    pids = [worker.leader.pid for worker in (shared.prefill, shared.decode)]
    before = [peak_bytes(pid) for pid in pids]
    other = asyncio.create_task(shared.complete("Meanwhile", max_tokens=200))
    for service in (shared.router, shared.prefill.leader, shared.decode.leader):
        reply = await service.request("POST", COMPLETIONS, content=body)
        assert reply.status_code == 400, reply.text
    assert len((await other).tokens) == 200
    assert await shared.incidents() == []
    for pid, earlier in zip(pids, before, strict=True):
        assert peak_bytes(pid) - earlier < 200 * 2**20
