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
from tests.workers.rank.sampling_cases import answers, check_kernels, setup_with
from workers.rank.cuda.device import CudaDevice
from workers.rank.sampling.backend import SamplingLimits
from workers.rank.sampling.checks import check_sampling
from workers.rank.sampling.slot_sampler import SlotSampler, fused_backend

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


def _splits_on_an_h100(lengths, window):
    """Each row's number of splits, with 132 processors and two KV heads."""
    from workers.rank.cuda import attention

    backend = object.__new__(attention.CudaAttention)
    backend.kv_heads = 2
    backend.batch = SimpleNamespace(positions=torch.tensor(lengths) - 1, contexts=lengths)
    with mock.patch.object(attention, "_processors", return_value=132):
        firsts, owners = backend.decode_splits(window)
    splits = firsts.diff()
    assert owners[: firsts[-1]].tolist() == torch.repeat_interleave(splits).tolist()
    return splits.tolist()


@pytest.mark.parametrize(
    ("lengths", "window", "splits"),
    [
        ([512] * 63 + [32768], 40960, [2] * 63 + [64]),
        ([512] * 63 + [32768], 1024, [2] * 63 + [4]),
        ([1, 256, 257], 40960, [1, 1, 2]),
        ([4000] * 255 + [32768], 40960, [5] * 255 + [33]),
        ([300] * 2000, 40960, [1] * 2000),
    ],
    ids=["one long", "window", "short", "full batch", "more rows than splits to spare"],
)
def test_a_context_is_split_in_proportion_to_its_length(interpreted, lengths, window, splits):
    assert interpreted(_splits_on_an_h100, lengths, window) == splits


def _generate(model, prompts):
    worker = Local(model, device="cuda", max_model_len=32, max_batch_size=4, max_batch_tokens=8)
    fake_cuda.calls.clear()
    tokens = generate(worker, prompts, deal_pages(3), 4, step=6)
    return tokens, worker.reports, fake_cuda.calls["replays"]


def test_a_whole_model_gives_the_reference_tokens_with_kernels_in_graphs(interpreted):
    model, prompts = tiny_model("qwen3", num_hidden_layers=2), random_prompts(3, 11, 5)
    expected = reference(model).greedy_batch(prompts, 4, ignore_eos=True)
    assert interpreted(_generate, model, prompts) == (expected, [], 3)


def _check_sampling(block, *case):
    with mock.patch("workers.rank.sampling.fused.SAMPLE_BLOCK", block):
        check_kernels(*case)


@pytest.mark.parametrize(
    ("block", "vocab", "rows", "dtype", "masked"),
    [
        (256, 321, 10, "float32", True),  # Some top-ks are larger than a block.
        (4096, 9001, 6, "float16", False),
    ],
)
def test_the_samplers_kernels_equal_the_plain_path(interpreted, block, vocab, rows, dtype, masked):
    interpreted(_check_sampling, block, vocab, rows, dtype, masked)


def _sample_rows_that_are_not_finite():
    logits = torch.full((3, 40), -torch.inf)
    logits[:2, 5], logits[:2, 9] = torch.tensor([torch.nan, torch.inf]), 3.0
    limits = SamplingLimits(
        torch.tensor([[1, 3, 0.5, -9]] * 3), torch.ones(3, 2, dtype=torch.int32), True
    )
    return fused_backend().sample(logits, limits).tolist()


def test_the_samplers_kernel_gives_a_token_for_logits_that_are_not_finite(interpreted):
    assert interpreted(_sample_rows_that_are_not_finite) == [5, 5, 0]


@contextlib.contextmanager
def _compiling(capability):
    """Compile kernels and run none. Gives each variant's (name, bytes of code, shared memory)."""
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

    with mock.patch.object(JITFunction, "run", compile_only):
        yield variants.values()


def _compile(capability, case, dtype):
    with (
        _compiling(capability) as variants,
        mock.patch("workers.rank.attention.checks.relative_error", return_value=0),
    ):
        for decodes in (1, 2, 3, 16):
            check_case(case, dtype, ((20, 1),) * decodes + PREFILLS[: decodes % 3])
    return sorted(variants)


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
    assert names == ("attend_splits", "gate", "merge_splits", "plan_splits", "rotate_and_store")
    assert all(sizes) and max(shared) <= SHARED_MEMORY


def _compile_sampler(capability):
    """The variants after the start-up check, and after steps of other sizes and kinds."""
    device = CudaDevice(setup_with(151936, device="cuda", dtype="bfloat16"))
    with (
        _compiling(capability) as variants,
        mock.patch("torch.allclose", return_value=True),
        mock.patch.object(SlotSampler, "_count"),  # No kernel runs, so the tokens are garbage.
    ):
        check_sampling(fused_backend(), device)
        checked = sorted(variants)
        for rows in (1, 2, 16):
            answers(device, fused_backend(), rows, 1, torch.bfloat16, masked=rows > 1, seed=rows)
    return checked, sorted(variants)


@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_the_start_up_check_compiles_every_variant_of_the_sampler(compiled, capability):
    checked, used = compiled(_compile_sampler, capability)
    names, sizes, shared = zip(*checked, strict=True)
    assert names == ("forbid", "penalise", "sample", "sample") and used == checked
    assert all(sizes) and max(shared) <= SHARED_MEMORY
