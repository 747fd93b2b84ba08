"""What a reduced output should hold, gathered from the pieces of the float64 result."""

import numpy as np

from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.measure.reference import Bounded
from gemmgen.measure.regions import Region
from gemmgen.model.spec import Spec

# A sum in pairs rounds once for each doubling, and a CPU tile's runs once for each row.
_ROUNDINGS = 64


class Totals:
    """The values and error bounds of one reduced output, as the pieces so far make them.

    `view` has the shape of the output's own, and like it repeats along the reduced axes.
    """

    def __init__(self, spec: Spec, region: Region, stored: np.ndarray) -> None:
        assert spec.epilogue
        operand = region.operand
        reduction = spec.epilogue.reduction(spec.outputs.index(operand))
        self._is_a_sum, self._axes = reduction == ("sum", operand.reduced), operand.reduced
        kind = NUMPY_DTYPES[operand.dtype].kind
        self._epsilon = 0 if kind == "i" else float(np.finfo(NUMPY_DTYPES[operand.dtype]).eps)
        pair = [("value", {"i": np.int64, "c": np.complex128}.get(kind, float)), ("error", float)]
        sizes = zip(region.axes, stored.shape, strict=True)
        kept = np.zeros([1 if operand.repeats_along(x) else size for x, size in sizes], pair)
        if not self._is_a_sum:
            kept["value"] = np.iinfo(np.int64).min if kind == "i" else -np.inf
        strides = [0 if x == 1 else y for x, y in zip(kept.shape, kept.strides, strict=True)]
        self._kept, self.view = kept, np.lib.stride_tricks.as_strided(kept, stored.shape, strides)

    def add(self, piece: np.ndarray, shape: tuple[int, ...], wanted: Bounded) -> None:
        """Takes in a result of that `shape`, which should be `wanted`, at a `piece` of the view."""
        axes = {"n": (-1,), "m": (-2,), "mn": tuple(range(-len(shape), 0))}[self._axes]
        own = piece[*(slice(1 if x in axes else None) for x in range(-piece.ndim, 0))]
        values, errors = (np.broadcast_to(x + 0, shape) for x in wanted)
        join = np.add if self._is_a_sum else np.maximum
        errors = errors + _ROUNDINGS * self._epsilon * abs(values) * self._is_a_sum
        for field, each in (("value", values), ("error", errors)):
            own[field] = join(own[field], join.reduce(each, axes, keepdims=True))

    def compared_with(self, actual: np.ndarray) -> tuple[np.ndarray, Bounded]:
        """The output's own elements, and what they should be."""
        own = actual[*map(slice, self._kept.shape)]
        return own, Bounded(self._kept["value"], self._kept["error"])
