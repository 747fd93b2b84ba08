"""The cycles that each part of an average hopper tile takes."""

from math import gcd, prod

from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import OCP_FP8
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.cuda.hopper import geometry
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, GRAIN, ROW_BYTES
from gemmgen.targets.gpu.geometry import SECTOR, with_copies
from gemmgen.targets.heuristics import estimates
from gemmgen.targets.heuristics.estimates import GpuCase, average_tiles

_SUMS_IN_A_CYCLE = 32  # The tensor cores' rate for one step, of any type.
_OPERATIONS_IN = dict.fromkeys(("divide", "sqrt", "exp", "log", "tanh", "erf", "erfc"), 4)
_OPERATIONS_IN_A_CURVE = 13


def operations(spec: Spec) -> int:
    """How many operations the activation and the formula take for one result."""
    steps = spec.epilogue.steps if spec.epilogue else ()
    total = sum(_OPERATIONS_IN.get(x.function, 1) for x in steps if x.inputs)
    return total + _OPERATIONS_IN_A_CURVE * (spec.activation not in (None, "relu", "clamp"))


class AverageTile:
    """A tile of an average problem. Its sizes count the product's rows and columns, so both halves
    of a gate."""

    def __init__(self, case: GpuCase, config: HopperConfig) -> None:
        problem, spec = case.problem, case.problem.spec
        self._case, self._problem, self._config = case, problem, config
        self._costs, multiplied = case.costs.hopper, with_copies(spec, config.repacked)
        self._factors = {"m": multiplied["a"], "n": multiplied["b"]}
        self._rows, self._columns = geometry.wgmma_axes(config, spec.down, spec.across)
        self._sizes = {axis: config.tile.size(axis) for axis in "mn"}
        if config.elastic:
            self._sizes[spec.down] = known(geometry.tile_height(case.call, spec, config))
        self.counts = {x: average_tiles(problem, x, size) for x, size in self._sizes.items()}
        self.steps = average_tiles(problem, "k", config.tile.k)
        box = BLOCK_ROWS
        if self._is_along_k(self._columns):
            box = geometry.column_box(config, config.tile.size(self._columns))
        self._planes = config.tile.k * spec.dtype.size // ROW_BYTES
        self.has_picks = any(map(self._is_picked, "mn"))
        self._widens = bool(geometry.widened_axis(spec))
        # A row of codes takes as long as a line does, however short it is.
        lines = max(1, config.tile.k * self._factors[self._rows].dtype.bits // 8 // ROW_BYTES)
        self._lines = {self._rows: lines, self._columns: self._planes}
        self._loading = self._load(self._rows, BLOCK_ROWS) * lines
        self._loading += self._load(self._columns, box) * self._planes
        self._loading /= config.cluster
        self._boxes = sum(
            self._covered(axis, size) / size / config.cluster * self._lines[axis]
            for axis, size in [(self._rows, BLOCK_ROWS), (self._columns, box)]
        )

    def step(self) -> float:
        config, spec, costs = self._config, self._problem.spec, self._costs
        # A block of rows past the output is left out, but a warpgroup gains nothing by another's.
        unit = BLOCK_ROWS * config.cluster * geometry.groups_in_team(config)
        rows = self._covered(self._rows, self._sizes[self._rows] if config.elastic else unit)
        rows /= config.cluster
        is_turned = self._is_misturned(self._rows) and spec.dtype.size == 1
        in_registers = self._is_misturned(self._rows) and not is_turned
        columns = self._covered(self._columns, self._sizes[self._columns])
        if config.elastic:
            loops = geometry.heights(config.tile.size(self._columns), in_registers, self._widens)
            apart = loops[1] - loops[0] if len(loops) > 1 else GRAIN
            columns = max(self._covered(self._columns, GRAIN) + (apart - GRAIN) / 2, loops[0])
            columns = min(columns, loops[-1])
        multiplying = rows * columns / _SUMS_IN_A_CYCLE * self._planes
        multiplying += rows * costs.row_in_registers * in_registers
        turned = rows * is_turned + columns * self._is_misturned(self._columns)
        multiplying += turned * (
            costs.turned_bytes if spec.dtype.size == 1 else costs.turned_column
        )
        receiving = (rows * self._lines[self._rows] + columns * self._planes) * costs.received_row
        widening = rows * self._planes * costs.widened_row * self._widens
        widening *= costs.widening_alone if config.consumers == "pingpong" else 1
        if spec.dtype in OCP_FP8 and config.consumers == "pingpong":
            multiplying *= costs.promoting_alone
        picked = rows * self._is_picked(self._rows) + columns * self._is_picked(self._columns)
        waiting = costs.load_latency / (config.stages - 1)
        step = estimates.slowest(
            multiplying,
            self._loading,
            receiving,
            waiting,
            picked * self._planes * costs.picked_row,
            widening,
            norm=costs.norm,
        )
        step += costs.hidden_loads * self._loading + costs.exposed_widening * widening
        step += picked * self._planes * costs.exposed_pick
        return max(step, self._issuing())

    def epilogue(self) -> float:
        config, spec, costs = self._config, self._problem.spec, self._costs
        rows = self._covered(spec.down, 1) / spec.width(spec.down)
        elements = self._covered(self._rows, BLOCK_ROWS) * self._covered(self._columns, BLOCK_ROWS)
        if config.sliced:
            total = elements * costs.sliced_sum
        elif config.storer == "bulk":
            total = rows * (self._sizes[spec.across] * costs.bulk_result + costs.bulk_row_start)
        elif config.storer == "rows":
            total = rows * (self._covered(spec.across, 1) * costs.row_result + costs.row_start)
        else:
            matrices = [x for x in spec.inputs if x.axes.endswith("mn")]
            loaded = sum(geometry.is_loadable(x, spec["d"]) for x in matrices) * config.loads_inputs
            transposed = (len(matrices) - loaded) * config.elastic
            total = elements * (costs.tma_result + costs.transposed_input * transposed)
            total += elements * costs.loaded_input * loaded
            is_woven = config.elastic and spec["b"].gate == "interleaved"
            total += elements * costs.unwoven_sum * is_woven
        if not config.sliced:
            total += elements / spec.width("n") * operations(spec) * costs.operation
        sharing = 1 if config.consumers == "pingpong" else costs.storing_together
        return total / config.cluster * sharing

    def fullest(self) -> float:
        """The size of a tile at no edge, over the average. Elastic tiles are evenly high."""
        problem, axes = self._problem, self._rows if self._config.elastic else "mn"
        return prod(
            max(1, min(self._sizes[x] / max(problem.size(x), 1), 1) * self.counts[x]) for x in axes
        )

    def traffic(self) -> float:
        """The time of the tile's loads and stores, which take the same way to L2."""
        stored = self._covered("m", 1) * self._covered("n", 1) / self._problem.spec.width("n")
        lines = stored * estimates.bytes_for_a_result(self._problem.spec) / ROW_BYTES
        return self.steps * self._loading + lines / self._config.cluster * self._costs.stored_line

    def irregular_rows(self) -> float:
        """TMA's least time for a block's rows that k's end cuts short, or that it stores across
        two lines. It shows only where k is too short to hide it."""
        problem, config, costs = self._problem, self._config, self._costs
        short = sum(
            self._covered(x, 1) for x in "mn" if self._is_along_k(x) and not self._is_picked(x)
        )
        loading = short * bool(problem.k % config.tile.k) * costs.loaded_short_row
        results = self._covered("m", 1) * self._covered("n", 1) / problem.spec.width("n")
        lines = results * problem.spec["d"].dtype.size / ROW_BYTES * (config.storer == "tma")
        storing = lines * (1 - self._pitch("d") / ROW_BYTES) * costs.stored_cut_line
        return max(loading, storing) / config.cluster

    def memory(self) -> float:
        """Memory's time for the whole call. It takes long rows best, and some of what tiles share
        is read from it again."""
        problem, spec, config, costs = self._problem, self._problem.spec, self._config, self._costs
        start = costs.write_start + costs.cut_row * (self._pitch("d") < SECTOR)
        start += costs.cut_line * (self._pitch("d") < ROW_BYTES)
        if config.elastic:
            # Its rows leave in boxes that are far apart in time, and each may cut two sectors.
            cuts = (self._pitch("d") < SECTOR) * self._sizes[spec.across] / BLOCK_ROWS
            start += costs.transposed_row + costs.cut_box * cuts
        row = self._sizes[spec.across] * spec["d"].dtype.size
        start += costs.odd_width * (row.bit_count() > 1 and self.counts[spec.across] > 1)
        extra = problem.size(spec.down) * self.counts[spec.across] * start
        for axis, other in ("mn", "nm"):
            size = (
                problem.size(axis)
                * spec.width(axis)
                * problem.k
                * self._factors[axis].dtype.bits
                / 8
            )
            extra += size * (self.counts[other] - 1) * costs.rereading
            if not self._is_along_k(axis):
                extra += problem.k * self.counts[axis] * costs.read_start
        least = estimates.memory_cycles(self._case)
        pauses = costs.pausing_memory * (config.consumers != "pingpong")
        # Slices all end together, and nothing is read while they store their sums.
        total = least * (costs.memory + pauses + costs.slicing_memory * config.sliced)
        total += estimates.moving_cycles(self._case, extra * problem.count)
        return total + min(least / 2, costs.most_eviction)

    def _issuing(self) -> float:
        """The least time of a step, however little it moves or multiplies."""
        config, costs = self._config, self._costs
        is_busy = self._is_misturned(self._columns) or self.has_picks
        is_busy |= bool(self._problem.spec.quantized)
        warps = geometry.producers(config.tile.m * config.tile.n // config.cluster, not is_busy)
        return costs.step_start + costs.issued_box * self._boxes / warps

    def _load(self, axis: str, box: int) -> float:
        """The time to load a step of one factor. Past a ragged group, a box reads the next."""
        problem, costs, name = self._problem, self._costs, "a" if axis == "m" else "b"
        pitch, rows = self._pitch(name), self._covered(axis, box)
        cost = costs.loaded_sectors if pitch >= SECTOR else costs.loaded_cut_sectors
        cost = costs.loaded_line if pitch == ROW_BYTES else cost
        inside = rows if axis == problem.spec.split else min(rows, self._covered(axis, 1))
        if not self._is_along_k(axis):
            inside = rows * min(1, problem.k / (self.steps * self._config.tile.k))
        return inside * cost + (rows - inside) * costs.loaded_zeros

    def _covered(self, axis: str, unit: int) -> float:
        """The tile's extent along an axis, in a problem that is rounded up to whole units."""
        problem, size = self._problem, self._problem.size(axis)
        whole = max(1, size) if unit == 1 else average_tiles(problem, axis, unit) * unit
        return min(whole / self.counts[axis], self._sizes[axis]) * problem.spec.width(axis)

    def _pitch(self, name: str) -> int:
        """The alignment of an operand's rows, up to a line."""
        if name in self._config.repacked:
            return SECTOR
        operand, strides = self._problem.spec[name], self._problem.strides(name)
        pitch = next((strides[x] for x in operand.axes[-2:] if x != operand.unit_axis), None)
        return gcd(ROW_BYTES, 1 if pitch is None else pitch)

    def _is_picked(self, axis: str) -> bool:
        return bool(self._factors[axis].picked)

    def _is_misturned(self, axis: str) -> bool:
        factor = self._factors[axis]
        return geometry.is_misturned(factor.dtype, factor.unit_axis)

    def _is_along_k(self, axis: str) -> bool:
        return self._factors[axis].unit_axis == "k"
