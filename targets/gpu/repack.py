"""A first launch that copies factors into the workspace, with aligned and evenly spaced rows."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer, all_of
from gemmgen.model import fields
from gemmgen.model.kernel import Launch
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Operand
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.gpu import geometry
from gemmgen.targets.gpu.geometry import (
    BANK_BYTES,
    LINE,
    REPACKED_ROWS,
    REPACKING_THREADS,
    TABLE_REPACKING_RESIDENTS,
    UNITS_IN_A_THREAD,
)
from gemmgen.targets.gpu.hardware import Entry, Hardware
from gemmgen.targets.gpu.realign import load_around, realigned
from gemmgen.targets.gpu.table_repack import copy_tables
from gemmgen.targets.parts.arguments import Arguments, View
from gemmgen.targets.parts.scope import Scope

Position = dict[str, Int]


def repack(program: TileProgram, names: str, hardware: Hardware) -> tuple[TileProgram, list[Entry]]:
    """A program that reads the named factors from copies, and the launch that makes those."""
    sources: dict[Operand, Access] = {}

    # Accesses that shared a `whole` or a `pair` must still do so.
    @cache
    def from_the_copy(access: Access) -> Access:
        if access.operand.name not in list(names):
            return access
        copy = geometry.copy_of(access.operand, program.split, program.allows_tf32)
        sources[copy] = access
        whole, pair = (x and from_the_copy(x) for x in (access.whole, access.pair))
        return replace(access, operand=copy, whole=whole, pair=pair, index=None)

    products = tuple(
        replace(x, factors=(from_the_copy(x.factors[0]), from_the_copy(x.factors[1])))
        for x in program.products
    )
    if not sources:
        return program, []
    in_tiles = any(not geometry.keeps_its_rows(x.operand, copy) for copy, x in sources.items())
    shared_bytes = REPACKED_ROWS * (LINE + WIDEST_ACCESS) * in_tiles
    launch = Launch("repack", fields.REPACKING_BLOCKS, REPACKING_THREADS, shared_bytes)
    entry = Entry(launch, partial(_copy, hardware, sources))
    if any(x.storage == "table" for x in sources):
        entry = Entry(launch, partial(copy_tables, hardware, sources), TABLE_REPACKING_RESIDENTS)
    return replace(program, products=products), [entry]


def _copy(
    hardware: Hardware, sources: dict[Operand, Access], scope: Scope, shared: Pointer
) -> None:
    hardware.let_next_launch_start()
    for copy, access in sources.items():
        source = scope.arguments.array(access.operand, access.index)
        copier = _Copier(hardware, scope.arguments, source, copy)
        if geometry.keeps_its_rows(access.operand, copy):
            copier.by_rows()
            continue
        unit_axis, rows = access.operand.unit_axis, copy.axes[-2:].replace(copy.unit_axis, "")
        summed = copy.batch_axes.removeprefix(scope.program.result.operand.batch_axes)
        if members := geometry.turned_axis(summed * scope.program.is_joined, access.operand):
            turned, upright = either(Int.of(source.strides[members]).equals(source.dtype.size))
            with turned:
                copier.by_tiles(members, members, shared)
        with upright if members else nullcontext():
            copier.by_tiles(unit_axis, rows, shared)


@dataclass(frozen=True)
class _Copier:
    hardware: Hardware
    arguments: Arguments
    source: View
    copy: Operand

    def by_rows(self) -> None:
        """Move 16 bytes at a time. A copy is dense, so a unit's number gives its place there."""
        arguments, inner = self.arguments, self.copy.unit_axis
        destination = arguments.array(self.copy).start
        total = arguments.integer(fields.units(self.copy.name))
        extents = self._extents() | {inner: arguments.integer(fields.row_units(self.copy.name))}
        extents = {axis: x.to(32) for axis, x in extents.items()}
        share = REPACKING_THREADS * UNITS_IN_A_THREAD
        start = self.hardware.block().to(64) * share + self.hardware.thread()
        with loop(start, total, arguments.integer(fields.REPACKING_BLOCKS) * share) as first:
            numbers = [first + i * REPACKING_THREADS for i in range(UNITS_IN_A_THREAD)]
            # Dividing for each unit would take as many instructions as all the rest.
            position = {axis: x.to(32) for axis, x in _position(first, extents).items()}
            step, units = _position(Int.of(REPACKING_THREADS, 32), extents), []
            for number in numbers:
                units.append(self._unit(position, number < total))
                position = _advanced(position, step, extents)
            for number, unit in zip(numbers, units, strict=True):
                with when(number < total):
                    (destination + number * WIDEST_ACCESS).store(unit, WIDEST_ACCESS)

    def _unit(self, position: Position, is_wanted: Int) -> ir.Value:
        """16 bytes of a row. What lies past a row's end comes along: no kernel multiplies a copy's
        padding."""
        source, inner, size = self.source, self.copy.unit_axis, self.source.dtype.size
        column, run = position[inner].unsigned() * WIDEST_ACCESS, WIDEST_ACCESS // size
        left = (self.arguments.size(self.copy, inner) - position[inner].unsigned() * run).to(32)
        row = {axis: x.unsigned() for axis, x in position.items() if axis != inner}
        exists = all_of(is_wanted, left > 0, source.holds(row))
        assert exists is not None
        place = (source.at(row) + column).where(exists, source.start)
        around = load_around(place, exists.select(left.at_most(run) * size, 0))
        return source.masked(row, realigned(around, place, size))

    def by_tiles(self, unit_axis: str, outer: str, shared: Pointer) -> None:
        """Move single elements through shared memory, so that a warp reads along the source's
        shortest stride and writes whole lines."""
        arguments, source, inner = self.arguments, self.source, self.copy.unit_axis
        extents = self._extents() | {inner: arguments.size(self.copy, inner)}
        tile = {outer: REPACKED_ROWS, inner: LINE // source.dtype.size}
        counts = {axis: size.divided_up(tile.get(axis, 1)) for axis, size in extents.items()}
        total = arguments.integer(fields.tiles(self.copy.name))
        blocks = arguments.integer(fields.REPACKING_BLOCKS)
        with loop(self.hardware.block().to(64), total, blocks) as number:
            corner = {x: y * tile.get(x, 1) for x, y in _position(number, counts).items()}
            last = {axis: (extents[axis] - 1 - corner[axis]).to(32) for axis in tile}
            read = partial(self._read, source.moved(corner), tile, last, shared)
            if unit_axis:
                read(unit_axis)
            else:
                steps = (Int.of(source.spacing(axis)) for axis in tile)
                down, across = (x.at_least(0 - x) for x in steps)
                for arm, axis in zip(either(down < across), tile, strict=True):
                    with arm:
                        read(axis)
            self.hardware.barrier()
            self._write(arguments.array(self.copy).moved(corner), outer, last, shared)
            self.hardware.barrier()

    def _read(
        self, source: View, tile: dict[str, int], last: Position, shared: Pointer, along: str
    ) -> None:
        """Read a tile into shared memory. Past an edge, the last element repeats: no kernel
        multiplies a copy's padding."""
        (other,), size, thread = set(tile) - {along}, source.dtype.size, self.hardware.thread()
        places = [
            {along: thread % tile[along], other: thread // tile[along] + i}
            for i in range(0, tile[other], REPACKING_THREADS // tile[along])
        ]
        inside = ({axis: x.at_most(last[axis]) for axis, x in place.items()} for place in places)
        elements = [source.masked(x, source.load(source.at(x), 1)) for x in inside]
        outer, inner = tile
        for place, element in zip(places, elements, strict=True):
            (shared + (place[outer] * (LINE + self._word) + place[inner] * size)).store(
                element, size
            )

    def _write(self, copy: View, outer: str, last: Position, shared: Pointer) -> None:
        word, thread = self._word, self.hardware.thread()
        type_, lanes = types.lanes(word // BANK_BYTES, types.integer(32)), LINE // word
        byte = thread % lanes * word
        with when(byte // copy.dtype.size <= last[self.copy.unit_axis]):
            for first in range(0, REPACKED_ROWS, REPACKING_THREADS // lanes):
                row = thread // lanes + first
                value = (shared + (row * (LINE + word) + byte)).load(type_, word)
                with when(row <= last[outer]):
                    (copy.at({outer: row}) + byte).store(value, word)

    @property
    def _word(self) -> int:
        """The bytes that a lane writes. As many pad a row in shared memory, to spread its banks."""
        return max(self.copy.dtype.size, BANK_BYTES)

    def _extents(self) -> dict[str, Int]:
        """The copy's size along each axis but the contiguous one. What a stride of 0 repeats is
        copied once."""
        strides = self.arguments.array(self.copy).strides
        return {
            axis: Int.of(strides[axis]).equals(0).select(1, self.arguments.size(self.copy, axis))
            for axis in self.copy.axes.replace(self.copy.unit_axis, "")
        }


def _position(number: Int, extents: dict[str, Int]) -> Position:
    """The position that has this number, where the last axis is the fastest."""
    position, (outermost, *inner) = {}, extents
    for axis in reversed(inner):
        number, position[axis] = number // extents[axis], number % extents[axis]
    return {outermost: number, **position}


def _advanced(position: Position, step: Position, extents: dict[str, Int]) -> Position:
    """The sum of two positions. Nothing passes an extent on the way, so nothing overflows."""
    moved, carry = {}, Int.of(0, 32)
    for axis in reversed(extents):
        further = step[axis] + carry
        room = extents[axis] - further
        wraps = position[axis] >= room
        moved[axis] = position[axis] + wraps.select(0 - room, further)
        carry = wraps.select(Int.of(1, 32), 0)
    return moved
