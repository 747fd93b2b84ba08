"""The hopper family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from itertools import product
from math import ceil, prod, sqrt

from gemmgen.model.config import HopperConfig, Tile
from gemmgen.model.dtypes import HALVES, OCP_FP8, DType
from gemmgen.model.facts import LIMIT, PROCESSORS
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import Problem
from gemmgen.model.quantization import WHOLE, scales_of
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import known
from gemmgen.targets.cuda.hopper import geometry
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, COUNTER_BYTES, ROW_BYTES, TMA_ALIGNMENT
from gemmgen.targets.gpu.geometry import (
    BANK_BYTES,
    bank_cycles,
    copied_bytes,
    with_copies,
)
from gemmgen.targets.heuristics import estimates, slicing
from gemmgen.targets.heuristics.average_tile import AverageTile, operations
from gemmgen.targets.heuristics.estimates import GpuCase, slowest
from gemmgen.targets.heuristics.invariance import needs_hopper, needs_one_tile
from gemmgen.targets.parts.geometry import has_uneven_sizes

_MOST_BATCH_AXES = 3  # A tensor map has five axes.
_NARROWEST_SWIZZLE = 32
_MOST_BANK_CYCLES_IN_BULK = 3
_WIDEST_IN_BULK, _LEAST_ROWS_IN_BULK = 256, 2**13
# A warpgroup's. With more, a long epilogue, the row storer or a factor in registers spills.
_MOST_SUMS_BESIDE_A_LONG_EPILOGUE = 128 * 128
_MOST_LIGHT_OPERATIONS = 24
_MOST_MATRICES_BESIDE_MANY_SUMS = 4  # That the epilogue reads or writes. More halve that limit.
# The share of a wave that ragged groups surely fit in: they may have more tiles than the average.
_SURE_TO_FIT = 0.85


def exact_sizes(problem: Problem) -> str:
    """The bulk storer suits only some lengths of row, so many unaligned rows have their own."""
    may_repay = (
        problem.spec.mode != "grouped"
        and problem.n <= _WIDEST_IN_BULK
        and problem.count * problem.m >= _LEAST_ROWS_IN_BULK
        and problem.alignment("d").end < TMA_ALIGNMENT
    )
    return "n" if may_repay else ""


def candidates(case: GpuCase) -> Iterator[HopperConfig]:
    problem, call, chip, _ = case
    spec, offered = problem.spec, estimates.repackable(call, problem.spec)
    needed = "".join(x for x in offered if not _is_read_in_place(problem, spec[x]))
    if not _is_supported(case, needed):
        return
    can_claim = has_uneven_sizes(spec) and call[LIMIT] >= COUNTER_BYTES
    in_table = spec["a"].storage == "table"
    for tiling in _tilings(with_copies(spec, needed)):
        columns = "a" if (spec.down if tiling.elastic else spec.across) == "m" else "b"
        # A copy may be faster than picking rows, or than turning a factor in each stage.
        wanted = needed + columns
        more = "".join(x for x in offered if x in wanted or spec[x].picked or spec.dtype.size == 1)
        for repacked in dict.fromkeys([needed, more]):
            config = _config(problem, tiling, repacked)
            # Beside an array's copy, zeroing the counter would be a third launch.
            is_allowed = not config.claims or (can_claim and (in_table or not repacked))
            is_allowed &= _fits(with_copies(spec, repacked), config)
            is_allowed &= not config.sliced or slicing.may_repay(problem, config)
            if is_allowed and all(geometry.conditions(call, spec, config, chip)):
                yield config


def is_invariant(case: GpuCase, config: HopperConfig) -> bool:
    return needs_hopper(case.problem.spec, case.chip) and not config.sliced


def _is_read_in_place(problem: Problem, factor: Operand) -> bool:
    if problem.alignment(factor.name).start < TMA_ALIGNMENT or not factor.unit_axis:
        return False
    return not factor.picked or (geometry.is_pickable(factor) and not problem.spec.is_joined)


def _tilings(spec: Spec) -> tuple[geometry.Tiling, ...]:
    if axis := geometry.widened_axis(spec):
        turned = (
            x._replace(down=x.across, across=x.down, elastic=False)
            for x in geometry.WIDENING_TILINGS
        )
        return geometry.WIDENING_TILINGS if axis == spec.across else tuple(turned)
    if spec.dtype in OCP_FP8:
        return geometry.FP8_TILINGS
    turns = any(geometry.is_misturned(spec[x].dtype, spec[x].unit_axis) for x in "ab")
    return geometry.TILINGS + geometry.TALL_TILINGS * turns


def _is_supported(case: GpuCase, repacked: str) -> bool:
    problem, spec = case.problem, with_copies(case.problem.spec, repacked)
    dtype, gate = spec.dtype, spec["b"].gate
    workspace = known(copied_bytes(case.call, problem.spec, repacked))
    if spec["a"].storage == "table":
        maps = 2 + (gate == "halves") + len(spec.outputs) + len(_loadable(problem))
        workspace += COUNTER_BYTES + maps * TENSOR_MAP_BYTES * problem.count
    is_tf32 = dtype == DType.FLOAT32 and spec.compute == "tf32"
    return (
        (dtype in (*HALVES, *OCP_FP8, DType.INT8) or (is_tf32 and not spec.quantized))
        and all(_can_be_widened(spec, spec[x]) for x in spec.quantized)
        and not estimates.needs_wide_sums(problem)
        and all(x in repacked or _is_read_in_place(problem, spec[x]) for x in "ab")
        and (gate != "interleaved" or spec.across == "n")
        # Only TMA goes on from member to member, and with one map.
        and not (spec.is_joined and (spec.quantized or spec["a"].storage == "table"))
        and len(spec["a"].batch_axes or "p") <= _MOST_BATCH_AXES
        and workspace <= case.call[LIMIT]
    )


def _can_be_widened(spec: Spec, codes: Operand) -> bool:
    """Each wgmma must have one scale for each row. Only TMA brings codes that are to be widened."""
    side = spec[scales_of(codes.name)].block_along("k")
    is_whole = side == WHOLE or side * spec.dtype.size >= geometry.DEPTH_BYTES
    return is_whole and codes.unit_axis == "k" and (spec.dtype.size == 1 or not codes.picked)


def _can_be_mapped(problem: Problem, operand: Operand) -> bool:
    return problem.alignment(operand.name).start >= TMA_ALIGNMENT and not operand.picked


def _loadable(problem: Problem) -> list[Operand]:
    """The epilogue's matrices that TMA can load. A kernel loads all of their kind or none."""
    found = [x for x in problem.spec.inputs if geometry.is_loadable(x, problem.spec["d"])]
    return found if all(_can_be_mapped(problem, x) for x in found) else []


def _config(problem: Problem, tiling: geometry.Tiling, repacked: str) -> HopperConfig:
    spec, parts = problem.spec, tiling._asdict()
    down = parts.pop("down") // spec.width(spec.down)
    across = parts.pop("across") // spec.width(spec.across)
    depth = parts.pop("planes") * ROW_BYTES // spec.dtype.size
    is_left = tiling.sliced and not tiling.elastic
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    by_tma = not (is_left or spec["d"].reduced or needs_one_tile(spec)) and all(
        x.unit_axis == spec.across
        and not (x.picked or x.taken)
        and min(problem.alignment(x.name)) >= TMA_ALIGNMENT
        and across * x.dtype.size >= _NARROWEST_SWIZZLE
        and spec.output_block * x.dtype.size <= ROW_BYTES
        for x in spec.whole_outputs
    )
    is_joint = spec.has_reductions or spec.output_block
    in_bulk = not (tiling.sliced or is_joint) and repays_bulk_copies(problem, across)
    runs = [x for x in spec.inputs if x.unit_axis == spec.across and x.gate != "interleaved"]
    pairs = bool(runs) and all(problem.alignment(x.name).start >= 2 * x.dtype.size for x in runs)
    return HopperConfig(
        Tile(k=depth, **{spec.down: down, spec.across: across}),
        storer="tma" if by_tma else "bulk" if in_bulk else "rows",
        paired_reads=pairs and by_tma and not tiling.elastic,
        loads_inputs=bool(_loadable(problem))
        and by_tma
        and not (tiling.sliced or spec.output_block),
        scaled=bool(spec.quantized) and spec.dtype.size == 1,
        repacked=repacked,
        **parts,
    )


def repays_bulk_copies(problem: Problem, columns: int) -> bool:
    """Whether the bulk storer beats the row storer: rows must adjoin, for one copy to take all."""
    spec, n = problem.spec, problem.n
    return (
        spec.across == "n"
        and spec.mode != "grouped"
        and all(
            x.unit_axis == "n"
            and not (x.picked or x.taken)
            and problem.strides(x.name)["m"] == n * x.dtype.size
            for x in spec.outputs
        )
        and n <= geometry.image_size(columns, sum(x.dtype.size for x in spec.outputs)).width
        and all(_filling_cycles(n, x.dtype.size) <= _MOST_BANK_CYCLES_IN_BULK for x in spec.outputs)
    )


def _filling_cycles(pitch: int, size: int) -> int:
    """The time in which each lane writes the first of its pair of results to an image."""
    places = product(range(geometry.ROWS_AT_ONCE), range(0, geometry.COLUMNS_AT_ONCE, 2))
    return bank_cycles(((row * pitch + column) * size for row, column in places), BANK_BYTES)


def _fits(spec: Spec, config: HopperConfig) -> bool:
    tile, groups = config.tile, config.cluster * geometry.groups_in_team(config)
    rows, columns = geometry.wgmma_axes(config, spec.down, spec.across)
    left, right = (spec["a" if x == "m" else "b"] for x in (rows, columns))
    height, width = (
        tile.size(axis) * (2 if factor.gate == "interleaved" else 1)
        for axis, factor in [(rows, left), (columns, right)]
    )
    transposes = config.storer == "tma" and all(
        x.reduced == spec.across if x.reduced else x.dtype.size in (2, 4) for x in spec.outputs
    )
    sums = tile.m * tile.n * spec.width("n") // groups
    is_light = _has_a_light_epilogue(spec, config)
    is_light &= not (left.dtype == DType.FLOAT32 and left.unit_axis != "k")
    bytes_ = [
        x for x, y in [(height, left), (width, right)] if y.dtype.size == 1 and y.unit_axis != "k"
    ]
    matrices = [x for x in spec.inputs if x.axes.endswith("mn")]
    is_crowded = len(matrices) + len(spec.outputs) > _MOST_MATRICES_BESIDE_MANY_SUMS
    is_helped = spec.quantized or left.picked or right.picked
    return (
        height >= groups * BLOCK_ROWS
        # wgmma reads a factor that is not contiguous along k in blocks of 64.
        and (width % BLOCK_ROWS == 0 or right.unit_axis == "k")
        # Bytes are turned in whole squares, by warps that have no other job.
        and all(x % ROW_BYTES == 0 and config.cluster == 1 and not is_helped for x in bytes_)
        and tile.n % max(spec.output_block, 1) == 0
        # Only TMA can load for a whole cluster.
        and not (right.picked and config.cluster > 1)
        and (is_light or sums <= _MOST_SUMS_BESIDE_A_LONG_EPILOGUE // (2 if is_crowded else 1))
        and (not config.scaled or sums <= _most_scaled_sums(spec, config, right))
        and ((transposes and spec.width(spec.down) == 1) or not config.elastic)
    )


def _most_scaled_sums(spec: Spec, config: HopperConfig, columns: Operand) -> int:
    """Half as many, where each column needs a register for its scale."""
    scales, width = spec.parts_of(columns.name), config.tile.size(spec.across)
    is_shared = all(geometry.scale_group(x, width, spec.packed_axis) > 1 for x in scales)
    return _MOST_SUMS_BESIDE_A_LONG_EPILOGUE // (1 if is_shared else 2)


def _has_a_light_epilogue(spec: Spec, config: HopperConfig) -> bool:
    """Whether it needs few registers. An elastic tile has room for a vector and a short formula or
    curve, for two vectors, or for one matrix. Another's slabs are twice as large."""
    held = sum(map(geometry.is_held, spec.inputs))
    loaded = sum(geometry.is_loadable(x, spec["d"]) for x in spec.inputs) * config.loads_inputs
    if config.storer != "tma" or held + loaded < len(spec.inputs) or len(spec.outputs) > 1:
        return False
    if not config.elastic:
        return len(spec.inputs) <= 1 and not spec.epilogue
    if spec["d"].dtype.size > 2:
        return False  # The storer's buffers would take the room of a stage.
    count = operations(spec)
    return held + 2 * loaded + (count > 0) <= 2 and count <= _MOST_LIGHT_OPERATIONS


def cycles(case: GpuCase, config: HopperConfig) -> float:
    """The busiest multiprocessor's time, or the memory's."""
    problem, call, costs = case.problem, case.call, case.costs.hopper
    tile, (slices, deepest, cutting) = AverageTile(case, config), slicing.cuts(case, config)
    main_loop = max(1, tile.steps / slices) * tile.step() + costs.tile_start
    epilogue, traffic = tile.epilogue(), tile.traffic()
    each = main_loop + epilogue
    if config.consumers == "pingpong":
        each = slowest(main_loop, each / 2, norm=4 * costs.norm) + costs.hidden_epilogue * epilogue
    in_table = problem.spec["a"].storage == "table"
    scheduling = costs.claim_latency * config.claims + costs.map_latency * in_table
    each = slowest(each, scheduling, traffic / slices, norm=costs.norm)
    each = max(each, tile.irregular_rows() / slices)
    # A claimed tile's index is read late, and only then can its rows be asked for.
    each += costs.claimed_picks * (config.claims and tile.has_picks)
    count = problem.count * prod(tile.counts.values()) * slices
    busy = (main_loop + epilogue) * tile.fullest() ** costs.fullest_weight
    waves = _waves(case, config, count)
    busy *= costs.lone_turn if waves == 1 and config.consumers == "pingpong" else 1
    busy += (waves - 1) * each
    busy = max(busy, deepest * tile.step() + costs.tile_start + epilogue)
    l2 = count / slices * config.cluster * traffic / call[PROCESSORS]
    total = slowest(busy, l2, tile.memory(), norm=costs.memory_norm)
    total += costs.start + costs.cluster_start * (config.cluster > 1)
    total += costs.elastic_start * config.elastic
    total += costs.set_up * (in_table or config.claims)
    total += costs.describing * problem.count * in_table
    total += estimates.repacking_cycles(case, config.repacked)
    return total + cutting * costs.finishing


def _waves(case: GpuCase, config: HopperConfig, count: float) -> float:
    """How many of `count` tiles the busiest cluster takes."""
    clusters = known(geometry.clusters(case.call, config))
    share, spec, costs = count / clusters, case.problem.spec, case.costs.hopper
    is_counted = spec.has_uniform_tiles or spec.mode == "grouped" or config.sliced
    if share <= (1 if is_counted else _SURE_TO_FIT):
        return 1
    if has_uneven_sizes(spec):
        spread = costs.uneven_rows if spec.split in ("m", "n") else costs.uneven_depths
        return share + costs.tail + (0 if config.claims else spread * sqrt(share))
    whole, left = divmod(count, clusters)
    if geometry.has_spans(config) and left:
        return whole + max(1 / (clusters // left), costs.shortest_piece)
    return ceil(share)
