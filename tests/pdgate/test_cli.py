"""The `pdgate` command itself, as a real process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_users_own_modules_do_not_hide_ours(tmp_path):
    (tmp_path / "workers").mkdir()
    for name in ("router.py", "bootstrap.py", "workers/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    command = [sys.executable, "-m", "pdgate", "up", "--help"]  # This imports all three names.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("usage: pdgate up")


async def test_a_secret_given_twice_is_named_and_the_last_one_counts(services):
    router = await services.start("router", "--api-key", "k-one", "--api-key", "k-two").answers()

    for key, status in (("k-one", 401), ("k-two", 200)):
        reply = await router.get("/v1/models", headers={"Authorization": f"Bearer {key}"})
        assert reply.status_code == status
    assert "--api-key was given more than once" in router.log
    assert "k-one" not in router.log and "k-two" not in router.log
