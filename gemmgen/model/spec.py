"""The part of a problem that its linalg IR, and so its binary, depends on."""

from typing import Literal

from msgspec import Struct

from gemmgen.model import fields
from gemmgen.model.dtypes import DType
from gemmgen.model.forks import cached_property
from gemmgen.model.formula import Formula
from gemmgen.model.quantization import product_type, scales_of, zeros_of
from gemmgen.model.roles import Mode, Place, Role, Storage, role_of

Compute = Literal["strict", "tf32"]
Gate = Literal["halves", "interleaved"]

BATCH_AXES = "pqrstuvw" + "".join(map(chr, range(ord("\N{GREEK SMALL LETTER ALPHA}"), 0x3C8)))
"""From the outermost in. Only a batch that no single stride steps through has more than p. A
contraction's may have one for each bit of its count, so Greek letters follow."""


class Operand(Struct, frozen=True):
    """One argument of a kernel.

    `axes` has a letter for each dimension: the batch's, and m, n and k. A table's axes are those
    of one entry. `unit_axis` is the one of m, n and k whose elements are adjacent, if any. With
    a `gate`, it has two columns for each of the output's, in that order.

    Along the axes that are `picked`, no one stride steps from row to row. The rows come in runs,
    and an axis's stride, even a unit one, holds only within a run. Or an index picks them, as
    it does along the axis that is `taken`, which may be one of the batch's.

    An output that is `reduced` along m or n repeats along that, and along both, the batch too.

    Scales and zero points have the sizes of their operand. Along its last two axes, a `block` of
    those positions shares one stored value, and strides step from block to block. A block of 4-bit
    elements is the two that share a byte.
    """

    name: str
    dtype: DType
    storage: Storage
    axes: str = ""
    unit_axis: str = ""
    gate: Gate | None = None
    picked: str = ""
    taken: str = ""
    reduced: str = ""
    block: tuple[int, ...] = ()

    def block_along(self, axis: str) -> int:
        return dict(zip(self.axes[-2:], self.block, strict=False)).get(axis, 1)

    @property
    def role(self) -> Role:
        return role_of(self.name)

    @property
    def is_output(self) -> bool:
        return self.role.place == Place.OUTPUT

    @property
    def is_of_a_factor(self) -> bool:
        return fields.is_repacked(self.name) or self.role.is_of_a_factor

    @property
    def has_halved_rows(self) -> bool:
        """Whether the second half of its columns starts in the middle of each row."""
        return self.gate == "halves" and self.unit_axis == "n"

    def repeats_along(self, axis: str) -> bool:
        """Whether it is an output that is reduced along the axis."""
        return self.reduced in (axis, "mn")

    @property
    def batch_axes(self) -> str:
        return self.axes.rstrip("mnk")


class Spec(Struct, frozen=True, cache_hash=True, dict=True):
    """Types, layouts and the epilogue, with no sizes.

    `split` is the axis that offsets cut, or in a strided batch the one that counts cut short. The
    memory of the `conjugated` operands holds the conjugates of their values. `extras` names the
    operands and indices that the `epilogue` takes after the product. With `stays_integer`, nothing
    after int8's sums is floating-point.
    """

    mode: Mode
    operands: tuple[Operand, ...]
    split: str = ""
    activation: str | None = None
    conjugated: tuple[str, ...] = ()
    compute: Compute = "strict"
    epilogue: Formula | None = None
    extras: tuple[str, ...] = ()
    stays_integer: bool = False
    is_batch_invariant: bool = False

    @cached_property
    def outputs(self) -> list[Operand]:
        return [x for x in self.operands if x.is_output]

    @cached_property
    def whole_outputs(self) -> list[Operand]:
        return [x for x in self.outputs if not x.reduced]

    @cached_property
    def inputs(self) -> list[Operand]:
        """The epilogue's operands that differ from element to element."""
        read = (Place.TERM, Place.EXTRA)
        return [x for x in self.operands if x.role.place in read and x.axes != x.batch_axes]

    @cached_property
    def quantized(self) -> str:
        """The factors that have scales for their blocks."""
        return "".join(x for x in "ab" if scales_of(x) in self._by_name)

    @cached_property
    def output_scales(self) -> list[Operand]:
        return [x for x in self.operands if x.role.part_of == "d"]

    @cached_property
    def written(self) -> list[str]:
        """The names of the outputs and of their scales."""
        return [x.name for x in self.operands if x.role.is_written]

    @property
    def output_block(self) -> int:
        """The most columns that share an output's scale, or 0 if no output is quantized."""
        return max((x.block_along("n") for x in self.output_scales), default=0)

    def parts_of(self, name: str) -> list[Operand]:
        """An operand's scales, and then its zero points, as far as it has those."""
        return [self[x] for x in (scales_of(name), zeros_of(name)) if x in self._by_name]

    @cached_property
    def dtype(self) -> DType:
        """The type that decides those of the sums, the epilogue and the outputs."""
        return product_type({x.name: x.dtype for x in self.operands})

    @property
    def widened(self) -> DType:
        """The type in which the linalg IR multiplies A."""
        return DType.FLOAT32 if self.quantized and self.dtype.size == 1 else self.dtype

    def parts(self, axis: str) -> int:
        """The real parts in an element of the factor that runs along m, or along n."""
        return self["a" if axis == "m" else "b"].dtype.parts

    @property
    def real_products(self) -> int:
        """How many real multiplications each term of an output's sum takes."""
        return self.parts("m") * self.parts("n") * self.width("n")

    @property
    def has_picked_rows(self) -> bool:
        return any(x.picked for x in self.operands)

    @property
    def has_indices(self) -> bool:
        """Whether anything in memory says where its operands lie, or how far they reach."""
        return any(x.role.place == Place.INDEX for x in self.operands)

    @property
    def has_segments(self) -> bool:
        return "segments" in self._by_name

    @cached_property
    def summed_axes(self) -> str:
        """The batch axes that only the factors have, along which products are added up."""
        is_strided = self.mode == "strided"
        return self["a"].batch_axes.removeprefix(self["d"].batch_axes) if is_strided else ""

    @property
    def is_joined(self) -> bool:
        """Whether a problem's k runs on through several products, the members of its segment."""
        return self.has_segments or bool(self.summed_axes)

    @property
    def has_reductions(self) -> bool:
        return any(x.reduced for x in self.operands)

    @property
    def packed_axis(self) -> str:
        """The axis along which all problems lie end to end, if any."""
        return self.split if self.mode == "ragged" else ""

    @property
    def cutter(self) -> str:
        """The operand that gives each problem's size along the `split` axis, or its members."""
        return "offsets" if self.mode == "ragged" else "segments" if self.has_segments else "counts"

    @property
    def has_uniform_tiles(self) -> bool:
        """Whether every problem's output has one shape, so that the host can count the tiles."""
        return self.mode != "grouped" and self.split not in ("m", "n")

    @property
    def has_exact_sums(self) -> bool:
        """Whether int8's sums must not wrap. They may only where the output would wrap alike."""
        wraps = self["d"].dtype == DType.INT32 and not self.epilogue
        return self.dtype == DType.INT8 and not wraps

    def width(self, axis: str) -> int:
        """The product's rows or columns for each of the output's."""
        return 2 if axis == "n" and self["b"].gate else 1

    @cached_property
    def across(self) -> str:
        """The output axis for vectors to run along: the one whose elements are adjacent."""
        return "m" if self["d"].unit_axis == "m" else "n"

    @cached_property
    def down(self) -> str:
        return "n" if self.across == "m" else "m"

    def __str__(self) -> str:
        described = [
            f"{x.name} {x.dtype}"
            + f" contiguous along {x.unit_axis}" * bool(x.unit_axis)
            + (
                f" taken along {x.taken}"
                if x.taken
                else f" picked along {x.picked}" * bool(x.picked)
            )
            for x in self.operands
            if x.storage != "number"
        ]
        options = (
            self.activation,
            self.epilogue and "an epilogue",
            self.compute == "tf32" and "tf32",
            self.is_batch_invariant and "batch_invariant",
        )
        return f"the {self.mode} batch with {', '.join([*described, *(x for x in options if x)])}"

    def __getitem__(self, name: str) -> Operand:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in self.operands}
