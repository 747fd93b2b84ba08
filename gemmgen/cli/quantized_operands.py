"""Holds a line's quantized operands to the rules that `Quantized` has for arrays."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gemmgen.arrays.placeholder import Placeholder
from gemmgen.arrays.quantized import Quantized
from gemmgen.model.dtypes import NIBBLES, UNSIGNED, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.quantization import scales_of, zeros_of
from gemmgen.model.roles import role_of, whole_of
from gemmgen.sketches.sketch import Matrices, Number, Sizes, Span

Operands = dict[str, Matrices | Number]

_PAIRS = (2, 1), (1, 2)


def with_checked_blocks(given: Operands, sizes: Sizes) -> Operands:
    """The operands, once their blocks are checked.

    Scales and zero points are taken as their operand is. A zero point that is a number gets the
    type that a call would give it.
    """
    operands = dict(given)
    for name, operand in given.items():
        if role_of(name).part_of:
            operands[name] = _as_a_part(operand, given)
        elif isinstance(operand, Matrices):
            _check_packing(operand, sizes)
    for name, operand in given.items():
        scales, zeros = given.get(scales_of(name)), given.get(zeros_of(name))
        if isinstance(operand, Matrices) and isinstance(scales, Matrices):
            stand_in = _stand_in(operand, scales, zeros)
            if isinstance(zeros, Number):
                operands[zeros.name] = Number(zeros.name, repr(stand_in.zeros))
    return operands


def _as_a_part(part: Matrices | Number, operands: Mapping[str, Any]) -> Matrices | Number:
    name = whole_of(part.name)
    whole, scales = operands.get(name), operands.get(scales_of(name))
    if not isinstance(whole, Matrices) or not isinstance(scales, Matrices):
        raise ArgumentError(f"{part.name} needs both {name} and {scales_of(name)}")
    if isinstance(part, Number):
        return part
    # A table's size may be known where its operand's is not.
    if [*map(str.lower, part.shape)] != [*map(str.lower, whole.shape)] or len(part.shape) < 2:
        raise ArgumentError(
            f"{part.name} has shape {','.join(part.shape)} and {name} has {','.join(whole.shape)};"
            " they must have one shape, that of a matrix or a stack"
        )
    if not part.block or part.block != scales.block:
        raise ArgumentError(
            f"{part.name} needs a block after its type, as in float32/1x128,"
            " and zero points have that of the scales"
        )
    if (taken := whole.picking) and taken.dimension - len(whole.shape) in (-2, -1):
        sides = (x.block[taken.dimension - len(whole.shape)] for x in (part, whole) if x.block)
        if set(sides) != {1}:
            raise ArgumentError(f"--take {name} picks rows that share their scales or their bytes")
    return replace(part, picking=whole.picking)


def _check_packing(operand: Matrices, sizes: Sizes) -> None:
    name = operand.name
    if operand.dtype not in NIBBLES:
        if operand.block:
            raise ArgumentError(
                f"{name} has a block, which only scales, zero points and 4-bit elements have"
            )
        return
    if operand.block not in _PAIRS or len(operand.shape) < 2:
        raise ArgumentError(
            f"{name} has 4-bit elements, so it is a matrix whose block says which two share a byte:"
            f" {operand.dtype}/1x2 or {operand.dtype}/2x1"
        )
    extent = operand.shape[operand.block.index(2) - 2]
    size = int(extent) if extent.isdecimal() else sizes.get(extent, 0)
    each = size.sizes[:2] if isinstance(size, Span) else size if isinstance(size, tuple) else [size]
    for odd in (x for x in each if x % 2):
        raise ArgumentError(
            f"{name} has two elements in each byte along {extent}, so that cannot be {odd}"
            + "; give its range an even start and step" * isinstance(size, Span)
        )


def _stand_in(values: Matrices, scales: Matrices, zeros: Matrices | Number | None) -> Quantized:
    """A Quantized of one byte in the same format, whose constructor checks that."""
    if scales.dtype == DType.UINT8:
        raise ArgumentTypeError(f"{scales.name} has type uint8; on a line, write {DType.E8M0}")
    is_raw = values.dtype in (*NIBBLES, *UNSIGNED)
    rows, columns = (x or None for x in scales.block)
    counts = 1, 2 if values.dtype in NIBBLES and columns == 1 else 1
    try:
        return Quantized(
            Placeholder((1, 1), DType.UINT8 if is_raw else values.dtype),
            Placeholder(counts, scales.dtype),
            (rows, columns),
            element=values.dtype.value if is_raw else None,
            zeros=zeros.scalar.value
            if isinstance(zeros, Number)
            else zeros and Placeholder(counts, zeros.dtype),
        )
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"in {values.name}, {error}") from None
