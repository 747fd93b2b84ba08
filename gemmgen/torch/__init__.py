"""Differentiable PyTorch operators, for autograd, autocast, torch.compile and CUDA graphs."""

from gemmgen.torch.functions import einsum, gemm, gemm_ragged, grouped_mm
from gemmgen.torch.moe.layer import experts

__all__ = ["einsum", "experts", "gemm", "gemm_ragged", "grouped_mm"]
