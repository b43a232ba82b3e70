"""Reports on a GPU machine that assert nothing: `python -m tests.gpu.probes machine|lazy|speed`."""

import argparse
import importlib.util
import queue
import shutil
import statistics
import time
from unittest import mock

import msgspec
import torch

from tests.gpu import REHEARSAL
from tests.gpu.harness import (
    NUCLEUS,
    SHRINK,
    gpu_ranks,
    large_worker,
    share_the_gpu,
    staging_for,
    work_behind_a_receive,
)
from tests.workers.rank import fake_nccl, ranks
from tests.workers.rank.sampling_cases import random_logits
from workers import messages as m
from workers.rank.batch import make_batch
from workers.rank.cuda import nccl
from workers.rank.sampling.backend import SamplingBackend
from workers.rank.sampling.slot_sampler import SlotSampler

SAMPLINGS = {
    "temperature": m.Sampling(1.0),
    "top-p": m.Sampling(1.0, top_p=0.9),
    "top-k and top-p": NUCLEUS.sampling,
    "penalties": m.Sampling(1.0, repetition_penalty=1.1, presence_penalty=1, frequency_penalty=1),
}


def say(text):
    """The kit's script shows the lines that start with a star."""
    print("*", text, flush=True)


def machine():
    """The versions, and what Triton and NCCL need of the machine."""
    has_triton = bool(importlib.util.find_spec("triton"))
    say(f"torch {torch.__version__}, NCCL {nccl.version()}, Triton found: {has_triton}")
    free = {path: shutil.disk_usage(path).free >> 20 for path in ("/dev/shm", "/tmp")}
    say(f"C compiler: {shutil.which('cc') or shutil.which('gcc')}; MiB free: {free}")
    say("no GPU: this is a rehearsal" if REHEARSAL else torch.cuda.get_device_name())


def _load_lazily(rank):
    share_the_gpu(rank)
    mock.patch("workers.rank.main._load_kernels_eagerly").start()


def lazy():
    """What loading kernels eagerly costs, and whether a rank really stalls without it."""
    for name, prepare in (("eager", share_the_gpu), ("lazy", _load_lazily)):
        began = time.perf_counter()
        flags = {"prepare": prepare, "dtype": "bfloat16"}
        free = torch.cuda.mem_get_info(0)[0]
        with gpu_ranks(**flags) as prefill, gpu_ranks(**flags) as decode:
            link = ranks.Link(prefill.ready(), decode.ready()).connect()
            taken = (free - torch.cuda.mem_get_info(0)[0]) // 2 >> 20
            say(f"{name}: linked after {time.perf_counter() - began:.0f} s, {taken} MiB a rank")
            try:
                with mock.patch.object(ranks, "PATIENCE", 25):
                    went_on = work_behind_a_receive(link)
                say(f"{name}: new kernels {'ran' if went_on else 'waited'} behind a receive")
            except (queue.Empty, AssertionError):
                say(f"{name}: the rank froze or ended behind a receive")


@torch.inference_mode()
def speed():
    """A rank's own time for a step in Qwen3-8B's shape. The leader's turn comes on top."""
    began = time.perf_counter()
    executor, notices = large_worker()
    runner = executor.runner
    say(f"up in {time.perf_counter() - began:.0f} s, with {runner.pool.spare_page * 16} tokens")
    say(f"{runner.backend_type.__name__}, graphs: {bool(runner.graphs)}, notices: {notices}")

    def step_ms(spans, draw=ranks.GREEDY, mask=None):
        plan = m.Plan(1, [m.Forward(_chunks(spans, draw, mask))])
        return f"{_median_ms(lambda: executor.run(plan)):.2f} ms"

    mask = b"\x55" * (runner.setup.config.vocab_size // 8)
    for size in (1, 64, 256):
        spans = [(1023, 1)] * max(1, size // SHRINK)
        times = step_ms(spans), step_ms(spans, NUCLEUS), step_ms(spans, mask=mask)
        say("decode {} at 1k: greedy {}, top-k and top-p {}, masked {}".format(size, *times))
    skewed = [(511, 1)] * (63 // SHRINK) + [(32767, 1)]
    say(f"decode 63 at 512 and one at 32k, as much KV as 64 at 1k: {step_ms(skewed)}")
    for start, length in ((0, 128), (0, 2048), (2048, 2048), (30720, 2048)):
        say(f"prefill of {length} after {start}: {step_ms([(start, length)])}")
    _time_copies(runner)
    if not REHEARSAL:
        _time_decode_attention(runner)
    _time_sampler(runner.device)


def _time_sampler(device):
    """The kernels against the fall-back, without the model and without the host's work."""
    sampler = SlotSampler(device, 256 // SHRINK)
    sampler.use_kernels(say)
    backends = sampler.backend, SamplingBackend()
    for name, sampling in SAMPLINGS.items():
        for rows in (1, 256 // SHRINK):
            logits = random_logits(rows, device.setup.config.vocab_size, 0)
            logits, times = logits.to(device.where, device.dtype), []
            for slot in range(rows):
                sampler.put(slot, m.Draw(msgspec.structs.replace(sampling, seed=slot)))
            for sampler.backend in backends:
                draws = sampler.prepare(range(rows), range(rows))
                device.flush()
                times.append(_median_ms(lambda d=draws, x=logits: sampler.pick(d, x).tolist()))
                device.finish()
            say("sampling {} rows, {}: {:.2f} ms, fall-back {:.2f} ms".format(rows, name, *times))


def _time_copies(runner):
    tokens, device = 2048 // SHRINK, runner.device
    staging, slots = staging_for(runner, tokens), torch.arange(tokens).to(device.where)
    for move in (staging.gather, staging.scatter):
        took = _median_ms(lambda move=move: (move(0, slots), device.finish()))
        say(f"{move.__name__} of {staging.words.nbytes >> 20} MiB: {took:.2f} ms")


def _time_decode_attention(runner):
    """For several depths of Triton's pipelining, to show whether ours is the best."""
    from workers.rank.cuda import kernels

    kernel = kernels.attend_splits
    batch = make_batch(_chunks([(1023, 1)] * 256), runner.device)
    runner.device.flush()
    backend, qkv = runner.backend_for(batch), torch.randn(256, 48, 128).to(runner.pool.kv)

    class Staged:
        def __init__(self, stages):
            self.options = {"num_stages": stages}

        def __getitem__(self, grid):
            return lambda *arguments, **options: kernel[grid](*arguments, **options | self.options)

    def attend():
        for layer in runner.pool.layers:
            backend.attend(layer, qkv)
        torch.cuda.synchronize()

    for stages in (2, 3, 5):
        with mock.patch.object(kernels, "attend_splits", Staged(stages)):
            rate = 256 * 1024 * runner.pool.token_bytes / _median_ms(attend) / 1e9
        say(f"decode attention with num_stages={stages} reads {rate:.2f} TB/s")


def _chunks(spans, draw=None, mask=None):
    chunks, used = [], 0
    for start, length in spans:
        start, length = start // SHRINK, max(length // SHRINK, min(length, 2))
        count = (start + length) // 16 + 1
        tokens = [(7 * len(chunks) + i) % 300 for i in range(length)]
        chunks.append(m.Chunk(start, tokens, list(range(used, used + count)), draw, mask=mask))
        used += count
    return chunks


def _median_ms(work, warm_up=2, rounds=9):
    times = []
    for _ in range(warm_up + rounds):
        began = time.perf_counter()
        work()
        times.append((time.perf_counter() - began) * 1e3)
    return statistics.median(times[warm_up:])


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (machine, lazy, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=probes)
    if REHEARSAL:
        fake_nccl.prepare()
    probes[parser.parse_args().probe]()
