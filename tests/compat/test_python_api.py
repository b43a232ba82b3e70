"""Programs written against the release find every name that it had, with the same arguments."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.python_api import problem_with, why_incompatible
from tests.compat.release import ROOT, recorded

RELEASED = recorded("python_api.txt")
BY_MODULE = {
    module: list(lines)
    for module, lines in itertools.groupby(RELEASED, key=lambda line: line.partition(":")[0])
}
NEED_TRITON = ("workers.rank.cuda.kernels", "workers.rank.cuda.step")


def problems_in(module):
    return {line: problem for line in BY_MODULE[module] if (problem := problem_with(line))}


@pytest.mark.parametrize("module", [m for m in BY_MODULE if not m.startswith("workers.rank.")])
def test_a_released_module_keeps_its_names(module):
    assert problems_in(module) == {}


def test_the_modules_of_a_rank_keep_their_names():
    pytest.importorskip("torch")
    modules = [m for m in BY_MODULE if m.startswith("workers.rank.") and m not in NEED_TRITON]

    assert [problems for module in modules if (problems := problems_in(module))] == []


@pytest.mark.programs
def test_the_modules_that_need_triton_keep_their_names():
    """This runs in a process of its own, since torch changes its ways once it finds Triton."""
    path = os.pathsep.join(map(str, (ROOT, Path(sys.prefix) / "triton")))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1"}
    program = (
        "from tests.compat.test_python_api import NEED_TRITON, problems_in\n"
        "print([problems for module in NEED_TRITON if (problems := problems_in(module))])"
    )

    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert printed == "[]\n"


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b= * c=", True),
        ("a= b= c= d=", True),
        ("a b * c=", False),
        ("b= a * c=", False),
        ("a b=", False),
        ("a b= * c= d", False),
        ("a * b= c=", False),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(new, fits):
    assert (why_incompatible(["a", "b=", "*", "c="], new.split()) is None) == fits


def test_the_guard_sees_a_name_that_is_gone():
    assert problem_with("pdcore.errors:ApiError.no_such_field") == "it is gone"
