"""`pdgate worker`, with a clock in place of its GPU. Run it as a script, with the worker's flags.

All of the GPU path's host code runs: plans, batches, uploads, graphs' inputs, the sampler's set-up
and the reading of results. A graph's replay only books the device for a set time, and notes that
in the file that STAND_IN_STEPS names. Prompts take no time. The tokens are those of a text.

It uses the released names wherever it can, so that it runs the release's code too.
"""

import contextlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

STEPS_VARIABLE, TOKENS_FILE = "STAND_IN_STEPS", "answer.json"
SMALL_BATCH, SMALL_STEP_S, LARGE_STEP_S = 16, 0.006, 0.020


class Gpu:
    """Runs the steps that are queued on it, one after the other."""

    free_at = 0.0
    rows = 0
    """The rows of the last pass that was captured."""

    @classmethod
    def queue(cls, rows):
        start = max(cls.free_at, time.monotonic())
        cls.free_at = start + (SMALL_STEP_S if rows <= SMALL_BATCH else LARGE_STEP_S)
        print(start, cls.free_at, file=cls.steps, flush=True)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        time.sleep(max(0, Gpu.free_at - time.monotonic()))


class Event:
    def record(self, stream):
        self._reached_at = Gpu.free_at

    def query(self):
        return time.monotonic() >= self._reached_at


class Graph:
    def replay(self):
        Gpu.queue(self.rows)


@contextlib.contextmanager
def capture(graph, *_, **__):
    yield
    graph.rows = Gpu.rows


def replace_cuda():
    import torch

    from workers.rank.cuda import device, nccl

    vars(torch.cuda).update(
        Stream=Stream,
        current_stream=Stream,
        stream=contextlib.nullcontext,
        Event=Event,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=lambda: None,
        empty_cache=lambda: None,
        mem_get_info=lambda where: (2**36, 2**36),
        memory_allocated=lambda where: 0,
        max_memory_allocated=lambda where: 0,
        reset_peak_memory_stats=lambda where: None,
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    device.claim_gpu, nccl.version = lambda index: torch.device("cpu"), lambda: "none"


def replace_the_model():
    """Take out the work that a GPU would do. Logits are one column wide, and nothing reads them."""
    import torch
    from workers.rank.sampler import Sampler
    from workers.rank.step import Step

    from workers.rank.cuda.runner import CudaRunner

    def forward(backend, received, rows=None):
        Gpu.rows = len(backend.batch.tokens)
        return torch.ones(Gpu.rows if rows is None else len(rows), forward.width)

    def pick(*arguments):
        pick.count += 1
        return pick.text[pick.count % (len(pick.text) // 2) :][: len(arguments[-1])].clone()

    def start(runner, *arguments):
        start_really(runner, *arguments)
        setup = runner.setup
        runner.model.forward, runner.model.logits = forward, lambda hidden: hidden[:, :1]
        forward.width, pick.count = setup.config.hidden_size, 0
        pick.text = torch.tensor(json.loads(Path(setup.model_dir, TOKENS_FILE).read_text()))
        if resident := getattr(runner, "_resident", None):
            resident.sampler.pick, resident.logits = pick, torch.zeros(setup.max_batch_size, 1)

    start_really, CudaRunner.__init__ = CudaRunner.__init__, start
    CudaRunner.rehearse = lambda runner, chunks: None
    CudaRunner.fast_step = CudaRunner.fast_backend = lambda runner: Step
    Step.capturable, Sampler.pick = True, pick
    with contextlib.suppress(ImportError):  # The release's sampler has no kernels.
        from workers.rank.sampling.slot_sampler import SlotSampler

        SlotSampler.use_kernels = lambda sampler, notify: None


def main():
    if sys.argv[1] == "rank":
        del sys.argv[1]
        Gpu.steps = open(os.environ[STEPS_VARIABLE], "a")  # noqa: SIM115
        replace_cuda()
        replace_the_model()
        runpy.run_module("workers.rank", run_name="__main__")
    else:
        from workers.node.ranks import spawn

        from pdgate.cli import main

        rank = [sys.executable, "-P", __file__, "rank"]
        spawn.__globals__["python_command"] = lambda module, *arguments: [*rank, *arguments]
        sys.exit(main(["worker", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
