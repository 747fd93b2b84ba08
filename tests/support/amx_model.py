"""AMX's instructions as ordinary code, after Intel's manual, for a host that lacks them."""

from functools import cache

import msgspec
from iree.compiler import ir

from gemmgen.calls import machines
from gemmgen.compiler import client, pipeline
from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, on_stack
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.targets.chip import chips, host_chip
from gemmgen.targets.cpu import amx

TARGET = "x86-64-v4-amx"
_PRODUCTS = {"tdpbssd": DType.INT8, "tdpbf16ps": DType.BFLOAT16}


def install():
    """The process then compiles for itself, so it needs a cache of its own."""
    chip = msgspec.structs.replace(chips()[TARGET], llvm_cpu=host_chip().llvm_cpu)
    chips()[TARGET], machines.host_chip = chip, lambda: chip
    amx.instruction, client.compile_kernel = _instruction, pipeline.compile_kernel


@cache
def _registers(context):
    return on_stack(types.integer(8), 8 * 1024, 64)


def _instruction(name, numbers, *operands):
    name, line = name.removeprefix("llvm.x86."), types.lanes(64, types.integer(8))
    tiles = [_registers(ir.Context.current) + 1024 * x for x in numbers]
    if name in _PRODUCTS:
        _multiply(_PRODUCTS[name], *tiles)
    elif tiles:
        with loop(0, 16) as row:
            places = tiles[0] + row * 64, Pointer(operands[0]) + row * Int(operands[1])
            target, source = places[:: -1 if name == "tilestored64" else 1]
            target.store(source.load(line))


def _multiply(dtype, sums, left, right):
    element, wide, group = types.element(dtype), types.element(dtype.sums), 4 // dtype.size
    with loop(0, 16) as row, loop(0, 16) as word:
        own = sums + row * 64
        total = Number(own.load(types.lanes(16, wide)))
        lines = vectors.convert((right + word * 64).load(types.lanes(16 * group, element)), wide)
        for place, line in enumerate(vectors.separate(lines, group)):
            x = vectors.convert(
                (left + row * 64 + word * 4 + place * dtype.size).load(element), wide
            )
            total += Number(vectors.splat(x, 16)) * Number(line)
        own.store(total.value)
