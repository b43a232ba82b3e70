"""A matrix product, with its weights in the form that is fastest on the device."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    return lambda x: F.linear(x, weight, bias)
