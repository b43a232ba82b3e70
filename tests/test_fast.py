"""`make test-fast` leaves out exactly the tests that need torch or another process."""

import subprocess
import sys
from pathlib import Path

FILES = {
    "test_module.py": "import torch\ndef test_it(): assert torch",
    "test_mixed.py": """
import importlib, multiprocessing, subprocess
def test_plain(): assert sum([1, 2]) == 3
def test_import(): import workers.rank.executor
def test_import_by_name(): importlib.import_module("torch")
def test_program(): subprocess.run(["true"])
def test_service(): multiprocessing.get_context("forkserver").Process().start()
""",
}


def run_fast(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.fast", *flags, folder]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    root = Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_what_needs_torch_or_a_process_is_skipped(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    result = run_fast(tmp_path)

    assert result.returncode == 0 and "1 passed, 5 skipped" in result.stdout, result.stdout


def test_the_run_fails_if_torch_gets_in_some_other_way(tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it(): sys.modules['torch'] = sys")
    result = run_fast(tmp_path)

    assert result.returncode == 1 and "imported torch" in result.stdout + result.stderr
