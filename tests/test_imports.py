"""`tests/` and `benchmarks/` share code only through `testing/`."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_packages(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [("tests", "benchmarks"), ("benchmarks", "tests"), ("testing", "benchmarks")],
)
def test_one_folder_does_not_import_the_other(folder, forbidden):
    texts = {path: path.read_text() for path in (ROOT / folder).rglob("*.py")}
    suspects = {path: text for path, text in texts.items() if forbidden in text}

    assert texts
    assert [path for path, text in suspects.items() if forbidden in imported_packages(text)] == []


def test_every_form_of_import_is_seen():
    source = "import a.b, c\ndef f():\n    from d.e import g\nfrom . import h"

    assert set(imported_packages(source)) == {"a", "c", "d"}
