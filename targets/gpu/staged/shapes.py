"""The staged family's tiles."""

from typing import NamedTuple

from gemmgen.model.config import Tile
from gemmgen.model.dtypes import DType
from gemmgen.model.spec import Spec
from gemmgen.targets.chip import CudaChip, GpuChip

THIN_ROWS = 4
_SMALL_SHARE = 32


class Shape(NamedTuple):
    """A tile as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    depth: int
    warps: tuple[int, int]
    stages: int = 2
    pipelined: bool = False

    def tile(self, spec: Spec) -> Tile:
        """A gate doubles the sums, the panels along n and the slabs across. So the sides along
        those are halved, or else the other, unless a warp's share of them is small."""
        sizes = {spec.down: self.down, spec.across: self.across}
        if spec["b"].gate:
            warps = dict(zip(sizes, self.warps, strict=True))
            large = [axis for axis in sizes if sizes[axis] // warps[axis] > _SMALL_SHARE]
            for axis in [x for x in large if x in ("n", spec.across)] or large:
                sizes[axis] //= 2
        return Tile(k=self.depth, **sizes)


_NVIDIA = {
    DType.INT8: (
        Shape(128, 128, 64, (2, 2), 4),
        Shape(64, 64, 128, (2, 2), 3),
        Shape(64, 64, 64, (2, 2), 3),
        Shape(32, 32, 64, (1, 1), 2),
    ),
    DType.FLOAT16: (
        Shape(128, 128, 32, (2, 2), 4),
        Shape(64, 64, 64, (2, 2), 3),
        Shape(64, 64, 32, (2, 2), 3),
        Shape(32, 32, 32, (1, 1), 2),
    ),
    # A loop of over 1024 FMA instructions runs slower, so the larger shares take shorter steps.
    DType.FLOAT32: (
        Shape(128, 256, 8, (2, 4), 4, True),
        Shape(128, 128, 8, (2, 2), 4, True),
        Shape(64, 128, 16, (2, 2), 3, True),
        Shape(64, 64, 16, (2, 1), 3, True),
        Shape(64, 64, 16, (2, 2), 2),
        Shape(32, 32, 32, (2, 1), 3),
        Shape(32, 32, 16, (1, 1), 2),
        Shape(THIN_ROWS, 32, 64, (1, 1), 3),
    ),
    DType.FLOAT64: (
        Shape(128, 64, 16, (2, 2), 3, True),
        Shape(64, 64, 16, (2, 2), 3, True),
        Shape(32, 64, 16, (1, 2), 2),
        Shape(32, 32, 16, (2, 1), 3),
        Shape(32, 32, 8, (1, 1), 2),
        Shape(THIN_ROWS, 32, 32, (1, 1), 3),
    ),
    DType.COMPLEX64: (
        Shape(64, 64, 8, (2, 2), 4, True),
        Shape(32, 64, 16, (2, 2), 3, True),
        Shape(32, 32, 16, (2, 2), 3, True),
        Shape(16, 16, 16, (1, 1), 2),
        Shape(THIN_ROWS, 32, 32, (1, 1), 3),
    ),
    DType.COMPLEX128: (
        Shape(32, 32, 8, (2, 2), 4, True),
        Shape(32, 32, 16, (2, 2), 2),
        Shape(16, 16, 16, (1, 2), 3),
        Shape(THIN_ROWS, 32, 16, (1, 1), 3),
    ),
}
# Two stages, and the row storer's slabs, must fit in 64 KiB.
_WAVES_OF_64 = {
    DType.INT8: (Shape(128, 128, 64, (2, 2)), Shape(64, 64, 64, (2, 2)), Shape(32, 32, 64, (1, 1))),
    DType.FLOAT16: (
        Shape(128, 128, 32, (2, 2)),
        Shape(64, 64, 64, (2, 2)),
        Shape(32, 32, 32, (1, 1)),
    ),
    DType.FLOAT32: (
        Shape(128, 128, 16, (2, 2)),
        Shape(64, 64, 16, (2, 2)),
        Shape(32, 32, 16, (1, 1)),
    ),
    DType.FLOAT64: (
        Shape(128, 64, 16, (2, 2)),
        Shape(64, 64, 16, (2, 2)),
        Shape(32, 32, 8, (1, 1)),
    ),
    DType.COMPLEX64: (Shape(64, 64, 16, (2, 2)), Shape(16, 16, 8, (1, 1))),
    DType.COMPLEX128: (Shape(32, 32, 16, (2, 2)), Shape(16, 16, 8, (1, 1))),
}
_WAVES_OF_32 = {
    DType.INT8: (Shape(128, 64, 32, (2, 2)), Shape(64, 64, 32, (2, 2)), Shape(32, 32, 32, (1, 1))),
    DType.FLOAT16: (
        Shape(128, 64, 32, (2, 2)),
        Shape(64, 64, 32, (2, 2)),
        Shape(32, 32, 16, (1, 1)),
    ),
    DType.FLOAT32: (
        Shape(128, 128, 16, (4, 2)),
        Shape(64, 64, 16, (2, 2)),
        Shape(32, 32, 8, (1, 1)),
    ),
    DType.FLOAT64: (Shape(64, 32, 8, (2, 2)), Shape(16, 16, 8, (1, 1))),
    DType.COMPLEX64: (Shape(64, 32, 8, (2, 2)), Shape(16, 16, 8, (1, 1))),
    DType.COMPLEX128: (Shape(32, 32, 8, (2, 2)), Shape(16, 16, 4, (1, 1))),
}


def shapes(chip: GpuChip, dtype: DType, wide: bool = False) -> tuple[Shape, ...]:
    amd = _WAVES_OF_64 if chip.warp_size == 64 else _WAVES_OF_32
    like = {1: DType.INT8, 2: DType.FLOAT16}.get(dtype.size, dtype)
    every = (_NVIDIA if isinstance(chip, CudaChip) else amd)[like]
    # A wide sum takes two registers, and its step's a third.
    return tuple(x for x in every if not wide or x.down // x.warps[0] <= _SMALL_SHARE)
