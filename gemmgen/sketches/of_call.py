"""Makes the Sketch of a checked call: names each dimension by its letter, and gathers ranges."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from gemmgen.arrays.array import Array, blocks_in
from gemmgen.arrays.columns import Column
from gemmgen.arrays.placeholder import Ranges, has_fixed_strides, ranges_of
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.operands import Scalar
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import argument_name, index_of, role_of, whole_of
from gemmgen.sketches.extents import UNKNOWN, listed, stored_shape, stride_of, times, value_of
from gemmgen.sketches.sketch import Matrices, Number, Sketch, Span, count_letter, dense_dimension

_FixedSizes = dict[str, int | tuple[int, ...]]


def sketch_of(call: Call) -> Sketch:
    given = {name: x for name, x in call.operands.items() if not isinstance(x, Scalar)}
    letters = {name: role_of(name).halved(x, call.settings.gate) for name, x in call.labels.items()}
    sizes = _sizes(given, letters)
    described = {
        name: _array(name, x, letters[name], sizes)
        if isinstance(x, Array)
        else _table(name, x, letters[name], cast(Table, given[whole_of(name)]), sizes)
        for name, x in given.items()
    }
    return Sketch(
        call.problem.spec.mode,
        {**sizes, **_spans(call, given, described)},
        tuple(
            Number(name, repr(x.value)) if isinstance(x, Scalar) else described[name]
            for name, x in call.operands.items()
        ),
        call.settings,
    )


def _sizes(given: Mapping[str, Array | Table], letters: Mapping[str, str]) -> _FixedSizes:
    """Each letter's size. The output comes first, since the factors' batches may be broadcast."""
    sizes: _FixedSizes = {}
    for name in ("d", "offsets", *given):
        operand = given.get(name)
        is_a_member = "segments" in given and role_of(name).is_of_a_factor
        if isinstance(operand, Table) and not role_of(name).part_of:
            sizes["q" if is_a_member else "p"] = operand.problems
            sides = zip(operand.shape, operand.block or (1, 1), strict=False)
            shape: tuple[Column, ...] = tuple(
                x if isinstance(x, Array) else x * y for x, y in sides
            )
        elif isinstance(operand, Array) and name in ("a", "b", "d", "offsets", "segments"):
            shape = operand.layout.shape
        else:
            continue
        for letter, size in zip(letters[name], shape, strict=True):
            is_its_own = is_a_member and isinstance(size, np.ndarray)
            if not (isinstance(size, Array) or is_its_own) and letter != "_":
                size = size * 2 if letter == "h" else size
                known = size if isinstance(size, int) else tuple(size.tolist())
                letter = letter.replace("h", "n")
                # A reduced output may lack the batch, which A may be broadcast along.
                if letter not in sizes or (sizes[letter] == 1 and isinstance(operand, Array)):
                    sizes[letter] = known
    return sizes


def _array(name: str, array: Array, letters: str, sizes: _FixedSizes) -> Matrices:
    layout = array.layout
    # Only a size that all problems have can be an array's.
    uniform = {letter for letter, size in sizes.items() if isinstance(size, int)}
    shape = tuple(
        x if x.replace("h", "n") in uniform and value_of(x, sizes) == size else str(size)
        for x, size in zip(letters, layout.shape, strict=True)
    )
    # No stride follows the length of an index.
    stored, picking, block = layout.stored.shape, layout.picking, layout.block[-2:]
    spelled = tuple(
        str(stored[i]) if picking and i == picking[0] else x
        for i, x in enumerate(stored_shape(shape, block))
    )
    strides = _strides(spelled, stored, layout.strides, layout.dtype.size)
    if has_fixed_strides(array):
        strides = tuple(stride_of(x, layout.dtype.size) for x in layout.strides)
    rest = layout.alignment, layout.conjugate
    return Matrices(
        name, layout.dtype, "array", shape, strides, *rest, picking=picking, block=block
    )


def _strides(
    shape: tuple[str, ...], sizes: tuple[int, ...], strides: tuple[int, ...], element: int
) -> tuple[str, ...]:
    """The strides as extents. One that leaves no gap is in letters, to follow the sizes."""
    found = [stride_of(x, element) for x in strides]
    step, reach = "1", element
    order = sorted(range(len(shape)), key=lambda x: (abs(strides[x]), sizes[x] > 1, -x))
    for dimension in (x for x in order if strides[x] > 0 and not strides[x] % element):
        if strides[dimension] == reach:
            found[dimension] = step
        step = times(found[dimension], shape[dimension])
        reach = strides[dimension] * max(sizes[dimension], 1)
    return tuple(found)


def _table(name: str, table: Table, letters: str, whole: Table, known: _FixedSizes) -> Matrices:
    """A table in letters. `whole` is itself, or the one whose scales or zero points it has."""
    layout, element, unit = table.layout, table.dtype.size, dense_dimension(table)

    def extent(dimension: int, letter: str) -> str:
        is_one = table.block and table.block[dimension] == WHOLE
        sizes = table.shape[dimension], 1 if is_one else whole.shape[dimension]
        if any(isinstance(x, Array) for x in sizes):
            return letter.upper()
        elements = whole.layout.elements(dimension)
        if count_letter(name, known) == "q" and not (
            is_one or _is_all(known.get(letter), elements)
        ):
            return listed(cast(int, sizes[0]))
        return letter

    shape = tuple("1" if x == "_" else extent(i, x) for i, x in enumerate(letters))

    def stride(dimension: int) -> str:
        step, row = table.strides[dimension], None if unit is None else table.shape[unit]
        if dimension == unit:
            return "1"
        if isinstance(step, Array):
            return UNKNOWN
        is_known = unit is not None and not shape[unit].isupper()
        if is_known and np.all(step * table.unit == np.maximum(np.asarray(row), 1) * element):
            return shape[1 - dimension]
        return stride_of(step * table.unit, element) if isinstance(step, int) else UNKNOWN

    strides = tuple(map(stride, range(len(shape))))
    has_pitches = UNKNOWN in strides and table is whole
    alignment = layout.alignment.start if has_pitches else layout.placement.base
    rest = alignment, layout.conjugate, table.max_shape
    return Matrices(name, table.dtype, "table", shape, strides, *rest, block=table.block)


def _is_all(size: object, each: np.ndarray | None) -> bool:
    return isinstance(size, int) and bool(np.all(each == size))


def _spans(
    call: Call, given: Mapping[str, Array | Table], described: Mapping[str, Matrices]
) -> dict[str, Span]:
    """The letters that are ranges. Every dimension with one letter must have the same, or none.
    A new result has none of its own."""
    found: dict[str, tuple[str, range | None]] = {}
    stored = {name: _ranges(call, name, x) for name, x in given.items() if name not in call.made}
    for name, ranges in stored.items():
        operand, block = given[name], described[name].block
        if role_of(name).part_of:
            whole = _in_elements(stored[whole_of(name)], described[whole_of(name)].block)
            _check_blocks_follow(name, ranges, whole, block)
            continue
        ranges = _in_elements(ranges, block)
        count = count_letter(name, "q" * call.problem.spec.has_segments)
        extents = (count,) * isinstance(operand, Table) + described[name].shape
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


def _in_elements(ranges: Ranges, block: tuple[int, ...]) -> Ranges:
    """The ranges in elements. A Placeholder's count the bytes of 4-bit ones."""
    sides = (1,) * (len(ranges) - len(block)) + block
    return tuple(
        x and range(x[0] * side, x[-1] * side + 1, x.step * side)
        for x, side in zip(ranges, sides, strict=True)
    )


def _check_blocks_follow(name: str, own: Ranges, whole: Ranges, block: tuple[int, ...]) -> None:
    """Refuses scales or zero points whose ranges do not follow the number of their blocks."""
    for given, sizes, side in zip(own, whole, (1,) * (len(own) - 2) + block, strict=True):
        first, last = (blocks_in(sizes[x], side) if sizes else 0 for x in (0, -1))
        if (given and (given[0], given[-1])) != ((first, last) if first < last else None):
            raise ArgumentError(
                f"{argument_name(name)} has {given or 'one size'} where its operand has"
                f" {sizes or 'one size'}; it must have"
                f" {f'a range from {first} to {last}' if first < last else 'one size'} there"
            )


def _ranges(call: Call, name: str, operand: Array | Table) -> Ranges:
    """Each dimension's range, after that of a table's length."""
    if isinstance(operand, Table):
        count = ranges_of(operand.addresses) if isinstance(operand.addresses, Array) else (None,)
        return count + (operand.ranges or (None,) * len(operand.shape))
    ranges = ranges_of(operand)
    if call.settings.batch_axis and role_of(name).follows_batch_axis and operand.layout.shape:
        ranges = (None,) * (3 - len(ranges)) + ranges
        ranges = ranges[-1:] + ranges[:-1]
    if picking := operand.layout.picking:
        # The number of rows to pick from is free, and the index has the range of the picks.
        own = ranges_of(cast(Array, call.operands[index_of(name)]))
        ranges = (None,) * (len(operand.layout.shape) - len(ranges)) + ranges
        stop = picking.dimension + 1
        return ranges[: stop - len(own)] + own + ranges[stop:]
    return ranges
