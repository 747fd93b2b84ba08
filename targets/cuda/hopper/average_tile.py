"""What the parts of a hopper tile cost, in cycles that are fitted to timings on an H200."""

from collections.abc import Mapping
from math import gcd, prod

from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import OCP_FP8
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.cuda.hopper import grid
from gemmgen.targets.cuda.hopper.shapes import BLOCK_ROWS, GRAIN, ROW_BYTES, column_box, heights
from gemmgen.targets.gpu import estimates
from gemmgen.targets.heuristics.ranking import average_tiles

NORM = 3.35
_SECTOR = 32
_SUMS_IN_A_CYCLE = 32
"""For one step, of any type."""
_COST_OF_PROMOTING_ALONE = 1.5
_LATENCY_OF_A_LOAD = 1490
_CYCLES_TO_RECEIVE_A_ROW = 0.922
# For a row of a box: one that is a line of L2, that is whole sectors, that is not, and of zeros.
_CYCLES_FOR_A_LINE = 0.99
_CYCLES_FOR_SECTORS = 1.94
_CYCLES_FOR_CUT_SECTORS = 3.01
_CYCLES_FOR_ZEROS = 1.98
_CYCLES_FOR_A_STORED_LINE = 0.278
# What is hidden behind other work still costs power, and so clock speed.
_COST_OF_HIDDEN_LOADS = 0.0418

# For each result.
_CYCLES_TO_STORE = 0.0855
_CYCLES_TO_STORE_IN_BULK = 0.141
_CYCLES_TO_STORE_BY_ROWS = 0.349
_CYCLES_TO_LEAVE_A_SUM = 0.771
_CYCLES_TO_READ_TRANSPOSED = 0.2
_CYCLES_FOR_AN_OPERATION = 0.014
_OPERATIONS_IN = dict.fromkeys(("divide", "sqrt", "exp", "log", "tanh", "erf", "erfc"), 4)
_OPERATIONS_IN_A_CURVE = 13
_CYCLES_TO_START_A_BULK_ROW = 5.34
_CYCLES_TO_START_A_ROW = 8.57
_COST_OF_STORING_TOGETHER = 0.646

_COST_OF_MEMORY = 0.91
_COST_OF_PAUSING_MEMORY = 0.0304
_BYTES_TO_START_A_WRITE = 14.0
_BYTES_TO_START_A_READ = 40.5
_BYTES_FOR_A_CUT_LINE = 18.9
_BYTES_FOR_A_CUT_ROW = 19.0
_BYTES_FOR_A_CUT_BOX = 17.6
_BYTES_FOR_A_TRANSPOSED_ROW = 74.1
_BYTES_FOR_AN_ODD_WIDTH = 91.7
_COST_OF_REREADING = 0.00216
_MOST_CYCLES_TO_EVICT = 7070


def _operations(spec: Spec) -> int:
    """Of the activation and the formula, for one result."""
    steps = spec.epilogue.steps if spec.epilogue else ()
    total = sum(_OPERATIONS_IN.get(x.function, 1) for x in steps if x.inputs)
    return total + _OPERATIONS_IN_A_CURVE * (spec.activation not in (None, "relu", "clamp"))


class AverageTile:
    """Sizes count the product's rows and columns, so both halves of a gate."""

    def __init__(self, problem: Problem, call: Mapping[str, int], config: HopperConfig) -> None:
        self._problem, self._config, spec = problem, config, problem.spec
        self._rows, self._columns = (
            (spec.across, spec.down) if config.elastic else (spec.down, spec.across)
        )
        self._sizes = {axis: config.tile.size(axis) for axis in "mn"}
        if config.elastic:
            self._sizes[spec.down] = known(grid.tile_height(call, spec, config))
        self.counts = {
            axis: average_tiles(problem, axis, size) for axis, size in self._sizes.items()
        }
        self.steps = average_tiles(problem, "k", config.tile.k)
        box = (
            column_box(config, config.tile.size(self._columns))
            if self._is_along_k(self._columns)
            else BLOCK_ROWS
        )
        self._loading = self._load(self._rows, BLOCK_ROWS) + self._load(self._columns, box)
        self._loading /= config.cluster

    def step(self) -> float:
        config, spec = self._config, self._problem.spec
        # A block of rows past the output is left out, but a warpgroup gains nothing by another's.
        unit = BLOCK_ROWS * config.cluster * (1 if config.consumers == "pingpong" else 2)
        rows = self._covered(self._rows, self._sizes[self._rows] if config.elastic else unit)
        rows /= config.cluster
        columns = self._covered(self._columns, self._sizes[self._columns])
        if config.elastic:
            least = heights(config.tile.size(self._columns)).start
            columns = max(self._covered(self._columns, GRAIN), least)
        multiplying = rows * columns / _SUMS_IN_A_CYCLE
        receiving = (rows + columns) * _CYCLES_TO_RECEIVE_A_ROW
        if spec["a"].dtype in OCP_FP8 and config.consumers == "pingpong":
            multiplying *= _COST_OF_PROMOTING_ALONE
        waiting = _LATENCY_OF_A_LOAD / (config.stages - 1)
        step = estimates.slowest(multiplying, self._loading, receiving, waiting, norm=NORM)
        return step + _COST_OF_HIDDEN_LOADS * self._loading

    def epilogue(self) -> float:
        config, spec = self._config, self._problem.spec
        rows = self._covered(spec.down, 1) / spec.width(spec.down)
        elements = self._covered(self._rows, BLOCK_ROWS) * self._covered(self._columns, BLOCK_ROWS)
        rate = _CYCLES_TO_STORE
        if config.elastic:
            rate += _CYCLES_TO_READ_TRANSPOSED * sum(x.axes.endswith("mn") for x in spec.inputs)
        total = elements * (_CYCLES_TO_LEAVE_A_SUM if config.sliced else rate)
        if config.storer == "bulk":
            total = rows * (
                self._sizes[spec.across] * _CYCLES_TO_STORE_IN_BULK + _CYCLES_TO_START_A_BULK_ROW
            )
        if config.storer == "rows" and not config.sliced:
            total = rows * (
                self._covered(spec.across, 1) * _CYCLES_TO_STORE_BY_ROWS + _CYCLES_TO_START_A_ROW
            )
        if not config.sliced:
            total += elements / spec.width("n") * _operations(spec) * _CYCLES_FOR_AN_OPERATION
        return (
            total
            / config.cluster
            * (1 if config.consumers == "pingpong" else _COST_OF_STORING_TOGETHER)
        )

    def fullest(self) -> float:
        """A tile that is at no edge, as a multiple of this. Elastic tiles are evenly high."""
        problem, axes = self._problem, self._rows if self._config.elastic else "mn"
        return prod(
            max(1, min(self._sizes[x] / max(problem.size(x), 1), 1) * self.counts[x]) for x in axes
        )

    def traffic(self) -> float:
        """Loads and stores take the same way to L2."""
        stored = self._covered("m", 1) * self._covered("n", 1) / self._problem.spec.width("n")
        lines = stored * estimates.bytes_for_a_result(self._problem.spec) / ROW_BYTES
        storing = lines / self._config.cluster * _CYCLES_FOR_A_STORED_LINE
        return self.steps * self._loading + storing

    def memory(self, chip: GpuChip, multiprocessors: int) -> float:
        """It takes long rows best, and some of what tiles share is read from it again."""
        problem, spec, config = self._problem, self._problem.spec, self._config
        start = _BYTES_TO_START_A_WRITE + _BYTES_FOR_A_CUT_ROW * (self._pitch("d") < _SECTOR)
        start += _BYTES_FOR_A_CUT_LINE * (self._pitch("d") < ROW_BYTES)
        if config.elastic:
            # Its rows leave in boxes that are far apart in time, and each may cut two sectors.
            cuts = (self._pitch("d") < _SECTOR) * self._sizes[spec.across] / BLOCK_ROWS
            start += _BYTES_FOR_A_TRANSPOSED_ROW + _BYTES_FOR_A_CUT_BOX * cuts
        row = self._sizes[spec.across] * spec["d"].dtype.size
        start += _BYTES_FOR_AN_ODD_WIDTH * (row.bit_count() > 1 and self.counts[spec.across] > 1)
        extra = problem.size(spec.down) * self.counts[spec.across] * start
        for axis, other in ("mn", "nm"):
            size = problem.size(axis) * spec.width(axis) * problem.k * spec["a"].dtype.size
            extra += size * (self.counts[other] - 1) * _COST_OF_REREADING
            if not self._is_along_k(axis):
                extra += problem.k * self.counts[axis] * _BYTES_TO_START_A_READ
        least = estimates.memory_cycles(problem, chip, multiprocessors)
        total = least * (
            _COST_OF_MEMORY + _COST_OF_PAUSING_MEMORY * (config.consumers != "pingpong")
        )
        total += extra * problem.count / chip.memory_bytes / multiprocessors
        # What earlier kernels left in L2 must first be written back.
        return total + min(least / 2, _MOST_CYCLES_TO_EVICT)

    def _load(self, axis: str, box: int) -> float:
        """One step of one factor. Past a ragged group's end, a box reads the next group."""
        problem, name = self._problem, "a" if axis == "m" else "b"
        pitch, rows = self._pitch(name), self._covered(axis, box)
        cost = _CYCLES_FOR_SECTORS if pitch >= _SECTOR else _CYCLES_FOR_CUT_SECTORS
        cost = _CYCLES_FOR_A_LINE if pitch == ROW_BYTES else cost
        inside = rows if axis == problem.spec.split else min(rows, self._covered(axis, 1))
        if not self._is_along_k(axis):
            inside = rows * min(1, problem.k / (self.steps * self._config.tile.k))
        return inside * cost + (rows - inside) * _CYCLES_FOR_ZEROS

    def _covered(self, axis: str, unit: int) -> float:
        """Its extent, in whole units."""
        whole = (
            max(1, self._problem.size(axis))
            if unit == 1
            else average_tiles(self._problem, axis, unit) * unit
        )
        return min(whole / self.counts[axis], self._sizes[axis]) * self._problem.spec.width(axis)

    def _pitch(self, name: str) -> int:
        """The alignment of an operand's rows, up to a line."""
        if name in self._config.repacked:
            return _SECTOR
        operand, strides = self._problem.spec[name], self._problem.strides(name)
        pitch = next((strides[x] for x in operand.axes[-2:] if x != operand.unit_axis), None)
        return gcd(ROW_BYTES, 1 if pitch is None else pitch)

    def _is_along_k(self, axis: str) -> bool:
        return self._problem.spec["a" if axis == "m" else "b"].unit_axis == "k"
