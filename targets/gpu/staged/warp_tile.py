"""A warp's share of a tile: a grid of atoms, whose sums stay in registers."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.gpu.hardware import Atom
from gemmgen.targets.gpu.panel import Panel
from gemmgen.targets.scope import Scope


class WarpTile:
    """`corner` is the warp's place in the tile and `sizes` its share, by axis."""

    def __init__(
        self,
        tile: Scope,
        atom: Atom,
        lane: Int,
        corner: Mapping[str, Int],
        sizes: Mapping[str, int],
        initial: Sequence[ir.Value],
    ) -> None:
        program = self._program = tile.program
        self._atom, self._lane, self._corner = (
            atom,
            lane,
            {x: corner[x] * program.width(x) for x in corner},
        )
        self._counts = {
            program.down: sizes[program.down] // atom.rows,
            program.across: sizes[program.across] * program.width(program.across) // atom.columns,
        }
        held = len(atom.places(lane)[0]) * atom.run
        initial = [vectors.splat(x, held) for x in initial]
        self._sums = [
            [[Variable(x) for x in initial] for _ in range(self._counts[program.across])]
            for _ in range(self._counts[program.down])
        ]

    def multiply(self, stage: Pointer, panels: Mapping[Access, tuple[Panel, int]]) -> None:
        """Add one step's products. Each panel comes with its offset in the stage."""
        program, atom = self._program, self._atom
        sums = [[[x.get() for x in each] for each in row] for row in self._sums]
        for k in range(0, program.tile["k"], atom.depth):
            loaded = {
                access: atom.load(
                    panel,
                    stage + offset,
                    self._corner[panel.axis],
                    k,
                    panel.axis == program.down,
                    self._counts[panel.axis],
                    self._lane,
                )
                for access, (panel, offset) in panels.items()
            }
            for number, product in enumerate(program.products):
                down, across = product.factor(program.down), product.factor(program.across)
                for row, left in zip(sums, loaded[down.stored], strict=True):
                    for each, right in zip(row, loaded[across.stored], strict=True):
                        each[number] = atom.multiply(
                            left[_loaded_part(down)], right[_loaded_part(across)], each[number]
                        )
        for variables, row in zip(self._sums, sums, strict=True):
            for held, each in zip(variables, row, strict=True):
                for variable, value in zip(held, each, strict=True):
                    variable.set(value)

    def slabs(self) -> list[Fragment]:
        """One for each row of atoms, or those that take turns, counted from its own corner."""
        atom, (down, across) = self._atom, self._atom.turns
        rows, left = atom.places(self._lane)
        rows = [row * down + turn for row in rows for turn in range(down)]
        starts = range(0, self._counts[self._program.across], across)

        def joined(top: int, product: int) -> ir.Value:
            return vectors.concatenate(
                [
                    vectors.interleave([x[product].get() for x in row[start : start + across]])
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


def _loaded_part(access: Access) -> int:
    """A panel holds both parts of complex elements, but only one half of a gate."""
    return access.part if access.whole else 0
