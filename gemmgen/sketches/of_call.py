"""Makes the Sketch of a checked call: names each dimension by its letter, and gathers ranges."""

from collections.abc import Mapping

import numpy as np

from gemmgen.arrays.array import Array
from gemmgen.arrays.placeholder import Ranges, has_fixed_strides, ranges_of
from gemmgen.arrays.table import Column, Table
from gemmgen.calls.bind import Call
from gemmgen.calls.names import BEFORE_THE_GATE, SCALES, argument_name
from gemmgen.calls.operands import Scalar
from gemmgen.calls.shapes import RAGGED_AXES
from gemmgen.calls.table_shapes import table_axes
from gemmgen.model.errors import ArgumentError
from gemmgen.model.spec import BATCH_AXES, role
from gemmgen.sketches.extents import UNKNOWN, stride_of, times, value_of
from gemmgen.sketches.sketch import Matrices, Number, Sketch, Span

Sizes = dict[str, int | tuple[int, ...]]


def sketch_of(call: Call) -> Sketch:
    given = {name: x for name, x in call.operands.items() if not isinstance(x, Scalar)}
    letters = {name: _letters(call, name, x) for name, x in given.items()}
    sizes = _sizes(given, letters)
    described = {
        name: _array(name, x, letters[name], sizes)
        if isinstance(x, Array)
        else _table(name, x, letters[name])
        for name, x in given.items()
    }
    settings = call.settings
    return Sketch(
        call.problem.spec.mode,
        {**sizes, **_spans(call, given, described)},
        tuple(
            Number(name, repr(x.value)) if isinstance(x, Scalar) else described[name]
            for name, x in call.operands.items()
        ),
        call.arithmetic,
        bool(settings.epilogue and settings.epilogue.returns_tuple),
        settings.batch_axis,
        settings.config,
        settings.max_workspace,
    )


def _letters(call: Call, name: str, operand: Array | Table) -> str:
    """What each dimension would be, if it is not broadcast."""
    if isinstance(operand, Table):
        letters = table_axes(name, operand.layout)
    else:
        letters, rank = _full_letters(call, name, operand.layout.shape), len(operand.layout.shape)
        letters = letters.rjust(rank, "-")[-rank:] if rank else ""
    return (
        letters.replace("n", "h") if call.settings.gate and name not in BEFORE_THE_GATE else letters
    )


def _full_letters(call: Call, name: str, shape: tuple[int, ...]) -> str:
    mode, kind = call.problem.spec.mode, role(name)
    a, b, d = (call.operands[x] for x in "abd")
    if mode == "strided" and isinstance(a, Array) and isinstance(b, Array) and isinstance(d, Array):
        ranks = len(a.layout.shape), len(b.layout.shape)
        batch = BATCH_AXES[: max(0, max(ranks) - 2)]
        if kind in ("a", "b"):
            return batch + ({"a": "mk", "b": "kn"}[name] if len(shape) > 1 else "k")
        if kind in ("alpha", "beta") or (kind in SCALES and shape == d.layout.shape[: len(batch)]):
            return batch
        return batch + ("mn" if kind in SCALES else "m" * (ranks[0] > 1) + "n" * (ranks[1] > 1))
    if isinstance(a, Array) and isinstance(b, Array) and kind in ("a", "b", "c", "d"):
        _, in_a, in_b, in_result = RAGGED_AXES[len(a.layout.shape), len(b.layout.shape)]
        return {"a": in_a, "b": in_b}.get(kind, in_result)
    if kind in ("offsets", "alpha", "beta") or (kind in SCALES and len(shape) == 1):
        return "p"
    return "pn" if kind == "bias" else "pmn"


def _sizes(given: Mapping[str, Array | Table], letters: Mapping[str, str]) -> Sizes:
    """From the operands that are never broadcast. Of a and b, only the batch may be."""
    sizes: Sizes = {}
    for name in ("d", "offsets", *given):
        operand = given.get(name)
        if isinstance(operand, Table):
            sizes["p"] = operand.problems
            shape: tuple[Column, ...] = operand.shape
        elif operand and name in ("a", "b", "d", "offsets"):
            shape = operand.layout.shape
        else:
            continue
        for letter, size in zip(letters[name], shape, strict=True):
            if not isinstance(size, Array):
                size = size * 2 if letter == "h" else size
                known = size if isinstance(size, int) else tuple(size.tolist())
                sizes.setdefault(letter.replace("h", "n"), known)
    return sizes


def _array(name: str, array: Array, letters: str, sizes: Sizes) -> Matrices:
    layout = array.layout
    # Only a size that all problems have can be an array's.
    uniform = {letter for letter, size in sizes.items() if isinstance(size, int)}
    shape = tuple(
        x if x.replace("h", "n") in uniform and value_of(x, sizes) == size else str(size)
        for x, size in zip(letters, layout.shape, strict=True)
    )
    strides = _strides(shape, layout.shape, layout.strides, layout.dtype.size)
    if has_fixed_strides(array):
        strides = tuple(stride_of(x, layout.dtype.size) for x in layout.strides)
    return Matrices(name, layout.dtype, "array", shape, strides, layout.alignment, layout.conjugate)


def _strides(
    shape: tuple[str, ...], sizes: tuple[int, ...], strides: tuple[int, ...], element: int
) -> tuple[str, ...]:
    """A stride that leaves no gap is written in letters, so that it follows the sizes."""
    found = [stride_of(x, element) for x in strides]
    step, reach = "1", element
    order = sorted(range(len(shape)), key=lambda x: (abs(strides[x]), sizes[x] > 1, -x))
    for dimension in (x for x in order if strides[x] > 0 and not strides[x] % element):
        if strides[dimension] == reach:
            found[dimension] = step
        step = times(found[dimension], shape[dimension])
        reach = strides[dimension] * max(sizes[dimension], 1)
    return tuple(found)


def _table(name: str, table: Table, letters: str) -> Matrices:
    layout, element, unit = table.layout, table.dtype.size, table.layout.unit_dimension
    shape = tuple(
        x.upper() if isinstance(size, Array) else x
        for x, size in zip(letters, table.shape, strict=True)
    )

    def stride(dimension: int) -> str:
        step, row = table.strides[dimension], None if unit is None else table.shape[unit]
        if dimension == unit:
            return "1"
        if isinstance(step, Array):
            return UNKNOWN
        is_known = unit is not None and not isinstance(row, Array | None)
        if is_known and np.all(step * table.unit == np.maximum(np.asarray(row), 1) * element):
            return shape[1 - dimension]
        return stride_of(step * table.unit, element) if isinstance(step, int) else UNKNOWN

    strides = tuple(map(stride, range(len(shape))))
    alignment = layout.alignment.start if UNKNOWN in strides else layout.placement.base
    return Matrices(
        name, table.dtype, "table", shape, strides, alignment, layout.conjugate, table.max_shape
    )


def _spans(
    call: Call, given: Mapping[str, Array | Table], described: Mapping[str, Matrices]
) -> dict[str, Span]:
    """Every dimension with one letter must have the same range, or none."""
    found: dict[str, tuple[str, range | None]] = {}
    for name, operand in given.items():
        ranges = _ranges(call, name, operand)
        if ranges is None:
            continue
        extents = ("p",) * isinstance(operand, Table) + described[name].shape
        for extent, sizes in zip(extents, ranges, strict=True):
            if not extent.islower():
                if sizes:
                    raise ArgumentError(f"{argument_name(name)} has {sizes} where no size varies")
                continue
            if sizes and extent == "h":
                sizes = range(2 * sizes.start, 2 * sizes.stop, 2 * sizes.step)
            letter = extent.replace("h", "n")
            other, expected = found.setdefault(letter, (name, sizes))
            if sizes != expected:
                raise ArgumentError(
                    f"{letter if letter in 'mnk' else 'the batch'} is {expected or 'one size'} in"
                    f" {argument_name(other)}, but {sizes or 'one size'} in {argument_name(name)}"
                )
    return {letter: Span(x[0], x[-1], x.step) for letter, (_, x) in found.items() if x}


def _ranges(call: Call, name: str, operand: Array | Table) -> Ranges | None:
    """A table's start with that of its length. A new result follows the other operands."""
    if name in call.made:
        return None
    if isinstance(operand, Table):
        count = ranges_of(operand.addresses) if isinstance(operand.addresses, Array) else (None,)
        return count + (operand.ranges or (None,) * len(operand.shape))
    ranges = ranges_of(operand)
    if call.settings.batch_axis and role(name) in ("a", "b", "c", "d", "extra"):
        ranges = (None,) * (3 - len(ranges)) + ranges
        return ranges[-1:] + ranges[:-1]
    return ranges
