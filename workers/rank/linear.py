"""A matrix product, with its weights in the form that is fastest on the device.

On an x86 CPU, `F.linear` repacks the weights for every product, which costs more than a small
batch's arithmetic. The operators that take packed weights are private to torch, so each is tried
once against `F.linear`, and is not used if it is missing or disagrees.
"""

import functools
import os
import platform
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]
Form = Callable[[Tensor, Tensor | None], Linear]

_SMALLEST_PACKED = 2**16
"""For a weight with fewer elements, calling a packed product costs more than it saves."""
_TYPICAL_ROWS = 64
_ON_X86 = platform.machine() in ("x86_64", "AMD64")
_KEPT_KERNELS = 128
"""This is several times the shapes of one step, so a step's layers still share their kernels."""


def bound_kernel_caches() -> None:
    """Limit the kernels that oneDNN and torch keep. Each reads its limit at the first product.

    A kernel is compiled for each shape, and nearly every prompt brings new shapes. By default 1024
    are kept, which take over 500 MiB that the size of the KV pool does not allow for.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KEPT_KERNELS))


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    return best_form(weight)(weight, bias)


def best_form(weight: Tensor) -> Form:
    if not (weight.is_cpu and _ON_X86) or weight.numel() < _SMALLEST_PACKED:
        return plain
    in_float32 = weight.dtype == torch.float32 or not has_onednn(weight.dtype)
    if in_float32 and _fits_half(weight.float()) and _works(halved, weight.dtype):
        return halved
    return packed if has_onednn(weight.dtype) else plain


def has_onednn(dtype: torch.dtype) -> bool:
    return _ON_X86 and _works(packed, dtype)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through oneDNN, which takes both packed and ordinary weights."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def plain(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: F.linear(x, weight, bias)


def packed(weight: Tensor, bias: Tensor | None) -> Linear:
    """A product with the weight packed once in oneDNN's layout."""
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda x: onednn_product(x, blocks, bias)


def halved(weight: Tensor, bias: Tensor | None) -> Linear:
    """A product in FBGEMM, which stores the weight in float16 and computes in float32.

    Decoding is bound by reading the weights, so this doubles its speed. It also serves 16-bit
    types on a CPU with no instructions for them, where torch's own product is far slower.
    """
    wide_bias = None if bias is None else bias.float()
    blocks = torch.ops.quantized.linear_prepack_fp16(weight.float(), wide_bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    if weight.dtype == torch.float32:
        return lambda x: product(x, blocks)
    return lambda x: product(x.float(), blocks).to(x.dtype)


def _fits_half(weight: Tensor) -> bool:
    """Whether float16 holds the weight to float32's precision, as it does a 16-bit checkpoint."""
    lost = weight.half().float().sub_(weight)
    return bool(lost.norm() <= weight.norm() * 2.0**-24)


@functools.cache
def _works(form: Form, dtype: torch.dtype) -> bool:
    values = (torch.arange(64 * 64) % 7 - 3).view(64, 64).to(dtype)
    weight, bias, x = values, values[1].clone(), values[2:5].sign()
    try:
        return torch.equal(form(weight, bias)(x), F.linear(x, weight, bias))
    except (AttributeError, RuntimeError):
        return False
