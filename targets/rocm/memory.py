"""Loads through a buffer descriptor, and straight to shared memory."""

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, Pointer, i32, opaque
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.hardware import NEAR_BYTES, Near
from gemmgen.targets.rocm.waves import intrinsic

_DESCRIPTOR_SPACE = 8
# s_waitcnt's operand on gfx9: no vector memory operation may be left, and any number of others.
_NO_LOADS_LEFT = 0x0F70


def load_near(source: Near) -> ir.Value:
    words = types.lanes(WIDEST_ACCESS // 4, types.integer(32))
    operands = source.buffer.value, i32(source.own), i32(source.step), i32(0)
    return intrinsic("raw.ptr.buffer.load", words, *operands)


def copy_in_line(shared: Pointer, source: Pointer | Near) -> None:
    """Start a copy straight to shared memory. LLVM leaves the wait for an `async` load to us. For
    any other, it would wait before each read of shared memory."""
    width, zero = i32(WIDEST_ACCESS), i32(0)
    if isinstance(source, Pointer):
        intrinsic("global.load.async.lds", None, source.value, shared.value, width, zero, zero)
        return
    buffer, offsets = source.buffer.value, (i32(source.own), i32(source.step), zero)
    intrinsic("raw.ptr.buffer.load.async.lds", None, buffer, shared.value, width, *offsets, zero)


def wait_for_all() -> None:
    intrinsic("s.waitcnt", None, i32(_NO_LOADS_LEFT))


def descriptor(chip: RocmChip, start: Pointer) -> Pointer:
    """A buffer's descriptor, with constants of its own. Two that shared their constants would have
    those copied in at each step."""
    size, flags = (opaque(i32(x), "s") for x in (NEAR_BYTES, chip.buffer_flags))
    operands = start.value, Int.of(0, 16).value, size, flags
    return Pointer(intrinsic("make.buffer.rsrc", types.pointer(_DESCRIPTOR_SPACE), *operands))
