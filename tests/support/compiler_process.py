"""The compiler's side of `compiler.run_forked`."""

import gc
import os
from functools import partial
from pathlib import Path

import msgspec
from iree.compiler import version

from gemmgen.compiler import worker
from gemmgen.compiler.messages import Request
from gemmgen.targets import iree
from gemmgen.targets.cpu import backend as cpu
from gemmgen.targets.cpu.small import workers as _small_cpu  # noqa: F401
from gemmgen.targets.cpu.tiny import workers as _tiny_cpu  # noqa: F401
from gemmgen.targets.cuda.backend import CudaBackend
from gemmgen.targets.cuda.hopper import kernel as _hopper  # noqa: F401
from gemmgen.targets.gpu import backend as gpu
from gemmgen.targets.gpu.staged import kernel as _staged  # noqa: F401
from gemmgen.targets.gpu.tiny import kernel as _tiny  # noqa: F401
from gemmgen.targets.rocm import backend as _rocm  # noqa: F401
from tests.support.kept import kept

_TOOLCHAIN = version.VERSION, Path(iree.__file__).read_bytes()


def answer(message, for_lanes):
    """For the lane runner, a GPU kernel's binary is its optimized LLVM IR."""
    gc.disable()
    # Keeping IREE's outputs here spares `bin/iree-compile`, which is one more Python to start.
    del os.environ["IREE_TOOL_PATH"]
    cpu.run_iree = gpu.run_iree = _run_iree
    if for_lanes:
        gpu.GpuBackend.binary = lambda backend, module: backend.listing(module, "llvm").encode()
        del CudaBackend.binary
    return msgspec.msgpack.encode(worker.answer(msgspec.msgpack.decode(message, type=Request)))


def _run_iree(module, flags, dump):
    return kept((_TOOLCHAIN, str(module), flags, dump), partial(iree.run_iree, module, flags, dump))
