"""Engines that were listed wrongly, or that want a key."""

import pytest

from tests.engines.fleet import MODEL, Fleet
from tests.engines.front import CHAT, TEXT

BODY = {"model": MODEL, "prompt": TEXT, "max_tokens": 2}


@pytest.mark.dialects("sglang")
async def test_sglang_under_the_wrong_role_is_reported(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, flags=["--prefill", decode.url])
    await router.finds("misconfigured", decode)
    assert "decode" in (await router.worker(decode))["reason"]
    assert (await router.post("/v1/completions", BODY)).status_code == 503


@pytest.mark.dialects("vllm-mooncake")
async def test_a_mooncake_consumer_never_gets_a_prefills_leg(fleet, front):
    """It would crash. The decode that is left prefills for itself."""
    consumer, decode = await fleet.get(prefills=0, decodes=2)
    router = await front(decode, flags=["--prefill", consumer.url, consumer.side_port])
    await router.finds("ready", consumer)
    await router.serves()
    assert await router.blamed() == {"prefill"} and "kv_producer" in router.log
    assert (await consumer.get("/health_generate")).status_code == 200


@pytest.mark.dialects("vllm-mooncake")
async def test_a_prefill_without_the_connector_is_reported(fleet, front):
    """Otherwise every decode would prefill for itself, and nobody would know."""
    router = await front(*await fleet.get(), flags=["--dialect", "vllm-nixl"])
    await router.serves()
    assert await router.blamed() == {"prefill"} and "NixlConnector" in router.log


@pytest.mark.dialects("vllm-mooncake", real=False)
async def test_mooncake_names_the_engine_of_the_rank_that_prefilled(fleet, front):
    prefill = await fleet.start("prefill", "--data-parallel-size", 3).ready()
    router = await front(prefill, *await fleet.get(prefills=0))
    for _ in range(8):
        await router.serves()
    assert not await router.blamed()
    prefill.kill()


@pytest.mark.dialects("vllm-mooncake", real=False)
async def test_a_restarted_mooncake_prefill_is_asked_for_its_new_id(fleet, front):
    prefill, decode = await fleet.get()
    router = await front(prefill, decode, flags=["--disable-health-check"])
    await router.serves()
    prefill.kill()
    await prefill.start().ready()
    await router.serves()
    await router.finds("ready", prefill)
    moved = await decode.kv_moved()
    await router.serves()
    assert await decode.kv_moved() > moved
    prefill.kill()


@pytest.mark.dialects("sglang", real=False)
async def test_workers_that_cannot_exchange_kv_are_never_paired(fleet, front, tmp_path):
    prefill, decode = await fleet.get()
    with Fleet(tmp_path, "sglang") as same, Fleet(tmp_path, "trtllm") as other:
        misfits = [same.start("decode", "--page-size", 16), other.start("decode")]
        ready = [await misfit.ready() for misfit in misfits]
        router = await front(prefill, decode, *ready, flags=["--policy", "round_robin"])
        for _ in range(3):
            await router.serves()
        assert [await misfit.requests() for misfit in misfits] == [[], []]


@pytest.mark.dialects("sglang", "vllm-nixl", "trtllm", real=False)
async def test_the_workers_key_is_sent_and_signs_tensorrt_llms_hand_off(fleet, front, tmp_path):
    with Fleet(tmp_path, fleet.dialect) as own:
        flags = [] if fleet.dialect == "trtllm" else ["--api-key", "sesame"]
        env = {"FAKE_AUTH_KEY": "sesame"}
        engines = [own.start(role, *flags, env=env) for role in ("prefill", "decode")]
        ready = [await engine.ready() for engine in engines]
        router = await front(*ready, flags=["--worker-api-key", "sesame"])
        await router.serves(CHAT)
        assert "sesame" not in router.log


@pytest.mark.dialects("vllm-nixl", "vllm-mooncake", "trtllm")
async def test_generate_is_a_404_that_blames_nobody_where_the_engine_lacks_it(fleet, front):
    router = await front(*await fleet.get())
    reply = await router.post("/generate", {"text": TEXT})
    assert reply.status_code == 404
    assert not await router.blamed()
