"""The chart against a real API server, and the Compose file against Compose's own parser."""

import json
import re
from base64 import b64decode

import jsonschema
import pytest
import yaml

from pdcore import VERSION
from pdcore.settings import load
from pdgate.cli import COMMANDS
from tests.compat import release
from tests.operations.machine import commands
from tests.operations.programs import CHART, DEPLOY, SEARCH_PATH, run

pytestmark = pytest.mark.programs

EVERYTHING = [
    "--set",
    "registry.persistence.enabled=true,registry.replicas=3,listenHost=::",
    "--set",
    "secrets.clusterToken=a,secrets.apiKey=b,secrets.workerApiKey=c,secrets.hfToken=d",
    "--set",
    "secrets.readOnlyToken=e,secrets.routerConfig=f,secrets.routerTls=g",
    "--set",
    "router.processes=2,router.autoscaling.enabled=true,tracesEndpoint=http://collector:4317",
    "--set",
    "ingress.enabled=true,networkPolicy.enabled=false,monitoring.prometheusOperator=true",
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
PRIVILEGED = {"nvlink", "rdma"}
INJECTED = {"POD_IP": "192.0.2.1", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "a-0.a.llm"}
FREE = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def definition(group, version, kind):
    """A stand-in for another project's CRD, whose controller is not installed here."""
    plural = f"{kind.lower()}s".replace("ys", "ies")
    approval = {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": FREE}}}
    return {
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def strict(api):
    """A namespace that admits only pods of the restricted security standard."""
    for resource in (
        ("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"),
        ("monitoring.coreos.com", "v1", "PodMonitor"),
        ("monitoring.coreos.com", "v1", "PrometheusRule"),
        ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
        ("gateway.networking.k8s.io", "v1", "BackendTLSPolicy"),
        ("keda.sh", "v1alpha1", "ScaledObject"),
    ):
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        api.call("POST", path, definition(*resource))
    api.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    api.add_namespace("strict", **{"pod-security.kubernetes.io/enforce": "restricted"})
    api.add_namespace("fleet")
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    api.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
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
        for item in secret["items"]:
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
        each["metadata"].setdefault("namespace", "fleet" if name in PRIVILEGED else strict)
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
            assert (tmp_path / str(number) / settings.tls_key_path.name).read_text() == "g"
            assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
            assert (settings.processes, settings.keep_alive_interval_secs) == (2, 10)
        assert container["image"].endswith(f":{VERSION}")
        assert settings.port == container["ports"][0]["containerPort"]
        flags = settings.model_dump()
        drain = flags.get("drain_timeout") or flags.get("shutdown_grace_period_secs", 0)
        assert pod["spec"]["terminationGracePeriodSeconds"] >= drain + 10
        if words[0] != "bootstrap":
            assert len(settings.registry) == registries["spec"]["replicas"]
        if flags.get("device") == "cuda" and name != "nvlink":  # Its pods share the GPUs.
            assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.ranks_per_node


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("workers.decode.nodes=2", "nodes must divide tpSize times ppSize"),
        ("workers.decode.tp=2", "'tp' not allowed"),
        ("workers.extra.replicas=2", "missing property 'role'"),
        ("secrets.apikey=key", "'apikey' not allowed"),
        ("secret.apiKey=key", "'secret' not allowed"),
        ("networkPolicy.clients[0].podSelector.matchLabel.app=a", "'matchLabel' not allowed"),
        ("ingress.enabled=true", "an exposed router needs secrets.apiKey"),
        ("ingress.enabled=true,secrets.apiKey=key", "would keep the gateway out"),
        ("workers.decode.maxReplicas=4", "autoscaler.prometheusUrl is needed"),
        ("workers.decode.maxReplicas=4,autoscaler.kind=hpa", "give its model a servedName"),
        ("workers.decode.maxReplicas=4,workers.more.role=auto", "meet one need"),
        ("discovery.enabled=true", "discovery needs prefillSelector"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(setting, said):
    assert said in run("helm", "template", "llm", CHART, "--set", setting, check=False)


def test_the_schema_has_every_value_and_refuses_a_misspelling_beside_each():
    schema = json.loads((CHART / "values.schema.json").read_text())
    validator = jsonschema.Draft7Validator(schema)
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    validator.validate(values)

    def sections(value):
        yield value
        for key, inner in value.items():
            if inner and isinstance(inner, dict) and key not in ("requests", "limits"):
                yield from sections(inner)

    for section in list(sections(values)):
        section["tyop"] = 1
        assert not validator.is_valid(values), section
        del section["tyop"]


def named(objects, kind, name):
    [found] = [o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name)]
    return found["spec"]


def test_a_pool_with_its_own_model_takes_nothing_from_the_default_one():
    own = ("-f", CHART / "examples" / "two-models.yaml")
    objects = render(*own, "--set", "model.servedName=chat,model.claim=models")

    def model_of(pool):
        pod = named(objects, "Deployment", f"llm-pdgate-{pool}")["template"]["spec"]
        flags = dict(word.partition("=")[::2] for word in pod["containers"][0]["args"])
        claims = [v["name"] for v in pod["volumes"] if "persistentVolumeClaim" in v]
        return flags["--served-model-name"], claims

    assert model_of("decode") == ("chat", ["models"])
    assert model_of("coder-decode") == ("coder", ["weights"])


def test_the_gateway_is_admitted_and_reaches_only_the_clients_routes():
    objects = render(*VALUES["gateway"])
    [rule] = named(objects, "HTTPRoute", "llm-pdgate-router")["rules"]
    prefixes = tuple(match["path"]["value"] for match in rule["matches"])
    policy = named(objects, "NetworkPolicy", "llm-pdgate-router")

    assert rule["timeouts"] == {"request": "0s"}
    assert all(path.startswith(prefixes) for path in ("/v1/messages", "/generate", "/tokenize"))
    assert not any(path.startswith(prefixes) for path in ("/metrics", "/workers", "/requests"))
    assert "envoy-gateway-system" in json.dumps(policy["ingress"])


def test_the_autoscalers_query_gives_the_need_that_fixed_pools_leave(tmp_path):
    objects = render(*VALUES["keda"], "--set", "workers.fixed.role=decode,model.servedName=m")
    [trigger] = named(objects, "ScaledObject", "llm-pdgate-decode")["triggers"]
    series = 'pdgate_registry_workers_needed{namespace="%s",model="m",role="%s",pod="%s"}'
    needs = {("strict", "decode", "a"): 3.2, ("strict", "decode", "b"): 3.2}
    needs |= {("strict", "prefill", "a"): 7, ("other", "decode", "a"): 9}
    expected = [{"labels": "{}", "value": 3}]
    test = {
        "interval": "1m",
        "input_series": [{"series": series % key, "values": str(n)} for key, n in needs.items()],
        "promql_expr_test": [
            {"expr": trigger["metadata"]["query"], "eval_time": "0m", "exp_samples": expected}
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))

    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yml")


def test_every_guide_in_turn_from_the_releases_chart(api, strict, tmp_path):
    api.add_namespace("llm")
    (tmp_path / "deploy").symlink_to(DEPLOY)
    (tmp_path / "values.yaml").write_text("model: {servedName: chat}\n")
    (tmp_path / "router.yaml").write_text("models: {chat: {chat: 90, coder: 10}}\n")
    old_chart = release.source() / "deploy" / "chart"
    api.run("helm", "install", "llm", old_chart, "-n", "llm", "-f", tmp_path / "values.yaml")

    def follow(heading):
        script = f"PATH={SEARCH_PATH}; cd {tmp_path}\n{commands(heading, helm=True)}"
        api.run("bash", "-euo", "pipefail", "-c", script)

    def secret(name, key):
        found = api.call("GET", f"/api/v1/namespaces/llm/secrets/{name}").json()
        return b64decode(found["data"][key]).decode()

    def deployment(name):
        path = f"/apis/apps/v1/namespaces/llm/deployments/llm-pdgate-{name}"
        return api.call("GET", path).json()["spec"]

    first = secret("llm-pdgate-token", "token")
    follow("A rolling upgrade")
    assert deployment("router")["template"]["spec"]["containers"][0]["image"].endswith(VERSION)
    assert secret("llm-pdgate-token", "token") == first

    follow("Rotating secrets")
    second = secret("llm-pdgate-token", "token")
    assert second != first and re.fullmatch("[0-9a-f]{40}", second)

    follow("A second model")
    assert deployment("coder-decode")["replicas"] == 1
    follow("A canary")
    assert "coder: 10" in secret("tenants", "config.yaml")

    # Neither the upgrade that turns autoscaling on, nor a later one, undoes the autoscaler's work.
    for size in (5, 3):
        scale = ("scale", "-n", "llm", "deployment/llm-pdgate-decode", f"--replicas={size}")
        api.run("kubectl", *scale)
        follow("Scaling")
        assert deployment("decode")["replicas"] == size
    assert secret("llm-pdgate-token", "token") == second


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
