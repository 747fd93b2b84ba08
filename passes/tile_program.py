"""The `vector` stage as targets see it: a loop over tiles, products, an epilogue and writes.

Axes are letters: p counts problems, m and n run over the output, and k is summed. Sizes and
positions stay values of the IR, which a target evaluates where it needs them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from iree.compiler import ir

from gemmgen.dialects import gemm, types
from gemmgen.model.dtypes import DType
from gemmgen.model.spec import Operand
from gemmgen.model.terms import Size

Index: TypeAlias = ir.Value | int


@dataclass(frozen=True)
class Slice:
    offsets: tuple[Index, ...]
    sizes: tuple[Index, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Access:
    """A tile-sized read or write: `slices`, in order, of the view `memref` of `operand`.

    `axes` gives the loop that runs along each of the view's dimensions. `trimmed` holds those
    along which the linalg IR itself takes less than the whole view. An access to one `part` of
    complex elements shares its `whole`, the access to those elements, with the other part's.
    One to a `part` of a gate's columns shares its `pair`, which `takes_pairs` of columns.
    With an `index`, the view's rows are picked, and no stride steps from one to the next. A
    factor with a `widening` holds codes, and that gives the elements to multiply.
    """

    operand: Operand
    memref: ir.Value
    slices: tuple[Slice, ...]
    axes: str
    trimmed: str = ""
    part: int = 0
    whole: Access | None = None
    pair: Access | None = None
    takes_pairs: bool = False
    index: gemm.Pick | None = None
    widening: Widening | None = None

    @property
    def stored(self) -> Access:
        """The access to the elements as memory holds them."""
        return self.whole or self

    @property
    def dtype(self) -> DType:
        if self.widening:
            return self.widening.dtype
        return self.operand.dtype.real if self.whole else self.operand.dtype

    @property
    def labels(self) -> str:
        """The operand's own names for the view's dimensions."""
        return self.operand.axes[len(self.operand.axes) - len(self.axes) :]

    @property
    def picked(self) -> str:
        """The loops along which the index applies."""
        labelled = zip(self.axes, self.labels, strict=True)
        return "".join(axis for axis, label in labelled if self.index and label in self.index.axes)

    @property
    def is_plain(self) -> bool:
        """Whether it takes the whole view, along the loops that the operand's axes name."""
        has_step = any(step != 1 for piece in self.slices for step in piece.steps)
        return not (self.trimmed or has_step) and self.axes == self.labels

    def width(self, axis: str) -> int:
        """Its elements for each of the tile's, along a loop."""
        return 2 if self.takes_pairs and self.labels[self.axes.index(axis)] == "n" else 1

    @property
    def unit_axis(self) -> str:
        """The loop along which elements are adjacent, if any. If it is picked, only a run's are."""
        skips = self.pair and (self.operand.gate, self.operand.unit_axis) == ("interleaved", "n")
        if self.whole or skips or not self.operand.unit_axis:
            return ""
        dimension = self.labels.index(self.operand.unit_axis)
        is_dense = all(piece.steps[dimension] == 1 for piece in self.slices)
        return self.axes[dimension] if is_dense else ""

    @property
    def unbroken_axis(self) -> str:
        """The unit axis, unless an index breaks its rows."""
        return "" if self.unit_axis in self.picked else self.unit_axis


@dataclass(frozen=True)
class Sums:
    """The result of the product with this number."""

    product: int


@dataclass(frozen=True)
class Uniform:
    """One value for the whole tile: a scalar, or a splat constant."""

    value: ir.Value


@dataclass(frozen=True)
class Position:
    """Each element's place in the tile along an axis."""

    axis: str


@dataclass(frozen=True, eq=False)
class Elementwise:
    op: ir.Operation
    inputs: tuple[Expression, ...]

    @property
    def scalar(self) -> ir.Type:
        return types.scalar_of(self.op.result.type)


@dataclass(frozen=True, eq=False)
class Amax:
    """The largest magnitude of a value in each block of so many columns."""

    value: Expression
    columns: int


Expression = Amax | Sums | Uniform | Position | Access | Elementwise


@dataclass(frozen=True, eq=False)
class Widening:
    """A factor's elements, of type `dtype`, as the `value` of its `codes` and of the scales and
    zero points that are `blocked`."""

    value: Expression
    dtype: DType
    codes: Access
    blocked: tuple[Access, ...]


@dataclass(frozen=True, eq=False)
class Scale:
    """A `value` of what is `blocked` in the factor that runs along the output `axis`."""

    axis: str
    value: Expression
    blocked: tuple[Access, ...]


def leaves_of(expression: Expression) -> list[Expression]:
    @cache
    def within(each: Expression) -> list[Expression]:
        if not isinstance(each, Elementwise):
            return [each]
        return list(dict.fromkeys(x for y in each.inputs for x in within(y)))

    return within(expression)


@dataclass(frozen=True)
class Product:
    """A sum along k of two factors' products. Each sum over a block of k is multiplied by the
    `scales`, before it is added to the rest."""

    factors: tuple[Access, Access]
    initial: Uniform
    scales: tuple[Scale, ...] = ()

    def factor(self, axis: str) -> Access:
        """The factor that runs along m, or the one along n."""
        return next(access for access in self.factors if axis in access.axes)


@dataclass(frozen=True)
class Write:
    access: Access
    value: Expression


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduced output. The op that `combiner` names joins its values, from the `initial` one."""

    access: Access
    value: Expression
    combiner: str
    initial: Uniform

    @property
    def kept(self) -> str:
        """The axis along which the output has values, if any."""
        return "mn".strip(self.access.operand.reduced)


@dataclass(frozen=True)
class Loop:
    """A loop from 0. One over tiles counts them; the one over k steps by the tile's depth."""

    variable: ir.Value
    stop: Index


@dataclass(frozen=True)
class TileProgram:
    """A kernel's arithmetic for one tile. Where it is `woven`, its one product is two columns wide
    for each of the tile's, and that gives the column of the pair that each of the Sums stands for.
    A problem is skipped unless all the `guards` hold, which take the facts that `model/bounds.py`
    names."""

    loops: dict[str, Loop]
    tile: dict[str, int]
    products: tuple[Product, ...]
    reads: tuple[Access, ...]
    writes: tuple[Write, ...]
    gather: gemm.Gather | None
    tails: tuple[gemm.FillTail, ...]
    allows_tf32: bool
    woven: tuple[int, ...] = ()
    guards: tuple[Size, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    scales: tuple[Write, ...] = ()
    """The writes of quantized outputs' scales. A block's is the value at its first element."""

    @property
    def results(self) -> list[Write | Reduction]:
        return [*self.writes, *self.scales, *self.reductions]

    @property
    def output_block(self) -> int:
        """The most columns that share a scale, or 0."""
        return max((x.access.operand.block_along("n") for x in self.scales), default=0)

    @property
    def result(self) -> Access:
        """The access to the first output, which may be reduced."""
        every = [x.access for x in self.writes] + [x.access for x in self.reductions]
        return next(x for x in every if x.operand.name == "d")

    @property
    def sums_count(self) -> int:
        """How many sums each element of the tile has."""
        return len(self.woven or self.products)

    def width(self, axis: str) -> int:
        """A product's rows or columns for each of the tile's."""
        return len(self.woven) if self.woven and axis == "n" else 1

    @property
    def across(self) -> str:
        """The output axis for vectors to run along: the one whose elements are adjacent."""
        return "m" if self.result.stored.unit_axis == "m" else "n"

    @property
    def down(self) -> str:
        return "n" if self.across == "m" else "m"

    @property
    def has_broken_rows(self) -> bool:
        """Whether the epilogue reads or writes any operand whose runs across have gaps."""
        moved = *self.reads, *self.outputs()
        return any(x.unit_axis == self.across != x.unbroken_axis for x in moved)

    @property
    def split(self) -> str:
        return self.gather.split if self.gather else ""

    @property
    def is_joined(self) -> bool:
        """Whether k runs on through the members of a segment."""
        return bool(self.gather and self.gather.joined)

    @property
    def has_one_depth(self) -> bool:
        """Whether all tiles take as many steps along k."""
        return not self.gather or (self.gather.uniform and not self.gather.has_ends)

    @property
    def packed_axis(self) -> str:
        """The axis along which all problems lie end to end, if any."""
        return "" if self.gather and self.gather.counted else self.split

    @property
    def sums_dtype(self) -> DType:
        return types.dtype_of(self.products[0].initial.value.type)

    def outputs(self) -> dict[Access, list[Write]]:
        """Each output as memory holds it, with the write of each of its parts."""
        outputs: dict[Access, list[Write]] = {}
        for write in sorted(self.writes, key=lambda write: write.access.part):
            outputs.setdefault(write.access.stored, []).append(write)
        return outputs

    def operations(self) -> set[Elementwise]:
        """The epilogue's ops that the writes need."""
        found, waiting = set[Elementwise](), [write.value for write in self.writes]
        while waiting:
            if isinstance(x := waiting.pop(), Elementwise) and x not in found:
                found.add(x)
                waiting += x.inputs
        return found

    def stored_factors(self, axis: str) -> list[Access]:
        return list(dict.fromkeys(access.stored for access in self.factors(axis)))

    def factors(self, axis: str) -> list[Access]:
        """The distinct factors along an output axis. Products that share one load it once."""
        return list(dict.fromkeys(product.factor(axis) for product in self.products))
