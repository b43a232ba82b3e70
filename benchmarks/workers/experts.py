"""A worker decoding a trained mixture of experts over HTTP, beside transformers' `generate`.

Each contender answers a batch with 1 token and then with more, and the difference gives its decode
rate. They take turns within each round, and the figures are medians.
"""

import argparse
import asyncio
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, logging

from benchmarks.workers.harness import CORES, Services, complete, fresh_prompt, print_table
from testing.models import EXPERTS_MODEL
from workers.checkpoint import open_checkpoint

TOKENS_IN, BATCH = 8, 16


def in_process(model, experts):
    async def generate(prompts, count):
        model.set_experts_implementation(experts)
        ids = torch.tensor(prompts)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
        assert out.shape == (len(prompts), TOKENS_IN + count)

    return generate


def over_http(session, url):
    async def generate(prompts, count):
        await asyncio.gather(*(complete(session, url, prompt, count) for prompt in prompts))

    return generate


async def decode_rate(generate, prompts, tokens):
    async def seconds(count):
        start = time.perf_counter()
        await generate(prompts, count)
        return time.perf_counter() - start

    return BATCH * tokens / (await seconds(1 + tokens) - await seconds(1))


async def compare(options):
    folder = open_checkpoint(options.model).folder
    async with Services() as services:
        flags = ("--max-total-tokens", 4096, "--context-length", 1024, "--disable-radix-cache")
        url = await services.worker(folder, "float32", *flags)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        contenders = {f"transformers, {x}": in_process(model, x) for x in ("grouped_mm", "eager")}
        contenders["pdgate"] = over_http(services.session, url)
        rates = {name: [] for name in contenders}
        for generate in contenders.values():
            await generate([fresh_prompt(TOKENS_IN) for _ in range(2)], 2)
        for _ in range(options.rounds):
            # The prompts decide which experts run, so every contender gets the same ones.
            prompts = [fresh_prompt(TOKENS_IN) for _ in range(BATCH)]
            for name, generate in contenders.items():
                rates[name].append(await decode_rate(generate, prompts, options.tokens))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EXPERTS_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=6, help="how many to decode after the first")
    options = parser.parse_args()
    torch.set_num_threads(len(CORES))
    logging.disable_progress_bar()
    print(f"{options.model} in float32 on {len(CORES)} cores, torch {torch.__version__}")
    rates = asyncio.run(compare(options))
    medians = {name: statistics.median(found) for name, found in rates.items()}
    best = max(rate for name, rate in medians.items() if name != "pdgate")
    rows = [
        [name, f"{rate:.1f} ({min(rates[name]):.1f}-{max(rates[name]):.1f})", f"{rate / best:.2f}x"]
        for name, rate in medians.items()
    ]
    print_table(["", f"Tokens/s, {BATCH} at once", "Against transformers' best"], rows)


if __name__ == "__main__":
    main()
