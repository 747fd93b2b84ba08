"""The compiler's process, but a GPU kernel's binary is its optimized LLVM IR."""

from gemmgen.compiler import worker
from gemmgen.targets.cuda.backend import CudaBackend
from gemmgen.targets.gpu.backend import GpuBackend


def main():
    GpuBackend.binary = lambda backend, module: backend.listing(module, "llvm").encode()
    del CudaBackend.binary
    worker.main()
