"""A factor as an atom takes it: each few elements along k are one word."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int
from gemmgen.targets.cpu.atoms import TILE_SIDE, Atom
from gemmgen.targets.cpu.factor import Factor


@dataclass(frozen=True)
class Words:
    """A factor's words. It is packed as a Factor is, and has zeros past the end of k.

    One that `is_unsigned` has 128 added to each element.
    """

    factor: Factor
    atom: Atom
    is_unsigned: bool = False

    @property
    def axis(self) -> str:
        return self.factor.axis

    @property
    def unit_axis(self) -> str:
        return self.factor.unit_axis

    def size(self, axis: str) -> Int:
        size, side = self.factor.size(axis), TILE_SIDE if self.atom.form == "tiles" else 1
        return size.divided_up(self.atom.group * side) * side if axis == "k" else size

    def uncut(self, axis: str) -> Int:
        return self.factor.size(axis) // (self.atom.group if axis == "k" else 1)

    def spacing(self, axis: str) -> Int | int:
        return self.factor.spacing(axis) * (self.atom.group if axis == "k" else 1)

    def prefetch(self, position: Int, k: Int, offset: Int | int = 0) -> None:
        for i in range(1 if self.unit_axis == "k" else self.atom.group):
            self.factor.prefetch(position, k * self.atom.group + i, offset)

    def run(
        self, axis: str, position: Int, k: Int, count: int, scalar: ir.Type, is_cut: bool = False
    ) -> ir.Value:
        group, depth = self.atom.group, self.factor.size("k")
        if axis == "k":
            elements = self._bits(axis, position, k * group, count * group, is_cut)
        else:
            lines = []
            for own in (k * group + i for i in range(group)):
                line = self._bits(axis, position, own.at_most(depth - 1), count, is_cut)
                zeros = vectors.zeros(count, line.type.element_type)
                lines.append(arith.select((own < depth).value, line, zeros))
            elements = vectors.interleave(lines)
        if self.is_unsigned:
            elements = arith.xori(elements, vectors.splat(Int.of(-128, 8).value, count * group))
        return vector.bitcast(types.lanes(count, scalar), elements)

    def _bits(self, axis: str, position: Int, k: Int, count: int, is_cut: bool) -> ir.Value:
        dtype = self.atom.dtype
        values = self.factor.run(axis, position, k, count, types.element(dtype), is_cut)
        return vectors.reinterpret(values, types.integer(dtype.bits))


@dataclass(frozen=True)
class Turned:
    """So many `rows` of words from the `top`. Their axes have traded names, so that a panel's rows
    run along k."""

    words: Words
    top: Int
    rows: Int

    @property
    def axis(self) -> str:
        return self.words.axis

    @property
    def unit_axis(self) -> str:
        return self._other(self.words.unit_axis or self.axis)

    def size(self, axis: str) -> Int:
        return self.rows if axis == "k" else self.words.size("k")

    def uncut(self, axis: str) -> Int:
        return self.rows if axis == "k" else self.words.uncut("k")

    def spacing(self, axis: str) -> Int | int:
        return self.words.spacing(self._other(axis))

    def prefetch(self, position: Int, k: Int, offset: Int | int = 0) -> None:
        self.words.prefetch(self.top + k, position, offset)

    def run(
        self, axis: str, position: Int, k: Int, count: int, scalar: ir.Type, is_cut: bool = False
    ) -> ir.Value:
        return self.words.run(self._other(axis), self.top + k, position, count, scalar, is_cut)

    def _other(self, axis: str) -> str:
        return self.axis if axis == "k" else "k"
