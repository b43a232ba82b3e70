"""Just enough of `torch.cuda` to run the GPU's code on a CPU.

A graph records torch's operations and replays them on the same tensors, with no Python in between,
so whatever was not read from a static buffer goes stale, as it does in a CUDA graph.
"""

import contextlib
import functools
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

GIB = 2**30
TOTAL, FREE, WEIGHTS, PEAK = 16 * GIB, 12 * GIB, 3 * GIB, 1 * GIB
calls = Counter()
_capturing = []


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        calls["stream waits"] += 1


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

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
    try:
        with graph:
            yield
    finally:
        _capturing.pop()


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

    class CapturableBackend(AttentionBackend):
        capturable = True

    functions = {
        "Stream": Stream,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": lambda: (0, 1),
        "set_device": lambda device: None,
        "synchronize": lambda device=None: calls.update(["device waits"]),
        "empty_cache": lambda: calls.update(["device waits"]),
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
    patch.setattr("workers.rank.cuda.device.claim_gpu", lambda index: torch.device("cpu"))
    if not triton:
        patch.setattr(CudaRunner, "fast_backend", lambda self: CapturableBackend)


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
        parts.append(
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, seen, scale=scale, enable_gqa=True
            )
        )
    calls["flash"] += 1
    return (torch.cat(parts, dim=1).transpose(0, 1).to(queries.dtype), *[torch.empty(0)] * 4)
