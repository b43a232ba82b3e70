"""The large programs that `make programs` installs, and servers made of them."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY, CHART = ROOT / "deploy", ROOT / "deploy" / "chart"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SEARCH_PATH = f"{_CACHE / 'pdgate' / 'programs' / 'bin'}:{os.environ['PATH']}:/usr/sbin"


def program(name):
    return shutil.which(name, path=SEARCH_PATH) or pytest.fail(
        f"{name} is missing: run `make programs`"
    )


def run(name, *arguments, stdin=None, env=None, check=True):
    """Its output. Fails with its complaints, unless `check` is false: then it gives those."""
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode == 0) == check, f"{name} {arguments}:\n{done.stdout}{done.stderr}"
    return done.stdout if check else done.stderr


@contextlib.contextmanager
def running(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        command = [program(name), *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait(30)
