"""The compiler's process, but a GPU kernel's binary is its optimized LLVM IR, not its PTX."""

from gemmgen.compiler import worker
from gemmgen.targets.cuda.backend import CudaBackend

if __name__ == "__main__":
    CudaBackend.binary = lambda backend, module: backend.listing(module, "llvm").encode()
    worker.main()
