"""How many tiles a call has, and how many workers may share each one's sum along k."""

from gemmgen.model import fields
from gemmgen.model.config import Tile
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, least, most

LEAST_STEPS_IN_A_SLICE = 8


def has_uneven_sizes(spec: Spec) -> bool:
    """Whether problems may differ in size, so that the kernel itself decides on their slices."""
    return spec.mode == "grouped" or bool(spec.split) or spec.has_segments


def has_pieces(spec: Spec) -> bool:
    """Whether only the lengths of segments differ, so that slices are found with no scan."""
    return spec.has_segments and spec.mode != "grouped"


def own_size(call: Facts, spec: Spec, axis: str) -> Size:
    """One product's size along an axis, where a problem's k may run through several."""
    return call[fields.MEMBER_K if spec.is_joined and axis == "k" else axis]


def tile_count(call: Facts, tile: Tile) -> Size:
    return call[fields.COUNT] * divided_up(call["m"], tile.m) * divided_up(call["n"], tile.n)


def slices_among(call: Facts, tile: Tile, workers: Size) -> Size:
    for_each_tile = workers // most(tile_count(call, tile), 1)
    return least(for_each_tile, call["k"] // (tile.k * LEAST_STEPS_IN_A_SLICE))
