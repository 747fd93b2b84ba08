"""How many blocks a tiny kernel runs, and which problems it can run."""

from gemmgen.model import facts, fields
from gemmgen.model.config import Run, TinyConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, divides, equal, is_at_most
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.tiny import shapes


def grid(call: Facts, config: TinyConfig) -> dict[str, Size]:
    tiles = divided_up(call["m"], config.tile.m) * divided_up(call["n"], config.tile.n)
    return {fields.WORKERS: divided_up(call[fields.COUNT], config.problems) * tiles}


def threads(config: TinyConfig) -> int:
    return config.problems * shapes.threads_each(config.tile, config.thread_tile)


def is_launchable(call: Facts, config: TinyConfig, chip: GpuChip) -> Size:
    """A block's threads may be rounded up to a power of two."""
    largest = chip.largest_grid(max(2 * threads(config), chip.warp_size))
    return is_at_most(grid(call, config)[fields.WORKERS], largest)


def conditions(call: Facts, spec: Spec, config: TinyConfig, chip: GpuChip) -> list[Size]:
    needs = [equal(call[axis], config.tile.size(axis)) for axis in config.exact]
    needs += [is_at_most(1, call["k"]), is_launchable(call, config, chip)]
    if config.inner_batch > 1:
        needs.append(equal(call[facts.size(spec["d"], "q")], config.inner_batch))
    return needs + [x for run in config.runs for x in _lies_in(run, call, spec, config)]


def _lies_in(run: Run, call: Facts, spec: Spec, config: TinyConfig) -> list[Size]:
    operand, needs = spec[run.operand], []
    box = shapes.box(spec, operand, config.tile, config.problems, config.inner_batch)
    strides = {axis: call[facts.stride(operand, axis)] for axis in operand.axes}
    length = operand.dtype.size
    for axis in run.axes:
        needs.append(equal(strides[axis], length))
        length *= box[axis]
    if run.width > operand.dtype.size:
        apart = [x for x in shapes.moving_axes(operand, box, config.exact) if x not in run.axes]
        steps = call[facts.base(operand.name)], *(strides[axis] for axis in apart)
        needs += [divides(run.width, step) for step in steps]
    return needs + [equal(strides[axis], 0) for axis in operand.batch_axes if run.is_common]
