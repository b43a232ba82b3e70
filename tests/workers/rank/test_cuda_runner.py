"""The GPU's runner on a fake GPU: graphs, static buffers, uploads, memory and fall-backs."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from pdcore.errors import FatalError
from testing.models import reference, tiny_model
from tests.workers.rank import fake_cuda, fake_nccl
from tests.workers.rank.fake_cuda import GIB
from tests.workers.rank.ranks import (
    GREEDY,
    Local,
    Ranks,
    deal_pages,
    generate,
    mask_of,
    random_prompts,
)
from workers.messages import Chunk, Draw, Forward, Sampling
from workers.rank.attention.backend import AttentionBackend
from workers.rank.cuda.graphs import Graphs, bucket_sizes
from workers.rank.cuda.runner import CudaRunner
from workers.rank.cuda.uploads import Uploads

MODEL, PROMPTS = tiny_model(), random_prompts(3, 30, 8, 21, 12, 1, 40)
SMALL = {"device": "cuda", "max_model_len": 64}


def expected(prompts=PROMPTS):
    return reference(MODEL).greedy_batch(prompts, 8, ignore_eos=True)


@pytest.mark.parametrize("largest", [1, 3, 8, 100, 256, 5000])
def test_buckets_cover_every_batch_with_little_padding(largest):
    sizes = bucket_sizes(largest)
    assert sizes == sorted(set(sizes)) and sizes[-1] == min(largest, 512)
    for batch in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= batch) - batch <= max(7, batch / 4)


def test_replays_give_the_reference_tokens_in_every_bucket_and_wait_for_no_device(fake_gpu):
    worker = Local(MODEL, **SMALL, max_batch_size=6)
    assert not worker.reports
    for count in (7, 1, 5, 2, 3, 6):
        fake_gpu.clear()
        answers = generate(worker, PROMPTS[:count], deal_pages(count, seed=count), 8)
        assert answers == expected()[:count]
        assert fake_gpu["replays"] == (7 if count <= 6 else 0)
        assert (fake_gpu["stream waits"], fake_gpu["device waits"]) == (8, 0)


def test_granite_gives_the_reference_tokens_in_graphs(fake_gpu):
    model = tiny_model("granitemoehybrid")
    answers = generate(Local(model, **SMALL, max_batch_size=2), PROMPTS[:2], deal_pages(2), 8)
    assert answers == reference(model).greedy_batch(PROMPTS[:2], 8, ignore_eos=True)
    assert fake_gpu["replays"] >= 7


def test_padding_rows_write_no_live_page(fake_gpu):
    worker, tables = Local(MODEL, **SMALL), deal_pages(8)
    pool = worker.runner.pool
    with torch.inference_mode():
        pool.kv.normal_()
    worker.forward([Chunk(9, [5], pages, GREEDY) for pages in tables])  # rows that must not linger
    before = pool.kv.clone()
    worker.forward([Chunk(6, [7], pages, GREEDY) for pages in tables[:5]])
    written = (pool.kv != before).transpose(0, 1).flatten(1).any(dim=1).nonzero().flatten()
    assert fake_gpu["replays"] == 3
    assert set(written.tolist()) - {pool.spare_page * 4} == {p[1] * 4 + 2 for p in tables[:5]}


@pytest.mark.parametrize("length", [1, 9])
def test_a_step_makes_one_copy_each_way(fake_gpu, monkeypatch, length):
    worker, copies = Local(MODEL, **SMALL), []
    copy, tolist = torch.Tensor.copy_, torch.Tensor.tolist

    def counted_copy(self, source, non_blocking=False):
        copies.extend(["up" if source.dtype == torch.uint8 else "down"] * non_blocking)
        return copy(self, source)

    monkeypatch.setattr(torch.Tensor, "copy_", counted_copy)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: copies.append("read") or tolist(self))
    for name in ("item", "cpu", "__bool__", "__int__", "__float__", "__index__"):
        monkeypatch.setattr(torch.Tensor, name, lambda self: pytest.fail("read from the device"))
    sampling = Sampling(1.0, 0.9, repetition_penalty=1.2, logit_bias={3: 1.0}, logprobs=2)
    tokens, draw = [5] * length, Draw(sampling, [2], [5], [6])
    worker.forward(
        [Chunk(0, tokens, pages, draw, tokens, 1, mask_of([4])) for pages in deal_pages(3)]
    )
    assert copies == ["up", "down", "read"]


def test_uploads_outgrow_their_buffer_and_lose_nothing(fake_gpu):
    uploads = Uploads(torch.device("cpu"), 64)
    arrays = [np.arange(n, dtype=t) for n in (3, 0, 40, 1, 500) for t in ("int32", "float64")]
    arrays.append(np.arange(6).reshape(2, 3))
    tensors = [uploads.add(array) for array in arrays]
    uploads.flush()
    assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in arrays]


@pytest.mark.parametrize(
    ("fraction", "before_staging"),
    [(0.5, 8 * GIB - 3 * GIB), (1.0, 12 * GIB - 1.25 * GIB - 4 * GIB / 32 - 2 * GIB / 8)],
)
def test_the_pool_leaves_room_for_steps_graphs_links_and_staging(
    fake_gpu, fraction, before_staging
):
    loaded = Local(MODEL, **SMALL, memory_fraction=fraction, dtype="auto").loaded
    assert (loaded.device, loaded.dtype, loaded.backend) == ("cuda", "bfloat16", "nccl-0.0.1")
    assert loaded.serial
    assert loaded.token_bytes == 4 * 2 * 2 * 16 * 2
    assert loaded.spare_bytes == before_staging - 2 * 64 * loaded.token_bytes


@pytest.mark.parametrize(
    ("place", "flag"),
    [
        ("workers.rank.models.weights.Weights.read", "--tp-size"),
        ("workers.rank.sampling.readout.Readout.launch", "--chunked-prefill-size"),
        ("workers.rank.cuda.graphs.Graphs.capture", "--mem-fraction-static"),
    ],
)
def test_running_out_of_memory_names_the_flag(fake_gpu, monkeypatch, place, flag):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(place, full)
    with pytest.raises(FatalError, match=flag):
        Local(MODEL, **SMALL)


@pytest.mark.parametrize(("count", "words"), [(0, "--device cuda"), (2, "--base-gpu-id")])
def test_a_gpu_that_is_not_there_names_the_flag(monkeypatch, count, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(FatalError, match=words):
        Local(MODEL, device="cuda", device_index=2)


def _without_triton(self):
    raise ModuleNotFoundError("No module named 'triton'")


def _reading_the_device(self, size):
    self._packed[0].item()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (CudaRunner, "fast_backend", _without_triton, "plain torch runs: ModuleNotFoundError"),
        (Graphs, "_run", _reading_the_device, "without CUDA graphs, which is slower: RuntimeError"),
        (fake_cuda.Graph, "replay", lambda self: None, "a replay is off by"),
    ],
)
def test_a_broken_fast_path_falls_back_and_says_so(
    fake_gpu, monkeypatch, owner, name, fault, words
):
    monkeypatch.setattr(owner, name, fault)
    worker = Local(MODEL, **SMALL)
    [notice] = worker.reports
    assert words in notice.text
    assert not fake_cuda.state.allocator_capturing
    assert generate(worker, PROMPTS, deal_pages(7), 8) == expected()


def test_a_failed_capture_that_breaks_the_device_fails_the_start(fake_gpu, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def capture(self, size):
        monkeypatch.setattr(F, "linear", broken)
        broken()

    monkeypatch.setattr(Graphs, "capture", capture)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Local(MODEL, **SMALL)


def test_the_collector_destroys_no_graph_during_a_capture(fake_gpu, monkeypatch):
    earlier, run = [Local(MODEL, **SMALL, max_batch_size=1)], Graphs._run

    def run_as_the_collector_wakes(self, size):
        if fake_cuda.state.allocator_capturing:
            earlier.clear()
            if gc.isenabled():
                gc.collect()
        run(self, size)

    monkeypatch.setattr(Graphs, "_run", run_as_the_collector_wakes)
    worker = Local(MODEL, **SMALL, max_batch_size=1)
    assert not earlier and not worker.reports
    assert worker.runner.graphs and gc.isenabled()


@pytest.mark.parametrize("length", [64, 65, 129])
def test_a_masked_chunk_whose_last_block_has_one_query_gets_the_right_logits(fake_gpu, length):
    worker, [pages] = Local(MODEL, device="cuda", max_batch_size=1), deal_pages(1)
    [prompt] = random_prompts(20 + length)
    worker.forward([Chunk(0, prompt[:20], pages)])
    [outcome] = worker.forward([Chunk(20, prompt[20:], pages, Draw(Sampling(logprobs=0)))])
    logprob, token = reference(MODEL).logits(prompt)[-1].log_softmax(0).max(0)
    assert outcome.token.id == token
    assert outcome.token.logprob == pytest.approx(logprob.item(), abs=1e-3)


def test_a_fault_in_torchs_fused_attention_is_not_blamed_on_the_fast_path(fake_gpu, monkeypatch):
    sdpa = F.scaled_dot_product_attention

    def wrong_unless_math(*arguments, **options):
        fused = torch.backends.cuda.mem_efficient_sdp_enabled()
        return sdpa(*arguments, **options) * (2 if fused else 1)

    class RightBackend(AttentionBackend):
        def attend(self, layer, qkv):
            with sdpa_kernel(SDPBackend.MATH):
                return super().attend(layer, qkv)

    monkeypatch.setattr(F, "scaled_dot_product_attention", wrong_unless_math)
    monkeypatch.setattr(CudaRunner, "fast_backend", lambda self: RightBackend)
    worker = Local(MODEL, **SMALL)
    assert worker.runner.backend_type is RightBackend, worker.reports


def test_sdpa_never_goes_to_cudnn_which_loads_a_kernel_for_each_shape(fake_gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    Local(MODEL, **SMALL, max_batch_size=1)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def _one_rank_cannot_capture(rank):
    fake_nccl.prepare()
    if rank == 1:
        fake_cuda.Graph.replay = lambda self: [step() for step, out in self.steps if out is None]


@pytest.mark.parametrize("prepare", [fake_nccl.prepare, _one_rank_cannot_capture])
def test_graphs_work_under_tp_and_pp_and_a_stage_falls_back_together(prepare):
    with Ranks(MODEL, 2, 2, prepare, **SMALL, max_batch_size=4) as worker:
        worker.ready()
        assert bool(worker.notices) == (prepare is _one_rank_cannot_capture)
        assert generate(worker, PROMPTS[:3], deal_pages(3), 8) == expected()[:3]
        # Replays that follow each other while their results still wait to be sent.
        prompt, [pages] = PROMPTS[2], deal_pages(1)
        for position, token in enumerate(prompt):
            worker.plan(Forward([Chunk(position, [token], pages, GREEDY)]))
        tokens = [worker.outcomes()[0].token.id for _ in prompt]
        assert tokens == reference(MODEL).logits(prompt).argmax(1).tolist()
