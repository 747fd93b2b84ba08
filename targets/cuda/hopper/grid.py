"""How many blocks a hopper kernel runs, and how high its elastic tiles are."""

from gemmgen.model import facts, fields
from gemmgen.model.config import HopperConfig
from gemmgen.model.facts import Facts
from gemmgen.model.problem import LONGEST_MAPPED_STRIDE
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, is_at_most, least, most
from gemmgen.targets.cuda.hopper.shapes import GRAIN
from gemmgen.targets.gpu import slice_sizes

PROBLEMS_IN_A_SET_UP_BLOCK = 2
"""A warp's tensor maps all lie in the same banks, so few of its lanes can write one at a time."""


def grid(call: Facts, spec: Spec, config: HopperConfig) -> dict[str, Size]:
    problems = call[fields.COUNT] if spec["a"].storage == "table" else 1
    values = {fields.SET_UP_BLOCKS: divided_up(problems, PROBLEMS_IN_A_SET_UP_BLOCK)}
    if config.sliced:
        return values | slice_sizes.grid(call, config.tile, slices(call, spec, config))
    values[fields.WORKERS] = clusters(call, config) * config.cluster
    if config.elastic:
        values[fields.TILE_HEIGHT] = tile_height(call, spec, config)
    return values


def conditions(call: Facts, spec: Spec, config: HopperConfig) -> list[Size]:
    needs = (
        (config.sliced, is_at_most(2, slices(call, spec, config))),
        (config.cluster > 1, is_at_most(1, clusters(call, config))),
    )
    strides = [
        call[facts.stride(x, axis)]
        for x in (spec["a"], spec["b"], *spec.outputs)
        for axis in x.axes
        if axis != x.unit_axis
    ]
    fits_a_map = is_at_most(most(0, *strides), LONGEST_MAPPED_STRIDE)
    return [fits_a_map, *(need for applies, need in needs if applies)]


def slices(call: Facts, spec: Spec, config: HopperConfig) -> Size:
    return slice_sizes.slices(call, spec, config, residents=1)


def clusters(call: Facts, config: HopperConfig) -> Size:
    """A cluster lies in one group of multiprocessors. Those groups have even sizes that differ from
    card to card, so only the driver knows how many clusters of four they hold."""
    if config.cluster == 4:
        return call[facts.CLUSTERS_OF_FOUR]
    return call[facts.PROCESSORS] // config.cluster


def tile_height(call: Facts, spec: Spec, config: HopperConfig) -> Size:
    """The least that takes no more waves than the highest tiles would."""
    highest, rows = config.tile.size(spec.down), most(call[spec.down], 1)
    if not spec.has_uniform_tiles:
        return highest
    columns = divided_up(call[spec.across], config.tile.size(spec.across))
    in_a_row = most(call[fields.COUNT] * columns, 1)
    waves = divided_up(in_a_row * divided_up(rows, highest), clusters(call, config))
    height = divided_up(rows, waves * clusters(call, config) // in_a_row)
    return least(divided_up(height, GRAIN) * GRAIN, highest)
