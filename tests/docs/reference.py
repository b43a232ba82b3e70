"""Writes docs/reference.md from running services, the config file's models and the alerts."""

import asyncio
import json
import re
import tempfile
from pathlib import Path

import yaml

from pdcore import serving
from router.tenants.sections import Sections, TenantConfig
from testing.cluster import Cluster

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
HEAD = """\
# Reference

<!-- Written by `make docs` from the source. Edit that, not this page. -->
"""
METRICS = {
    ("router",): (
        "Router metrics",
        "Some need tenants, aliases, `--processes`, `--registry` or a policy of your own.",
    ),
    ("router", "registry"): (
        "Registry metrics",
        "Routers and registries each report their own view of these, so take the `max`.",
    ),
    ("worker",): (
        "Worker metrics",
        "Native workers have these. Only a leader has figures for the engine and the KV.",
    ),
    ("router", "registry", "worker"): (
        "Metrics of every service",
        "`pdgate_config_…` needs a config or secret file. Each has the usual `process_…` too.",
    ),
}
ROUTER_FILE = "{tenants: {one: {keys: [key]}}, models: {alias: {tiny: 1}}}"


def _describe(collectors):
    rows = []
    for family in collectors.collect():
        name = family.name + "_total" * (family.type == "counter")
        # The library's own counters and histograms name their labels only in their samples.
        labels = getattr(family, "_labelnames", None)
        if labels is None:
            labels = [label for label in family.samples[0].labels if label != "le"]
        if name.startswith("pdgate_"):
            rows.append([name, family.type, labels, family.documentation])
    return json.dumps(rows).encode()


def _serve_descriptions():
    """Runs in a service. A scrape would not name the labels of a metric that has no series."""
    serving.generate_latest = _describe


async def _metrics(cluster):
    """Start each service with everything that adds a metric. Gives rows by who reports them."""
    (plain := cluster.folder / "plain.yaml").write_text("version: 1")
    (sections := cluster.folder / "router.yaml").write_text(ROUTER_FILE)
    flags = ("--processes", 2, "--policy", "router.placement.policies:least_work")
    registry = cluster.add_registry("--config", plain, prepare=_serve_descriptions)
    router = cluster.add_router("--config", sections, *flags, prepare=_serve_descriptions)
    worker = cluster.add_worker("prefill", "--config", plain, prepare=_serve_descriptions)
    await cluster.ready()
    reporters = {}
    for service, process in {
        "router": router,
        "registry": registry,
        "worker": worker.leader,
    }.items():
        for name, kind, labels, text in (await process.get("/metrics")).json():
            reporters.setdefault((name, kind, _code(*labels), text), []).append(service)
    rows = {services: [] for services in METRICS}
    for (name, *rest), services in sorted(reporters.items()):
        rows[tuple(services)].append((_code(name), *rest))
    return rows


def _type_of(schema):
    if "anyOf" in schema:  # the other choice is null, which stands for a key that is left out
        return _type_of(schema["anyOf"][0])
    if "$ref" in schema:
        return "the fields below"
    if schema["type"] == "array":
        return f"list of {_type_of(schema['items'])}s"
    if schema["type"] == "object":
        most = f"up to {schema['maxProperties']:,} " if "maxProperties" in schema else ""
        return f"map of {most}names to {_type_of(schema['additionalProperties'])}"
    if "minimum" in schema:
        return f"{schema['type']} from {schema['minimum']:g} to {schema['maximum']:g}"
    return schema["type"]


def _keys(model, prefix=""):
    for name, schema in model.model_json_schema()["properties"].items():
        default = schema.get("default")
        shown = "" if default is None else _code(json.dumps(default))
        yield _code(prefix + name), _type_of(schema), shown if "default" in schema else "required"


def _alerts():
    groups = yaml.safe_load((ROOT / "deploy/chart/monitoring/alerts.yml").read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        summary = re.sub(r"\s*\{\{- with.*", "", rule["annotations"]["summary"])
        summary = re.sub(r"\{\{ \$labels\.(\w+) \}\}", r"*\1*", summary)
        yield _code(rule["alert"]), rule["labels"]["severity"], rule.get("for", ""), summary


def _code(*words):
    return ", ".join(f"`{word}`" for word in words)


def _section(title, intro, columns, rows):
    head, *body = (f"| {' | '.join(row)} |" for row in (columns, *rows))
    return "\n".join(
        ["", f"## {title}", "", intro, "", head, "|---" * len(columns) + "|", *body, ""]
    )


async def render(cluster):
    sections = [
        _section(*METRICS[services], ["Metric", "Type", "Labels", "Meaning"], rows)
        for services, rows in (await _metrics(cluster)).items()
    ]
    intro = "[Operations](operations.md#alerts) has the rules, and says what to do about each."
    sections.append(_section("Alerts", intro, ["Alert", "Severity", "After", "Says"], _alerts()))
    intro = "Besides [every flag](configuration.md), a router's file takes [these](tenants.md)."
    keys = [*_keys(Sections), *_keys(TenantConfig, "tenants.NAME.")]
    sections.append(_section("Config file keys", intro, ["Key", "Type", "Default"], keys))
    return HEAD + "".join(sections)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as started:
        PAGE.write_text(asyncio.run(render(started)))
