"""What a tenant's key allows, at a real router."""

import asyncio

from testing.waiting import until
from tests.router.puppets import CHAT, GENERATE, MODEL, hold
from tests.router.tenants.config_file import key, reload_quickly


async def test_a_key_names_its_tenant_and_never_reaches_an_engine(stage, config):
    await stage.start(*config.write(a={}))
    wrong = [None, key("nobody"), {"x-smg-tenant-id": "a"}]
    right = [key("a"), {"x-api-key": "sk-a"}, key("nobody", **{"x-api-key": "sk-a"})]

    statuses = [(await stage.ask(headers=headers)).status for headers in wrong + right]

    assert statuses == [401] * 3 + [200] * 3
    assert len(stage.legs) == 6 and "sk-" not in str([leg.headers for leg in stage.legs])
    assert await stage.metric("tenant_requests_total", tenant="a", model=MODEL, status="200") == 3
    assert (await stage.router.get("/v1/models")).status_code == 401


async def test_a_tenant_is_no_operator_and_aborts_only_its_own(stage, config):
    _, decode = await stage.start(*config.write(a={}, b={}), "--api-key", "sk-operator")
    decode.script = hold
    calls = {name: stage.ask(headers=key(name), rid="same") for name in ("a", "b", "operator")}
    await until(lambda: len(decode.legs) == 3)

    async def abort(name, **order):
        return (await stage.router.post("/abort_request", order, headers=key(name))).json()

    for path in ("/workers", "/status", "/get_loads"):
        assert (await stage.router.get(path, headers=key("a"))).status_code == 403
        assert (await stage.router.get(path, headers=key("operator"))).status_code == 200
    for path in ("/workers", "/flush_cache"):
        assert (await stage.router.post(path, {}, headers=key("a"))).status_code == 403
    assert await abort("a", rid="same") == await abort("b", abort_all=True) == {"aborted": 1}
    assert (await calls["a"]).status == (await calls["b"]).status == 499
    assert not calls["operator"].task.done()
    assert await abort("operator", rid="same") == {"aborted": 1}


async def test_with_only_tenants_keys_other_machines_cannot_read_the_cluster(stage, config):
    await stage.start(*config.write(a={}))
    proxied = {"X-Forwarded-For": "127.0.0.2"}

    for path, status in (("/workers", 403), ("/get_loads", 403), ("/readiness", 200)):
        assert (await stage.router.get(path, headers=proxied)).status_code == status
        assert (await stage.router.get(path)).status_code == 200


async def test_a_tenant_sees_and_uses_only_its_models(stage, config):
    other = await stage.add("null", model="other")
    flags = config.write({"chat": {MODEL: 1}}, a={"models": ["chat"]}, b={})
    await stage.start(*flags, layout="B")

    async def listed(name):
        reply = await stage.router.get("/v1/models", headers=key(name))
        return [card["id"] for card in reply.json()["data"]]

    assert [await listed("a"), await listed("b")] == [["chat"], ["chat", MODEL, "other"]]
    assert (await stage.router.get("/v1/models/other", headers=key("a"))).status_code == 404
    info = await stage.router.get("/model_info", headers=key("a"))
    assert info.json()["served_model_name"] == MODEL
    for model in (MODEL, "other", "typo"):
        error = (await stage.ask(model=model, headers=key("a"))).error
        assert error["status"] == 404 and error["message"].endswith("there is 'chat'")
    assert (await stage.ask(model="chat", lora_path="x", headers=key("a"))).status == 403
    for model in ("chat", None):
        assert (await stage.ask(model=model, headers=key("a"))).status == 200
    assert not other.legs and [leg.body["model"] for leg in stage.legs] == [MODEL, MODEL]


async def test_no_salt_that_a_client_can_send_reaches_a_private_cache(stage, config):
    private = {"private_cache": True}
    (worker,) = await stage.start(*config.write(a=private, b=private, c={}, d={}), layout="B")

    async def salt(name, path=CHAT, **fields):
        assert (await stage.ask(path, headers=key(name), **fields)).status == 200
        body = worker.legs[-1].body
        assert body.get("cache_salt") == body.get("extra_key")
        return body.get("cache_salt")

    own = await salt("a")
    assert own and own == await salt("a", GENERATE, text="Hi")
    assert await salt("c") is None
    assert await salt("c", cache_salt="team") == await salt("d", cache_salt="team")
    others = [await salt("b"), await salt("a", cache_salt="user")]
    for name in "bc":
        others += [await salt(name, cache_salt=own), await salt(name, extra_key=own)]
        others += [await salt(name, cache_salt=own[:9], extra_key=own[9:])]
    assert len({own, None, *others}) == 2 + len(others)


async def test_a_requests_priority_is_capped_by_its_tenants(stage, config):
    await stage.start(*config.write(a={"priority": 2}))
    headers = key("a", **{"X-Vllm-Priority": "-9"})

    for asked, sent in ((None, 2), (99, 2), (0, 0), (-1, -1)):
        stage.legs.clear()
        assert (await stage.ask(priority=asked, headers=headers)).status == 200
        await until(lambda: len(stage.legs) == 2)
        assert [leg.body["priority"] for leg in stage.legs] == [sent, sent]
        assert "x-vllm-priority" not in stage.legs[0].headers
    assert (await stage.ask(priority="high", headers=headers)).error["param"] == "priority"


async def test_a_key_is_rotated_under_traffic_with_no_failed_request(stage, config):
    limit = {"requests_per_minute": 10**9}
    _, decode = await stage.start(
        *config.write(a={"keys": ["sk-old"]} | limit), prepare=reload_quickly
    )
    answer, decode.script = decode.script, hold
    stream = stage.ask(stream=True, headers=key("old"))
    (held := await stage.next_leg("decode")).say("begun")
    decode.script, in_use, ended = answer, "old", []

    async def client():
        while in_use:
            ended.append((name := in_use, (await stage.ask(headers=key(name))).status))

    async def traffic_goes_on():
        count = len(ended)
        await until(lambda: [name for name, _ in ended[count:]][-20:] == [in_use] * 20)

    clients = [asyncio.create_task(client()) for _ in range(4)]
    await traffic_goes_on()
    config.write(a={"keys": ["sk-old", "sk-new"]} | limit)
    await stage.router.answers("/v1/models", 200, headers=key("new"))
    await traffic_goes_on()
    in_use = "new"
    await traffic_goes_on()
    config.write(a={"keys": ["sk-new"]} | limit)
    await stage.router.answers("/v1/models", 401, headers=key("old"))
    await traffic_goes_on()
    in_use = None
    await asyncio.gather(*clients)
    held.finish(" and ended")

    assert {status for _, status in ended} == {200} and (await stream).text == "begun and ended"
    assert await stage.metric("tenant_requests_total", tenant="a") == len(ended) + 1


async def test_a_file_that_loses_its_tenants_does_not_open_the_router(stage, config):
    await stage.start(*config.write(a={}), layout="B", prepare=reload_quickly)

    config.write({"chat": {MODEL: 1}})
    await until(lambda: "nobody would need a key" in stage.router.log)

    assert [(await stage.ask(headers=h)).status for h in (None, key("a"))] == [401, 200]
