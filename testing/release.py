"""The released source, which tests and benchmarks run beside today's."""

import functools
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "5e94e5f"
ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdgate"


@functools.cache
def source():
    """The release's folder. It is unpacked from this repository's history on first use."""
    folder = CACHE / f"release-{COMMIT}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(draft)
        draft.rename(folder)
    where = [sys.executable, "-P", "-c", "import router; print(router.__path__[0])"]
    found = subprocess.check_output(where, env=os.environ | {"PYTHONPATH": str(folder)}, text=True)
    assert Path(found.strip()) == folder / "router", "today's code would run as the release"
    return folder
