"""Tensors with no memory, on which a function is run to write its script."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from gemmgen.arrays.array import packed_strides

Shape = tuple[int, ...]


class Unscripted(Exception):
    """The function did what no script holds, so it must be run each time."""


class Owner(Protocol):
    """Whoever writes the script."""

    device: torch.device

    def empty(self, shape: Shape, dtype: torch.dtype) -> StandIn: ...

    def note_step(self, function: Callable[..., object], *arguments: Any) -> None: ...

    def note_launch(self, prepare: Any, tensors: Mapping[str, StandIn]) -> None: ...


class Address(NamedTuple):
    """So many bytes into one of a script's tensors."""

    tensor: int
    offset: int


class StandIn:
    """A view of one of a script's tensors. Its sizes, strides and offset may be Recorded.

    It has only those methods of a tensor that scripts need. One that `is_whole` has each of that
    tensor's elements once.
    """

    def __init__(
        self,
        owner: Owner,
        dtype: torch.dtype,
        address: Address,
        shape: Sequence[int],
        strides: Sequence[int],
        is_whole: bool = True,
    ) -> None:
        self.owner, self.dtype, self.address, self.is_whole = owner, dtype, address, is_whole
        self.shape, self._strides, self.device = tuple(shape), tuple(strides), owner.device
        self.is_cpu, self.is_cuda = self.device.type == "cpu", self.device.type == "cuda"

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return prod(self.shape)

    def stride(self) -> Shape:
        return self._strides

    def detach(self) -> StandIn:
        return self

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> StandIn:
        return self.owner.empty(_sizes(shape), dtype or self.dtype)

    @property
    def mT(self) -> StandIn:
        *batch, rows, columns = range(self.dim())
        return self.permute(*batch, columns, rows)

    def permute(self, *axes: int) -> StandIn:
        return self._with([self.shape[x] for x in axes], [self._strides[x] for x in axes])

    def squeeze(self, axis: int) -> StandIn:
        return self.permute(*(x for x in range(self.dim()) if x != axis or self.shape[x] != 1))

    def expand(self, *sizes: int) -> StandIn:
        missing = len(sizes) - self.dim()
        for new, old in zip(sizes[missing:], self.shape, strict=True):
            if new != -1 and new != old and old != 1:
                raise Unscripted
        each = zip(sizes, (1,) * missing + self.shape, (0,) * missing + self._strides, strict=True)
        kept = [(old, step) if new == -1 or new == old else (new, 0) for new, old, step in each]
        return self._with([x for x, _ in kept], [x for _, x in kept], is_whole=False)

    def view(self, *sizes: Any) -> StandIn:
        shape = self._completed(_sizes(sizes))
        if (strides := self._strides_for(shape)) is None:
            raise Unscripted
        return self._with(shape, strides)

    def reshape(self, *sizes: Any) -> StandIn:
        shape = self._completed(_sizes(sizes))
        return (self.contiguous() if self._strides_for(shape) is None else self).view(shape)

    def contiguous(self) -> StandIn:
        each = zip(self.shape, self._strides, packed_strides(self.shape, 1), strict=True)
        if all(own == packed or size == 1 for size, own, packed in each):
            return self
        copy = self.new_empty(self.shape)
        self.owner.note_step(torch.Tensor.copy_, copy, self)
        return copy

    def __getitem__(self, index: Any) -> StandIn:
        """Indexes by None, an ellipsis, and slices with no step that lie within their axes."""
        parts = [*index] if type(index) is tuple else [index]
        at = next((i for i, x in enumerate(parts) if x is ...), len(parts))
        parts[at : at + 1] = [slice(None)] * (self.dim() - sum(type(x) is slice for x in parts))
        axes = zip(self.shape, self._strides, strict=True)
        shape, strides, offset, is_whole = [], [], 0, True
        for part in parts:
            if part is not None and (type(part) is not slice or part.step is not None):
                raise Unscripted
            size, stride = (1, 1) if part is None else next(axes)
            if part is not None and (part.start is not None or part.stop is not None):
                start = 0 if part.start is None else part.start
                stop = size if part.stop is None else part.stop
                if not 0 <= start <= stop <= size:
                    raise Unscripted
                size, offset, is_whole = stop - start, offset + start * stride, False
            shape.append(size)
            strides.append(stride)
        return self._with(shape, strides, offset, is_whole)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Unscripted

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unscripted

    def _with(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0, is_whole: bool = True
    ) -> StandIn:
        address = self.address._replace(offset=self.address.offset + offset * self.dtype.itemsize)
        return StandIn(self.owner, self.dtype, address, shape, strides, is_whole and self.is_whole)

    def _completed(self, shape: Shape) -> Shape:
        """The shape, with the size that a -1 stands for."""
        is_open = [type(x) is int and x == -1 for x in shape]
        known = prod(x for x, y in zip(shape, is_open, strict=True) if not y)
        each = zip(shape, is_open, strict=True)
        shape = tuple(self.numel() // known if y else x for x, y in each)
        # No later check would see that a kernel writes past a result of this shape.
        if prod(shape) != self.numel():
            raise Unscripted
        return shape

    def _strides_for(self, shape: Shape) -> list[int] | None:
        """The strides of a view of that shape, or None if there is no such view.

        Each new axis must lie within a run of old ones that one stride steps through.
        """
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self._strides, strict=True):
            if size != 1:
                is_joined = bool(runs) and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if is_joined else size, stride))
        strides, length, step, covered = list[int](), 1, 1, 1
        for size in reversed(shape):
            if size != 1 and covered == length:
                (length, step), covered = runs.pop(), 1
            strides.insert(0, step * covered)
            if (covered := covered * size) > length:
                return None
        return strides


def _sizes(given: tuple[Any, ...]) -> Shape:
    """The sizes that a tensor's method was given, one by one or as a tuple."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple) else given
