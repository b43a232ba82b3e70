"""How to run the release beside today's code, and what was recorded of it."""

import sys
from pathlib import Path

from testing.release import CACHE, COMMIT, ROOT, source

__all__ = ["CACHE", "COMMIT", "RECORDS", "ROOT", "recorded", "released", "source"]

RECORDS = Path(__file__).parent / "released"


def released(*script):
    """Options that make a `Service` run the release, through `script` if one is given."""
    program = [sys.executable, "-P", *map(str, script or ("-m", "pdgate"))]
    return {"program": program, "env": {"PYTHONPATH": str(source())}}


def recorded(name):
    return (RECORDS / name).read_text().splitlines()
