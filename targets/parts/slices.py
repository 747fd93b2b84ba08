"""A tile's sum along k, shared among workers in slices."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from gemmgen.dialects.control import Variable, loop, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.targets.parts.scope import Scope


def own_steps(tile: Scope, worker: Int | None) -> tuple[Int, Int]:
    """The first step along k, and the number of steps, of a whole tile or of a `worker`'s slice.
    A tile's workers are consecutive."""
    steps = tile.stop("k").divided_up(tile.program.tile["k"]).to(32)
    if worker is None:
        return Int.of(0, 32), steps
    slices = tile.arguments.integer(fields.SLICES).to(32)
    each = steps.divided_up(slices)
    first = worker.to(32) % slices * each
    return first, (steps - first).at_least(0).at_most(each)


def initial_sums(tile: Scope, worker: Int | None) -> list[ir.Value]:
    """What each product starts from. Of a sliced tile's workers, only the first takes that."""
    initial = [tile.scalar(product.initial.value) for product in tile.program.products]
    if worker is None:
        return initial
    is_first = (worker.to(32) % tile.arguments.integer(fields.SLICES).to(32)).equals(0)
    return [Number(x).where(Number(is_first.value), 0).value for x in initial]


def add_slices(
    scope: Scope, load: Callable[[Int], Sequence[ir.Value]], loads_in_flight: int
) -> list[ir.Value]:
    """Each product's sums, added in the slices' order, so that every run has the same bits."""
    slices = scope.arguments.integer(fields.SLICES)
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
