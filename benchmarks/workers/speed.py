"""One worker over HTTP beside transformers' batched `generate`, on the same cores or GPU.

Every contender is timed alike: a batch with 1 token out gives the prefill rate, and what 64 tokens
out add to that gives the decode rate. They take turns within each round; figures are medians.
"""

import argparse
import asyncio
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, logging

from benchmarks.workers import llama_cpp
from benchmarks.workers.harness import CORES, Services, complete, fresh_prompt, print_table
from benchmarks.workers.random_model import write_qwen3_4b
from testing.models import DEFAULT_MODEL
from workers.checkpoint import open_checkpoint
from workers.rank.linear import best_form, has_onednn, packed, plain

TOKENS_IN, TOKENS_OUT, BATCH = 128, 64, 16
RANDOM_MODEL = "random-qwen3-4b"


def in_process(folder, dtype, device):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)

    async def generate(prompts, count):
        ids = torch.tensor(prompts, device=device)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
        assert len(out.tolist()[0]) == TOKENS_IN + count

    return generate


@torch.inference_mode()
def prefill_ceiling(folder):
    """The tokens a second that the layers' float32 products allow, in the fastest form we know."""
    layers = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model.layers
    weights = [each.weight for each in layers.modules() if isinstance(each, torch.nn.Linear)]
    rows = {weight.shape[1]: torch.randn(BATCH * TOKENS_IN, weight.shape[1]) for weight in weights}

    def seconds(form):
        products, start = [form(weight, None) for weight in weights], time.perf_counter()
        for weight, product in zip(weights, products, strict=True):
            product(rows[weight.shape[1]])
        return time.perf_counter() - start

    forms = {plain, best_form(weights[0])} | ({packed} if has_onednn(torch.float32) else set())
    return BATCH * TOKENS_IN / min(map(seconds, [*forms] * 3))


def over_http(session, url):
    async def generate(prompts, count):
        await asyncio.gather(*(complete(session, url, prompt, count) for prompt in prompts))

    return generate


async def rates(generate):
    async def seconds(batch, count):
        prompts, start = [fresh_prompt(TOKENS_IN) for _ in range(batch)], time.perf_counter()
        await generate(prompts, count)
        return time.perf_counter() - start

    prefill, alone = await seconds(BATCH, 1), await seconds(1, 1)
    return (
        BATCH * TOKENS_IN / prefill,
        BATCH * (TOKENS_OUT - 1) / (await seconds(BATCH, TOKENS_OUT) - prefill),
        (TOKENS_OUT - 1) / (await seconds(1, TOKENS_OUT) - alone),
    )


async def compare(model, dtype, options):
    folder = open_checkpoint(model).folder
    async with Services() as services:
        contenders = {"transformers": in_process(folder, dtype, options.device)}
        # On a GPU the pool must leave room for transformers, which runs beside it.
        flags = ("--max-total-tokens", 16384)
        url = await services.worker(folder, dtype, *flags, device=options.device)
        contenders["pdgate"] = over_http(services.session, url)
        if options.llama_server and dtype == "float32":
            peer = await llama_cpp.start(services, options.llama_server, folder, BATCH)
            await llama_cpp.check_conversion(services.session, peer, url)
            contenders["llama.cpp"] = over_http(services.session, peer)
        for generate in contenders.values():
            await generate([fresh_prompt(TOKENS_IN) for _ in range(4)], 4)
        rounds = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, generate in contenders.items():
                rounds[name].append(await rates(generate))
    report(dtype, rounds)
    if (options.device, dtype) == ("cpu", "float32"):
        print(f"The matrix products alone allow a prefill of {prefill_ceiling(folder):.0f}")


def report(dtype, rounds):
    base, rows = [statistics.median(c) for c in zip(*rounds["transformers"], strict=True)], []
    for name, results in rounds.items():
        cells = [
            f"{(rate := statistics.median(c)):.0f} ({min(c):.0f}-{max(c):.0f}), {rate / b:.2f}x"
            for c, b in zip(zip(*results, strict=True), base, strict=True)
        ]
        rows.append([name, *cells])
    print_table([f"{dtype}, tokens/s", "Prefill", f"Decode, {BATCH} at once", "Decode, one"], rows)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"or {RANDOM_MODEL}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", help="the program's path, to add llama.cpp in float32")
    options = parser.parse_args()
    torch.set_num_threads(len(CORES))
    logging.disable_progress_bar()
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{len(CORES)} cores"
    print(f"{options.model} on {where}, torch {torch.__version__}")
    async with Services() as scratch:
        model = options.model
        if model == RANDOM_MODEL:
            model = write_qwen3_4b(scratch.folder, options.device)
        for dtype in options.dtype:
            await compare(model, dtype, options)


if __name__ == "__main__":
    asyncio.run(main())
