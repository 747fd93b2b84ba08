"""Sizes and strides, written as products of a number and letters: `64`, `m`, `kn`, `2n`.

m, n and k are the product's, p to w the batch's, and h is half of n. In a table, a capital is a
size that only the device knows, and x a stride that is not given. Strides count elements, or with
a B at the end bytes. Where an operand has a block, its shape counts positions and its strides step
by what is stored, so in those a letter stands for the number of blocks along its axis.
With segments, q counts the products. In a table of those, `3_5_4` is a size for each entry.
"""

import re
from collections.abc import Mapping

import numpy as np

from gemmgen.arrays.array import blocks_in
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import WHOLE
from gemmgen.model.spec import BATCH_AXES

UNKNOWN = "x"
Values = Mapping[str, int | tuple[int, ...] | None]
"""By letter: a size, one for each problem, or None if only the device knows them."""

_PRODUCT = re.compile(rf"(-?[0-9]+)?([a-w{BATCH_AXES}]*)(B?)")
_EACH = re.compile(r"[0-9]{1,10}(_[0-9]{1,10})+")


def value_of(extent: str, sizes: Values, element: int | None = None) -> int | np.ndarray | None:
    """An extent's value at these sizes, or None if only the device knows it.

    Given the size of an `element` it is a stride, in bytes, in which a size of 0 counts as 1.
    """
    if extent in (UNKNOWN, *"MNKH"):
        return None
    if _EACH.fullmatch(extent):
        each = np.array(extent.split("_"), np.int64)
        return (each + (each == 0)) * element if element else each
    number, letters, in_bytes = _parts(extent)
    value: int | np.ndarray = number * (element if element and not in_bytes else 1)
    for letter in letters:
        known = "n" if letter == "h" else letter
        if known not in sizes:
            raise ArgumentError(f"{extent!r} has the letter {letter}, which stands for no size")
        if (given := sizes[known]) is None:
            return None
        size = np.array(given, np.int64) if isinstance(given, tuple) else given
        size = size // 2 if letter == "h" else size
        value = value * (size + (size == 0) if element else size)
    return value


def times(left: str, right: str) -> str:
    (first, some, _), (second, more, _) = _parts(left), _parts(right)
    letters = "".join(sorted(some + more, key=f"abcde{BATCH_AXES}mknh".index))
    return letters if letters and first * second == 1 else f"{first * second}{letters}"


def stride_of(in_bytes: int, element: int) -> str:
    return f"{in_bytes}B" if in_bytes % element else str(in_bytes // element)


def in_blocks(sizes: Values, shape: tuple[str, ...], block: tuple[int, ...]) -> Values:
    """The letters' values as counts of blocks, for an operand whose last two axes have those."""
    found = dict(sizes)
    for extent, side in zip(shape[-2:], block, strict=False):
        letter, width = ("n", 2) if extent == "h" else (extent, 1)
        if side == WHOLE:
            found[letter] = width
        elif isinstance(size := sizes.get(letter), tuple):
            found[letter] = tuple(blocks_in(x // width, side) * width for x in size)
        elif size is not None:
            found[letter] = blocks_in(size // width, side) * width
    return found


def stored_shape(shape: tuple[str, ...], block: tuple[int, ...]) -> tuple[str, ...]:
    """The shape, with each fixed size of a blocked axis as its number of blocks."""
    own = zip(shape[-2:], block, strict=False)
    counts = [str(blocks_in(int(x), side)) if x.isdecimal() else x for x, side in own]
    return *shape[: len(shape) - len(counts)], *counts


def packed(shape: tuple[str, ...], block: tuple[int, ...] = ()) -> tuple[str, ...]:
    """Row-major strides."""
    strides, step = [], "1"
    for size in reversed(stored_shape(shape, block)):
        strides.append(step)
        if "_" in step + size:
            step = size if step == "1" else UNKNOWN
        else:
            step = UNKNOWN if step == UNKNOWN or size.isupper() else times(step, size)
    return tuple(reversed(strides))


def listed(sizes: int | np.ndarray) -> str:
    return "_".join(map(str, np.atleast_1d(sizes).tolist()))


def _parts(extent: str) -> tuple[int, str, bool]:
    if not extent or not (match := _PRODUCT.fullmatch(extent)):
        raise ArgumentError(f"{extent!r} is not a size or a stride, such as 64, m or 2kn")
    return int(match[1] or 1), match[2], bool(match[3])
