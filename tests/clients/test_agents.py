"""The real Codex, Claude Code and openai-agents finish a task, set up as the manual says."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.clients.programs import only_loopback, run_agent
from tests.clients.scripted import ANSWER, FILE, TASK, ScriptedModel, check_no_client_retried
from tests.router.client_apis.test_errors import PROMPT_REFUSALS
from tests.router.puppets import MODEL

pytestmark = pytest.mark.programs

MANUAL = Path(__file__).parents[2] / "docs/clients.md"
KEY = "made-up-key"
each_fate = pytest.mark.parametrize("dies_in_turn", [None, 2], ids=["calm", "decode dies"])


@pytest.fixture
def folder(tmp_path):
    for name in ("home", "work", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/in.txt").write_text(FILE)
    return tmp_path


@pytest.fixture
def start(stage):
    with only_loopback() as enter:

        def start(model, dies_in_turn=None):
            model.dies_in_turn = dies_in_turn
            return model.start(stage, "--api-key", KEY, prepare=enter)

        yield start


def from_manual(heading, language, stage):
    section = MANUAL.read_text().partition(f"\n## {heading}\n")[2]
    block = re.search(f"```{language}\n(.*?)```", section, re.S)[1]
    block = block.replace("http://127.0.0.1:30000", stage.url)
    return block.replace("MY_MODEL", MODEL).replace("MY_KEY", KEY)


def exported(heading, stage):
    lines = re.findall(r"^export (.*)", from_manual(heading, "sh", stage), re.M)
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line, comments=True))


def shell_user(tool, field):
    return ScriptedModel(
        read=lambda: (tool, {field: "cat in.txt"}),
        write=lambda word: (tool, {field: f"echo {word} > out.txt"}),
    )


async def run_codex(stage, folder):
    (folder / "home/.codex").mkdir()
    (folder / "home/.codex/config.toml").write_text(from_manual("Codex", "toml", stage))
    options = ("--skip-git-repo-check", "--sandbox", "workspace-write", "--json")
    options += ("-c", "analytics.enabled=false", "-c", "features.plugins=false")  # they call out
    environment = exported("Codex", stage)
    status, output = await run_agent(
        "codex", "exec", *options, TASK, folder=folder, environment=environment
    )
    return status, [json.loads(line) for line in output.splitlines()]


async def run_claude_code(stage, folder):
    options = ("--allowedTools", "Bash", "--output-format", "json")
    environment = exported("Claude Code", stage)
    status, output = await run_agent(
        "claude", "-p", TASK, *options, folder=folder, environment=environment
    )
    return status, json.loads(output)


async def check_task(stage, folder, model, route):
    assert (folder / "work/out.txt").read_text() == "reward\n"
    model.check_prompts()
    await check_no_client_retried(stage, model, route)


@each_fate
async def test_codex(stage, start, folder, dies_in_turn):
    model = await start(shell_user("exec_command", "cmd"), dies_in_turn)
    status, events = await run_codex(stage, folder)
    assert (status, events[-1]["type"]) == (0, "turn.completed"), events
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    said = [item["text"] for item in items if item["type"] == "agent_message"]
    assert said == ["One moment.", "One moment.", ANSWER]
    await check_task(stage, folder, model, "/v1/responses")


@each_fate
async def test_claude_code(stage, start, folder, dies_in_turn):
    model = await start(shell_user("Bash", "command"), dies_in_turn)
    status, report = await run_claude_code(stage, folder)
    assert (status, report["result"]) == (0, ANSWER), report
    await check_task(stage, folder, model, "/v1/messages")


@pytest.mark.parametrize(("streams", "dies_in_turn"), [(False, None), (True, 2)])
async def test_openai_agents(stage, start, folder, streams, dies_in_turn):
    model = await start(ScriptedModel(), dies_in_turn)
    script = [Path(__file__).with_name("agent_script.py"), MODEL, TASK, *["stream"] * streams]
    environment = exported("OpenAI's SDKs", stage)
    status, output = await run_agent("python", *script, folder=folder, environment=environment)
    assert (status, output.strip()) == (0, ANSWER)
    await check_task(stage, folder, model, "/v1/responses")


async def test_both_programs_understand_that_a_prompt_is_too_long(stage, start, folder):
    await start(ScriptedModel())
    stage.script("decode", lambda leg: leg.refuse(400, PROMPT_REFUSALS[0]))
    _, events = await run_codex(stage, folder)
    assert "ran out of room" in events[-1]["error"]["message"]
    _, report = await run_claude_code(stage, folder)
    assert report["result"].startswith("Prompt is too long")
