"""What a hand-off adds to the time to the first token, and what the prefix cache takes off it.

A prefill and a decode stand beside one plain worker that has the prefill's cores. Both are behind
a router, and take turns.
"""

import argparse
import asyncio
from statistics import median

from benchmarks.workers.harness import Services, complete, fresh_prompt, print_table
from testing.models import DEFAULT_MODEL


async def cold_and_cached(session, url, length):
    prompt = fresh_prompt(length)
    cold, cached = [await complete(session, url, prompt, 2) for _ in range(2)]
    assert cold.usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert cached.usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * length
    return cold.first_token, cached.first_token


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    layouts = {"One plain worker": ["null"], "Prefill and decode": ["prefill", "decode"]}
    async with Services() as services:
        urls = [await services.routed(options.model, options.dtype, r) for r in layouts.values()]
        times = {name: [] for name in layouts}
        for _ in range(options.rounds + 1):
            for name, url in zip(layouts, urls, strict=True):
                times[name].append(await cold_and_cached(services.session, url, options.tokens))
    # The first round builds the link.
    medians = {name: list(map(median, zip(*t[1:], strict=True))) for name, t in times.items()}
    base = medians["One plain worker"][0]
    rows = [
        [name, f"{cold * 1e3:.0f}, {cold / base:.3f}x", f"{cached * 1e3:.0f}, {cached / cold:.1%}"]
        for name, (cold, cached) in medians.items()
    ]
    print_table([f"First token of {options.tokens}, ms", "Cold", "Cached repeat"], rows)


if __name__ == "__main__":
    asyncio.run(main())
