"""The addresses of whole steps, with all that differs among lanes worked out beforehand."""

from collections.abc import Mapping, Sequence
from functools import reduce

from iree.compiler import ir

from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, all_of
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu.hardware import NEAR_BYTES, Hardware, Near, Warp, late_lane
from gemmgen.targets.gpu.realign import cut_words
from gemmgen.targets.parts.scope import Scope


def last_unit(tile: Scope, access: Access, depth: Int | int) -> dict[str, Int]:
    """The position of the last widest load that starts inside a step with this `depth`."""
    axis, inner = "m" if "m" in access.axes else "n", access.unit_axis
    extents = {axis: tile.extent(axis).to(32) * access.width(axis), "k": Int.of(depth, 32)}
    last = {axis: (x - 1).at_least(0) for axis, x in extents.items()}
    return last | {inner: last[inner] & -(WIDEST_ACCESS // access.dtype.size)}


def clamped(unit: Mapping[str, Int], last: Mapping[str, Int]) -> dict[str, Int]:
    return {axis: x.at_most(last[axis]) for axis, x in unit.items()}


def late_thread(warp: Warp) -> Int:
    """The running thread's number, from its `late_lane`."""
    return warp.number * warp.size + late_lane(warp)


def cut(words: ir.Value, left: Int, inner: str, element_bytes: int) -> ir.Value:
    """A unit's words, with zeros past what is `left` of k from its start."""
    if inner == "k":
        return cut_words(words, left * element_bytes, element_bytes)
    return Number(words).where(Number((left > 0).value), 0).value


def late_tile(hardware: Hardware, tile: Scope, access: Access) -> Scope:
    """The tile at k = 0, from which a factor's start, strides and extent are loaded anew, unless
    they are in a table. So they do not sit in registers all through k."""
    late = hardware.afresh(tile) if access.operand.storage == "array" else tile
    return late.at({"k": Int.of(0)})


class NearUnits:
    """A thread's units, as offsets of 32 bits from the start of the tile's window.

    One past an edge of the factor is moved back inside, so no load needs a mask. A
    negative or a huge stride, an index or a long k may put some too far away, and an index
    may pick nothing. So they serve only a warp that `is_near`.
    """

    def __init__(
        self, hardware: Hardware, tile: Scope, access: Access, units: Sequence[Mapping[str, Int]]
    ) -> None:
        window, depth = tile.at({"k": Int.of(0)}).window(access), tile.stop("k")
        last = last_unit(tile, access, tile.program.tile["k"])
        self._buffer, self._stride = hardware.buffer(window.start), Int.of(window.strides["k"])
        inside = [clamped(x, last) for x in units]
        offsets = [Int.of(window.offset(x)) for x in inside]
        spanned = reduce(Int.__or__, offsets)
        fits = (spanned | spanned + self._stride * depth | self._stride).is_in_range(NEAR_BYTES)
        if (are_there := all_of(*map(window.holds, inside))) is not None:
            fits &= are_there
        self.is_near = hardware.warp().tally(~fits).equals(0)
        self._offsets = [x.to(32) for x in offsets]

    def at(self, k: Int) -> list[Near]:
        return [Near(self._buffer, k.to(32) * self._stride.to(32), x) for x in self._offsets]
