"""Packs `.whl/`: the wheels and the script that a GPU machine with no network needs."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXTRAS = ("worker", "test")
ON_THE_MACHINE = ("torch", "numpy")
LEFT_OUT = (*ON_THE_MACHINE, "hf_xet")
"""pip fetches these for other packages. The last is large, and only speeds up downloads."""
LIMIT_MIB = 60
"""This keeps the kit and the checkout together under 64 MiB."""
GLIBC_MINORS = range(35, 4, -1)
"""Wheels may need glibc 2.35 at most, which Ubuntu 22.04 has."""


def requirements(pyproject):
    """All that the tests and the benchmark need, but for what comes with the machine."""
    project = tomllib.loads(pyproject)["project"]
    extras = (project["optional-dependencies"][extra] for extra in EXTRAS)
    listed = [line for lines in (project["dependencies"], *extras) for line in lines]
    return [line for line in listed if re.match(r"[\w.-]+", line)[0] not in ON_THE_MACHINE]


def download(folder, python_version, arch):
    tags = [f"manylinux_2_{minor}" for minor in GLIBC_MINORS] + ["manylinux2014"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["-c", ROOT / "constraints.txt", "-d", folder, "--python-version", python_version]
    command += [f"--platform={tag}_{arch}" for tag in tags]
    if subprocess.call(command + requirements((ROOT / "pyproject.toml").read_text())):
        sys.exit(f"pip could not fetch the wheels for Python {python_version} on {arch}")
    for name in LEFT_OUT:
        for wheel in folder.glob(f"{name}-*.whl"):
            wheel.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine")
    parser.add_argument("--arch", default="x86_64", help="that of the GPU machine")
    options, folder = parser.parse_args(), ROOT / ".whl"
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    for wheel in folder.glob("*.whl"):  # Two versions of one package would stop the install.
        wheel.unlink()
    download(folder, options.python_version, options.arch)
    shutil.copy(Path(__file__).with_name("run.sh"), folder / "run")
    wheels = sorted(folder.glob("*.whl"), key=lambda wheel: wheel.stat().st_size)
    mib = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    if mib > LIMIT_MIB:
        sys.exit(f"the kit takes {mib:.0f} MiB, over {LIMIT_MIB}; its largest is {wheels[-1].name}")
    print(f".whl/ has {len(wheels)} wheels, {mib:.0f} MiB. On the GPU machine: bash .whl/run")


if __name__ == "__main__":
    main()
