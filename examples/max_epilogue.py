"""Modular MAX's example: a function of each result's index and value, fused into the product."""

import numpy as np
import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
a = torch.randn(4, 200, 64, device=device).bfloat16()
b = torch.randn(4, 136, 64, device=device).bfloat16()


def causal(x, row, column):
    return np.where(column <= row, x / 8, -np.inf)


d = gemmgen.gemm(a, b.mT, epilogue=causal, extras=(gemmgen.ROW, gemmgen.COLUMN))

is_hidden = torch.ones(200, 136, dtype=torch.bool, device=device).triu(1)
expected = (a.float() @ b.float().mT / 8).masked_fill(is_hidden, -torch.inf)
torch.testing.assert_close(d, expected.bfloat16())
print("attention scores, scaled and masked in the kernel")
