"""One k step of a factor, where it lies."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import Widener


@dataclass(frozen=True)
class Factor:
    """One k step of a factor. `sizes` has its extent along its output `axis`, and along k."""

    access: Access
    axis: str
    view: View
    stored: View
    sizes: dict[str, Int]
    widener: Widener | None
    aligned_axes: str
    """Those along which each run starts at a multiple of its length."""

    @staticmethod
    def of(step: Scope, access: Access, axis: str, depth: Int) -> "Factor":
        sizes = {axis: step.extent(axis), "k": depth}
        views = step.window(access), step.window(access.stored)
        widener = Widener(step, access) if access.widening else None
        return Factor(access, axis, *views, sizes, widener, "k" + step.program.across)

    @property
    def unit_axis(self) -> str:
        """The axis along which its elements, or the complex ones they are parts of, adjoin."""
        return self.access.stored.unbroken_axis

    def size(self, axis: str) -> Int:
        return self.sizes[axis]

    uncut = size

    def spacing(self, axis: str) -> Int | int:
        return self.view.spacing(axis)

    def prefetch(self, position: Int, k: Int, offset: Int | int = 0) -> None:
        (self.at(position, k) + offset).prefetch(level=1)

    def at(self, position: Int, k: Int) -> Pointer:
        return self.view.at(self._clamped(position, k))

    def run(
        self, axis: str, position: Int, k: Int, count: int, scalar: ir.Type, is_cut: bool = False
    ) -> ir.Value:
        """A vector of `count` elements along an axis. One that `is_cut` has zeros past the edge."""
        corner = self._clamped(position, k)
        inside = self.sizes[axis] - (k if axis == "k" else position) if is_cut else None
        if self.widener:
            # Only an edge makes a caller ask for a cut, but codes with gaps are read one by one.
            left = self.sizes[axis] - corner[axis]
            bound = left if is_cut or axis != self.unit_axis else None
            values = self.widener.run(corner, axis, count, bound, axis in self.aligned_axes)
            return _cut(vectors.convert(values, scalar), inside)
        if axis == self.unit_axis:
            whole = self.stored.load(self.stored.at(corner), count, inside)
            whole = self.stored.masked(corner, whole)
            part = self.access.part if self.access.whole else 0
            values = vectors.separate(whole, self.stored.dtype.parts)[part]
            return vectors.widen(values, self.view.dtype, scalar)
        view, last = self.view, self.sizes[axis] - 1
        places = [corner | {axis: (corner[axis] + i).at_most(last)} for i in range(count)]
        elements = [view.masked(x, view.load(view.at(x))) for x in places]
        values = vectors.widen(vectors.from_lanes(elements), self.view.dtype, scalar)
        return _cut(values, inside)

    def _clamped(self, position: Int, k: Int) -> dict[str, Int]:
        """A position inside the factor. Positions past the edge repeat the last one, whose sums are
        never written."""
        return {self.axis: position.at_most(self.sizes[self.axis] - 1), "k": k}


def _cut(values: ir.Value, inside: Int | None) -> ir.Value:
    if inside is None:
        return values
    count, scalar = values.type.shape[0], values.type.element_type
    return arith.select(vectors.first_lanes(inside, count), values, vectors.zeros(count, scalar))
