"""Cuts scratch operands into pieces that are small enough to redo in float64."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from gemmgen.measure.scratch import Scratch
from gemmgen.model.dtypes import NIBBLES
from gemmgen.model.formula import COLUMN, PROBLEM, ROW

_ELEMENTS_IN_A_PIECE = 2**23

Cuts = Mapping[str, slice]


class Piece(NamedTuple):
    """A part of a call: its operands, and its elements' indices.

    Each array has the batch's axes and then two more, with a size of 1 where it repeats.

    It has a value for each position, even where a block of those shares one, or two a byte.
    """

    operands: dict[str, np.ndarray]
    indices: dict[str, np.ndarray]


def pieces(scratch: Scratch, views: Mapping[str, Sequence[np.ndarray]]) -> Iterator[Piece]:
    """Cuts a call into Pieces. Each is many small problems, or some rows of a large one."""
    is_empty = 0 in (scratch.problem.count, scratch.problem.m, scratch.problem.n)
    for whole in () if is_empty else _problems(scratch, views):
        a, b = (_cut(scratch, x, views[x], whole).shape for x in "ab")
        outer, rows = np.broadcast_shapes(a[:-2], b[:-2]), a[-2]
        columns = b[-1] // scratch.problem.spec.width("n")
        top, left = (whole[axis].start if axis in whole else 0 for axis in "mn")
        height = _ELEMENTS_IN_A_PIECE // (prod(outer) * max(columns, scratch.problem.k, 1)) + 1
        for row in range(top, top + rows * bool(columns), height):
            cuts = {**whole, "m": slice(row, min(row + height, top + rows))}
            first = whole["p"].start * prod(outer[1:])
            yield Piece(
                {x: _cut(scratch, x, each, cuts) for x, each in views.items()},
                {
                    PROBLEM.name: first + np.arange(prod(outer)).reshape(*outer, 1, 1),
                    ROW.name: np.arange(row, cuts["m"].stop)[:, None],
                    COLUMN.name: np.arange(left, left + columns),
                },
            )


def _problems(scratch: Scratch, views: Mapping[str, Sequence[np.ndarray]]) -> Iterator[Cuts]:
    problem, spec = scratch.problem, scratch.problem.spec
    if spec.split:
        given = views[spec.cutter][0].tolist()
        starts = [0, *given] if spec.packed_axis else [0] * problem.count
        for p in range(problem.count):
            yield {"p": slice(p, p + 1), spec.split: slice(starts[p], given[p])}
        return
    outer = problem.shape("d")["p"] if spec.mode == "strided" else problem.count
    elements = problem.count // outer * (problem.m + problem.k) * (problem.n + problem.k)
    is_uniform = all(len(x) == 1 for x in views.values()) and not spec.has_segments
    step = max(1, _ELEMENTS_IN_A_PIECE // elements) if is_uniform else 1
    yield from ({"p": slice(p, p + step)} for p in range(0, outer, step))


def _cut(scratch: Scratch, name: str, views: Sequence[np.ndarray], cuts: Cuts) -> np.ndarray:
    """An operand's part of a piece. A segment's matrices come end to end along k."""
    spec, operand, p = scratch.problem.spec, scratch.regions[name].operand, cuts["p"].start
    if not (spec.is_joined and operand.is_of_a_factor):
        return _matrices(scratch, name, views, cuts)
    along = operand.role.axes.index("k") - 2
    if scratch.ends is None:
        stack = _matrices(scratch, name, views, cuts)
        outer = stack.shape[: len(spec["d"].batch_axes)]
        stack = stack.reshape(*outer, prod(stack.shape[len(outer) : -2]), *stack.shape[-2:])
    else:
        first, stop = scratch.ends[p - 1] if p else 0, scratch.ends[p]
        if spec.mode == "grouped":
            sizes = {
                x: len(range(scratch.entry_sizes[x][p])[cuts.get(x, slice(None))]) for x in "mn"
            }
            sizes["n"] *= spec.width("n")
            none = np.zeros((1, *(sizes.get(x, 0) for x in operand.role.axes)), views[0].dtype)
            each = (
                _matrices(scratch, name, views, {**cuts, "p": slice(i, i + 1)})
                for i in range(first, stop)
            )
            return np.concatenate([*each] or [none], along)
        stack = _matrices(scratch, name, views, {**cuts, "p": slice(first, stop)})[None]
    outer, (count, rows, columns) = stack.shape[:-3], stack.shape[-3:]
    if along == -2:
        return stack.reshape(*outer, count * rows, columns)
    return stack.swapaxes(-3, -2).reshape(*outer, rows, count * columns)


def _matrices(scratch: Scratch, name: str, views: Sequence[np.ndarray], cuts: Cuts) -> np.ndarray:
    view, region = views[cuts["p"].start if len(views) > 1 else 0], scratch.regions[name]
    operand, batch = region.operand, scratch.problem.spec["d"].batch_axes or "p"
    summed = scratch.problem.spec.summed_axes
    axes = batch + (summed + operand.role.axes if operand.is_of_a_factor else "mn")
    blocked = [x for x in axes if operand.block_along(x) != 1]
    own = {x: cut for x, cut in cuts.items() if x not in blocked}
    view = view[tuple(own.get(x, slice(None)) if x in region.axes else None for x in axes)]
    for axis in blocked:
        length, dimension = (
            scratch.length(name, axis, cuts["p"].start * (len(views) > 1)),
            axes.index(axis),
        )
        positions = np.arange(length)[cuts.get(axis, slice(None))]
        view = view.take(positions // (operand.block_along(axis) or max(length, 1)), dimension)
        if operand.dtype in NIBBLES:
            shifts = (positions % 2 * 4).astype(np.uint8)
            view = view >> shifts.reshape(-1, *[1] * (len(axes) - 1 - dimension)) & 15
    return view
