"""The gemm ops, and helpers that make builder code read like the kernel it builds."""
