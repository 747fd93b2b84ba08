"""Launches a kernel on the lane runner."""

import ctypes

from gemmgen.runtime.block import FieldPacker
from gemmgen.targets.chip import chip_named
from tests.support.lanes.host_code import host_code, linked
from tests.support.lanes.library import LaneError, library
from tests.support.lanes.tensor_maps import encoded

_PARAMETER_ALIGNMENT = 64
# TMA's and wgmma's swizzles repeat after so many bytes. Other kernels get no more alignment than
# their accesses need, so that their shared memory ends at a fence.
_SWIZZLE_PERIOD, _WIDEST_ACCESS = 1024, 16


class Runner:
    """Takes a kernel whose binary is LLVM IR."""

    def __init__(self, kernel):
        self._interface, self._chip = kernel.interface, chip_named(kernel.target)
        self._code = host_code(kernel.binary.decode())
        swizzles = any("bulk_tensor" in name or "wgmma" in name for name in self._code.called)
        self._shared_alignment = _SWIZZLE_PERIOD if swizzles else _WIDEST_ACCESS
        # Shared memory is a symbol, so each block of a cluster has its own copy of the code.
        first, stride = self._place_shared_memory(), _variable(ctypes.c_int, "block_stride").value
        ranks = range(max(self._code.clusters.values()))
        self._engines = [linked(self._code, first + rank * stride) for rank in ranks]

    def launch(self, values, workspace):
        """`workspace` is the array of bytes that the values point to."""
        maps = [encoded(x, values) for x in self._interface.tensor_maps]
        parameter = _aligned(b"".join([*maps, FieldPacker(self._interface.fields).pack(values)]))
        _variable(ctypes.c_void_p, "parameter_maps").value = ctypes.addressof(parameter)
        _variable(ctypes.c_int, "parameter_map_count").value = len(maps)
        _variable(ctypes.c_int, "fp8_is_fnuz").value = self._chip.name == "gfx942"
        self._place_shared_memory()
        before = workspace.copy()
        for entry in self._interface.launches:
            after = workspace.copy()
            if entry.starts_early:
                arrays = workspace.ctypes, before.ctypes, after.ctypes
                library().hide_writes(*arrays, ctypes.c_size_t(workspace.size))
            failure = self._run(entry, parameter, values[entry.grid])
            library().reveal_writes()
            if failure:
                raise LaneError(f"{entry.function}: {failure.decode()}")
            before = after

    def _run(self, entry, parameter, blocks):
        """Return why the launch failed, or None."""
        copies = [x.get_function_address(entry.function) for x in self._engines]
        return library().launch(
            (ctypes.c_void_p * len(copies))(*copies),
            parameter,
            blocks,
            self._code.clusters[entry.function],
            entry.threads,
            self._chip.warp_size,
        )

    def _place_shared_memory(self):
        size = max(x.shared_bytes for x in self._interface.launches)
        if size > self._chip.own_shared_bytes:
            raise LaneError(f"{self._chip.name} has less shared memory than {size} bytes")
        if not (start := library().place_shared_memory(size, self._shared_alignment)):
            raise MemoryError("shared memory could not be mapped")
        return start


def _variable(type_, name):
    return type_.in_dll(library(), name)


def _aligned(contents):
    room = ctypes.create_string_buffer(len(contents) + _PARAMETER_ALIGNMENT)
    offset = -ctypes.addressof(room) % _PARAMETER_ALIGNMENT
    copy = (ctypes.c_char * len(contents)).from_buffer(room, offset)
    copy.raw = contents
    return copy
