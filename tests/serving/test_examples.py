"""The examples in docs/api.md run as they are written."""

import asyncio
import json
import re

import pytest

from tests.workers.api.answers import COMPLETIONS
from tests.workers.api.test_reference import PAGE


def examples(language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("command", examples("sh"), ids=range(len(examples("sh"))))
async def test_curl(shared, command):
    command = command.replace("http://127.0.0.1:30000", f"--fail -s {shared.router.url}")
    curl = await asyncio.create_subprocess_shell(command, stdout=asyncio.subprocess.PIPE)
    output, _ = await curl.communicate()
    assert curl.returncode == 0 and b'"finish_reason"' in output and b'"error"' not in output


def test_python(_shared):
    [source], names = examples("python"), {}
    exec(source.replace("http://127.0.0.1:30000", _shared.router.url), names)
    assert names["reply"].usage.completion_tokens > 0


async def test_the_error(shared):
    reply = await shared.router.post(COMPLETIONS, {"prompt": "a", "top_p": 2})
    assert [reply.json()] == [*map(json.loads, examples("json"))]
