"""The hopper family's tiles, the boxes and images in which they move, and its grid."""

from collections.abc import Sequence
from math import gcd
from typing import Literal, NamedTuple

import msgspec

from gemmgen.model import facts, fields
from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import Facts
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import LONGEST_MAPPED_STRIDE, WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import Size, divided_up, divides, is_at_most, least, most
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.geometry import can_copy, can_slice, copied_bytes, slicing_grid, sums_bytes

TMA_ALIGNMENT = 16
BLOCK_ROWS = 64  # The rows of one wgmma.
ROW_BYTES = 128  # A row of the widest swizzle, which one k step fills.
DEPTH_BYTES = 32  # What one wgmma takes of such a row.
UNIT_BYTES, WORDS_IN_A_UNIT = 16, 4  # What a swizzle moves whole.
UNITS_IN_A_ROW = ROW_BYTES // UNIT_BYTES
GRAIN = 16  # An elastic tile's height is a multiple of this.
COUNTER_BYTES = 128  # The workspace starts with the counter of tiles, and any tensor maps follow.
CONSUMER_GROUPS = 2
ROWS_AT_ONCE, COLUMNS_AT_ONCE = 8, 8  # The results that a warp writes with one pair in each lane.
# A warp's tensor maps all lie in the same banks, so few of its lanes can write one at a time.
PROBLEMS_IN_A_SET_UP_BLOCK = 2
# Of all outputs' images. Eight such rows for each warp leave room for the stages of any tile.
_MOST_BYTES_IN_A_ROW = 512
_WIDEST_FETCHED_INPUT = 4  # In bytes. The epilogue reads wider elements as it needs them.
# In sums. One warp cannot ask for such a tile's steps as fast as they are multiplied. A smaller
# tile waits for memory instead, and was slower with more producers.
_SMALL_TILES = range(64 * 64, 64 * 128 + 1)
_MOST_PRODUCERS = 3  # A warpgroup, less the scheduler.


class Tiling(NamedTuple):
    """A tile of the product as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    stages: int
    consumers: Literal["cooperative", "pingpong"]
    cluster: int = 1
    elastic: bool = False
    claims: bool = False
    sliced: bool = False
    planes: int = 1
    """Its step along k, in rows of the widest swizzle."""


_FEW_ROWS = (
    Tiling(64, 128, 8, "pingpong"),
    Tiling(64, 64, 12, "pingpong"),
    Tiling(64, 16, 16, "pingpong"),
)
TILINGS = (
    Tiling(128, 128, 5, "pingpong"),
    Tiling(128, 192, 4, "pingpong"),
    Tiling(128, 256, 4, "cooperative"),
    Tiling(128, 128, 6, "cooperative"),
    Tiling(64, 256, 4, "pingpong"),
    *_FEW_ROWS,
    Tiling(128, 128, 8, "pingpong", cluster=2),
    Tiling(256, 64, 12, "pingpong", cluster=4),
    Tiling(256, 128, 5, "pingpong", cluster=2),
    Tiling(256, 192, 5, "pingpong", cluster=2),
    Tiling(256, 256, 4, "cooperative", cluster=2),
    Tiling(192, 256, 5, "pingpong", cluster=2, elastic=True),
    Tiling(128, 256, 6, "pingpong", cluster=2, elastic=True),
    Tiling(256, 256, 4, "cooperative", cluster=2, elastic=True),
    Tiling(128, 256, 8, "pingpong", cluster=4, elastic=True),
    Tiling(192, 128, 5, "pingpong", elastic=True),
    Tiling(128, 128, 6, "cooperative", elastic=True),
    Tiling(128, 256, 4, "cooperative", elastic=True),
    Tiling(192, 256, 4, "cooperative", elastic=True),
    Tiling(64, 128, 8, "pingpong", elastic=True),
    Tiling(32, 64, 16, "pingpong", elastic=True),
    Tiling(128, 128, 5, "pingpong", claims=True),
    Tiling(192, 256, 5, "pingpong", cluster=2, elastic=True, claims=True),
    Tiling(128, 256, 6, "pingpong", cluster=2, elastic=True, claims=True),
    Tiling(128, 128, 6, "cooperative", sliced=True),
    Tiling(128, 256, 4, "cooperative", sliced=True),
    Tiling(64, 128, 8, "pingpong", sliced=True),
    Tiling(64, 64, 12, "pingpong", sliced=True),
)
# While one warpgroup promotes its sums, only a cooperating one keeps the tensor cores busy.
FP8_TILINGS = (
    Tiling(128, 128, 6, "cooperative"),
    Tiling(128, 192, 4, "cooperative"),
    Tiling(128, 256, 4, "cooperative"),
    Tiling(256, 128, 4, "cooperative"),
    Tiling(128, 128, 5, "pingpong"),
    Tiling(256, 256, 4, "cooperative", cluster=2),
    Tiling(128, 256, 4, "cooperative", claims=True),
    Tiling(64, 256, 4, "pingpong"),
    *_FEW_ROWS,
)
# Across are the codes, which are wgmma's rows. The fewer rows each is multiplied by, the deeper
# a step must be, to repay its barriers and to read memory in long runs. Both warpgroups then widen
# at once. A second resident block would gain only 5%.
WIDENING_TILINGS = (
    Tiling(256, 256, 5, "cooperative", cluster=2, elastic=True),
    Tiling(256, 128, 5, "cooperative", elastic=True),
    Tiling(128, 256, 4, "cooperative", elastic=True, planes=2),
    Tiling(64, 256, 6, "cooperative", elastic=True, planes=2),
    Tiling(64, 128, 8, "cooperative", elastic=True, planes=2),
    Tiling(32, 256, 8, "cooperative", elastic=True, planes=2),
    Tiling(32, 128, 8, "cooperative", elastic=True, planes=4),
    Tiling(32, 256, 8, "cooperative", elastic=True, sliced=True, planes=2),
    Tiling(32, 128, 12, "cooperative", elastic=True, sliced=True, planes=2),
)
# Few columns for each row, since those may have to be transposed in every stage.
TALL_TILINGS = (
    Tiling(256, 128, 4, "cooperative"),
    Tiling(256, 128, 4, "cooperative", sliced=True),
)


def widened_axis(spec: Spec) -> str:
    """The output axis of the factor whose codes are widened in registers, if any."""
    return "" if spec.dtype.size == 1 else {"": "", "a": "m", "b": "n"}[spec.quantized]


def has_spans(config: HopperConfig) -> bool:
    """Whether tiles share a problem's rows evenly. Slices add up in tiles of one height."""
    return config.elastic and not config.sliced


def scale_group(scales: Operand, columns: int, split: str) -> int:
    """How many of a tile's columns are sure to share a scale. A gate's second half must then start
    on such a group."""
    axis = scales.axes[-2:].replace("k", "")
    side, is_listed = scales.block_along(axis), scales.storage == "table"
    is_adrift = axis == split or (is_listed and scales.gate == "halves")
    return 1 if is_adrift and side != WHOLE else gcd(side, columns)


def groups_in_team(config: HopperConfig) -> int:
    """How many of a block's warpgroups work on one tile."""
    return 1 if config.consumers == "pingpong" else CONSUMER_GROUPS


def wgmma_axes(config: HopperConfig, down: str, across: str) -> tuple[str, str]:
    """The axes of wgmma's rows and of its columns. Only the columns can be any multiple of 16, so
    in an elastic tile those run down the output."""
    return (across, down) if config.elastic else (down, across)


def producers(sums: int, has_spare_warps: bool) -> int:
    """How many warps load for a block whose tile has so many sums."""
    return _MOST_PRODUCERS if has_spare_warps and sums in _SMALL_TILES else 1


def is_misturned(dtype: DType, unit_axis: str) -> bool:
    """Whether wgmma cannot read a factor as TMA leaves it. It transposes only 16-bit types."""
    return dtype.size != 2 and unit_axis != "k"


def is_pickable(factor: Operand) -> bool:
    """Whether its rows are picked, and warps can copy them. Only TMA would round TF32."""
    has_whole_rows = factor.unit_axis == "k" and factor.picked in ("m", "n")
    return has_whole_rows and factor.dtype.size <= 2 and not factor.gate


def is_held(read: Operand) -> bool:
    """Whether one of the epilogue's inputs is a vector that can wait in registers."""
    is_narrow = read.dtype.size <= _WIDEST_FETCHED_INPUT
    return is_narrow and not (read.axes.endswith("mn") or (read.picked and not read.taken))


def is_loadable(read: Operand, output: Operand) -> bool:
    """Whether TMA could load one of the epilogue's inputs as it stores the output."""
    return (
        read.axes.endswith("mn")
        and (read.unit_axis, read.storage) == (output.unit_axis, output.storage)
        and read.dtype.size <= _WIDEST_FETCHED_INPUT
        and not (read.gate or read.picked or read.taken)
    )


def column_box(config: HopperConfig, columns: int) -> int:
    """How many of wgmma's columns one copy takes, of a factor that is contiguous along k. Short
    boxes follow an edge closely, but each takes the producer some time."""
    if not config.elastic and columns % BLOCK_ROWS == 0:
        return BLOCK_ROWS
    return BLOCK_ROWS // 2 if columns > BLOCK_ROWS else GRAIN if config.elastic else columns


def heights(columns: int, has_rows_in_registers: bool, widens: bool) -> Sequence[int]:
    """The heights for which an elastic tile has a loop. Below 64 the loads are the limit, so more
    loops would only be more to compile. ptxas gives each loop its own registers for rows."""
    if widens and columns < BLOCK_ROWS:
        # The arithmetic adds to the time of widening, however little of it there is.
        return [columns // 4, columns // 2, columns]
    if widens:
        return range(columns // 2, columns + 1, 2 * GRAIN)
    if has_rows_in_registers and columns > BLOCK_ROWS:
        return range(BLOCK_ROWS, columns + 1, 2 * GRAIN)
    return range(GRAIN if columns <= BLOCK_ROWS else BLOCK_ROWS, columns + 1, GRAIN)


class ImageSize(NamedTuple):
    """The rows and columns of each output that a warp's buffer holds for the bulk storer."""

    rows: int
    width: int

    def bytes(self, dtype: DType) -> int:
        return self.rows * (self.least_pitch(dtype) + WIDEST_ACCESS)

    def least_pitch(self, dtype: DType) -> int:
        """The pitch of rows that do not adjoin. The spare unit puts them in different banks."""
        return (-(-self.width * dtype.size // WIDEST_ACCESS) + 1) * WIDEST_ACCESS


def image_size(columns: int, result_bytes: int) -> ImageSize:
    widths = range(COLUMNS_AT_ONCE, _MOST_BYTES_IN_A_ROW // result_bytes + 1, COLUMNS_AT_ONCE)
    width = max((x for x in widths if columns % x == 0), default=COLUMNS_AT_ONCE)
    is_short = 2 * width * result_bytes <= _MOST_BYTES_IN_A_ROW
    return ImageSize(ROWS_AT_ONCE * (2 if is_short else 1), width)


def for_any_pitch(config: HopperConfig) -> HopperConfig:
    """The configuration less the bulk storer, which only an output's exact pitch can earn."""
    return msgspec.structs.replace(config, storer="rows") if config.storer == "bulk" else config


def stored_depth(name: str) -> str:
    """The field that has the bytes along k of 4-bit codes, for their tensor map."""
    return f"{name}.stored_depth"


def grid(call: Facts, spec: Spec, config: HopperConfig, chip: GpuChip) -> dict[str, Size]:
    problems = call[fields.COUNT] if spec["a"].storage == "table" else 1
    values = {fields.SET_UP_BLOCKS: divided_up(problems, PROBLEMS_IN_A_SET_UP_BLOCK)}
    for codes in (spec[x] for x in "ab" if spec[x].block and spec[x].storage == "array"):
        values[stored_depth(codes.name)] = call[facts.size(codes, "k")] // 2
    if config.sliced:
        return values | slicing_grid(call, spec, config)
    values[fields.WORKERS] = clusters(call, config) * config.cluster
    if config.elastic:
        values[fields.TILE_HEIGHT] = tile_height(call, spec, config)
    return values


def conditions(call: Facts, spec: Spec, config: HopperConfig, chip: GpuChip) -> list[Size]:
    mapped = spec["a"], spec["b"], *spec.outputs
    if config.loads_inputs:
        mapped += tuple(x for x in spec.inputs if is_loadable(x, spec["d"]))
    strides = [call[facts.stride(x, y)] for x in mapped for y in x.axes if y != x.unit_axis]
    needs = [is_at_most(most(0, *strides), LONGEST_MAPPED_STRIDE)]
    for scales in spec.parts_of("b") if config.scaled and spec["b"].gate == "halves" else ():
        if spec.across == "n" and scales.block_along("n") != WHOLE:
            needs.append(divides(scale_group(scales, config.tile.n, spec.packed_axis), call["n"]))
    if config.sliced:
        needs.append(can_slice(call, spec, config))
    if config.sliced and spec["a"].storage == "table":
        sums = call[facts.PROCESSORS] * sums_bytes(spec, config)
        maps = call[fields.COUNT] * (1 + spec.width("n")) * TENSOR_MAP_BYTES
        rest = COUNTER_BYTES + copied_bytes(call, spec, config.repacked)
        needs.append(is_at_most(rest + maps + sums, call[facts.LIMIT]))
    described = COUNTER_BYTES + call[fields.COUNT] * len(mapped) * TENSOR_MAP_BYTES
    needs += can_copy(call, spec, config.repacked, described)
    return needs + [is_at_most(1, clusters(call, config))] * (config.cluster > 1)


def clusters(call: Facts, config: HopperConfig) -> Size:
    """How many clusters run at once. Each lies in one group of multiprocessors. Those groups have
    even sizes that differ from card to card, so only the driver knows the number for four."""
    if config.cluster == 4:
        return call[facts.CLUSTERS_OF_FOUR]
    return call[facts.PROCESSORS] // config.cluster


def tile_height(call: Facts, spec: Spec, config: HopperConfig) -> Size:
    """The least height of elastic tiles that takes no more waves than the highest would."""
    highest, rows = config.tile.size(spec.down), most(call[spec.down], 1)
    if config.sliced or not spec.has_uniform_tiles:
        return highest
    columns = divided_up(call[spec.across], config.tile.size(spec.across))
    in_a_row = most(call[fields.COUNT] * columns, 1)
    waves = divided_up(in_a_row * divided_up(rows, highest), clusters(call, config))
    height = divided_up(rows, waves * clusters(call, config) // in_a_row)
    return least(divided_up(height, GRAIN) * GRAIN, highest)
