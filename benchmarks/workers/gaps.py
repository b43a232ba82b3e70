"""The gaps between running answers' tokens while long prompts arrive, on the same cores.

One prefill and one decode stand against two plain workers, also with smaller chunks, which is a
plain worker's own remedy.
"""

import argparse
import asyncio
import time
from itertools import pairwise

import numpy as np

from benchmarks.workers.harness import Services, Timing, complete, fresh_prompt, print_table
from testing.models import DEFAULT_MODEL

STREAMS, LONG_PROMPT = 8, 1024
LAYOUTS = {
    "Prefill and decode": (["prefill", "decode"],),
    "Two plain workers": (["null", "null"],),
    "Two plain workers, chunks of 64": (["null", "null"], "--chunked-prefill-size", 64),
}


async def measure(session, url, options):
    async def long_prompt(index):
        await asyncio.sleep(index * options.interval)
        return await complete(session, url, fresh_prompt(LONG_PROMPT), 2)

    timings = [Timing(time.perf_counter()) for _ in range(STREAMS)]
    async with asyncio.TaskGroup() as group:
        streams = [
            group.create_task(complete(session, url, fresh_prompt(32), 4096, timing))
            for timing in timings
        ]
        while any(len(timing.arrivals) < 8 for timing in timings):
            await asyncio.sleep(0.05)
        start = time.perf_counter()
        arrived = await asyncio.gather(*map(long_prompt, range(options.prompts)))
        end = time.perf_counter()
        while any(timing.arrivals[-1] < end for timing in timings):  # This closes the last gap.
            await asyncio.sleep(0.05)
        for stream in streams:
            stream.cancel()
    gaps = [b - a for t in timings for a, b in pairwise(t.arrivals) if b > start and a < end]
    first_token = np.median([timing.first_token for timing in arrived])
    milliseconds = np.array([*np.percentile(gaps, [50, 99, 100]), first_token]) * 1e3
    return [f"{value:.0f}" for value in (*milliseconds, len(gaps) / (end - start))]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--interval", type=float, default=3.0, help="seconds between prompts")
    options, rows = parser.parse_args(), []
    for name, layout in LAYOUTS.items():
        async with Services() as services:
            url = await services.routed(options.model, options.dtype, *layout)
            rows.append([name, *await measure(services.session, url, options)])
    head = ["Gap p50, ms", "p99", "Longest", "Long prompt's first token, ms", "Streams' tokens/s"]
    print_table(["", *head], rows)


if __name__ == "__main__":
    asyncio.run(main())
