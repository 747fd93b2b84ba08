"""The small cpu family's register tiles and its grid. A worker takes whole problems."""

from gemmgen.model import facts, fields
from gemmgen.model.config import SmallCpuConfig, Tile
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, is_at_most, least, most
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.geometry import (
    across_factor,
    blocking_for,
    even_grid,
    threads_for,
    unpacked_cycles,
)
from gemmgen.targets.cpu.tiny.geometry import LARGEST_SIDE

HEIGHTS_APART = 2
"""The table has only every second height, which halves its compile."""
PROBLEMS_AT_ONCE = 16
"""Whose rows of the tables are read together."""
DEALT_RUNS = "dealt_runs"
"""The field that says how many runs of problems each worker takes without the counter."""
SHAPE = "shape.m", "shape.n", "shape.k", "shape.count"
"""The fields that tell the caller which exact shape would be faster. With none, the first is 0."""
_MOST_STEPS_THAT_GAIN = 1024  # Multiply-adds of vectors. Beside more, the jumps cost little.
_LEAST_RUNS, _UNDEALT_SHARE, _MOST_DEALT_CYCLES = 8, 8, 2_000_000
# Each row's address takes one of x86's 16 integer registers.
_MOST_ROWS = 8


def is_transposed(spec: Spec) -> bool:
    """Whether the across factor must be turned, in a copy on the stack."""
    return across_factor(spec).unit_axis != spec.across


def tile_for(spec: Spec) -> Tile:
    if is_transposed(spec):
        return Tile(k=128, **{spec.down: 256, spec.across: 64})
    return Tile(256, 256, 256)


def tallest(chip: CpuChip, vectors: int) -> int:
    """The rows of the largest register tile that is so wide."""
    rows = min(chip.register_rows * chip.register_vectors // vectors, _MOST_ROWS)
    return rows - rows % HEIGHTS_APART


def grid(call: Facts, spec: Spec, config: SmallCpuConfig, chip: CpuChip) -> dict[str, Size]:
    cycles, count = unpacked_cycles(call, spec, chip), call[fields.COUNT]
    if spec.mode != "grouped":
        shape = call["m"] * _gains_by_an_exact_shape(call, spec, chip), call["n"], call["k"], count
        return even_grid(call, cycles, count) | {
            DEALT_RUNS: 1,
            **dict(zip(SHAPE, shape, strict=True)),
        }
    # Short runs share a table fairly, even one that is sorted by size. Most are dealt, so that a
    # call that repeats finds its operands in the same caches. The rest even out the ends.
    each = cycles // most(1, count)
    workers, run = call[fields.WORKERS], call[fields.TILES_PER_CLAIM]
    dealt = least(count - count // _UNDEALT_SHARE, _MOST_DEALT_CYCLES * workers // most(1, each))
    return {
        fields.WORKERS: most(1, least(threads_for(call, cycles), count)),
        fields.TILES_PER_CLAIM: least(count // (workers * _LEAST_RUNS) + 1, PROBLEMS_AT_ONCE),
        DEALT_RUNS: most(1, dealt // (workers * run)),
    }


def _gains_by_an_exact_shape(call: Facts, spec: Spec, chip: CpuChip) -> Size:
    if is_transposed(spec):
        return 0
    vectors = call[spec.down] * divided_up(call[spec.across], blocking_for(spec, chip).lanes)
    is_small = is_at_most(most(call["m"], most(call["n"], call["k"])), LARGEST_SIDE)
    return (
        is_small * is_at_most(1, call["k"]) * is_at_most(vectors * call["k"], _MOST_STEPS_THAT_GAIN)
    )


def conditions(call: Facts, spec: Spec, config: SmallCpuConfig, chip: CpuChip) -> list[Size]:
    return [is_at_most(call[facts.largest("k")], config.tile.k)] * is_transposed(spec)
