"""What `--config` and secret files mean, and what their mistakes are told as."""

import os

import pytest

from pdcore.config.keyring import values_of
from pdcore.errors import FatalError
from pdcore.settings import load
from pdgate.cli import COMMANDS
from pdgate.up.plan import Machine, make_plan

CLEAN = """\
version: 1
port: 31000  # café
cluster-token: [0123, 1e3]
api_key: no
access_log: yes
prefill:
  - a:1 9000
  - [b:2]
decode: c:3, d:4
tenants:
  no: &usual
    keys: [0777, on, "null"]
    weight: 1e1
  ads: {<<: *usual, keys: [12:30], max_concurrent: null}
models:
  chat: {1.10: 95, v2: 5}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, command="router", **variables):
        path = tmp_path / "pdgate.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        model = COMMANDS[command].settings_model()
        return load(model, "pdgate", ["--config", str(path), *flags], variables)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("port: ", "port:\t").replace("\n", " \t\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.rstrip(),
    ],
    ids=range(9),
)
def test_a_file_means_what_it_says_however_it_was_saved(read, saved):
    settings = read(saved)

    assert (settings.port, settings.access_log) == (31000, True)
    assert values_of(settings.cluster_token) == ("0123", "1e3")
    assert values_of(settings.api_key) == ("no",)
    assert settings.prefill == [["a:1", "9000"], ["b:2"]]
    assert settings.decode == ["http://c:3", "http://d:4"]
    sections = settings.reloader.sections
    assert {
        name: ([key.get_secret_value() for key in tenant.keys], tenant.weight)
        for name, tenant in sections.tenants.items()
    } == {"no": (["0777", "on", "null"], 10), "ads": (["12:30"], 10)}
    assert sections.models == {"chat": {"1.10": 95, "v2": 5}}


def test_a_flag_beats_a_variable_which_beats_the_file(read):
    text = "port: 1\nqueue_size: 1\nretry_max_retries: 1\ncluster_token_file: missing\n"
    variables = {"PDGATE_PORT": "2", "PDGATE_QUEUE_SIZE": "2", "PDGATE_CLUSTER_TOKEN": "two"}

    settings = read(text, "--port", "3", **variables)

    assert (settings.port, settings.queue_size, settings.retry_max_retries) == (3, 2, 1)
    assert values_of(settings.cluster_token) == ("two",)


def test_a_worker_takes_its_flags_under_any_of_their_names(read):
    settings = read("model: tiny\ntp: 2\n--page-size: 32\nregistry: [a:1]", command="worker")

    assert (settings.model_path, settings.tp_size, settings.page_size) == ("tiny", 2, 32)
    assert settings.registry == ["http://a:1"]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_secret_file_is_found_beside_the_config_file(read, tmp_path, encoding):
    (tmp_path / "token").write_bytes("new \r\n\r\nold\r\n".encode(encoding))

    token = read("cluster_token_file: token", command="bootstrap").cluster_token

    assert (token.get_secret_value(), values_of(token)) == ("new", ("new", "old"))


def test_a_secret_can_come_from_a_pipe(read):
    reader, writer = os.pipe()
    os.write(writer, b"piped\n")
    os.close(writer)

    settings = read("version: 1", "--api-key-file", f"/dev/fd/{reader}")
    os.close(reader)

    assert values_of(settings.api_key) == ("piped",)
    assert "piped" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("cluster_tokn: hunter2", 2, "cluster_tokn is not a setting here: did you mean cluster_t"),
        ("tenants:\n  a:\n    kyes: [hunter2]", 4, "did you mean keys?"),
        ("tenants:\n  a: {keys: sk, hunter2}", 3, "has no value"),
        ("tenants:\n  hunter2: search", 3, "tenants: Input should be a valid dictionary"),
        ("tenants:\n  a:\n    keys: hunter2", 4, "tenants.a.keys: Input should be a valid list"),
        ("tenants:\n  a:\n    keys:\n    - k\n    - hunter2é", 6, "printable ASCII"),
        ("tenants:\n  a: {keys: [k]}\n  a: {keys: [hunter2]}", 4, "a is repeated from line 3"),
        ("tenants:\n  # a: {keys: [hunter2]}", 2, "tenants has no value"),
        ("tenants:\n\ta: {keys: [hunter2]}", 3, "a tab"),
        ("api_key: a\napi-key: hunter2", 3, "api-key is repeated from line 2"),
        ("api_key: hunter2\napi_key_file: f", 2, "not both"),
        ("api_key_file: hunter2", 2, "cannot read that file: No such file"),
        ("api_key: |\n  # hunter2 is old\n  new", 2, "has a comment"),
        ("api_key:hunter2\nhost: a", 2, "with the space"),
        ("api_key: *hunter2", 2, "put quotes"),
        ("api_key: !hunter2", 2, "put quotes"),
        ("api_key: &hunter2", 2, "put quotes"),
        ("api_key: #hunter2", 2, "put quotes"),
        ("api_key: @hunter2", 2, "put quotes"),
        ("api_key: {hunter2: a}", 2, "put quotes"),
        ("api_key: null", 2, "has no value"),
        ("api_key: []", 2, "has no value"),
        ("api_key: 'hunter2", 2, "not valid YAML"),
        ("api_key: hunter2\0", 2, "control character"),
        ("api_key:\xa0hunter2", 2, "no-break space"),
        ("```", 2, "code fence"),
        ("hunter2: 1", 2, "this key is not a setting"),
        ("queue_size: many", 2, "queue_size: Input should be a valid integer"),
        ("version: 2", 2, "only version 1"),
        ("config: other.yaml", 2, "config is not a setting"),
        ("---\napi_key: hunter2", 3, "second document"),
        ("decode: " + "[" * 20 + "]" * 20, 2, "too deeply"),
        ("host: a # café".encode("cp1252"), 2, "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_told_with_its_line_and_no_secret(read, tmp_path, text, line, cause):
    with pytest.raises(FatalError) as caught:
        read(b"port: 1\n" + (text if isinstance(text, bytes) else text.encode()))

    where, _, problem = str(caught.value).partition(": ")
    assert where == f"{tmp_path / 'pdgate.yaml'}, line {line}"
    assert cause in problem and "hunter2" not in problem


def test_up_passes_on_every_token_and_keeps_its_files_to_itself(read):
    settings = read("model: tiny\ndecodes: 2\ncluster_token: [new, old]", command="up")

    plan = make_plan(settings, Machine(cores=2, gpus=0), lambda: 1)

    assert len(plan.workers) == 3
    assert all("PDGATE_CONFIG" in each.hidden_variables for each in (plan.router, *plan.workers))
    router = load(COMMANDS["router"].settings_model(), "", [], plan.secrets)
    assert values_of(router.cluster_token) == ("new", "old")


def test_only_a_router_has_sections(read):
    with pytest.raises(FatalError, match="line 1: tenants is not a setting"):
        read("tenants: {}", command="bootstrap")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("read_only_token: a", "needs --cluster-token"),
        ("read_only_token: b\ncluster_token: [a, b]", "must differ"),
    ],
)
def test_a_read_only_token_must_be_weaker_than_something(read, text, cause):
    with pytest.raises(FatalError, match=cause):
        read(text)
