"""What structured output costs: decoding under schemas, and other streams beside hostile ones."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from itertools import pairwise

from benchmarks.workers.harness import NAME, Services, Timing, fresh_prompt, print_table
from testing.models import DEFAULT_MODEL
from testing.schemas import hostile_schemas

SEQUENCES, WARM_TOKENS = 16, 6
WATCH_S = 5
"""A slow schema gets little CPU time, so it is not waited for beyond this."""


def records(number):
    """A schema whose documents are longer than any answer here. Each number gives another one."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120 + number},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "notes": {"type": "string"},
    }
    record = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "array", "items": record | {"additionalProperties": False}, "minItems": 200}


CASES = {
    "Plain": [None] * SEQUENCES,
    "One schema": [records(0)] * SEQUENCES,
    "A schema each": [records(number) for number in range(SEQUENCES)],
    "Half of them plain": [None, records(0)] * (SEQUENCES // 2),
}


async def stream(session, url, schema, max_tokens, timing):
    """Returns the error that ended the answer, if any."""
    body = {"model": NAME, "prompt": fresh_prompt(4), "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "json_schema": schema and json.dumps(schema)}
    async with session.post(f"{url}/v1/completions", json=body) as reply:
        if reply.status != 200:
            return (await reply.json())["error"]
        async for line in reply.content:
            if line.startswith(b"data: {"):
                if error := json.loads(line[5:]).get("error"):
                    return error
                timing.arrivals.append(time.perf_counter())
    return None


async def rate(session, url, schemas, tokens):
    """Tokens a second, over the time in which all of the sequences were decoding."""
    timings = [Timing(time.perf_counter()) for _ in schemas]
    errors = await asyncio.gather(
        *(stream(session, url, s, tokens, t) for s, t in zip(schemas, timings, strict=True))
    )
    assert not any(errors), errors
    assert {len(timing.arrivals) for timing in timings} == {tokens}
    start = max(timing.arrivals[WARM_TOKENS] for timing in timings)
    end = min(timing.arrivals[-1] for timing in timings)
    steps = [[at for at in timing.arrivals if start <= at <= end] for timing in timings]
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in steps)


async def pauses(session, url):
    """Print the longest gaps in a plain and a constrained stream beside hostile schemas."""
    timings = [Timing(time.perf_counter()) for _ in range(2)]

    async def more_tokens(count):
        due = [len(timing.arrivals) + count for timing in timings]
        while any(len(t.arrivals) < n for t, n in zip(timings, due, strict=True)):
            assert not any(task.done() for task in streams), "a stream ended early"
            await asyncio.sleep(0.01)

    async def report(name, schemas):
        start = time.perf_counter()
        sent = [asyncio.create_task(stream(session, url, s, 64, Timing(0))) for s in schemas]
        ended, running = await asyncio.wait(sent, timeout=WATCH_S) if sent else ((), ())
        await more_tokens(2 if schemas else 30)
        for task in running:
            task.cancel()
        refused = sum(task.result() is not None for task in ended)
        gaps = [max(b - a for a, b in pairwise(t.arrivals) if b > start) for t in timings]
        cells = [name, *(f"{gap * 1e3:.0f}" for gap in gaps), f"{refused} of {len(sent)}"]
        print("| " + " | ".join(cells) + " |", flush=True)

    async with asyncio.TaskGroup() as group:
        streams = [
            group.create_task(stream(session, url, schema, 8000, timing))
            for schema, timing in zip((None, records(0)), timings, strict=True)
        ]
        await more_tokens(WARM_TOKENS)
        hostile = hostile_schemas()
        slow = [hostile["nested repeats"] | {"title": str(number)} for number in range(32)]
        head = ["Beside", "Plain stream's longest gap, ms", "Constrained stream's, ms"]
        print_table([*head, f"Refused within {WATCH_S} s"], [])
        await report("Nothing", [])
        await report("A schema that crashes the library", [hostile["a chain of references"]])
        await report(f"{len(hostile)} kinds of hostile schema at once", hostile.values())
        await report(f"{len(slow)} schemas with slow masks at once", slow)
        for task in streams:
            task.cancel()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options, rates = parser.parse_args(), {name: [] for name in CASES}
    async with Services() as services:
        url = await services.worker(options.model, options.dtype)
        await stream(services.session, url, records(0), 2, Timing(0))  # starts the fork server
        await pauses(services.session, url)
        print(flush=True)
        for _ in range(options.rounds):
            for name, schemas in CASES.items():
                rates[name].append(await rate(services.session, url, schemas, options.tokens))
                print(f"{name}: {rates[name][-1]:.0f} tokens/s", file=sys.stderr, flush=True)
        plain, rows = statistics.median(rates["Plain"]), []
        for name, values in rates.items():
            median, spread = statistics.median(values), f"{min(values):.0f} to {max(values):.0f}"
            rows.append([name, f"{median:.0f}", spread, f"{median / plain:.2f}"])
        print_table([f"{SEQUENCES} sequences", "Tokens/s", "Range", "Of plain"], rows)


if __name__ == "__main__":
    asyncio.run(main())
