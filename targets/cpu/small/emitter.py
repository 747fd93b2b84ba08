"""Cuts a tile into register tiles at run time, and jumps to each one's code."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, scf

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, on_stack, when
from gemmgen.dialects.values import Int, Pointer, opaque
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.geometry import CACHE_LINE, Panels
from gemmgen.targets.cpu.packing import pack
from gemmgen.targets.cpu.small.geometry import HEIGHTS_APART, tallest
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope


class _Shape(NamedTuple):
    """A register tile. With no whole `vectors`, it has one of half the width."""

    rows: int
    vectors: int


class SmallTile:
    """One tile, read in place. Each sum is one chain of multiply-adds, so it has the same bits as
    an exact shape's."""

    def __init__(self, tile: Scope, chip: CpuChip) -> None:
        self._tile, self._program, self._chip = tile, tile.program, chip
        self._scalar = types.element(tile.program.sums_dtype)
        self._lanes = chip.vector_bytes // tile.program.sums_dtype.size
        (self._product,) = tile.program.products
        self._down, self._across = (
            tile.at({"k": Int.of(0)}).window(self._product.factor(x))
            for x in (tile.program.down, tile.program.across)
        )
        self._outputs, self._depth = TileOutputs(tile), tile.stop("k")
        if self._product.factor(tile.program.across).unit_axis != tile.program.across:
            # A caller's promise of the longest k may be false.
            self._depth = self._depth.at_most(tile.program.tile["k"])
            self._across = self._turned()

    def _turned(self) -> View:
        program, dtype = self._program, self._across.dtype
        axis, columns = program.across, program.tile[program.across]
        panels = Panels(columns, columns, program.tile["k"], dtype)
        copy = on_stack(types.integer(8), panels.panel_bytes, CACHE_LINE)
        start = self._tile.at({"k": Int.of(0)})
        factor = Factor.of(start, self._product.factor(axis), axis, self._depth)
        pack(factor, panels, self._lanes, copy)
        return View(dtype, copy, {axis: dtype.size, "k": panels.step_bytes}, self._across.memory)

    def emit(self) -> None:
        chip, lanes, widest = self._chip, self._lanes, self._chip.register_vectors
        rows, columns = map(self._tile.extent, (self._program.down, self._program.across))
        step = Int.of(tallest(chip, 1))
        for count in range(1, widest):
            step = (columns > count * lanes).select(tallest(chip, count + 1), step)
        shapes = [
            _Shape(height, width)
            for width in range(widest + 1)
            for height in range(HEIGHTS_APART, tallest(chip, width or 1) + 1, HEIGHTS_APART)
        ]
        with loop(0, rows, step) as top, loop(0, columns, widest * lanes) as left:
            height, width = (rows - top).at_most(step), (columns - left).at_most(widest * lanes)
            needed = (width > lanes // 2).select(width.divided_up(lanes), 0)
            number = (height - 1) // HEIGHTS_APART * (widest + 1) + needed
            numbers = [(x.rows - 1) // HEIGHTS_APART * (widest + 1) + x.vectors for x in shapes]
            for shape, _ in zip(shapes, _cases(number, numbers), strict=True):
                self._register_tile(shape, *map(_opaque, (top, height, left, width)))

    def _register_tile(self, shape: _Shape, top: Int, height: Int, left: Int, width: Int) -> None:
        """Compute one register tile. Only its last vector is masked. A row past the edge repeats
        one, and is not written."""
        down, across, program = self._down, self._across, self._program
        lanes, sure = self._lanes // (1 if shape.vectors else 2), shape.rows - HEIGHTS_APART + 1
        *whole, last = range(0, max(shape.vectors, 1) * lanes, lanes)
        runs = [*((x, None) for x in whole), (last, width - last)]
        rows = [top + i for i in range(shape.rows)]
        initial = vectors.splat(self._tile.scalar(self._product.initial.value), lanes)
        sums = [[Variable(initial) for _ in runs] for _ in rows]
        starts, pitch = [down.moved({program.down: top})], down.strides[program.down]
        for i in range(1, shape.rows):
            address = starts[-1].start.address() + (
                pitch if i < sure else (height > i).select(pitch, 0)
            )
            starts.append(replace(down, start=Pointer.at(_opaque(address))))
        mask = self._mask(width - last, lanes)
        zeros = vectors.zeros(lanes, types.held(across.dtype))
        with loop(0, self._depth) as k:
            line = across.at({program.across: left, "k": k})
            rights = [across.load(line + x * across.dtype.size, lanes) for x in whole]
            edge = line + last * across.dtype.size
            rights.append(
                llvm.intr_masked_load(zeros.type, edge.value, mask, pass_thru=zeros, alignment=1)
            )
            rights = [vectors.widen(x, across.dtype, self._scalar) for x in rights]
            for start, held in zip(starts, sums, strict=True):
                element = vectors.widen(down.load(start.at({"k": k})), down.dtype, self._scalar)
                for right, total in zip(rights, held, strict=True):
                    total.set(
                        vectors.multiply_add(vectors.splat(element, lanes), right, total.get())
                    )
        for i, (row, held) in enumerate(zip(rows, sums, strict=True)):
            with nullcontext() if i < sure else when(height > i):
                for (column, inside), total in zip(runs, held, strict=True):
                    end = None if inside is None else self._tile.last()
                    place = [row], left + column, [0], lanes
                    self._outputs.write(Fragment(*place, [total.get()], end, inside))

    def _mask(self, inside: Int, lanes: int) -> ir.Value:
        """A mask of the first lanes. LLVM would repeat a comparison at each step of k, but keeps
        bits in a mask register."""
        if not self._chip.has_mask_registers:
            return vectors.first_lanes(inside, lanes)
        bits = Int(arith.shli(Int.of(1).value, inside.value)) - 1
        return llvm.bitcast(types.lanes(lanes, types.integer(1)), bits.to(lanes).value)


def _opaque(number: Int) -> Int:
    """The number, hidden from LLVM. Otherwise LLVM works out the addresses of every shape before
    the jump, and spills them."""
    return Int(opaque(number.value, "r"))


def _cases(number: Int, numbers: list[int]) -> Iterator[None]:
    """Enters each case of one jump in turn."""
    jump = scf.IndexSwitchOp([], number.as_index(), numbers)
    with ir.InsertionPoint(jump.default_block):
        scf.yield_([])
    for place in range(len(numbers)):
        with ir.InsertionPoint(jump.case_block(place)):
            yield
            scf.yield_([])
