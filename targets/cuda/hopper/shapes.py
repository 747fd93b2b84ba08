"""The hopper family's tiles."""

from typing import Literal, NamedTuple

from gemmgen.model.config import HopperConfig

TMA_ALIGNMENT = 16
BLOCK_ROWS = 64
"""Of one wgmma."""
ROW_BYTES = 128
"""Of the widest swizzle. One k step fills a row."""
GRAIN = 16
"""An elastic tile's height is a multiple of this."""
COUNTER_BYTES = 128
"""The workspace starts with the counter of tiles, and then holds any tensor maps."""
MOST_SUMS_IN_A_THREAD = 192


class Shape(NamedTuple):
    """A tile of the product as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    stages: int
    consumers: Literal["cooperative", "pingpong"]
    cluster: int = 1
    elastic: bool = False
    claims: bool = False
    sliced: bool = False

    @property
    def groups(self) -> int:
        """The warpgroups that share it."""
        return self.cluster * (1 if self.consumers == "pingpong" else 2)

    @property
    def sums_in_a_thread(self) -> int:
        return self.down * self.across // (128 * self.groups)


def column_box(config: HopperConfig, columns: int) -> int:
    """How many of wgmma's columns one copy takes, of a factor that is contiguous along k. Short
    boxes follow an edge closely, but each takes the producer some time."""
    if not config.elastic and columns % BLOCK_ROWS == 0:
        return BLOCK_ROWS
    return BLOCK_ROWS // 2 if columns > BLOCK_ROWS else GRAIN if config.elastic else columns


def heights(columns: int) -> range:
    """Those for which an elastic tile has a loop. Below 64 the loads are the limit, so more loops
    would only be more to compile."""
    return range(GRAIN if columns <= BLOCK_ROWS else BLOCK_ROWS, columns + 1, GRAIN)


_FEW_ROWS = (
    Shape(64, 128, 8, "pingpong"),
    Shape(64, 64, 12, "pingpong"),
    Shape(64, 16, 16, "pingpong"),
)
SHAPES = (
    Shape(128, 128, 5, "pingpong"),
    Shape(128, 192, 4, "pingpong"),
    Shape(128, 256, 4, "cooperative"),
    Shape(64, 256, 4, "pingpong"),
    *_FEW_ROWS,
    Shape(128, 128, 8, "pingpong", cluster=2),
    Shape(256, 64, 12, "pingpong", cluster=4),
    Shape(256, 128, 5, "pingpong", cluster=2),
    Shape(256, 192, 5, "pingpong", cluster=2),
    Shape(256, 256, 4, "cooperative", cluster=2),
    Shape(192, 256, 5, "pingpong", cluster=2, elastic=True),
    Shape(128, 256, 6, "pingpong", cluster=2, elastic=True),
    Shape(256, 256, 4, "cooperative", cluster=2, elastic=True),
    Shape(128, 256, 8, "pingpong", cluster=4, elastic=True),
    Shape(192, 128, 5, "pingpong", elastic=True),
    Shape(128, 128, 6, "cooperative", elastic=True),
    Shape(64, 128, 8, "pingpong", elastic=True),
    Shape(32, 64, 16, "pingpong", elastic=True),
    Shape(128, 128, 5, "pingpong", claims=True),
    Shape(192, 256, 5, "pingpong", cluster=2, elastic=True, claims=True),
    Shape(128, 256, 6, "pingpong", cluster=2, elastic=True, claims=True),
    Shape(128, 128, 6, "cooperative", sliced=True),
    Shape(128, 256, 4, "cooperative", sliced=True),
    Shape(64, 64, 12, "pingpong", sliced=True),
)
FP8_SHAPES = (
    Shape(128, 128, 6, "cooperative"),
    Shape(128, 192, 4, "cooperative"),
    Shape(128, 256, 4, "cooperative"),
    Shape(256, 128, 4, "cooperative"),
    Shape(128, 128, 5, "pingpong"),
    *_FEW_ROWS,
)
"""While one warpgroup promotes its sums, only a cooperating one keeps the tensor cores busy."""
