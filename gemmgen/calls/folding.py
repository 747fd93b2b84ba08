"""Folds the batch axes along which a factor does not move into the rows or columns of one product.

A folded Problem has the call's own addresses and results. Only its kernel's view of them differs.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from gemmgen.arrays.array import Layout, alignment_of
from gemmgen.calls.axes import Axes, Dimension
from gemmgen.calls.describe import beside_quantized_output, describe_array, fields_of
from gemmgen.model import fields
from gemmgen.model.formula import COLUMN, PROBLEM, ROW
from gemmgen.model.problem import LARGEST_SIZE, Alignment, Fold, Placement, Problem
from gemmgen.model.quantization import scales_of, zeros_of
from gemmgen.model.recorded import cached_unless_recorded, in_one_step
from gemmgen.model.roles import Place, whole_of
from gemmgen.model.spec import BATCH_AXES, Operand, Spec

# With this many rows, a problem fills its own tiles well enough.
_LONGEST_RUN = 512
_OTHER_FACTOR = {"m": "b", "n": "a"}
_LEADERS = {"m": "d", "n": "d"}, {"m": "a", "n": "b"}
_INDEX = {"m": ROW.name, "n": COLUMN.name}


class _Axis(NamedTuple):
    """The call's axes with these `letters`, through which each array takes one stride."""

    letters: str
    size: int
    strides: dict[str, int]


class _Grouping(NamedTuple):
    """A call's axes, grouped into the batch and the `sides`, m and n.

    A side is one axis; or else the axis from run to run, and then the run.
    """

    batch: list[_Axis]
    sides: dict[str, list[_Axis]]

    @property
    def fold(self) -> Fold:
        return Fold(
            *(tuple(x.letters for x in each) for each in (self.batch, *self.sides.values()))
        )


@cached_unless_recorded(128)
def forms_of(problem: Problem) -> list[Problem]:
    """The call with picked rows, with merged ones, and as given: those that differ.

    Picked rows may be in the order of the output, or of the factor, which then needs no index.
    """
    if not (sides := _foldable_sides(problem)):
        return [problem]
    spec, sizes = problem.spec, problem.shape("d")
    strides = {x.name: problem.strides(x.name) for x in spec.operands if x.storage == "array"}
    *batch, rows, columns = (
        _Axis(axis, size, {name: own.get(axis) or 0 for name, own in strides.items()})
        for axis, size in sizes.items()
    )
    given = _Grouping(batch, {"m": [rows], "n": [columns]})
    merged = reduce(_merged, sides, given)
    picked = (reduce(partial(_picked, leaders), sides, merged) for leaders in _LEADERS)
    groupings = {x.fold: x for x in (*picked, merged) if x.fold != given.fold}
    folded = (_folded(problem, x) for x in groupings.values())
    return [*(x for x in folded if not _picks_quantized_rows(x.spec)), problem]


def _picks_quantized_rows(spec: Spec) -> bool:
    return any(x.picked and spec.parts_of(whole_of(x.name)) for x in spec.operands)


def _foldable_sides(problem: Problem) -> str:
    """Those of m and n into which batch axes may be folded.

    An epilogue must still see the call's own indices, a gate its pairs of columns, and a block its
    own elements. `quantize` is a product with no k.
    """
    spec = problem.spec
    is_plain = spec.mode == "strided" and not (spec.has_indices or spec.has_reductions)
    if not is_plain or PROBLEM.name in spec.extras:
        return ""
    sides = "".join(
        side
        for side, name in _OTHER_FACTOR.items()
        if _INDEX[side] not in spec.extras
        and spec.width(side) == 1
        and all(x.block_along(side) == 1 for x in spec.operands)
        and any(problem.strides(name)[axis] == 0 for axis in spec[name].batch_axes)
    )
    has_work = (problem.k or spec.output_block) and not problem.is_empty if sides else False
    return sides if has_work and problem.count > 1 else ""


def _merged(grouping: _Grouping, side: str) -> _Grouping:
    """The side, with every batch axis that one stride can step through together with it."""
    (own,) = grouping.sides[side]
    own, batch = _gathered(own, grouping.batch, side, LARGEST_SIZE)
    return _Grouping(batch, grouping.sides | {side: [own]})


def _picked(leaders: dict[str, str], grouping: _Grouping, side: str) -> _Grouping:
    """The side in runs, along the longest batch axis that is left. If one stride can step through
    both in the side's leading operand, they are in that order."""
    (own,) = grouping.sides[side]
    if own.size >= _LONGEST_RUN:
        return grouping
    most = LARGEST_SIZE // own.size
    if not (usable := [x for x in _shared(grouping.batch, side) if x.size <= most]):
        return grouping
    longest = max(usable, key=lambda x: x.size)
    runs, batch = _gathered(longest, _without(grouping.batch, longest), side, most)
    is_inside = own.strides[leaders[side]] == runs.size * runs.strides[leaders[side]]
    return _Grouping(batch, grouping.sides | {side: [own, runs] if is_inside else [runs, own]})


def _gathered(axis: _Axis, batch: list[_Axis], side: str, most: int) -> tuple[_Axis, list[_Axis]]:
    """The axis joined with others of the batch, in any order, up to a size; and those left."""
    for other in _shared(batch, side):
        joined = _joined(other, axis) or _joined(axis, other)
        if joined and joined.size <= most:
            return _gathered(joined, _without(batch, other), side, most)
    return axis, batch


def _shared(batch: Sequence[_Axis], side: str) -> Iterator[_Axis]:
    other = _OTHER_FACTOR[side]
    names = other, scales_of(other), zeros_of(other)
    return (x for x in reversed(batch) if all(x.strides.get(name, 0) == 0 for name in names))


def _without(batch: Sequence[_Axis], axis: _Axis) -> list[_Axis]:
    return [x for x in batch if x is not axis]


def _joined(outer: _Axis, inner: _Axis) -> _Axis | None:
    letters = outer.letters + inner.letters
    if inner.size == 1:
        return outer._replace(letters=letters)
    if all(outer.strides[name] == inner.size * x for name, x in inner.strides.items()):
        return _Axis(letters, outer.size * inner.size, inner.strides)
    return None


def _folded(problem: Problem, grouping: _Grouping) -> Problem:
    spec, (batch, sides), fold = problem.spec, grouping, grouping.fold
    count = prod(x.size for x in batch)
    m, n = (prod(x.size for x in sides[side]) for side in "mn")
    values = [(fields.COUNT, count), *problem.joining]
    for side, (*runs, run) in sides.items():
        if runs:
            values += zip(fields.runs(side), (run.size, *_reciprocal(run.size)), strict=True)
    described = list(zip(spec.operands, problem.alignments, problem.placements, strict=True))
    for number, operand in enumerate(spec.operands):
        if operand.storage == "array":
            axes, jumps = _axes_of(problem, operand, grouping)
            described[number] = _array(problem, operand, axes, jumps, sides)
            values += fields_of({operand.name: axes})
            for side, jump in jumps.items():
                gap = jump - sides[side][-1].size * axes[side].stride
                values.append((fields.gap(operand.name, list(axes).index(side)), gap))
    operands, alignments, placements = zip(*described, strict=True)
    layout = alignments, placements, tuple(values)
    folded = replace(spec, operands=operands)
    found = Problem(folded, count, m, n, problem.k, (m, n), *layout, False, "", problem.largest_k)
    return replace(found, fold=fold, max_sms=problem.max_sms)


def _axes_of(
    problem: Problem, operand: Operand, grouping: _Grouping
) -> tuple[Axes, dict[str, int]]:
    """An array's folded axes, and along those that are picked, the stride from run to run."""
    name, role, jumps = operand.name, operand.role, {}
    batch = [Dimension(x.size, x.strides[name]) for x in grouping.batch] or [Dimension(1, 0)]
    for axis in problem.spec.summed_axes if role.is_of_a_factor else "":
        batch.append(Dimension(problem.shape(name)[axis], problem.strides(name)[axis] or 0))
    axes = dict(zip(BATCH_AXES, batch, strict=False))
    is_matrix = role.place in (Place.FACTOR, Place.BLOCKS, Place.OUTPUT)
    for axis in role.axes if is_matrix else "mn":
        levels = grouping.sides.get(axis)
        if levels is None or (levels[-1].letters == axis and len(levels) == 1):
            if axis in operand.axes:
                axes[axis] = Dimension(problem.shape(name)[axis], problem.strides(name)[axis] or 0)
        elif is_matrix or any(x.strides[name] for x in levels):
            *runs, run = levels
            axes[axis] = Dimension(prod(x.size for x in levels), run.strides[name])
            if runs and runs[0].strides[name] != run.size * run.strides[name]:
                jumps[axis] = runs[0].strides[name]
    return axes, jumps


def _array(
    problem: Problem,
    given: Operand,
    axes: Axes,
    jumps: dict[str, int],
    sides: dict[str, list[_Axis]],
) -> tuple[Operand, Alignment, Placement]:
    base, is_empty = problem.base(given.name), "k" in axes and not problem.k
    layout = Layout(given.dtype, (0,) * is_empty, (), base, block=given.block)
    operand, (start, end) = describe_array(given.name, layout, axes, "", given.gate)
    for side, jump in jumps.items():
        # Along the unit axis, each run is a row of its own.
        length = sides[side][-1].size * given.dtype.size * (side == operand.unit_axis)
        start = alignment_of(start, jump, length) if jump >= 0 else 1
    placement = Placement(base, tuple(x.stride for x in axes.values()))
    alignment = Alignment(start, alignment_of(start, end))
    if problem.spec.output_block:
        operand, alignment = beside_quantized_output(operand, alignment)
    return replace(operand, picked="".join(jumps)), alignment, placement


def _reciprocal(divisor: int) -> tuple[int, int]:
    """A 32-bit multiplier and a shift that divide any size exactly (Granlund and Montgomery)."""
    return _multiplier(divisor), _shift(divisor)


@in_one_step
def _shift(divisor: int) -> int:
    return LARGEST_SIZE.bit_length() + (divisor - 1).bit_length()


@in_one_step
def _multiplier(divisor: int) -> int:
    return (1 << _shift(divisor)) // divisor + 1
