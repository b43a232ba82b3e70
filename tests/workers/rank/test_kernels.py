"""The Triton kernels under Triton's interpreter, and through its compiler (`make test-kernels`).

Triton settles which of the two it is when it is imported, so each has a process of its own.
"""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from testing.models import reference, tiny_model
from tests.workers.rank import fake_cuda, fake_nccl
from tests.workers.rank.kernel_cases import CASES, PREFILLS, check_case
from tests.workers.rank.ranks import Local, deal_pages, generate, random_prompts

pytestmark = pytest.mark.programs
TRITON = Path(os.environ.get("PDGATE_TEST_TRITON") or Path(sys.prefix, "triton"))
SHARED_MEMORY = 99 * 1024
"""The most that one block gets on the smallest of the Ampere and Ada chips."""
_kept = []


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    sys.path.append(str(TRITON))
    fake_nccl.install(pytest.MonkeyPatch(), triton=True)
    _kept.append(torch.library.Library("aten", "IMPL"))
    _kept[0].impl("_flash_attention_forward", fake_cuda.flash_attention, "CPU")
    if interpret:
        from triton.runtime.interpreter import InterpretedFunction

        InterpretedFunction.run = fake_cuda.launch(InterpretedFunction.run)


@contextlib.contextmanager
def _process(interpret):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _start, (interpret,)) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def interpreted():
    with _process(interpret=True) as run:
        yield run


@pytest.fixture(scope="module")
def compiled():
    with _process(interpret=False) as run:
        yield run


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # the interpreter's bfloat16 is broken
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_equal_the_plain_path(interpreted, case, dtype):
    interpreted(check_case, case, dtype)


def _flash_calls(spans, gathered):
    fake_cuda.calls.clear()
    with mock.patch("workers.rank.cuda.attention.GATHERED_TOKENS", gathered):
        check_case("smollm2", "float16", spans)
    return fake_cuda.calls["flash"]


@pytest.mark.parametrize(("gathered", "calls"), [(1000, 1), (10, 2), (1, 3)])
def test_flash_attention_takes_prefill_chunks_in_groups_of_bounded_context(
    interpreted, gathered, calls
):
    assert interpreted(_flash_calls, PREFILLS, gathered) == calls


def _check_a_kernel_that_skips_a_token():
    from workers.rank.cuda import attention

    right = attention.CudaAttention.attend_decodes

    def wrong(self, qkv, cache, window):
        return right(self, qkv, cache, 1099)

    with mock.patch.object(attention.CudaAttention, "attend_decodes", wrong):
        check_case("no-groups", "float32")


def test_the_check_sees_one_token_missing_from_a_long_context(interpreted):
    with pytest.raises(ValueError, match="attention is off"):
        interpreted(_check_a_kernel_that_skips_a_token)


def _generate(model, prompts):
    worker = Local(model, device="cuda", max_model_len=32, max_batch_size=4, max_batch_tokens=8)
    fake_cuda.calls.clear()
    answers = generate(worker, prompts, deal_pages(3), 4, step=6)
    return answers, worker.reports, fake_cuda.calls["replays"]


def test_a_whole_model_gives_the_reference_tokens_with_kernels_in_graphs(interpreted):
    model, prompts = tiny_model("qwen3", num_hidden_layers=2), random_prompts(3, 11, 5)
    expected = reference(model).greedy_batch(prompts, 4, ignore_eos=True)
    assert interpreted(_generate, model, prompts) == (expected, [], 3)


def _compile(capability, case, dtype):
    """Each kernel's variants for some unlike batches: (name, bytes of code, shared memory)."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    stub = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(stub)
    run, variants = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        variants[kernel.hash] = kernel.name, len(kernel.asm["cubin"]), kernel.metadata.shared

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("workers.rank.attention.checks.relative_error", return_value=0),
    ):
        for decodes in (1, 2, 3, 16):
            check_case(case, dtype, ((20, 1),) * decodes + PREFILLS[: decodes % 3])
    return sorted(variants.values())


@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("qwen3", "bfloat16"),
        ("smollm2", "float32"),
        ("wide-head", "float16"),
        ("wide-group", "bfloat16"),
    ],
)
def test_each_kernel_compiles_once_for_all_batches(compiled, capability, case, dtype):
    names, sizes, shared = zip(*compiled(_compile, capability, case, dtype), strict=True)
    assert names == ("attend_splits", "gate", "merge_splits", "rotate_and_store")
    assert all(sizes) and max(shared) <= SHARED_MEMORY
