import pytest

from pdcore.errors import FatalError
from pdcore.settings import load, mistyped_secrets, repeated_secrets
from pdgate.cli import COMMANDS, main
from workers.settings import WorkerSettings


def worker(*flags, **environment):
    return load(WorkerSettings, "pdgate worker", ["--model-path", "m", *flags], environment)


def test_a_flag_beats_its_variable_which_beats_the_default():
    assert worker().page_size == 16
    assert worker(PDGATE_PAGE_SIZE="8").page_size == 8
    assert worker("--page-size", "4", PDGATE_PAGE_SIZE="8").page_size == 4


def test_lists_switches_and_choices_read_the_same_from_variables():
    by_flags = worker(
        *("--registry", "a:1", "--registry", "b:2", "--disable-radix-cache", "--dtype", "float32")
    )
    variables = {"REGISTRY": "A:1/, b:2", "DISABLE_RADIX_CACHE": "true", "DTYPE": " FLOAT32"}
    assert worker(**{f"PDGATE_{name}": value for name, value in variables.items()}) == by_flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "99999"], "--port: "),
        (["--tp-size", "two"], "--tp-size: "),
        (["--tp-size", "3", "--nnodes", "2"], "--nnodes 2 must divide"),
        (["--tp-size", "2", "--nnodes", "2"], "need --dist-init-addr"),
        (["--node-rank", "1"], "--node-rank 1 must be below"),
        (["--dist-init-addr", "node"], "must be HOST:PORT"),
        (["--advertise-host", "0.0.0.0"], "others can dial"),
        (["--link-timeout", "inf"], "--link-timeout: "),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(FatalError, match=message):
        worker(*flags)


def test_the_variable_that_kubernetes_sets_for_a_service_is_not_our_port():
    assert worker(PDGATE_PORT="tcp://10.0.0.1:30000").port == worker().port


def test_a_wrong_variable_is_named():
    with pytest.raises(FatalError, match="PDGATE_PAGE_SIZE: "):
        worker(PDGATE_PAGE_SIZE="0")


def test_a_mistyped_secret_is_noticed():
    names = ("APIKEY", "CLUSTER_TOKN", "WORKER_API_KEY", "MODEL_PATH", "PORT_30000_TCP")
    found = mistyped_secrets(
        COMMANDS["router"].settings_model(), {f"PDGATE_{n}": "x" for n in names}
    )
    assert found == {
        "PDGATE_APIKEY": "PDGATE_API_KEY",
        "PDGATE_CLUSTER_TOKN": "PDGATE_CLUSTER_TOKEN",
    }


@pytest.mark.parametrize(
    ("words", "repeated"),
    [
        ("--api-key a --port 1 --api-key=b --cluster-token c", ["--api-key"]),
        ("--worker-api-key a --prefill p:1 2 --worker-api-key b", ["--worker-api-key"]),
        ("--api-key a --api-key a --port 1 --port 2", []),
    ],
)
def test_a_secret_with_two_values_is_noticed(words, repeated):
    assert repeated_secrets(COMMANDS["router"].settings_model(), words.split()) == repeated


def test_a_secret_is_never_shown():
    assert "hunter2" not in repr(worker("--cluster-token", "hunter2\n"))
    for flags in (["--cluster-tokn", "hunter2"], ["--cluster-token", "hunter2é"]):
        with pytest.raises(FatalError, match="--cluster-tok") as refusal:
            worker(*flags)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: pdgate {command}" in capsys.readouterr().out


def test_an_unknown_command_lists_the_known(capsys):
    assert main(["rooter"]) == 2
    assert "router" in capsys.readouterr().err
