"""A first launch that copies 8-bit and 16-bit factors into the workspace, with aligned rows."""

from dataclasses import replace
from functools import partial

import msgspec

from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.kernel import Launch
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Operand
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.gpu.geometry import REPACKING_THREADS, UNITS_IN_A_THREAD
from gemmgen.targets.gpu.hardware import Entry, Hardware
from gemmgen.targets.gpu.realign import load_realigned
from gemmgen.targets.parts.scope import Scope


def repack(program: TileProgram, names: str, hardware: Hardware) -> tuple[TileProgram, list[Entry]]:
    """A program that reads the named factors from copies, and the launch that makes those."""
    accesses = [x for axis in "mn" for x in program.factors(axis) if x.operand.name in list(names)]
    if not accesses:
        return program, []
    copies: dict[Access, Access] = {x: replace(x, operand=_copy_of(x.operand)) for x in accesses}
    products = tuple(
        replace(product, factors=(copies.get(left, left), copies.get(right, right)))
        for product in program.products
        for left, right in [product.factors]
    )
    operands = list(dict.fromkeys(access.operand for access in accesses))
    launch = Launch("repack", fields.SET_UP_BLOCKS, REPACKING_THREADS)
    return replace(program, products=products), [Entry(launch, partial(_copy, hardware, operands))]


def _copy_of(operand: Operand) -> Operand:
    return msgspec.structs.replace(operand, name=fields.repacked(operand.name))


def _copy(hardware: Hardware, operands: list[Operand], scope: Scope, shared: Pointer) -> None:
    """Repack the operands. A copy is dense, so a unit's number gives its place there."""
    arguments, share = scope.arguments, REPACKING_THREADS * UNITS_IN_A_THREAD
    hardware.let_next_launch_start()
    for operand in operands:
        source, copy = arguments.array(operand), _copy_of(operand)
        destination = arguments.pointer(fields.address(copy.name))
        total = arguments.integer(fields.units(copy.name))
        pitch = arguments.integer(fields.row_units(copy.name))
        row_bytes = arguments.size(operand, operand.unit_axis) * operand.dtype.size
        # What a stride of 0 repeats is copied once.
        extents = {
            axis: Int.of(source.strides[axis]).equals(0).select(1, arguments.size(operand, axis))
            for axis in operand.axes.replace(operand.unit_axis, "")
        }
        start = hardware.block().to(64) * share + hardware.thread()
        with loop(start, total, arguments.integer(fields.SET_UP_BLOCKS) * share) as first:
            numbers = [first + i * REPACKING_THREADS for i in range(UNITS_IN_A_THREAD)]
            units = []
            for number in numbers:
                rest, column = number // pitch, number % pitch * WIDEST_ACCESS
                position, (outermost, *inner) = {}, extents
                for axis in reversed(inner):
                    rest, position[axis] = rest // extents[axis], rest % extents[axis]
                place = source.at({outermost: rest, **position}) + column
                valid = (number < total).select((row_bytes - column).at_most(WIDEST_ACCESS), 0)
                units.append(load_realigned(place, valid.to(32), source.start, operand.dtype.size))
            for number, unit in zip(numbers, units, strict=True):
                with when(number < total):
                    (destination + number * WIDEST_ACCESS).store(unit, WIDEST_ACCESS)
