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


class _Parts(Struct, frozen=True):
    """What shared code asks of every configuration. A family that has such a part makes it a field.

    One that is `scaled` multiplies the codes of two 8-bit factors, and applies their blocks' scales
    to the sums. These defaults have no annotations, so that they are no fields.
    """

    sliced = wide = scaled = False
    repacked = ""


class CpuConfig(_Parts, frozen=True, tag="cpu"):
    """Packed register tiles inside a tile that is sized for the cache.

    With `sliced`, several threads share each tile's sum along k. With `wide`, int8's sums have 64
    bits. With an `atom`, narrow factors are multiplied as they are, and not as float32.
    """

    tile: Tile
    sliced: bool = False
    wide: bool = False
    atom: str = ""

    def __str__(self) -> str:
        atom = f"-{self.atom}" * bool(self.atom)
        return f"cpu-{self.tile}{atom}" + "-sliced" * self.sliced + "-wide" * self.wide


class TinyCpuConfig(_Parts, frozen=True, tag="cpu-tiny"):
    """The tile is a whole problem, or with `in_strips` some of its rows.

    With several `lanes`, a vector holds one element of that many problems, and the `adjacent`
    operands have those side by side in memory.
    """

    tile: Tile
    lanes: int = 1
    adjacent: tuple[str, ...] = ()
    in_strips: bool = False

    def __str__(self) -> str:
        lanes = f"-{self.lanes}lanes" * (self.lanes > 1)
        return f"cpu-tiny-{self.tile}{lanes}" + "-strips" * self.in_strips


class SmallCpuConfig(_Parts, frozen=True, tag="cpu-small"):
    """A worker takes whole problems of any size, and reads their factors in place."""

    tile: Tile

    def __str__(self) -> str:
        return f"cpu-small-{self.tile}"


class HopperConfig(_Parts, frozen=True, tag="hopper"):
    """TMA loads into a ring of up to `stages` steps, and wgmma.

    The two consumer warpgroups share each tile (cooperative) or take tiles in turn (pingpong).
    With `paired_reads`, the epilogue loads two adjacent elements of its inputs at once, and with
    `loads_inputs` TMA brings it whole matrices. The name omits that, as no problem has a choice.
    The `repacked` factors are first copied to aligned rows in the workspace.

    A `cluster` of blocks shares each tile, and loads one of its factors only once. An `elastic`
    tile is at most as high as `tile`, and only as high as a problem needs. With `claims`, blocks
    take tiles from a counter. With `sliced`, several share each tile's sum along k.
    """

    tile: Tile
    stages: int
    consumers: Literal["cooperative", "pingpong"]
    storer: Literal["tma", "bulk", "rows"]
    paired_reads: bool = False
    repacked: str = ""
    cluster: int = 1
    elastic: bool = False
    claims: bool = False
    sliced: bool = False
    loads_inputs: bool = False
    scaled: bool = False

    def __str__(self) -> str:
        return (
            f"hopper-{self.tile}-{self.stages}-{self.consumers}-{self.storer}"
            + "-paired" * self.paired_reads
            + _repacking(self.repacked)
            + f"-{self.cluster}blocks" * (self.cluster > 1)
            + "-elastic" * self.elastic
            + "-claimed" * self.claims
            + "-scaled" * self.scaled
            + "-sliced" * self.sliced
        )


class StagedConfig(_Parts, frozen=True, tag="staged"):
    """Copies into a ring of up to `stages` steps, shared by `warps` warps down and across.

    A's and B's rows start on multiples of `alignments` bytes, once the `repacked` ones are in the
    workspace. With `sliced`, several blocks share each tile's sum along k. With `prefetches`, a
    block asks for the first several steps at once. In one that is `pipelined`, the end of each
    step waits in registers, to be multiplied while the next is read. With `wide`, int8's sums have
    64 bits. One that is `buffered` loads each step into registers while it multiplies the one
    before, on a chip that would otherwise copy straight to shared memory. One that is `roomy` takes
    more shared memory than some cards have that run its target's code.
    """

    tile: Tile
    warps: tuple[int, int]
    stages: int
    alignments: tuple[int, int]
    repacked: str = ""
    sliced: bool = False
    prefetches: bool = False
    pipelined: bool = False
    wide: bool = False
    buffered: bool = False
    scaled: bool = False
    roomy: bool = False

    def __str__(self) -> str:
        warps, alignments = "x".join(map(str, self.warps)), ",".join(map(str, self.alignments))
        parts = f"{self.tile}-{self.stages}-{warps}warps-aligned{alignments}"
        return (
            f"staged-{parts}"
            + _repacking(self.repacked)
            + "-sliced" * self.sliced
            + "-prefetched" * self.prefetches
            + "-pipelined" * self.pipelined
            + "-wide" * self.wide
            + "-buffered" * self.buffered
            + "-scaled" * self.scaled
            + "-roomy" * self.roomy
        )


class Run(NamedTuple):
    """An operand's elements are adjacent along `axes`, from the innermost out, and move `width`
    bytes at a time. With `is_common`, all problems have the same ones."""

    operand: str
    axes: str
    width: int
    is_common: bool


class TinyConfig(_Parts, frozen=True, tag="tiny"):
    """A block takes a tile of each of `problems` problems, and a thread `thread_tile` (m by n).

    The tile spans the `exact` axes. `inner_batch` is the size of the second of two batch axes,
    if the block takes it whole. With `sliced`, a long segment is shared among several places.
    """

    tile: Tile
    exact: str
    problems: int
    inner_batch: int
    thread_tile: tuple[int, int]
    runs: tuple[Run, ...]
    sliced: bool = False

    def __str__(self) -> str:
        each = "x".join(map(str, self.thread_tile))
        return f"tiny-{self.tile}-{self.problems}problems-{each}" + "-sliced" * self.sliced


class DotsConfig(_Parts, frozen=True, tag="dots"):
    """Threads share a small tile's sum along k, and each takes `tile.k` terms at a time.

    A load of A or B takes `widths` bytes. With `sliced`, several blocks share each sum. With
    `wide`, int8's sums have 64 bits.
    """

    tile: Tile
    widths: tuple[int, int]
    sliced: bool = False
    wide: bool = False

    def __str__(self) -> str:
        widths = ",".join(map(str, self.widths))
        return f"dots-{self.tile}-loads{widths}" + "-sliced" * self.sliced + "-wide" * self.wide


class StreamedConfig(_Parts, frozen=True, tag="streamed"):
    """A warp takes a tile of one row, and loads `tile.k` rows of B at a time."""

    tile: Tile

    def __str__(self) -> str:
        return f"streamed-{self.tile}"


Config = (
    CpuConfig
    | TinyCpuConfig
    | SmallCpuConfig
    | HopperConfig
    | StagedConfig
    | TinyConfig
    | DotsConfig
    | StreamedConfig
)


def _repacking(factors: str) -> str:
    return f"-repacked_{factors}" if factors else ""
