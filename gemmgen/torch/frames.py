"""Where a call's operands lie in its result, for the work that is done outside its kernel."""

from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.calls.shapes import ragged_split
from gemmgen.model.formula import COLUMN, PROBLEM, Index, Reduction
from gemmgen.torch.picking import gather, gathered, scatter
from gemmgen.torch.registry import define

LIVE = "live"
"""An operand that says whether each element lies before the last offset."""


class Frame(NamedTuple):
    """A result's `shape`, which ends in those of m and n that are in `matrix`.

    There are `offsets` only if they cut one of those, which is then the `split`.
    """

    shape: tuple[Any, ...]
    matrix: str = "mn"
    offsets: Tensor | None = None
    split: str = ""

    @staticmethod
    def of(shape: tuple[Any, ...], a: tuple[Any, ...], b: tuple[Any, ...], offsets: Any) -> "Frame":
        """The Frame of a result of that `shape`, from factors of the shapes `a` and `b`."""
        if offsets is not None and (split := ragged_split(a, b)) != "k":
            return Frame(shape, "mn", offsets, split)
        return Frame(shape, "m" * (len(a) > 1) + "n" * (len(b) > 1))

    @staticmethod
    def of_a_contraction(shape: tuple[Any, ...]) -> "Frame":
        return Frame(shape, "mn"[max(2 - len(shape), 0) :])

    @property
    def batch(self) -> tuple[Any, ...]:
        if self.offsets is not None:
            return tuple(self.offsets.shape)
        return tuple(self.shape[: len(self.shape) - len(self.matrix)])

    def as_extra(self, scale: Any) -> Any:
        """A scalar or a scale, in the shape that an extra with its values would have."""
        if not isinstance(x := gathered(scale), Tensor):
            return x
        if x.numel() == 1:
            return x.reshape(())
        if x.shape == self.batch:
            return x[(..., *[None] * len(self.matrix))]
        return x.squeeze([i - 2 for i, axis in enumerate("mn") if axis not in self.matrix])

    def spread(self, x: Any, like: Tensor) -> Any:
        """An extra, as a number or as a tensor that broadcasts against the result."""
        if x is LIVE:
            return self.is_live()
        if isinstance(x, Index):
            return self._index(x, like)
        if not isinstance(x := gathered(x), Tensor) or self.offsets is None or x.dim() < 3:
            return x
        if x.shape[0] == 1:
            return x[0]
        if self.split == "m":
            return gather(x[:, 0], self.groups())
        if x.shape[2] == 1:
            return gather(x[..., 0], self.groups()).mT
        return x.gather(0, self.groups().clamp(max=x.shape[0] - 1)[None, None])[0]

    def collected(self, gradient: Tensor, shape: tuple[Any, ...]) -> Tensor:
        """The gradient of an extra of that shape, given that of its `spread`."""
        if self.offsets is None or len(shape) < 3:
            return gradient.sum_to_size(shape)
        groups, rows, columns = shape
        if groups == 1:
            return gradient.sum_to_size(rows, columns)[None]
        if self.split == "m":
            by_row = gradient.sum_to_size(self.shape[0], columns)
            return scatter(by_row, self.groups(), groups)[:, None]
        by_column = gradient.sum_to_size(rows, self.shape[1])
        if columns == 1:
            return scatter(by_column.mT, self.groups(), groups)[..., None]
        return torch.where(self.groups() == counting(gradient, groups)[:, None, None], by_column, 0)

    def reduced_shape(self, axis: str) -> tuple[Any, ...]:
        if axis == "mn":
            return ()
        batch = self.batch if axis == self.split else self.shape[:-2]
        return *batch, *(self.shape[-1:] if axis == "m" else self.shape[-2:-1])

    def reduced(self, values: Tensor, reduction: Reduction) -> Tensor:
        """Reduces values as the kernel does. They must be zero past the last offset."""
        function, axis = reduction
        if function == "max" and self.split:
            values = torch.where(self.is_live(), values, -inf)
        if axis == self.split:
            (count,), groups, rows = self.batch, self.groups(), values if axis == "m" else values.mT
            if function == "sum":
                return scatter(rows, groups, count)
            least = rows.new_full((count + 1, rows.shape[1]), -inf)
            return least.scatter_reduce(0, groups[:, None].expand_as(rows), rows, "amax")[:count]
        axes = [] if axis == "mn" else ["mn".index(axis) - 2]
        if function == "sum" or not values.numel():
            return values.sum(axes) if function == "sum" else values.sum(axes) - inf
        return values.amax(axes)

    def unreduced(self, x: Tensor, axis: str) -> Tensor:
        """Each reduced value, at every element that went into it."""
        if axis == self.split:
            return gather(x, self.groups()) if axis == "m" else gather(x, self.groups()).mT
        return (x if axis == "mn" else x.unsqueeze("mn".index(axis) - 2)).expand(self.shape)

    def at_the_maxima(self, gradient: Tensor, values: Tensor, axis: Any) -> Tensor:
        """The gradient of values, given that of their maxima. As in PyTorch, ties share it."""
        is_largest = values == self.unreduced(self.reduced(values, Reduction("max", axis)), axis)
        is_largest = is_largest & self.is_live() if self.split else is_largest
        ties = self.reduced(is_largest.to(values.dtype), Reduction("sum", axis)).clamp(min=1)
        return torch.where(is_largest, self.unreduced(gradient / ties, axis), 0)

    def is_live(self) -> Tensor:
        assert self.offsets is not None
        axis = "mn".index(self.split) - 2
        return before_the_end(self.offsets, self.shape[axis], axis)

    def groups(self) -> Tensor:
        """For each place along the split, its group. Past the last offset that is their count."""
        assert self.offsets is not None
        return groups_of(self.offsets, self.shape["mn".index(self.split)])

    def _index(self, index: Index, like: Tensor) -> Any:
        if index is PROBLEM and self.offsets is not None:
            return self.groups().unsqueeze(-1 if self.split == "m" else 0)
        if index is PROBLEM:
            return counting(like, prod(self.batch)).view(self.batch + (1,) * len(self.matrix))
        if (axis := "n" if index is COLUMN else "m") not in self.matrix:
            return 0
        after = len(self.matrix) - 1 - self.matrix.index(axis)
        return counting(like, self.shape[-1 - after])[(..., *[None] * after)]


def _groups_of(offsets: Tensor, length: int) -> Tensor:
    places = torch.arange(length, device=offsets.device)
    return torch.searchsorted(offsets.long().cummax(0).values, places, right=True)


# An operator of its own, since DTensor has no rule for searchsorted.
groups_of = define(
    "_groups(Tensor offsets, SymInt length) -> Tensor",
    _groups_of,
    lambda offsets, length: offsets.new_empty(length, dtype=torch.int64),
)


def counting(like: Tensor, count: Any) -> Tensor:
    """torch.arange, as a tensor of `like`'s subclass."""
    return like.new_ones(count, dtype=torch.int64).cumsum(0) - 1


def before_the_end(offsets: Tensor, length: Any, axis: int) -> Tensor:
    """Whether each place along the last axis, or the one before, lies before the last offset.

    Any further axes of `offsets` come first.
    """
    last = offsets.amax(-1, keepdim=True) if offsets.shape[-1] else 0
    return (offsets.new_ones(length).cumsum(0) <= last).unsqueeze(-1 if axis == -2 else -2)
