"""Prints the oldest version of each dependency that pyproject.toml allows, with the extras named.

It needs only the standard library, since it runs before anything is installed.
"""

import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def floors(*extras):
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    optional = project["optional-dependencies"]
    listed = project["dependencies"] + [line for extra in extras for line in optional[extra]]
    found = [re.match(r"([\w-]+).*?>=([\w.]+)", requirement) for requirement in listed]
    assert None not in found, f"every dependency needs a floor: {listed}"
    return [f"{match[1]}=={match[2]}" for match in found]


if __name__ == "__main__":
    print(*floors(*sys.argv[1:]), sep="\n")
