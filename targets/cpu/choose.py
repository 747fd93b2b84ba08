"""Ranks the cpu family's tiles by an estimate of their cycles."""

from math import ceil

from gemmgen.model.config import CpuConfig, Tile
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.blocking import STACK_BUDGET, Blocking
from gemmgen.targets.ranking import Candidate

# Rows down, columns across, and bytes along k. The widest packed factor, 256 KiB, stays in L2.
# The last tile's buffers fit on the stack, so it needs no workspace.
_TILES = ((528, 256, 1024), (264, 256, 1024), (132, 128, 1024), (48, 64, 512))

_VECTOR_FMAS_PER_CYCLE = 2
_PACKED_BYTES_PER_CYCLE = 8
_CYCLES_TO_START_A_TILE = 200
_CYCLES_TO_WAKE_A_THREAD = 100_000


def candidates(
    problem: Problem, chip: CpuChip, threads: int, max_workspace: int | None
) -> list[Candidate]:
    sums = problem.spec["a"].dtype.sums.real
    is_column_major = problem.spec["d"].unit_axis == "m"
    m, n = (problem.n, problem.m) if is_column_major else (problem.m, problem.n)
    threads = useful_threads(problem, chip, threads)
    ranked = []
    for down, across, depth_bytes in _TILES:
        blocking = Blocking(chip, sums, depth_bytes // sums.size)
        scratch = blocking.scratch_bytes(down, across)
        if max_workspace is None or scratch <= STACK_BUDGET or scratch * threads <= max_workspace:
            tiles = problem.count * ceil(m / down) * ceil(n / across)
            cycles = _tile_cycles(blocking, _share(m, down), _share(n, across), problem.k)
            sizes = (across, down) if is_column_major else (down, across)
            # Threads claim tiles as they go, so the last one ends about half a tile late.
            rounds = max(1, tiles / threads + 0.5 * (threads > 1))
            ranked.append((rounds * cycles, scratch, CpuConfig(Tile(*sizes, blocking.depth))))
    return [
        Candidate(config, cycles)
        for cycles, _, config in sorted(ranked, key=lambda entry: entry[:2])
    ]


def grid(problem, config, chip, threads, limit):
    return {"workers": useful_threads(problem, chip, threads)}


def useful_threads(problem: Problem, chip: CpuChip, threads: int) -> int:
    blocking = Blocking(chip, problem.spec["a"].dtype.sums.real, max(problem.k, 1))
    cycles = problem.count * _tile_cycles(blocking, problem.m, problem.n, problem.k)
    return max(1, min(threads, int(cycles / _CYCLES_TO_WAKE_A_THREAD)))


def _share(size: int, tile: int) -> float:
    """The average extent of a tile."""
    return size / max(1, ceil(size / tile))


def _tile_cycles(blocking: Blocking, down: float, across: float, k: int) -> float:
    vectors = max(down, blocking.rows) * ceil(across / blocking.lanes)
    arithmetic = vectors * (k / _VECTOR_FMAS_PER_CYCLE + 2 * ceil(k / blocking.depth) + 1)
    packing = (down + across) * k * blocking.dtype.size / _PACKED_BYTES_PER_CYCLE
    return arithmetic + packing + _CYCLES_TO_START_A_TILE
