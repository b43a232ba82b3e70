"""Fields that would crash an engine or poison its cache (see `test_traps.py`) never reach one."""

import asyncio

import pytest

from testing.waiting import free_port
from tests.engines.front import TEXT
from tests.engines.test_traps import prefilled, twins


def hostile_fields(port):
    """`port` is one of ours at which nothing listens."""
    elsewhere = {"remote_host": "127.0.0.1", "remote_port": port, "remote_block_ids": [[1]]}
    return [
        {"bootstrap_room": 2**63},
        {"bootstrap_room": 0},
        {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7},
        {"routed_dp_rank": 9, "disagg_prefill_dp_rank": 9},
        {"kv_transfer_params": {"do_remote_prefill": True, "remote_block_ids": None}},
        {"kv_transfer_params": {"do_remote_prefill": True, **elsewhere}},
        {"kv_transfer_params": {"do_remote_decode": True, "transfer_id": "x"}},
        {"disaggregated_params": {"request_type": "generation_only", "ctx_request_id": 1}},
    ]


async def test_a_clients_hand_off_fields_and_headers_change_nothing(fleet, front):
    engines = await fleet.get()
    router = await front(*engines)
    headers = {"x-data-parallel-rank": "9", "x-override-bootstrap-room": str(2**63)}
    await asyncio.gather(
        router.serves(extra_headers=headers),
        *(router.serves(extra_body=fields) for fields in hostile_fields(free_port())),
    )
    for engine in engines:
        await engine.at_rest()
    assert not await router.blamed()


@pytest.mark.dialects("vllm-nixl", "vllm-mooncake")
async def test_a_client_cannot_poison_vllms_cache(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    italy, japan = twins(4)
    stolen = await prefilled(prefill, italy)
    other_ids = {"kv_transfer_params": {"prompt_token_ids": fleet.reference.encode(italy)}}
    await router.serves(japan, 4, extra_body=stolen)
    await router.serves([{"role": "user", "content": japan}], 4, extra_body=other_ids)
    # With no prefill, a request goes to the decode with no params of ours to replace these.
    smuggled = {"vllm_xargs": {"kv_transfer_params": "x"}}
    alone = await front(decode, flags=["--prefill", f"127.0.0.1:{free_port()}"])
    for fields in stolen, smuggled, {}:
        await alone.serves(japan, 4, extra_body=fields)
    (await router.ask(twins(5), 4)).check(fleet.reference, twins(5), 4)
    await decode.post("/v1/completions", {"model": "none", "prompt": "x", **stolen})
    await prefill.at_rest()


@pytest.mark.dialects("sglang")
async def test_a_clients_rid_cannot_abort_the_requests_of_others(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode)
    for stream in False, True:
        assert (await router.ask(TEXT, 2, stream, extra_body={"rid": "0"})).ids == {"0"}
    async with decode.slowed():
        # SGLang aborts by prefix, and the names of our requests start with zeros.
        async with router.asking(TEXT, True, rid="0") as request:
            await (await request).content.readline()
            bystander = asyncio.create_task(router.serves(TEXT, 40))
            await router.has_in_flight(2)
            await decode.has_running(2)
        await decode.has_running(1)
    await bystander
    assert not await router.blamed()
