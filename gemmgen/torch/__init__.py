"""Differentiable PyTorch operators, for autograd, autocast, torch.compile and CUDA graphs."""

from gemmgen.torch.expert_layer import experts
from gemmgen.torch.functions import einsum, gemm, gemm_ragged, grouped_mm

__all__ = ["einsum", "experts", "gemm", "gemm_ragged", "grouped_mm"]
