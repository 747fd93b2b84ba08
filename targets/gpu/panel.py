"""One k step of a factor in shared memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeVar

from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType

Offset = TypeVar("Offset", int, Int)


class Flip(NamedTuple):
    """The bits of an offset in `mask` are flipped by those that lie `ratio` times higher."""

    mask: int
    ratio: int


Swizzle = tuple[Flip, ...]


def swizzled(offset: Offset, swizzle: Swizzle) -> Offset:
    for mask, ratio in swizzle:
        offset ^= offset // ratio & mask
    return offset


def _unswizzled(offset: Int, swizzle: Swizzle) -> Int:
    """The inverse of `swizzled`. A flip may change bits that flip others. Each round then puts
    right the next lower ones."""
    for mask, ratio in reversed(swizzle):
        flipped = offset
        for _ in range(0, mask.bit_count(), ratio.bit_length() - 1):
            offset = flipped ^ offset // ratio & mask
    return offset


@dataclass(frozen=True)
class Panel:
    """A step of a factor, in rows along `inner` that padding or a swizzle spreads over banks."""

    axis: str
    sizes: Mapping[str, int]
    dtype: DType
    inner: str
    padding_bytes: int = 0
    swizzle: Swizzle = ()

    @property
    def outer(self) -> str:
        return self.axis if self.inner == "k" else "k"

    @property
    def pitch(self) -> int:
        return self.sizes[self.inner] * self.dtype.size + self.padding_bytes

    @property
    def size(self) -> int:
        return self.sizes[self.outer] * self.pitch

    def offset(self, position: Mapping[str, Int | int]) -> Int | int:
        """A position's bytes from the start, before any swizzle."""
        inner, outer = position.get(self.inner, 0), position.get(self.outer, 0)
        return inner * self.dtype.size + outer * self.pitch

    def held_at(self, offset: Int) -> dict[str, Int]:
        """The position whose place is so many bytes from the start."""
        offset = _unswizzled(offset, self.swizzle)
        return {
            self.outer: offset // self.pitch,
            self.inner: offset % self.pitch // self.dtype.size,
        }

    def place(self, stage: Pointer, own: Mapping[str, Int], further: Mapping[str, int]) -> Pointer:
        """The address of the sum of two positions, which have no bit in common.

        A swizzle is linear in the bits. So many accesses share few addresses, and differ in a
        constant.
        """
        start, step = self.offset(own), self.offset(further)
        assert isinstance(start, Int)
        assert isinstance(step, int)
        start, step = swizzled(start, self.swizzle), swizzled(step, self.swizzle)
        mask = reduce(or_, (flip.mask for flip in self.swizzle), 0)
        return stage + (start ^ step & mask) + (step & ~mask)
