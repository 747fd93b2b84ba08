"""An estimate of a hopper kernel's cycles. Its constants are fitted to timings on an H200."""

from collections.abc import Mapping
from math import ceil, prod, sqrt

from gemmgen.model.config import HopperConfig
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import Problem
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.cuda.hopper import grid
from gemmgen.targets.cuda.hopper.average_tile import NORM, AverageTile
from gemmgen.targets.gpu import estimates

_CYCLES_TO_START = 275
_CYCLES_TO_START_A_CLUSTER = 607
_CYCLES_TO_START_ELASTIC = 900
_CYCLES_TO_SET_UP = 2050
_CYCLES_TO_DESCRIBE_A_PROBLEM = 42.7
_CYCLES_TO_START_A_TILE = 455
_LATENCY_OF_A_CLAIM = 1760
_LATENCY_OF_A_MAP = 1250
_COST_OF_A_HIDDEN_EPILOGUE = 0.0189
_COST_OF_FINISHING = 0.488
_WEIGHT_OF_THE_FULLEST = 0.231
_NORM_WITH_MEMORY = 3.06
# Of a wave. Ragged groups may have more tiles than the average.
_SURE_TO_FIT = 0.85
# In tiles. Without claims, the busiest block's excess grows as the root of its share.
_TAIL = 0.537
_UNEVEN_ROWS = 0.35
_UNEVEN_DEPTHS = 0.601
_SHORTEST_PIECE = 0.946


def cycles(problem: Problem, call: Mapping[str, int], config: HopperConfig, chip: GpuChip) -> float:
    """The busiest multiprocessor's time, or the memory's."""
    tile = AverageTile(problem, call, config)
    slices = known(grid.slices(call, problem.spec, config))
    main_loop = max(1, tile.steps / slices) * tile.step() + _CYCLES_TO_START_A_TILE
    epilogue = tile.epilogue()
    each = main_loop + epilogue
    if config.consumers == "pingpong":
        each = estimates.slowest(main_loop, each / 2, norm=4 * NORM)
        each += _COST_OF_A_HIDDEN_EPILOGUE * epilogue
    in_table = problem.spec["a"].storage == "table"
    scheduling = _LATENCY_OF_A_CLAIM * config.claims + _LATENCY_OF_A_MAP * in_table
    each = estimates.slowest(each, scheduling, tile.traffic() / slices, norm=NORM)
    count = problem.count * prod(tile.counts.values()) * slices
    waves = _waves(problem, config, count, known(grid.clusters(call, config)))
    busy = (main_loop + epilogue) * tile.fullest() ** _WEIGHT_OF_THE_FULLEST + (waves - 1) * each
    traffic = count / slices * config.cluster * tile.traffic() / call[PROCESSORS]
    memory = tile.memory(chip, call[PROCESSORS])
    total = estimates.slowest(busy, traffic, memory, norm=_NORM_WITH_MEMORY)
    total += _CYCLES_TO_START + _CYCLES_TO_START_A_CLUSTER * (config.cluster > 1)
    total += _CYCLES_TO_START_ELASTIC * config.elastic
    total += _CYCLES_TO_SET_UP * (in_table or config.claims)
    total += _CYCLES_TO_DESCRIBE_A_PROBLEM * problem.count * in_table
    total += estimates.repacking_cycles(call, problem.spec, config.repacked, chip)
    finishing = estimates.finishing_cycles(problem, call, slices) * _COST_OF_FINISHING
    return total + finishing * config.sliced


def _waves(problem: Problem, config: HopperConfig, count: float, clusters: int) -> float:
    share, spec = count / clusters, problem.spec
    if share <= (1 if spec.has_uniform_tiles or spec.mode == "grouped" else _SURE_TO_FIT):
        return 1
    if spec.mode in ("grouped", "ragged"):
        if config.claims:
            return share + _TAIL
        spread = _UNEVEN_ROWS if spec.split in ("m", "n") else _UNEVEN_DEPTHS
        return share + _TAIL + spread * sqrt(share)
    whole, left = divmod(count, clusters)
    if config.elastic and left:
        return whole + max(1 / (clusters // left), _SHORTEST_PIECE)
    return ceil(share)
