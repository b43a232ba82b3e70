"""A plain install works with the oldest version of each dependency that pyproject.toml allows."""

import asyncio
import subprocess
import venv

import pytest

from tests.compat.floors import floors
from tests.compat.release import CACHE, ROOT

pytestmark = [pytest.mark.programs, pytest.mark.timeout(600)]
BAD_BODIES = [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "a", "stream": 7}', b"[" * 9999]


@pytest.fixture(scope="module")
def python():
    """The Python of an environment that has the floors and nothing else, made on first use."""
    folder, wanted = CACHE / "floors", "\n".join(floors())
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    if not (stamp.exists() and stamp.read_text() == wanted):
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *floors()], check=True)
        stamp.write_text(wanted)
    return str(python)


async def run(python, *arguments):
    process = await asyncio.create_subprocess_exec(
        python, *arguments, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    printed, errors = await process.communicate()
    assert process.returncode == 0, errors.decode() + printed.decode()
    return printed.decode()


async def test_a_router_a_registry_and_the_tools_work_on_the_floors(cluster, python, tmp_path):
    oldest = {"program": [python, "-P", "-m", "pdgate"], "env": {"PYTHONPATH": str(ROOT)}}
    registry, router = cluster.add_registry(**oldest), cluster.add_router(**oldest)
    prefill, _ = cluster.add_worker("prefill"), cluster.add_worker("decode")
    await cluster.ready()

    answer = await cluster.complete("Hello", 8)
    assert (len(answer.tokens), answer.headers["x-pdgate-prefill"]) == (8, prefill.url)
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert len((await router.post("/v1/chat/completions", chat | {"n": 2})).json()["choices"]) == 2
    for service, method, path in [
        (router, "POST", "/v1/completions"),
        (router, "POST", "/generate"),
        (registry, "POST", "/workers"),
        (registry, "PUT", "/ranks"),
    ]:
        for body in BAD_BODIES:
            reply = await service.request(method, path, content=body)
            assert reply.status_code == 400, (path, body[:40], reply.text)
    for service in (router, registry):
        for path in ("/metrics", "/status", "/workers", "/dashboard"):
            assert (await service.get(path)).status_code == 200, path

    assert prefill.url in await run(python, "-m", "pdgate", "status", router.url)
    trace = tmp_path / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n16 Nov 2023 18:15:46,9,3\n")
    report = await run(python, "-m", "pdgate", "bench", router.url, "--trace", str(trace))
    assert "1 completed, 0 failed" in report
    assert "Traceback" not in router.log + registry.log


async def test_a_decode_error_is_a_value_error_on_the_floor_of_msgspec(python):
    """Our parsers catch ValueError, which msgspec's errors are only from 0.21 on."""
    program = "import msgspec; print(issubclass(msgspec.DecodeError, ValueError))"

    assert await run(python, "-c", program) == "True\n"
