"""The GPU kit follows the project's dependencies, and the GPU's tests still run on the fakes."""

import os
import subprocess
import sys

import pytest

from tests.gpu import kit

PYPROJECT = """
[project]
dependencies = ["aiohttp>=3.11"]
[project.optional-dependencies]
worker = ["torch>=2.11", "numpy", "torch-like[extra]>=1,<2"]
test = ["pytest"]
lint = ["ruff"]
"""


def test_the_kit_takes_every_dependency_but_those_that_come_with_the_machine():
    assert kit.requirements(PYPROJECT) == ["aiohttp>=3.11", "torch-like[extra]>=1,<2", "pytest"]


@pytest.mark.programs
@pytest.mark.timeout(620)
def test_the_gpus_tests_pass_in_a_rehearsal():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"]
    environment = os.environ | {"GPU_REHEARSAL": "1"}
    done = subprocess.run(
        command, cwd=kit.ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-5000:]
