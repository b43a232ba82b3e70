"""The examples of the Python page run as they are printed."""

import asyncio
import re
import subprocess
import sys

from tests.docs.test_docs import ROOT


async def test_each_example_runs_against_a_real_cluster(cluster):
    router, worker = cluster.add_router(), cluster.add_worker("null")
    await cluster.ready()
    page = (ROOT / "docs" / "python.md").read_text()
    page = page.replace("127.0.0.1:30000", router.url).replace("127.0.0.1:30001", worker.url)

    printed = [
        await asyncio.to_thread(
            subprocess.check_output, [sys.executable, "-c", example], cwd=ROOT, text=True
        )
        for example in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    ]

    assert printed == [f"{worker.url} both ready 0\n", "['tiny']\n"]
