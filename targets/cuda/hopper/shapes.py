"""The hopper family's tiles."""

from typing import Literal, NamedTuple

TMA_ALIGNMENT = 16
BLOCK_ROWS = 64
"""Of one wgmma."""
ROW_BYTES = 128
"""Of the widest swizzle. One k step fills a row."""
MOST_SUMS_IN_A_THREAD = 192


class Shape(NamedTuple):
    """A tile of the product as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    stages: int
    consumers: Literal["cooperative", "pingpong"]

    @property
    def sums_in_a_thread(self) -> int:
        return self.down * self.across // (128 if self.consumers == "pingpong" else 256)


_FEW_ROWS = (
    Shape(64, 128, 8, "pingpong"),
    Shape(64, 64, 12, "pingpong"),
    Shape(64, 16, 16, "pingpong"),
)
SHAPES = (
    Shape(128, 128, 5, "pingpong"),
    Shape(128, 192, 5, "pingpong"),
    Shape(128, 256, 4, "cooperative"),
    Shape(64, 256, 4, "pingpong"),
    *_FEW_ROWS,
)
FP8_SHAPES = (
    Shape(128, 128, 6, "cooperative"),
    Shape(128, 192, 5, "cooperative"),
    Shape(128, 256, 4, "cooperative"),
    Shape(256, 128, 4, "cooperative"),
    Shape(128, 128, 5, "pingpong"),
    *_FEW_ROWS,
)
"""While one warpgroup promotes its sums, only a cooperating one keeps the tensor cores busy."""
