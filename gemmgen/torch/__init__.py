"""Differentiable PyTorch operators, for autograd, autocast, torch.compile and CUDA graphs."""

from gemmgen.torch.functions import gemm, gemm_ragged, grouped_mm

__all__ = ["gemm", "gemm_ragged", "grouped_mm"]
