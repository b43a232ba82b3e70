"""The page, in Chromium."""

import asyncio
import contextlib
import os
import random
import re

import pytest

from bootstrap.records import Load
from pdcore.errors import Cause, Incident
from testing.cluster import prompts
from testing.waiting import free_port, until
from tests.bootstrap.pods import member
from tests.bootstrap.servers import RegistryServer, Scripted
from tests.bootstrap.virtual import beat
from tests.engines.fleet import MODEL, Fleet
from tests.operations.programs import program
from tests.operations.test_kubernetes import PodEngine, discovery
from tests.router.tenants.config_file import ConfigFile, key

pytestmark = pytest.mark.programs

ALARM = "rgb(208, 31, 44)"
LAYERS = 4


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await playwright.chromium.launch(
            executable_path=program("chromium"), args=offline
        )
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(90_000)
        page.errors, page.fetched = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page
        await browser.close()
    assert page.errors == []


async def shows(page, selector, text):
    await page.locator(selector, has_text=text).first.wait_for()


async def picture(page, path):
    await page.mouse.move(0, 0)
    await page.screenshot(path=path)
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@contextlib.asynccontextmanager
async def traffic(cluster):
    """One tenant's prompts share a prefix, and the other has more clients than its limit."""

    async def client(tenant):
        prefix = prompts(1, 200)[0] * (tenant == "agents")
        for prompt in prompts(10_000, 100, random.getrandbits(32)):
            await cluster.complete(prefix + prompt, 20, headers=key(tenant))
            await asyncio.sleep(random.expovariate(1))

    tenants = ["agents"] * 3 + ["search"] * 3
    clients = [asyncio.create_task(client(tenant)) for tenant in tenants]
    yield
    for each in clients:
        each.cancel()
    await asyncio.wait(clients)


async def plant_slow_request(cluster, prefills, seconds):
    pids = [await prefill.arm(0, f"slow:{seconds / LAYERS}") for prefill in prefills]
    headers = key("search", **{"x-request-id": "quarterly-report-17"})
    assert (await cluster.complete(prompts(1, 300, 99)[0], 10, headers=headers)).status == 200
    for prefill, pid in zip(prefills, pids, strict=True):
        prefill.disarm(pid)


async def click_the_peak(page, chart):
    """Click where the chart's line of the slowest requests is drawn highest."""
    plot = page.locator(f".chart.{chart} svg")
    path = await plot.locator(".line.second").get_attribute("d")
    corners = [tuple(map(float, pair.split(","))) for pair in re.findall(r"[\d.]+,[\d.]+", path)]
    x = min((y, x) for x, y in corners if x % 1)[1]
    box, points = await plot.bounding_box(), int((await plot.get_attribute("viewBox")).split()[2])
    await plot.click(position={"x": box["width"] * x / points, "y": 20})


async def test_a_slow_request_is_found_from_the_charts_and_a_killed_rank_turns_red(
    cluster, page, tmp_path
):
    """`make screenshot` keeps this test's picture, after enough traffic to fill the charts."""
    tenants = ConfigFile(tmp_path / "c.yaml").write(agents={}, search={"max_concurrent": 2})
    router = cluster.add_router("--policy", "round_robin", "--slow-request-secs", 1, *tenants)
    patient = ("--rank-timeout", 15)  # a browser shares the cores with every rank
    prefills = [
        cluster.add_worker("prefill", *patient, tp=2, nnodes=2),
        cluster.add_worker("prefill", *patient),
    ]
    victim = cluster.add_worker("decode", *patient, pp=2, nnodes=2)
    cluster.add_worker("decode", *patient, tp=2)
    await cluster.ready()
    await page.goto(f"{router.url}/dashboard")
    await shows(page, "#banner.good", "4 workers: 4 ready")
    assert await page.locator(".rank.ready").count() == 7
    async with traffic(cluster):
        await page.locator(".link.up").nth(1).wait_for()
        await shows(page, "table.tenant", "search")
        await asyncio.sleep(35 * ("SCREENSHOT" in os.environ))
    longest = max(each["seconds"] for each in (await router.get("/requests")).json()["requests"])
    await plant_slow_request(cluster, prefills, min(longest + 2, 12))
    async with traffic(cluster):
        await shows(page, "#requests", "quarterly-report-17")
        await asyncio.sleep(35 * ("SCREENSHOT" in os.environ))
        await page.select_option("#tenant", label="search")
        await shows(page, "table.tenant tr.chosen", "search")
        await click_the_peak(page, "first_token")
        await shows(page, "#picked", "ended at")
        assert await page.locator("#requests tbody tr", has_text="agents").count() == 0
        await page.click("#requests >> text=quarterly-report-17")
        await shows(page, ".waterfall .longest", "Computing the prompt")
        await page.select_option("#tenant", label="All tenants")
        await page.click("#picked a")
        await shows(page, "#moment", "of the last minute")
        victim.nodes[1].kill()
        await shows(page, "#banner.doubt", "Serving, with 1 fault")
        await page.evaluate("scrollTo(0, 0)")
        await picture(page, os.environ.get("SCREENSHOT") or tmp_path / "dashboard.png")
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 390, "height": 1500})
    await picture(page, tmp_path / "phone.png")
    card = page.locator(".worker.bad")
    assert await card.locator(".address").inner_text() == victim.url.removeprefix("http://")
    assert (await card.locator(".reason").inner_text()).startswith("rank 1 on node 1 failed")
    assert await page.locator(".rank.failed").all_inner_texts() == ["rank 1 failed"]
    colour = "chip => getComputedStyle(chip).backgroundColor"
    assert await card.locator(".rank.failed").evaluate(colour) == ALARM
    assert all(url.startswith(router.url) for url in page.fetched)

    router.kill()
    await shows(page, "#banner.bad", "No answer")
    assert await page.locator("main.stale").count() == 1


async def test_the_page_asks_for_the_token_and_shows_a_workers_text_as_text(start, page):
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    url, markup = (await start(Scripted({}))).url, "<img src=x onerror=document.title=1><b>x</b>"
    cause = Cause(kind="exception", rank=0, phase=markup, error=markup, last_words=markup)
    incident = Incident(worker=url, boot_id="1", at=1, cause=cause, consequences=[cause])
    await registry.registry.heartbeat(beat(url, state="failed", incident=incident))
    await page.goto(f"{registry.url}/dashboard/")
    for token, verdict in ("wröng", "That one was refused"), (" t0ken ", "Not serving"):
        assert url.removeprefix("http://") not in await page.content()
        await page.fill("#token", token)
        await page.press("#token", "Enter")
        await shows(page, "#banner", verdict)
    await page.click("text=Last words")
    async with page.expect_response("**/status"):
        pass
    assert await page.locator("details[open] pre").inner_text() == markup
    assert markup in await page.locator(".worker .reason").inner_text()
    assert await page.locator("main img, main b").count() == 0
    assert not any("t0ken" in url for url in page.fetched)


async def test_trouble_is_on_the_first_screen_of_a_large_fleet(start, page, tmp_path):
    def tell(number, **fields):
        table.heartbeat(beat(f"{nowhere}/{number}", role="both", **fields), 0)

    def crash(number, **fields):
        cause = Cause(kind="exception", rank=0, error="boom", last_words=f"words of {number}")
        told = Incident(worker=f"{nowhere}/{number}", boot_id="1", at=number, cause=cause)
        tell(number, state="failed", incident=told, **fields)

    nowhere = f"http://127.0.0.1:{free_port()}"
    unreachable = [f"{nowhere}/listed-{number}" for number in range(40)]
    registry = await start(RegistryServer("--worker-urls", *unreachable))
    registry.registry.clock, table = lambda: 0.0, registry.registry.table
    registry.registry.settled = True
    for number in range(10, 400):
        used = 100 if number == 38 else number * 37 % 70
        tell(number, load=Load(used_tokens=used, total_tokens=100))
    await page.goto(f"{registry.url}/dashboard")
    await shows(page, "#banner.doubt", "Serving, with 40 workers needing attention")
    await shows(page, "#incidents", "No incidents since")
    assert (await page.locator(".worker.good .address").first.inner_text()).endswith("/38")
    await page.locator('.tile[title*="/222 "]').click()
    assert (await page.locator(".worker.good .address").first.inner_text()).endswith("/222")

    crash(39)
    await page.click("text=Last words")
    crash(500, model="other")
    await shows(page, "#banner.bad", "Not serving: other")
    assert await page.locator("details[open] pre").all_inner_texts() == ["words of 39"]
    await page.evaluate("scrollTo(0, 0)")
    await picture(page, tmp_path / "fleet.png")
    await page.set_viewport_size({"width": 390, "height": 700})
    for card in await page.locator(".worker.bad").all():
        assert 0 < (await card.bounding_box())["y"] < 500
    assert await page.locator(".worker.bad").count() == 2
    await picture(page, tmp_path / "phone.png")

    await page.evaluate("scrollTo(0, 3000)")
    await registry.stop()
    await shows(page, "#banner.bad", "No answer")
    assert (await page.locator("#banner").bounding_box())["y"] == 0


async def test_the_token_form_goes_away_with_the_token(start, page):
    registry = await start(RegistryServer("--cluster-token", "t0ken"))
    await page.goto(f"{registry.url}/dashboard")
    await page.locator("#login").wait_for()
    await registry.stop()
    registry.flags = []
    await registry.start()
    await page.locator("#login").wait_for(state="hidden")
    await shows(page, "#banner", "No worker is listed")


async def test_roles_are_shown_with_the_registrys_advice(start, page, tmp_path):
    registry = await start(RegistryServer("--balance-window-secs", 2))
    await until(lambda: registry.registry.settled, "the balancer to start")
    registry.registry.clock, table = lambda: 0.0, registry.registry.table
    nowhere = f"http://127.0.0.1:{free_port()}"
    table.heartbeat(beat(f"{nowhere}/1", role="decode"), 0)
    changing = beat(f"{nowhere}/2", role="decode", model="other", state="starting")
    table.heartbeat(changing.model_copy(update={"next_role": "prefill", "role_changes": 1}), 0)
    await page.goto(f"{registry.url}/dashboard")
    await shows(page, ".advice.doubt", "No prefill is ready")
    assert await page.locator("#faults .notice", has_text="no prefill is ready").count() == 1
    await shows(page, ".worker.quiet", "changing to prefill")
    await shows(page, "#no-traffic", "Only a router's page shows it")
    await picture(page, tmp_path / "roles.png")


async def test_third_party_workers_and_their_followers_from_kubernetes(
    api, services, page, tmp_path
):
    api.add_namespace("page")
    port, markup = free_port(), "<img src=x onerror=document.title=1>"
    with Fleet(tmp_path, "sglang") as fleet:
        for group, role in enumerate(["prefill", "decode"]):
            shape = ["--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
            for index in range(2):
                host = f"127.0.0.{2 + 2 * group + index}"
                PodEngine(fleet, role, host, port, *shape, "--node-rank", index)
                api.add_pod("page", member(role, group, index, host, role=role))
        flags = discovery("page", port, api.admin_config, 30)
        router = await services.start("router", *flags).answers()
        await page.goto(f"{router.url}/dashboard")
        await shows(page, "#banner.good", "2 workers: 2 ready")
        assert await page.locator(".worker .node .faint").all_inner_texts() == [
            f"node {number % 2} · 127.0.0.{2 + number}:{port}" for number in range(4)
        ]

        body = {"model": MODEL, "prompt": "Hello", "max_tokens": 4, "stream": True}
        named = {"x-request-id": "<b>a/b?#", "x-smg-tenant-id": markup}
        assert (await router.post("/v1/completions", body, headers=named)).status_code == 200
        await page.fill("#request-id", " <b>a/b?# ")
        await page.press("#request-id", "Enter")
        await shows(page, ".waterfall .step", "do not tell their phases")
        await shows(page, "table.tenant", markup)
        assert await page.locator("main img, .waterfall h3 b, .step .phase.prefill").count() == 0

        fleet.engines[3].kill()
        await shows(page, "#faults .worker.bad", f"127.0.0.4:{port}")
        assert await page.locator(".worker").count() == 2
        await picture(page, tmp_path / "pods.png")
