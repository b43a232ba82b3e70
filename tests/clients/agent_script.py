"""The task, done with openai-agents. It runs in the agents' environment: MODEL TASK [stream]."""

import asyncio
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled


@function_tool
def read() -> str:
    """Read the word."""
    return Path("in.txt").read_text()


@function_tool
def write(word: str) -> str:
    """Write a word."""
    Path("out.txt").write_text(f"{word}\n")
    return "Written."


async def main(model, task, streams=False):
    set_tracing_disabled(True)
    agent = Agent(name="Reverser", instructions="Be brief.", model=model, tools=[read, write])
    if streams:
        result = Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, task)
    print(result.final_output)


asyncio.run(main(*sys.argv[1:]))
