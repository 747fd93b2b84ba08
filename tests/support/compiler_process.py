"""The compiler's side of `compiler.run_forked`."""

import gc

import msgspec

from gemmgen.compiler import worker
from gemmgen.compiler.messages import Request
from gemmgen.targets.cpu import backend as _cpu  # noqa: F401
from gemmgen.targets.cuda.backend import CudaBackend
from gemmgen.targets.cuda.hopper import kernel as _hopper  # noqa: F401
from gemmgen.targets.gpu.backend import GpuBackend
from gemmgen.targets.gpu.staged import kernel as _staged  # noqa: F401
from gemmgen.targets.gpu.tiny import kernel as _tiny  # noqa: F401
from gemmgen.targets.rocm import backend as _rocm  # noqa: F401


def answer(message, for_lanes):
    """For the lane runner, a GPU kernel's binary is its optimized LLVM IR."""
    gc.disable()
    if for_lanes:
        GpuBackend.binary = lambda backend, module: backend.listing(module, "llvm").encode()
        del CudaBackend.binary
    return msgspec.msgpack.encode(worker.answer(msgspec.msgpack.decode(message, type=Request)))
