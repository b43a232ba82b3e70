"""The pytest plugin of `make test-fast`, which runs what needs no other process and no torch.

Nothing has to be marked. A test, a fixture or a whole module is skipped at the moment when it
would start a process or import torch, so new tests sort themselves.
"""

import multiprocessing.process
import sys

import pytest

SLOW_IMPORTS = ("torch", "transformers")
_STARTS_A_PROCESS = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system")


def _skip(need):
    pytest.skip(f"needs {need}, so `make test` runs it", allow_module_level=True)


def _audit(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in SLOW_IMPORTS:
        _skip("torch")
    elif event in _STARTS_A_PROCESS:
        _skip("another process")


def pytest_sessionstart():
    sys.addaudithook(_audit)
    # Starting a fork server raises no audit event.
    multiprocessing.process.BaseProcess.start = lambda _: _skip("another process")


def pytest_sessionfinish():
    if loaded := [name for name in SLOW_IMPORTS if name in sys.modules]:
        pytest.exit(f"the fast tests imported {loaded[0]}", returncode=1)
