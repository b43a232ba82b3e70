"""Changing a running engine's role, which only SGLang allows."""

import asyncio

import pytest

from testing.waiting import free_port, until
from tests.engines.front import TEXT, Answer

ENGINE_NAMES = {"sglang": "--enable-pd-role-switch", "vllm": "vLLM", "trtllm": "TensorRT-LLM"}


@pytest.mark.dialects("sglang")
async def test_a_prefill_and_a_decode_swap_roles_once_their_requests_have_ended(fleet, front):
    # The usual way to back up a retracted request needs CUDA.
    flags = ["--enable-pd-role-switch", "--disaggregation-decode-retraction-backup", "cpu_tensor"]
    flags += ["--admin-api-key", "k3y"]
    first = fleet.start("prefill", *flags)
    second = fleet.start("decode", *flags, "--disaggregation-bootstrap-port", free_port())
    await asyncio.gather(first.ready(), second.ready())
    router = await front(
        first, second, flags=["--balance-window-secs", 3, "--worker-api-key", "k3y"]
    )

    async def has_role(engine, role):
        listed = await router.worker(engine)
        assert "did not become" not in router.log
        return (listed["state"], listed["role"]) == ("ready", role)

    answer = Answer()
    async with second.slowed():
        stream = asyncio.create_task(router.ask(TEXT, 24, stream=True, answer=answer))
        await until(lambda: answer.texts, "the first token", timeout=90)
        reply = await router.post(f"/workers/{second.url}/role", {"role": "prefill"})
        assert reply.status_code == 202 and "no decode left" in reply.json()["message"]
        assert (await router.worker(second))["shown_state"] == "changing"
    (await stream).check(fleet.reference, [TEXT], 24)
    await until(lambda: has_role(second, "prefill"), "the decode to be a prefill", timeout=90)

    await router.post(f"/workers/{first.url}/role", {"role": "decode"})
    await until(lambda: has_role(first, "decode"), "the prefill to be a decode", timeout=90)
    await router.serves("One, two, three,", stream=True)
    assert await second.kv_moved() > 0
    assert not await router.blamed()
    if not fleet.real:
        [order] = [r["body"] for r in await first.requests() if r["path"] == "/pd_role_switch"]
        assert order == {"new_role": "decode", "decode_cuda_graph_memory_gb": 1.5}

    # SGLang's flags, and the router's, still give the old roles.
    keyless = await front(first, second, flags=["--balance-window-secs", 3])
    await keyless.serves()
    await keyless.post(f"/workers/{first.url}/role", {"role": "prefill"})
    await until(lambda: "SGLang wants its admin key" in keyless.log)
    await keyless.finds("ready", first)
    first.kill()
    second.kill()


@pytest.mark.dialects("sglang", "vllm-nixl", "trtllm", real=False)
async def test_an_engine_that_cannot_change_is_refused_by_name_and_serves_on(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    reply = await router.post(f"/workers/{decode.url}/role", {"role": "prefill"})
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (409, "role_fixed")
    assert ENGINE_NAMES[decode.program] in error["message"]
    await router.serves()
