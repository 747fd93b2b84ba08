"""Inputs for gemmgen.torch, and its results from PyTorch's own operators."""

from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: functional.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}
RAGGED = {"m": [(9, 3), (3, 3, 4)], "n": [(3, 2, 3), (3, 9)], "k": [(2, 9), (9, 4)]}
ENDS = [3, 3, 7]


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(x, dtype=dtype, device=device, requires_grad=True) for x in shapes]


def ends_on(device, ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def with_gradients(function, *inputs):
    result = function(*inputs)
    weights = torch.arange(result.numel(), device=result.device).view_as(result) % 5 - 2
    return result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))


def by_groups(a, b, ends=ENDS, bias=None, activation=None):
    """The ragged product of rows."""
    parts = [
        ACTIVATIONS[activation](a[start:end] @ b[i] + (0 if bias is None else bias[i]))
        for i, (start, end) in enumerate(pairwise([0, *ends]))
    ]
    return functional.pad(torch.cat(parts), (0, 0, 0, len(a) - ends[-1]))
