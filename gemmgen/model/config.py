"""A configuration: the kernel family, its tile and the parts it is made of."""

from typing import Literal, NamedTuple

from msgspec import Struct


class Tile(NamedTuple):
    """The block of the output that one worker computes, and the depth of one step along k."""

    m: int
    n: int
    k: int

    def size(self, axis: str) -> int:
        return self["mnk".index(axis)]

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class CpuConfig(Struct, frozen=True, tag="cpu"):
    """Packed register tiles inside a tile that is sized for the cache."""

    tile: Tile

    def __str__(self) -> str:
        return f"cpu-{self.tile}"


class HopperConfig(Struct, frozen=True, tag="hopper"):
    """TMA loads into a ring of up to `stages` steps, and wgmma.

    The two consumer warpgroups share each tile (cooperative) or take tiles in turn (pingpong).
    With `paired_reads`, the epilogue loads two adjacent elements of its inputs at once.
    """

    tile: Tile
    stages: int
    consumers: Literal["cooperative", "pingpong"]
    storer: Literal["tma", "elements"]
    paired_reads: bool = False

    def __str__(self) -> str:
        parts = f"{self.tile}-{self.stages}-{self.consumers}-{self.storer}"
        return f"hopper-{parts}" + "-paired" * self.paired_reads


Config = CpuConfig | HopperConfig
