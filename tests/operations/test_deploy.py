"""The chart against a real API server, and the Compose file against Compose's own parser."""

import json
import re

import pytest
import yaml

from pdcore import VERSION
from pdcore.settings import load
from pdgate.cli import COMMANDS
from tests.operations.programs import CHART, DEPLOY, run

pytestmark = pytest.mark.programs

EVERYTHING = [
    "--set",
    "registry.persistence.enabled=true,registry.replicas=3,listenHost=::",
    "--set",
    "secrets.clusterToken=a,secrets.apiKey=b,secrets.workerApiKey=c,secrets.hfToken=d",
    "--set",
    "secrets.readOnlyToken=e,secrets.routerConfig=f",
    "--set",
    "router.args={--policy,least_work,--queue-size,10},model.servedName=7",
    "--set",
    "workers.plain.role=both,workers.plain.gpuResource=,workers.decode.replicas=0",
    "--set",
    "discovery.enabled=true,discovery.selector.app=plain",
]
VALUES = {"defaults": [], "everything": EVERYTHING} | {
    path.stem: ["-f", path] for path in sorted((CHART / "examples").glob("*.yaml"))
}
INJECTED = {"POD_IP": "192.0.2.1", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "a-0.a.llm"}
FREE = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def definition(group, kind, spec):
    """A stand-in for another project's CRD, whose controller is not installed here."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def strict(api):
    """A namespace that admits only pods of the restricted security standard."""
    for group, kind in (
        ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
        ("monitoring.coreos.com", "PodMonitor"),
        ("monitoring.coreos.com", "PrometheusRule"),
    ):
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        api.call("POST", path, definition(group, kind, FREE))
    api.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    api.add_namespace("strict", **{"pod-security.kubernetes.io/enforce": "restricted"})
    api.add_namespace("fleet")
    return "strict"


def render(*values):
    text = run("helm", "template", "llm", CHART, "-n", "strict", "--kube-version", "1.30", *values)
    return list(filter(None, yaml.safe_load_all(text)))


def pods_of(objects):
    specs = [each.get("spec", {}) for each in objects]
    pods = [spec["template"] for spec in specs if "template" in spec]
    groups = [spec["leaderWorkerTemplate"] for spec in specs if "leaderWorkerTemplate" in spec]
    return pods + [group["workerTemplate"] for group in groups]


def variables_of(spec, folder):
    """A pod's variables, with its Secrets mounted in `folder`. Each holds its own name."""
    [container] = spec["containers"]
    [volume] = [each for each in spec["volumes"] if "projected" in each]
    [mount] = [each for each in container["volumeMounts"] if each["name"] == volume["name"]]
    folder.mkdir()
    for secret in (source["secret"] for source in volume["projected"]["sources"]):
        [item] = secret["items"]
        text = "version: 1" if item["key"] == "config.yaml" else secret["name"]
        (folder / item["path"]).write_text(text)
    return {
        each["name"]: each.get("value", "secret").replace(mount["mountPath"], str(folder))
        for each in container["env"]
    }


def parse(words, environment):
    command, *flags = words
    return load(COMMANDS[command].settings_model(), command, flags, environment)


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_passes_a_server_side_dry_run_and_so_does_each_of_its_pods(api, strict, name):
    objects = render(*VALUES[name], "--set", "discovery.namespace=fleet")
    for number, pod in enumerate(pods_of(objects)):
        spec = pod["spec"] | {
            "volumes": [*pod["spec"]["volumes"], {"name": "state", "emptyDir": {}}]
        }
        metadata = pod["metadata"] | {"name": f"pod-{number}"}
        objects.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    for each in objects:
        each["metadata"].setdefault("namespace", strict)
    dry_run = ("create", "--dry-run=server", "--validate=strict", "-f", "-")
    said = api.run("kubectl", *dry_run, stdin=yaml.safe_dump_all(objects))
    assert said.count("created (server dry run)") == len(objects)


@pytest.mark.parametrize("name", VALUES)
def test_every_command_line_in_the_chart_parses_and_fits_its_pod(name, tmp_path):
    objects = render(*VALUES[name])
    [registries] = [each for each in objects if each["kind"] == "StatefulSet"]
    for number, pod in enumerate(pods_of(objects)):
        [container] = pod["spec"]["containers"]
        words = [re.sub(r"\$\((\w+)\)", lambda m: INJECTED[m[1]], w) for w in container["args"]]
        settings = parse(words, variables_of(pod["spec"], tmp_path / str(number)))
        assert settings.cluster_token
        if name == "everything" and words[0] == "router":
            secrets = ("cluster_token", "api_key", "worker_api_key", "read_only_token")
            assert [getattr(settings, each).get_secret_value() for each in secrets] == [*"abce"]
            assert settings.config.is_file()
        assert container["image"].endswith(f":{VERSION}")
        assert settings.port == container["ports"][0]["containerPort"]
        flags = settings.model_dump()
        drain = flags.get("drain_timeout") or flags.get("shutdown_grace_period_secs", 0)
        assert pod["spec"]["terminationGracePeriodSeconds"] >= drain + 10
        if words[0] != "bootstrap":
            assert len(settings.registry) == registries["spec"]["replicas"]
        if flags.get("device") == "cuda":
            assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.ranks_per_node


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("workers.decode.nodes=2", "nodes must divide tpSize times ppSize"),
        ("workers.decode.tp=2", "workers.decode.tp is not a setting"),
        ("workers.extra.replicas=2", "workers.extra.role must be"),
        ("discovery.enabled=true", "discovery needs prefillSelector"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(setting, said):
    assert said in run("helm", "template", "llm", CHART, "--set", setting, check=False)


def test_an_upgrade_keeps_the_token(api, strict):
    tokens = []
    for _ in range(2):
        api.run("helm", "upgrade", "--install", "kept", CHART, "-n", strict)
        tokens.append(api.call("GET", f"/api/v1/namespaces/{strict}/secrets/kept-pdgate-token"))
    first, second = (reply.json()["data"]["token"] for reply in tokens)
    assert first == second
    assert len(first) > 40


def test_the_compose_file_parses_and_so_does_each_command_line_in_it():
    files = ("-f", DEPLOY / "compose" / "compose.yaml", "-f", DEPLOY / "compose" / "gpu.yaml")
    command = ("docker-compose", *files, "config", "--format", "json")
    assert "a secret of your own" in run(*command, env={"PDGATE_CLUSTER_TOKEN": ""}, check=False)
    services = json.loads(run(*command, env={"PDGATE_CLUSTER_TOKEN": "secret"}))["services"]
    for name in ("router", "prefill", "decode"):
        service = services[name]
        assert parse(service["command"], service["environment"]).cluster_token
        dockerfile = (DEPLOY.parent / service["build"]["dockerfile"]).read_text()
        assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["10001"]
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    assert all((DEPLOY / mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")
