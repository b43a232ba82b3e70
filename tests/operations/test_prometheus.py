"""A real Prometheus, with the shipped configuration, on a real cluster."""

import asyncio
import contextlib
import json
import re
from pathlib import Path

import httpx
import pytest
import yaml

from testing.cluster import prompts
from testing.waiting import free_port, until
from tests.operations.programs import CHART, DEPLOY, ROOT, run, running

ALERTS, ALERT_TESTS = CHART / "monitoring" / "alerts.yml", Path(__file__).with_name("alerts.yml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((CHART / "monitoring" / "grafana.json").read_text())["panels"]
EMPTY_WHILE_ALL_IS_WELL = {
    "Ranks at fault",
    "Latest incident of each worker",
    "Workers that are not ready",
    "Failed attempts by owner",
    "Open breakers",
}


def test_every_alert_has_a_unit_test_and_advice():
    tested = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    checks = [check for test in tested for check in test.get("alert_rule_test", ())]
    advised = re.findall(r"`(Pdgate\w+)`", (ROOT / "docs" / "operations.md").read_text())
    alerts = {rule["alert"] for rule in RULES}
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == alerts == set(advised)


@pytest.mark.programs
def test_the_alerts_fire_when_they_should_and_not_otherwise():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)


class Prometheus:
    def __init__(self, folder, router, token):
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"
        config = (DEPLOY / "compose" / "prometheus.yml").read_text()
        config = config.replace("router:30000", router.url.removeprefix("http://"))
        config = config.replace("/run/secrets/cluster_token", str(folder / "token"))
        config = re.sub(
            r"interval: \d+s", "interval: 1s", config.replace("alerts.yml", str(ALERTS))
        )
        (folder / "prometheus.yml").write_text(config)
        (folder / "token").write_text(token)

    def started(self):
        flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
        return running(self.folder, "prometheus", *flags, f"--web.listen-address={self.address}")

    async def ask(self, path, **query):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
            reply = await http.get(f"http://{self.address}/api/v1/{path}", params=query)
        assert reply.status_code in (200, 503), reply.text
        return reply.raise_for_status().json()["data"]

    async def query(self, expression):
        expression = expression.replace("$__rate_interval", "1m").replace("$model", ".*")
        with contextlib.suppress(httpx.HTTPError):
            return (await self.ask("query", query=expression))["result"]
        return []


@pytest.mark.programs
async def test_prometheus_finds_every_node_feeds_every_panel_and_names_a_dead_rank(cluster):
    flags, token = ("--cluster-token", "t0ken"), {"Authorization": "Bearer t0ken"}
    config = cluster.folder / "router.yaml"  # A service with no file has no metric for reloads.
    config.write_text("tenants: {search: {keys: [sk-one]}}\n")
    registry = cluster.add_registry(*flags, "--balance-window-secs", 2)
    router = cluster.add_router(*flags, "--config", config, "--processes", 2)
    prefill = cluster.add_worker("prefill", *flags, tp=2, nnodes=2)
    decode = cluster.add_worker("decode", *flags)
    for worker in prefill, decode:
        await cluster.listed(worker, "ready", headers=token)
    nodes = [router, *prefill.nodes, *decode.nodes]
    prometheus = Prometheus(cluster.folder, router, "t0ken")
    with prometheus.started():

        async def scrapes_all():
            up = {each["metric"]["instance"] for each in await prometheus.query("up == 1")}
            return up == {node.url.removeprefix("http://") for node in nodes}

        await until(scrapes_all, "every node to be scraped", 120)
        key = {"Authorization": "Bearer sk-one"}
        await asyncio.gather(*(cluster.complete(prompt, headers=key) for prompt in prompts(4)))
        for service in registry, *nodes:
            run("promtool", "check", "metrics", stdin=(await service.get("/metrics")).text)

        queries = {t["expr"]: panel["title"] for panel in PANELS for t in panel.get("targets", ())}
        exported = await prometheus.ask("metadata")
        for expression in [*queries, *(rule["expr"] for rule in RULES)]:
            for name in re.findall(r"pdgate_\w+", expression):
                assert re.sub(r"_(bucket|count)$", "", name) in exported, name
        for expression, title in queries.items():
            if title not in EMPTY_WHILE_ALL_IS_WELL:
                await until(lambda: prometheus.query(expression), title)  # noqa: B023
        assert await prometheus.query('ALERTS{alertstate="firing"}') == []

        prefill.nodes[1].kill()
        [alert] = await until(lambda: prometheus.query('ALERTS{alertstate="firing"}'))
        labels = {"alertname": "PdgateWorkerCrashed", "worker": prefill.url, "rank": "1"}
        assert labels.items() <= alert["metric"].items()
        for expression, title in queries.items():
            if title in EMPTY_WHILE_ALL_IS_WELL:
                found = await prometheus.query(expression)
                assert found or "pdgate_router_" in expression, title
