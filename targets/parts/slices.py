"""A tile's sum along k, shared among workers in slices."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.dialects.control import Variable, either, loop, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.targets.parts.scope import Scope


class Slice(NamedTuple):
    """One slice `among` a tile's. Their sums have consecutive `place`s in the workspace.

    Where sizes differ, a tile that is its own one slice has no place, and is finished at once.
    One that is among none stands for no work.
    """

    number: Int
    among: Int
    place: Int


def own_steps(tile: Scope, own: Slice | None) -> tuple[Int, Int]:
    """The first step along k, and the number of steps, of a whole tile or of a slice."""
    depth = tile.program.tile["k"]
    steps = tile.stop("k").divided_up(depth).to(32)
    if tile.program.is_joined:
        # Each member starts a step of its own.
        steps = (steps > 0).select(tile.segment().total(lambda k: k.divided_up(depth)), 0)
    if own is None:
        return Int.of(0, 32), steps
    if tile.program.is_joined:
        each = (own.among > 0).select(steps.to(64).divided_up(own.among.at_least(1)), 0).to(32)
    else:
        each = steps.divided_up(own.among)
    first = own.number * each
    return first, (steps - first).at_least(0).at_most(each)


def initial_sums(tile: Scope, own: Slice | None) -> list[ir.Value]:
    """What each product starts from. Of a tile's slices, only the first takes that."""
    initial = [tile.scalar(product.initial.value) for product in tile.program.products]
    if own is None:
        return initial
    is_first = own.number.equals(0)
    return [Number(x).where(Number(is_first.value), 0).value for x in initial]


def finish_or_leave(
    tile: Scope, own: Slice | None, finish: Callable[[], None], leave: Callable[[Int], None]
) -> None:
    """Finish a whole tile, or leave a slice's sums at its place."""
    if own is None:
        finish()
    elif tile.program.has_one_depth:
        leave(own.place)
    else:
        whole, cut = either(own.among.equals(1))
        with whole:
            finish()
        with cut, when(own.among > 0) if tile.program.is_joined else nullcontext():
            leave(own.place)


def add_slices(
    slices: Int, load: Callable[[Int], Sequence[ir.Value]], loads_in_flight: int
) -> list[ir.Value]:
    """Each product's sums, added in the slices' order, so that every run has the same bits."""
    totals = [Variable(x) for x in load(Int.of(0))]
    whole = slices - (slices - 1) % loads_in_flight
    with loop(1, whole, loads_in_flight) as first:
        for i in range(loads_in_flight):
            for total, sums in zip(totals, load(first + i), strict=True):
                total.set((Number(total.get()) + Number(sums)).value)
    # Clamping, and not branching, keeps the last loads in flight together too.
    with when(whole < slices):
        for number in (whole + i for i in range(loads_in_flight - 1)):
            exists = Number((number < slices).value)
            for total, sums in zip(totals, load(number.at_most(slices - 1)), strict=True):
                before = Number(total.get())
                total.set((before + Number(sums)).where(exists, before).value)
    return [total.get() for total in totals]
