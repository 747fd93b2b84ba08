"""A bundle whose C has the batched calls of oneMKL and of cuBLAS."""
