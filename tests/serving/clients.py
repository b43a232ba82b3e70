"""Running the programs that `make clients` installs."""

import asyncio
import os
from pathlib import Path

_BIN = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pdgate/clients/bin")


async def run_client(program, *arguments, folder):
    assert (_BIN / program).exists(), f"{program} is not installed: run `make clients`"
    process = await asyncio.create_subprocess_exec(
        _BIN / program,
        *map(str, arguments),
        cwd=folder,
        env=os.environ | {"HF_DATASETS_CACHE": str(folder), "OMP_NUM_THREADS": "1"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 500)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output.decode(errors="replace")[-5000:]
