"""Products for JAX, which work under jit, grad and vmap, on JAX's own buffers and stream."""

from gemmgen.jax.functions import gemm, ragged_dot

__all__ = ["gemm", "ragged_dot"]
