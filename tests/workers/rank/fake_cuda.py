"""Just enough of `torch.cuda` to run the GPU's code on a CPU.

A graph records torch's operations and replays them on the same tensors, with no Python in between,
so whatever was not read from a static buffer goes stale, as it does in a CUDA graph.

It also has these faults of CUDA and torch:

- Unless modules are loaded eagerly, a kernel's first launch holds the context lock until the
  device is idle. A matrix product has a kernel for each number of rows.
- SDPA's memory-efficient kernel reads the wrong row of a mask if K and V are broadcast over heads
  and the last block of 64 queries has only one.
- Destroying a graph spoils a capture in progress, and a failed capture leaves the allocator in
  its capturing state.
"""

import contextlib
import functools
import os
import queue
import threading
from collections import Counter
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GIB = 2**30
TOTAL, FREE, WEIGHTS, PEAK = 16 * GIB, 12 * GIB, 3 * GIB, 1 * GIB
calls = Counter()
state = SimpleNamespace(eager=False, loaded=set(), allocator_capturing=False)
context_lock = threading.Lock()
kernels = queue.Queue()
"""NCCL's kernels that have been launched and have not ended."""
_capturing = []
_linear, _sdpa = F.linear, F.scaled_dot_product_attention


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        calls["stream waits"] += 1


class Event:
    """It is reached only when it is asked a second time, so that callers must wait for it."""

    def record(self, stream):
        self._asked = False

    def query(self):
        reached, self._asked = self._asked, True
        calls["stream waits"] += reached
        return reached


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.spoilt = [], False

    def __del__(self):
        if _capturing:
            _capturing[-1].spoilt = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # else every process takes seconds to import it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **kwargs or {})
        self.steps.append((functools.partial(func, *args, **kwargs or {}), result))
        return result

    def replay(self):
        calls["replays"] += 1
        for step, result in self.steps:
            for kept, new in zip(tree_leaves(result), tree_leaves(step()), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@contextlib.contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    calls["device waits"] += 1
    _capturing.append(graph)
    state.allocator_capturing = True
    try:
        with graph:
            yield
    finally:
        _capturing.pop()
    if graph.spoilt:
        raise RuntimeError("operation failed due to a previous error during capture")
    _end_allocate_to_pool(0, pool)


def _end_allocate_to_pool(device, pool):
    if not state.allocator_capturing:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    state.allocator_capturing = False


def _empty_cache():
    calls["device waits"] += 1
    if state.allocator_capturing:
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")


def _claim_gpu(index):
    state.eager = os.environ.get("CUDA_MODULE_LOADING") == "EAGER"
    state.loaded, state.allocator_capturing = set(), False
    return torch.device("cpu")


def _lazily_loaded_linear(x, weight, bias=None):
    if not state.eager and len(x) not in state.loaded:
        with context_lock:
            kernels.join()
        state.loaded.add(len(x))
    return _linear(x, weight, bias)


def _efficient_sdpa(queries, keys, values, attn_mask=None, **options):
    broadcast = keys.stride(-3) == values.stride(-3) == 0
    faulty = attn_mask is not None and broadcast and queries.shape[-2] % 64 == 1
    if faulty and torch.backends.cuda.mem_efficient_sdp_enabled():
        attn_mask = torch.cat([attn_mask[..., :-1, :], attn_mask[..., :1, :]], dim=-2)
    return _sdpa(queries, keys, values, attn_mask, **options)


def launch(function):
    """Makes a kernel that torch does not see part of the graph that is being captured."""

    @functools.wraps(function)
    def launched(*args, **kwargs):
        step = functools.partial(function, *args, **kwargs)
        if _capturing:
            _capturing[-1].steps.append((step, None))
        with _disable_current_modes():
            return step()

    return launched


def install(patch, triton=False):
    """`patch` is a `pytest.MonkeyPatch`. Without `triton`, graphs capture the plain backend."""
    from workers.rank.attention.backend import AttentionBackend
    from workers.rank.cuda.runner import CudaRunner
    from workers.rank.sampling import slot_sampler

    class CapturableBackend(AttentionBackend):
        capturable = True

    functions = {
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": lambda: (0, 1),
        "set_device": lambda device: None,
        "synchronize": lambda device=None: calls.update(["device waits"]),
        "empty_cache": _empty_cache,
        "get_device_capability": lambda device: (9, 0),
        "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=2),
        "mem_get_info": lambda device: (FREE, TOTAL),
        "memory_allocated": lambda device: WEIGHTS,
        "max_memory_allocated": lambda device: WEIGHTS + PEAK,
        "reset_peak_memory_stats": lambda device: None,
    }
    for name, function in functions.items():
        assert hasattr(torch.cuda, name)
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    patch.setattr("workers.rank.cuda.device.claim_gpu", _claim_gpu)
    patch.setattr(torch._C, "_cuda_endAllocateToPool", _end_allocate_to_pool, raising=False)
    patch.setattr(F, "linear", _lazily_loaded_linear)
    patch.setattr(F, "scaled_dot_product_attention", _efficient_sdpa)
    if not triton:
        patch.setattr(CudaRunner, "fast_backend", lambda self: CapturableBackend)
        patch.setattr(slot_sampler, "fused_backend", slot_sampler.SamplingBackend)


def flash_attention(queries, keys, values, rows, contexts, most_rows, most_keys, *flags, **window):
    """FlashAttention 2's rules for a packed batch, with the input checks of torch's own."""
    assert flags == (0.0, True, False) and window.pop("window_size_right") == 0
    assert queries.dtype in (torch.float16, torch.bfloat16) and queries.shape[2] % 8 == 0
    assert all(tensor.stride(-1) == 1 for tensor in (queries, keys, values))
    for bounds, most, packed in ((rows, most_rows, queries), (contexts, most_keys, keys)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert (bounds[0], bounds[-1], bounds.diff().max()) == (0, len(packed), most)
    left, scale, parts = window.pop("window_size_left"), window.pop("scale"), []
    for i in range(len(rows) - 1):
        q = queries[rows[i] : rows[i + 1]].transpose(0, 1).float()
        k, v = (x[contexts[i] : contexts[i + 1]].transpose(0, 1).float() for x in (keys, values))
        behind = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
        seen = (behind >= 0) & (behind <= (left if left >= 0 else k.shape[1]))
        parts.append(_sdpa(q, k, v, seen, scale=scale, enable_gqa=True))
    calls["flash"] += 1
    return (torch.cat(parts, dim=1).transpose(0, 1).to(queries.dtype), *[torch.empty(0)] * 4)
