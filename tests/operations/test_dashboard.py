"""The page, in Chromium."""

import asyncio
import contextlib
import os

import pytest

from bootstrap.records import Load
from pdcore.errors import Cause, Incident
from testing.cluster import prompts
from testing.waiting import free_port
from tests.bootstrap.servers import RegistryServer, Scripted
from tests.bootstrap.virtual import beat
from tests.operations.programs import program

pytestmark = pytest.mark.programs

ALARM = "rgb(208, 31, 44)"


@pytest.fixture
async def page():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await playwright.chromium.launch(
            executable_path=program("chromium"), args=offline
        )
        page = await browser.new_page(viewport={"width": 1280, "height": 460})
        page.set_default_timeout(90_000)
        page.errors, page.fetched = [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page
        await browser.close()
    assert page.errors == []


async def shows(page, selector, text):
    await page.locator(selector, has_text=text).first.wait_for()


@contextlib.asynccontextmanager
async def traffic(cluster):
    async def client(seed):
        for prompt in prompts(1000, 400, seed):
            await cluster.complete(prompt, 100)

    clients = [asyncio.create_task(client(seed)) for seed in range(8)]
    yield
    for each in clients:
        each.cancel()
    await asyncio.wait(clients)


async def test_a_killed_followers_rank_turns_red_with_the_cause(cluster, page, tmp_path):
    """`make screenshot` keeps this test's picture."""
    router = cluster.add_router("--policy", "round_robin")
    patient = ("--rank-timeout", 15)  # a browser shares the cores with every rank
    cluster.add_worker("prefill", *patient, tp=2, nnodes=2)
    cluster.add_worker("prefill", *patient)
    victim = cluster.add_worker("decode", *patient, pp=2, nnodes=2)
    cluster.add_worker("decode", *patient, tp=2)
    await cluster.ready()
    await page.goto(f"{router.url}/dashboard")
    await shows(page, "#banner.good", "4 workers: 4 ready")
    assert await page.locator(".rank.ready").count() == 7
    async with traffic(cluster):
        await page.locator(".link.up").nth(1).wait_for()
        victim.nodes[1].kill()
        await shows(page, "#banner.doubt", "Serving, with 1 fault")
        await shows(page, ".worker.good .load", "running")
        await page.screenshot(path=os.environ.get("SCREENSHOT") or tmp_path / "dashboard.png")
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
    for number in range(10, 40):
        tell(number, load=Load(used_tokens=100 * (number == 38), total_tokens=100))
    await page.goto(f"{registry.url}/dashboard")
    await shows(page, "#banner.doubt", "Serving, with 40 workers needing attention")
    await shows(page, "#incidents", "No incidents since")
    assert (await page.locator(".worker.good .address").first.inner_text()).endswith("/38")

    crash(39)
    await page.click("text=Last words")
    crash(50, model="other")
    await shows(page, "#banner.bad", "Not serving: other")
    assert await page.locator("details[open] pre").all_inner_texts() == ["words of 39"]
    await page.screenshot(path=tmp_path / "fleet.png")
    await page.set_viewport_size({"width": 390, "height": 700})
    assert (await page.locator(".worker.bad").first.bounding_box())["y"] < 500
    await page.screenshot(path=tmp_path / "phone.png")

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
