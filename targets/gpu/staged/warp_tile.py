"""A warp's share of a tile: a grid of atoms, whose sums stay in registers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial, reduce
from itertools import product
from typing import Any, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access, Scale
from gemmgen.targets.gpu.hardware import Registers
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.step_scales import StepScales
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope

Held = TypeVar("Held")
Factors = Mapping[Access, Sequence[Sequence[Sequence[Held]]]]
"""For each atom along a panel, and each part of its elements, a lane's registers."""

# Sums that are converted at each step take a second set of registers, so only these at a time.
_COLUMNS_IN_A_STRIP = 32


class WarpTile:
    """The sums of a warp's share of a tile. `corner` is its place in the tile, by axis."""

    def __init__(
        self,
        tile: Scope,
        layout: StagedLayout,
        lane: Int,
        corner: Mapping[str, Int],
        initial: Sequence[ir.Value],
        scales: StepScales,
    ) -> None:
        program, atom, sizes = tile.program, layout.atom, layout.share
        self._program, self._layout, self._atom, self._lane = program, layout, atom, lane
        self._scales = scales
        self._is_converted = layout.config.scaled or layout.step_sums != program.sums_dtype
        self._corner = {x: corner[x] * program.width(x) for x in corner}
        self._counts = {
            program.down: sizes[program.down] // atom.rows,
            program.across: sizes[program.across] * program.width(program.across) // atom.columns,
        }
        self._all = range(self._counts[program.across])
        self._carried: Factors[Variable] = {}
        held = len(atom.places(lane)[0]) * atom.run
        initial = [vectors.splat(x, held) for x in initial]
        self._sums = [
            [[Variable(x) for x in initial] for _ in range(self._counts[program.across])]
            for _ in range(self._counts[program.down])
        ]

    def multiply(self, stage: Pointer, step: Int) -> None:
        """Add one step's products, holding as few factors as can be."""
        is_apart = self._is_converted or self._atom.sums_steps_apart
        each = _COLUMNS_IN_A_STRIP // self._atom.columns if self._is_converted else len(self._all)
        for strip in (self._all[x : x + each] for x in self._all[::each]):
            with self._from_zero(strip, step) if is_apart else nullcontext():
                for k in range(0, self._program.tile["k"], self._atom.depth):
                    loaded = self._load(stage, k, strip)
                    self._layout.hardware.keep_order()
                    self._add(loaded, strip)

    def multiply_reading_ahead(
        self, stage: Pointer, step: Int, meanwhile: Callable[[], None]
    ) -> None:
        """Add one step's products, and call `meanwhile` once its first reads have started. Where
        sums are converted, no registers are left to read ahead into."""
        if self._is_converted:
            meanwhile()
            self.multiply(stage, step)
            return
        with self._from_zero(self._all, step) if self._layout.sums_steps_apart else nullcontext():
            self._step(stage, meanwhile)

    @contextmanager
    def _from_zero(self, strip: range, step: Int) -> Iterator[None]:
        """Sum a strip of the atoms across from zero inside, and add that to the totals."""
        totals, products = self._sums, self._program.products
        scalar = types.element(self._layout.step_sums)
        zeros = llvm.mlir_zero(types.shaped_like(totals[0][0][0].get().type, scalar))
        self._sums = [
            [[Variable(zeros) for _ in products] if i in strip else x for i, x in enumerate(row)]
            for row in totals
        ]
        yield
        scale_of = cache(partial(self._scale, step))
        for row, column, number in product(range(len(totals)), strip, range(len(products))):
            total = totals[row][column][number]
            atoms = {self._program.down: row, self._program.across: column}
            earlier = Number(total.get())
            own = Number(self._sums[row][column][number].get()).to(earlier.scalar)
            if scales := [scale_of(x, atoms[x.axis]) for x in products[number].scales]:
                # Scales at opposite ends of their range cancel before they meet the sum.
                total.set(own.times_plus(reduce(Number.__mul__, scales), earlier).value)
            else:
                total.set((earlier + own).value)
        self._sums = totals

    def _scale(self, step: Int, scale: Scale, number: int) -> Number:
        """The scale of each of a lane's sums in the atoms with this number along the scale's
        axis."""
        atom, is_down = self._atom, scale.axis == self._program.down
        (rows, left), turns = atom.places(self._lane), atom.turns[not is_down]
        group, turn = divmod(number, turns)
        start = self._corner[scale.axis] + group * turns * (atom.rows if is_down else atom.columns)
        if is_down:
            each = [self._scales.load(scale, step, start + x * turns + turn, 1) for x in rows]
            lanes = [i for i in range(len(rows)) for _ in range(atom.run)]
            return Number(vectors.lanes_of(vectors.concatenate(each), lanes))
        run = self._scales.load(scale, step, start + left * turns, atom.run * turns)
        return Number(vectors.concatenate([vectors.separate(run, turns)[turn]] * len(rows)))

    def _step(self, stage: Pointer, meanwhile: Callable[[], None]) -> None:
        waiting = _each(self._carried, Variable.get)
        for k in range(0, self._program.tile["k"], self._atom.depth):
            following = self._load(stage, k, self._all)
            if not k:
                meanwhile()
            self._add(waiting, self._all)
            waiting = following
        if not self._carried:
            self._add(waiting, self._all)
            return
        for variable, value in zip(_flat(self._carried), _flat(waiting), strict=True):
            variable.set(value)

    @contextmanager
    def pipelined(self, stage: Pointer) -> Iterator[None]:
        """Inside, each step leaves its last factors for the next to multiply. So the arithmetic
        does not stop at a barrier, or for the reads after it."""
        like = self._load(stage, 0, self._all)
        self._carried = _each(like, lambda x: Variable(llvm.mlir_zero(x.type)))
        yield
        self._add(_each(self._carried, Variable.get), self._all)

    def _load(self, stage: Pointer, k: int, strip: range) -> Factors[ir.Value]:
        across = self._program.across
        corner = self._corner | {across: self._corner[across] + strip.start * self._atom.columns}
        counts = self._counts | {across: len(strip)}
        return {
            access: self._atom.load(
                panel,
                stage + offset,
                corner[panel.axis],
                k,
                panel.axis == self._program.down,
                counts[panel.axis],
                self._lane,
            )
            for access, (panel, offset) in self._layout.panels.items()
        }

    def _add(self, loaded: Factors[ir.Value], strip: range) -> None:
        """Multiply, back and forth along the rows, so that each atom shares a factor with the last.
        That factor is not read again, which spares the banks of registers a conflict."""
        program = self._program
        factors = program.factors(program.down)
        stacks = (
            [sorted(factors, key=_loaded_part)]
            if self._atom.stacks_parts
            else [[x] for x in factors]
        )
        downs = list(product(range(self._counts[program.down]), stacks))
        acrosses = list(product(strip, program.factors(program.across)))
        for turn, (row, stack) in enumerate(downs if loaded else ()):
            parts = [loaded[x.stored][row][_loaded_part(x)] for x in stack]
            left = [x for each in zip(*parts, strict=True) for x in each]
            for column, across in reversed(acrosses) if turn % 2 else acrosses:
                right = loaded[across.stored][column - strip.start][_loaded_part(across)]
                held = list(zip(program.products, self._sums[row][column], strict=True))
                matching = (
                    [y for x, y in held if {down, across} == set(x.factors)] for down in stack
                )
                for sums in zip(*matching, strict=True):
                    self._multiply(left, right, sums)

    def _multiply(self, left: Registers, right: Registers, sums: Sequence[Variable]) -> None:
        after = self._atom.multiply(left, right, vectors.concatenate([x.get() for x in sums]))
        each = after.type.shape[0] // len(sums)
        for i, own in enumerate(sums):
            own.set(vectors.lanes_of(after, range(i * each, (i + 1) * each)))

    def slabs(self) -> list[Fragment]:
        """A fragment for each row of atoms, or rows that take turns, counted from its corner."""
        atom, (down, across) = self._atom, self._atom.turns
        rows, left = atom.places(self._lane)
        rows = [row * down + turn for row in rows for turn in range(down)]
        starts = range(0, self._counts[self._program.across], across)

        def joined(top: int, number: int) -> ir.Value:
            return vectors.concatenate(
                [
                    vectors.interleave(
                        [atom.finished(x[number].get()) for x in row[start : start + across]]
                    )
                    for start in starts
                    for row in self._sums[top : top + down]
                ]
            )

        columns, products = [x * atom.columns for x in starts], range(len(self._program.products))
        return [
            Fragment(
                rows, left * across, columns, atom.run * across, [joined(top, x) for x in products]
            ).unwoven(self._program)
            for top in range(0, len(self._sums), down)
        ]


def _each(factors: Factors[Any], change: Callable[[Any], Held]) -> Factors[Held]:
    return {
        access: [[list(map(change, part)) for part in atom] for atom in atoms]
        for access, atoms in factors.items()
    }


def _flat(factors: Factors[Held]) -> list[Held]:
    return [x for atoms in factors.values() for atom in atoms for part in atom for x in part]


def _loaded_part(access: Access) -> int:
    """A factor's part in its panel, which holds both complex parts but only one half of a gate."""
    return access.part if access.whole else 0
