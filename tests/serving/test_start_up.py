"""A service that cannot start says why in one line, and exits non-zero."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from testing.models import tiny_model

MODEL_COMMANDS = ["worker", "up"]
# As in a plain install, where importing any of these fails.
WITHOUT_THE_EXTRA = """
import sys
for name in ("torch", "numpy", "safetensors", "tokenizers", "huggingface_hub", "jinja2"):
    sys.modules[name] = None
from pdgate.cli import main
for command in ("router", "bootstrap", "status", "bench"):
    try:
        main([command, "--help"])
    except SystemExit as end:
        assert end.code == 0
sys.exit(main(["worker", "--model-path", "m"]) + main(["up"]))
"""


async def last_words(service):
    assert await service.exited() == 1
    *before, last = service.log.splitlines()
    assert all(" INFO " in line or line.startswith(("Opening", "Starting")) for line in before)
    assert last.startswith(f"pdgate {service.arguments[0]}: ")
    return last


@pytest.mark.parametrize("command", MODEL_COMMANDS)
async def test_a_wrong_model_path(services, tmp_path, command):
    words = await last_words(services.start(command, "--model-path", tmp_path / "absent"))
    assert "--model-path" in words and "absent" in words and "neither a folder" in words


@pytest.mark.parametrize("command", MODEL_COMMANDS)
async def test_an_unsupported_architecture(services, tmp_path, command):
    config = Path(shutil.copytree(tiny_model(), tmp_path / "model"), "config.json")
    other = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | other))
    words = (await last_words(services.start(command, "--model-path", config.parent))).lower()
    assert "gpt2" in words and "llama" in words


@pytest.mark.parametrize("command", ["router", "bootstrap", *MODEL_COMMANDS])
async def test_a_port_in_use(services, command):
    flags = ["--model-path", tiny_model()] * (command in MODEL_COMMANDS)
    service = services.make(command, *flags)
    with socket.create_server((service.host, service.port)):
        words = await last_words(service.start())
    assert f"{service.port}: Address already in use" in words and "--port" in words


def test_a_plain_install_has_its_commands_and_says_what_a_worker_needs():
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    lines = done.stderr.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["pdgate worker", "pdgate up"], lines
    assert done.returncode == 2 and all("pip install '.[worker]'" in line for line in lines)


async def test_up_starts_nothing_for_a_layout_that_the_model_cannot_have(services):
    service = services.start("up", "--model-path", tiny_model(), "--tp-size", 9)
    assert "--tp-size 9 is over" in await last_words(service)
    assert "Starting" not in service.log
