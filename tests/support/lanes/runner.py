"""Compiles a kernel's LLVM IR for the host, and launches it."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from gemmgen.runtime.block import FieldPacker
from gemmgen.targets.chip import chip_named
from tests.support.fences import fenced_on_host
from tests.support.lanes.translate import SHARED, for_host


class LaneError(Exception):
    """The kernel broke a rule of the hardware."""


@cache
def intrinsics():
    sources = Path(__file__).parent.glob("*.c")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/lanes.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", *sources, "-lm", "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.launch.restype = ctypes.c_char_p
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.add_symbol("__truncsfbf2", _address(library.round_to_bfloat16))
    return library


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class Runner:
    """Takes a kernel whose binary is LLVM IR."""

    def __init__(self, kernel):
        library, self._interface = intrinsics(), kernel.interface
        self._chip = chip_named(kernel.target)
        text, called = for_host(kernel.binary.decode())
        for name in called:
            if not hasattr(library, name):
                raise NotImplementedError(f"the lane runner has no {name}")
            llvm.add_symbol(name, _address(getattr(library, name)))
        # An access past the end of shared memory is a fault.
        self._shared = fenced_on_host(max(x.shared_bytes for x in kernel.interface.launches))
        llvm.add_symbol(SHARED, self._shared.ctypes.data)
        module = llvm.parse_assembly(text.replace("x i8], align 1024", "x i8], align 16"))
        module.verify()
        # Newer extensions would round to bfloat16 themselves, and flush subnormal numbers.
        features = llvm.get_host_cpu_features()
        wanted = ",".join(f"+{x}" for x in ("avx2", "fma", "f16c") if features.get(x))
        machine = llvm.Target.from_default_triple().create_target_machine(features=wanted, opt=1)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def launch(self, values):
        block = ctypes.create_string_buffer(FieldPacker(self._interface.fields).pack(values))
        ctypes.c_int.in_dll(intrinsics(), "fp8_is_fnuz").value = self._chip.name == "gfx942"
        for entry in self._interface.launches:
            intrinsics().forget_copies()
            failure = intrinsics().launch(
                ctypes.c_void_p(self._engine.get_function_address(entry.function)),
                block,
                values[entry.grid],
                entry.threads,
                self._chip.warp_size,
                ctypes.c_void_p(self._shared.ctypes.data),
                entry.shared_bytes,
            )
            if failure:
                raise LaneError(failure.decode())
