"""The cpu family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, prod

from gemmgen.model import facts
from gemmgen.model.config import CpuConfig, Tile
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import geometry
from gemmgen.targets.cpu.atoms import ATOMS
from gemmgen.targets.heuristics import slicing
from gemmgen.targets.heuristics.estimates import CpuCase, average_tiles, needs_wide_sums
from gemmgen.targets.heuristics.invariance import restricts_choice
from gemmgen.targets.parts.geometry import has_uneven_sizes, tile_count

_RUNS_IN_A_ROW_TILE, _BYTES_IN_A_RUN = 64, 4096
_RUNS_OF_CODES, _CODES_ALONG_K, _CODES_ACROSS = 128, 4096, 1024
_CYCLES_TO_GATHER = 2  # An element of a factor whose rows no vector can load.


def candidates(case: CpuCase) -> Iterator[CpuConfig]:
    wide = needs_wide_sums(case.problem)
    yield from (CpuConfig(x, wide=wide) for x in _tiles_in_place(case))
    yield from _packed(case, wide, "")
    for atom in () if wide else _atoms(case):
        yield from _packed(case, wide, atom)


def _atoms(case: CpuCase) -> Iterator[str]:
    """Words are made by whole vectors, so a factor that would be gathered has none."""
    spec = case.problem.spec
    factors = spec["a"], spec["b"]
    is_dense = all(x.unit_axis and x.unit_axis not in x.picked for x in factors)
    is_dense &= (spec["b"].gate, spec["b"].unit_axis) != ("interleaved", "n")
    if is_dense and not (spec.quantized or restricts_choice(spec)):
        yield from (x for x in case.chip.atoms if all(y.dtype == ATOMS[x].dtype for y in factors))


def _packed(case: CpuCase, wide: bool, atom: str) -> Iterator[CpuConfig]:
    problem, call, chip, _ = case
    spec, dtype = problem.spec, problem.spec.widened
    threads = known(geometry.useful_threads(call, spec, chip))
    factors = _factors(spec, spec.down, spec.across)
    has_tiles = geometry.blocking_for(spec, chip, atom=atom).has_tiles
    tiles = geometry.TILES_OF_AMX if has_tiles else geometry.TILES
    for number, (down, across, depth) in enumerate(tiles):
        down, across = _sides(spec, down, across, factors)
        depth = depth * dtype.parts // (dtype if atom else dtype.sums).size
        if atom:
            pass  # Its first tile is on the stack only if it fits as it is.
        elif spec.is_batch_invariant:
            # Each step is summed from zero, so all tiles must take the same steps.
            depth = min(_depth_on_the_stack(spec, chip, wide, *x) for x in ("mn", "nm"))
        elif not number:
            depth = _depth_on_the_stack(spec, chip, wide, spec.down, spec.across)
        blocking = geometry.blocking_for(spec, chip, depth, wide, atom)
        scratch = blocking.scratch_bytes(down, across, factors)
        is_allowed = scratch * threads <= call[facts.LIMIT]
        tile = Tile(k=blocking.depth, **{spec.down: down, spec.across: across})
        if is_allowed or scratch <= geometry.STACK_BUDGET:
            yield CpuConfig(tile, wide=wide, atom=atom)
        sliced = CpuConfig(tile, sliced=True, wide=wide, atom=atom)
        scratch *= geometry.PLACES_FOR_A_WORKER + 1 if has_uneven_sizes(spec) else 1
        is_allowed = scratch * threads <= call[facts.LIMIT] and slicing.may_repay(problem, sliced)
        if is_allowed and known(geometry.slices(call, spec, tile, chip)) > 1:
            yield sliced


def _tiles_in_place(case: CpuCase) -> Iterator[Tile]:
    spec, rows = case.problem.spec, case.problem.size(case.problem.spec.down)
    factor = geometry.across_factor(spec)
    if factor.unit_axis in factor.picked or (factor.gate, factor.unit_axis) == ("interleaved", "n"):
        return
    # Long runs along the unit stride, and few enough of them to stay in L2 for another product.
    sizes = dict.fromkeys((spec.across, "k"), _RUNS_IN_A_ROW_TILE)
    sizes[factor.unit_axis] = _BYTES_IN_A_RUN // factor.dtype.sums.size
    heights = [1]
    if factor.name in spec.quantized:
        heights += [geometry.FEW_ROWS] * (factor.unit_axis == "k")
        sizes = dict.fromkeys(sizes, _RUNS_OF_CODES)
        sizes[factor.unit_axis] = _CODES_ALONG_K if factor.unit_axis == "k" else _CODES_ACROSS
    sizes[spec.across] = max(sizes[spec.across], spec.output_block)
    for height in (x for x in heights if rows <= x * case.chip.register_rows):
        yield Tile(**{spec.down: height}, **sizes)


def is_invariant(case: CpuCase, config: CpuConfig) -> bool:
    return not config.sliced and not geometry.is_in_place(case.problem.spec, config.tile)


def _factors(spec: Spec, down: str, across: str) -> tuple[int, int]:
    """A complex tile has two packed parts of each factor, and a gated one two halves of B."""
    return spec.parts(down) * spec.width(down), spec.parts(across) * spec.width(across)


def _sides(spec: Spec, down: int, across: int, factors: tuple[int, int]) -> tuple[int, int]:
    """A tile that is widened to a quantized output's block has fewer rows, so no more sums."""
    down, across = down // factors[0], across // factors[1]
    whole = max(across, spec.output_block)
    return down * across // whole, whole


def _depth_on_the_stack(spec: Spec, chip: CpuChip, wide: bool, *axes: str) -> int:
    """That of the first tile. Halves that are narrower than a register tile are each padded."""
    (down, across, depth), dtype, factors = (
        geometry.TILES[0],
        spec.widened,
        _factors(spec, *axes),
    )
    sizes = *_sides(spec, down, across, factors), factors
    blocking = geometry.blocking_for(spec, chip, depth * dtype.parts // dtype.sums.size, wide)
    while blocking.scratch_bytes(*sizes) > geometry.STACK_BUDGET:
        blocking = replace(blocking, depth=blocking.depth // 2)
    return blocking.depth


def cycles(case: CpuCase, config: CpuConfig) -> float:
    """A slight call is left to float32, which keeps subnormal numbers."""
    return _cycles(case, config) + case.costs.atom_start * bool(config.atom)


def _cycles(case: CpuCase, config: CpuConfig) -> float:
    problem, call, chip, costs = case
    spec, tile, k = problem.spec, config.tile, problem.k
    threads = known(geometry.useful_threads(call, spec, chip, tile))
    if geometry.is_in_place(spec, tile):
        rows, height = problem.size(spec.down), tile.size(spec.down)
        streamed = known(geometry.streamed_bytes(call, spec, chip, min(rows, height)))
        passes = average_tiles(problem, spec.down, height) if spec.quantized else rows
        total = problem.count * passes * (streamed // costs.streamed_bytes + costs.tile_start)
        return total / max(min(threads, known(tile_count(call, tile))), 1)
    blocking = geometry.blocking_for(spec, chip, atom=config.atom)
    rate = costs.vector_fmas * (blocking.atom.speed if blocking.atom else 1)
    tiles = {x: average_tiles(problem, x, tile.size(x)) for x in (spec.down, spec.across)}
    down, across = (problem.size(axis) / count for axis, count in tiles.items())
    vectors = max(down, blocking.rows) * ceil(across / blocking.lanes)
    steps = average_tiles(problem, "k", tile.k) if spec.is_joined else ceil(k / tile.k)
    arithmetic = vectors * (k / rate + 2 * steps + 1)
    packing = (down + max(across, blocking.lanes)) * k * blocking.element_bytes / costs.packed_bytes
    factor = geometry.across_factor(spec)
    packing += across * k * _CYCLES_TO_GATHER * (factor.unit_axis in factor.picked)
    each = spec.real_products * (arithmetic + packing + costs.tile_start)
    if config.sliced and not has_uneven_sizes(spec):
        return each / known(geometry.slices(call, spec, tile, chip)) + costs.second_launch
    slices, deepest = 1.0, slicing.longest_steps(problem, config)
    if config.sliced:
        places = threads * geometry.PLACES_FOR_A_WORKER
        slices, deepest, _ = slicing.uneven_cuts(problem, config, places)
    # Threads claim tiles as they go, so the last one ends about half a tile late.
    busiest = problem.count * prod(tiles.values()) / threads + 0.5 * (threads > 1) / slices
    busiest = max(
        busiest, 1 / slices, deepest / steps if spec.is_joined else deepest * tile.k / max(k, 1)
    )
    return busiest * each + costs.second_launch * config.sliced
