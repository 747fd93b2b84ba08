"""Column-major storage, from leading dimensions and strides that are raised to what fits."""

import re
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gemmgen.cli.flags import Flags
from gemmgen.cli.sizes import LineShape
from gemmgen.cli.values import one_of
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import ROLES
from gemmgen.sketches.extents import packed, times, value_of
from gemmgen.sketches.sketch import Matrices, largest_of

_LARGEST_PITCH = 2**40
_PITCHES_IN_BYTES = {"a": "f", "b": "g"}
"""The letters for half of each group's pitch."""


class Stored(NamedTuple):
    """A BLAS operand in extents: its shape as it enters the product, its pitch and its stride."""

    matrix: tuple[str, str]
    transpose: str
    pitch: str
    stride: str


def stored(flags: Flags, shape: LineShape, letter: str, is_gated: bool) -> Stored:
    """One operand's layout. Pitches that differ by group join the sizes, under its letter."""
    transpose = {"a": flags.trans_a, "b": flags.trans_b}.get(letter, "N").upper()
    one_of(f"--trans{letter.upper()}", transpose, ("N", "T", "C"))
    role = ROLES.get(letter, ROLES["d"])
    first, second = tuple(role.halved(role.axes, is_gated))
    rows, columns = (first, second) if transpose == "N" else (second, first)

    least = np.broadcast_to(
        np.asarray(value_of(rows, largest_of(shape.sizes))), shape.groups * shape.repeats
    )
    least, pitch = least[:: max(shape.repeats, 1)], rows
    given = np.array(shape.for_each(getattr(flags, f"ld{letter}") or [0]))
    if given.max() > _LARGEST_PITCH:
        raise ArgumentError(f"--ld{letter} is {given.max()}; the limit is {_LARGEST_PITCH}")
    if least.size and given.any() and (given >= least).any():
        pitches = shape.column(np.maximum(given, least).tolist())
        pitch = str(pitches) if isinstance(pitches, int) else letter
        shape.sizes.update({} if isinstance(pitches, int) else {letter: pitches})

    stride, strides = times(pitch, columns), getattr(flags, f"stride_{letter}")
    if strides and shape.mode in ("strided", "ragged"):
        is_large = strides[0] >= np.max(np.asarray(value_of(stride, largest_of(shape.sizes))))
        stride = str(strides[0]) if flags.any_stride or is_large else stride
    return Stored((first, second), transpose, pitch, stride)


def matrices(name: str, dtype: DType, layout: Stored, shape: LineShape) -> Matrices:
    """The operand for one of A to E.

    A strided batch of one has no batch axis, nor has a shared factor.
    """
    block: tuple[int, ...] = ()
    if dtype in NIBBLES:
        block = (2, 1) if layout.transpose == "N" else (1, 2)
        layout = _in_bytes(name, layout, shape)
    strides = ("1", layout.pitch) if layout.transpose == "N" else (layout.pitch, "1")
    if shape.mode in ("array", "grouped"):
        return Matrices(name, dtype, "table", layout.matrix, strides, block=block)
    if shape.split:
        has_batch = "p" in ROLES.get(name, ROLES["d"]).ragged_axes(shape.split)
    else:
        has_batch = shape.sizes["p"] != 1 and (layout.stride != "0" or name != "b")
    batch = ("p",) * has_batch, (layout.stride,) * has_batch
    return Matrices(name, dtype, "array", batch[0] + layout.matrix, batch[1] + strides, block=block)


def blocks(
    name: str, dtype: DType, block: tuple[int, int], factor: Matrices, layout: Stored
) -> Matrices:
    """A value for each of a factor's blocks, in the factor's order and with no padding."""
    rows, columns = layout.matrix
    strides = ("1", rows) if layout.transpose == "N" else (columns, "1")
    batch = ("0" if x == "0" else times(rows, columns) for x in factor.strides[:-2])
    return replace(factor, name=name, dtype=dtype, strides=(*batch, *strides), block=block)


def _in_bytes(name: str, layout: Stored, shape: LineShape) -> Stored:
    """The layout of 4-bit elements in bytes, from the flags' counts of elements.

    An extent that is the least already follows the block.
    """

    def half(flag: str, count: int) -> int:
        if count % 2:
            raise ArgumentError(
                f"{flag} is {count}, but two elements share a byte; it must be even"
            )
        return count // 2

    def halved(flag: str, extent: str) -> str:
        return re.sub(r"^[0-9]+", lambda x: str(half(flag, int(x[0]))), extent)

    pitch = halved(f"--ld{name}", layout.pitch)
    if isinstance(each := shape.sizes.get(name), tuple):
        pitch = _PITCHES_IN_BYTES[name]
        shape.sizes[pitch] = tuple(half(f"--ld{name}", x) for x in each)
    return layout._replace(pitch=pitch, stride=halved(f"--stride_{name}", layout.stride))


def vector(name: str, dtype: DType, axis: str, shape: LineShape, stride: int = 0) -> Matrices:
    """A value for each row or column, which problems share unless they are a `stride` apart."""
    if shape.mode == "grouped":
        return Matrices(name, dtype, "table", (axis,), ("1",))
    matrix = ("m", "1") if axis == "m" else ("1", "n")
    if stride and shape.sizes["p"] != 1:
        return Matrices(name, dtype, "array", ("p", *matrix), (str(stride), "1", "1"))
    return Matrices(name, dtype, "array", matrix, ("1", "1"))


def row_values(name: str, dtype: DType, d: Matrices, shape: LineShape) -> Matrices:
    """A reduced output with a value for each of D's rows."""
    if d.storage == "table":
        return Matrices(name, dtype, "table", ("m", "1"), ("1", "0"))
    letters = ROLES["d"].ragged_axes(shape.split) if shape.split else "".join(d.shape)
    kept = tuple("p" * (shape.split == "n") + letters.replace("n", ""))
    return Matrices(name, dtype, "array", kept, packed(kept))
