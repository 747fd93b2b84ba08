"""What a tiny block takes of each operand, its threads, and the family's grid and preconditions."""

from collections.abc import Mapping
from math import ceil

from gemmgen.model import facts, fields
from gemmgen.model.config import Run, Tile, TinyConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import Size, divided_up, divides, equal, is_at_most
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.geometry import slicing_blocks, slicing_grid
from gemmgen.targets.parts.geometry import own_size

STAGES = 3
PADDING_ALLOWANCE = 1.5  # The most that padding may multiply an image's size by.
ROSTER_BYTES = 16  # For each of a block's segments.
PLACES_FOR_A_PROCESSOR = 32  # For the slices of long segments.


def stages(config: TinyConfig, is_joined: bool) -> int:
    return 1 if "k" in config.exact and not is_joined else STAGES


def threads_each(tile: Tile, thread_tile: tuple[int, int]) -> int:
    return ceil(tile.m / thread_tile[0]) * ceil(tile.n / thread_tile[1])


def threads(config: TinyConfig) -> int:
    return config.problems * threads_each(config.tile, config.thread_tile)


def box_of(spec: Spec, operand: Operand, tile: Tile, problems: int, inner: int) -> dict[str, int]:
    """What a block takes of an operand, along the axes on which that is a fixed amount."""
    sizes = {"m": tile.m, "n": tile.n * (2 if operand.gate else 1), "k": tile.k}
    has_own_place = spec.is_joined or operand.taken
    if (inner > 1 or spec["d"].batch_axes == "p") and not has_own_place:
        sizes |= {"p": problems // inner, "q": inner}
    return sizes


def moving_axes(operand: Operand, box: Mapping[str, int], exact: str) -> list[str]:
    return [axis for axis in operand.axes if axis not in exact + "q" or box.get(axis) != 1]


def blocks(call: Facts, config: TinyConfig) -> Size:
    tiles = divided_up(call["m"], config.tile.m) * divided_up(call["n"], config.tile.n)
    return divided_up(call[fields.COUNT], config.problems) * tiles


def grid(call: Facts, spec: Spec, config: TinyConfig, chip: GpuChip) -> dict[str, Size]:
    if not config.sliced:
        return {fields.WORKERS: blocks(call, config)}
    pieces = divided_up(call[fields.WORKERS] + call[fields.COUNT], config.problems)
    return slicing_grid(call, spec, config, PLACES_FOR_A_PROCESSOR) | {fields.PIECE_BLOCKS: pieces}


def places(call: Facts, spec: Spec, config: TinyConfig) -> Size:
    """How many slices of long segments there is room for."""
    return slicing_blocks(call, spec, config, PLACES_FOR_A_PROCESSOR)


def is_launchable(call: Facts, config: TinyConfig, chip: GpuChip) -> Size:
    """Whether the chip takes the grid, even if a block's threads are rounded to a power of two."""
    largest = chip.largest_grid(max(2 * threads(config), chip.warp_size))
    return is_at_most(blocks(call, config), largest)


def conditions(call: Facts, spec: Spec, config: TinyConfig, chip: GpuChip) -> list[Size]:
    needs = [equal(own_size(call, spec, x), config.tile.size(x)) for x in config.exact]
    needs += [is_at_most(2, places(call, spec, config))] if config.sliced else []
    needs += [is_at_most(1, call["k"]), is_launchable(call, config, chip)]
    if config.inner_batch > 1:
        needs.append(equal(call[facts.size(spec["d"], "q")], config.inner_batch))
    return needs + [x for run in config.runs for x in _lies_in(run, call, spec, config)]


def _lies_in(run: Run, call: Facts, spec: Spec, config: TinyConfig) -> list[Size]:
    operand, needs = spec[run.operand], []
    box = box_of(spec, operand, config.tile, config.problems, config.inner_batch)
    strides = {axis: call[facts.stride(operand, axis)] for axis in operand.axes}
    length = operand.dtype.size
    for axis in run.axes:
        needs.append(equal(strides[axis], length))
        length *= box[axis]
    if run.width > operand.dtype.size:
        apart = [x for x in moving_axes(operand, box, config.exact) if x not in run.axes]
        steps = call[facts.base(operand.name)], *(strides[axis] for axis in apart)
        needs += [divides(run.width, step) for step in steps]
    return needs + [equal(strides[axis], 0) for axis in operand.batch_axes if run.is_common]
