"""Gives each real engine a cached environment of its own, and downloads the models."""

import ctypes.util
import os
import subprocess
import sys
import venv
from pathlib import Path

from testing.models import DEFAULT_MODEL, TOOL_MODEL
from workers.checkpoint import open_checkpoint

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdgate"
ENGINES = ("sglang", "vllm")


def python_of(engine):
    return CACHE / engine / "bin" / "python"


def install(engine):
    """Does nothing if the environment was completed from the same list of versions."""
    wanted = Path(__file__).with_name(f"{engine}.txt")
    installed = CACHE / engine / "installed.txt"
    if installed.exists() and installed.read_text() == wanted.read_text():
        return
    venv.create(CACHE / engine, clear=True, with_pip=True, symlinks=True)
    # Most of an engine's modules are never imported, so compiling them all is wasted time.
    pip = [python_of(engine), "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--requirement", wanted], check=True)
    installed.write_text(wanted.read_text())


if __name__ == "__main__":
    if missing := [
        name for name in ("ibverbs", "numa", "curl") if not ctypes.util.find_library(name)
    ]:
        sys.exit(f"Mooncake needs {missing}; on Debian: apt install libibverbs1 libnuma1 libcurl4")
    for name in ENGINES:
        install(name)
    for model in DEFAULT_MODEL, TOOL_MODEL:
        open_checkpoint(model)
