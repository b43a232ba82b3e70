"""The Triton kernels, flash attention and torch's own SDPA, on a real GPU."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu import REHEARSAL
from tests.workers.rank.kernel_cases import CASES, case_device, check_case
from tests.workers.rank.sampling_cases import check_kernels
from workers.messages import Chunk
from workers.rank.attention.backend import AttentionBackend
from workers.rank.attention.checks import relative_error
from workers.rank.batch import make_batch
from workers.rank.models.rope import rotations
from workers.rank.pool import KvPool

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(REHEARSAL, reason="make test-kernels runs these on a CPU")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_and_flash_attention_equal_the_plain_path(case, dtype):
    check_case(case, dtype)


@pytest.mark.skipif(REHEARSAL, reason="make test-kernels runs these on a CPU")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("vocab", "dtype"), [(321, "float32"), (50257, "float16"), (151936, "bfloat16")]
)
def test_the_samplers_kernels_pick_the_plain_paths_tokens(vocab, dtype, masked):
    check_kernels(vocab, 256, dtype, masked)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-3), ("float16", 5e-3), ("bfloat16", 3e-2)]
)
@pytest.mark.parametrize(("start", "length"), [(87, 1), (0, 65), (64, 64), (64, 65), (31, 129)])
def test_the_fall_back_equals_sdpas_math(dtype, tolerance, start, length):
    """A masked chunk of 65 or 129 tokens is what torch's memory-efficient kernel can get wrong."""
    with torch.inference_mode():
        device = case_device("qwen3", dtype)
        pool, turns = KvPool(device, 16), rotations(device.setup.config, 256).to(device.where)
        pool.kv.normal_()
        batch = make_batch([Chunk(start, [0] * length, list(range(16)))], device)
        device.flush()
        qkv = torch.randn(length, 12, 128).to(pool.kv)
        found = AttentionBackend(device.setup, pool, turns, batch).attend(0, qkv)
        with sdpa_kernel(SDPBackend.MATH):
            expected = AttentionBackend(device.setup, pool, turns, batch).attend(0, qkv)
    assert relative_error(found, expected) < tolerance
