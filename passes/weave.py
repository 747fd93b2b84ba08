"""Joins the two products of an interleaved gate into one, over all of the factor's columns.

Its rows are then copied whole, and each gate's sum lies beside its up's in one thread.
"""

from dataclasses import replace
from functools import cache

from gemmgen.passes.tile_program import (
    Access,
    Elementwise,
    Expression,
    Product,
    TileProgram,
    Widening,
)


def weave(program: TileProgram) -> TileProgram:
    """The program with one product for both halves of an interleaved gate, if it has such."""
    halves = [product.factor("n") for product in program.products]
    pair = halves[0].pair
    if (
        program.across != "n"
        or pair is None
        or not (pair.operand.gate == "interleaved" and pair.is_plain)
        or [x.pair for x in halves] != [pair, pair]
        or len({(x.factor("m"), x.initial) for x in program.products}) > 1
    ):
        return program
    if halves[0].widening:
        if not (widening := _of_both(*(x.widening for x in halves))):
            return program
        pair = replace(pair, widening=widening)
    first = program.products[0]
    joined = Product((first.factor("m"), pair), first.initial)
    return replace(program, products=(joined,), woven=tuple(x.part for x in halves))


def _of_both(first: Widening | None, second: Widening | None) -> Widening | None:
    """The widening of all columns, unless an edit has given each half its own."""

    @cache
    def joined(x: Expression, y: Expression) -> Expression | None:
        if isinstance(x, Access) and isinstance(y, Access):
            return x.pair if x.pair is y.pair and x.part != y.part else None
        if not (isinstance(x, Elementwise) and isinstance(y, Elementwise)):
            return x if x == y else None
        if _outline(x) != _outline(y):
            return None
        inputs = [each for each in map(joined, x.inputs, y.inputs) if each]
        return Elementwise(x.op, tuple(inputs)) if len(inputs) == len(x.inputs) else None

    if not (first and second and first.codes.pair and (value := joined(first.value, second.value))):
        return None
    blocked = tuple(x.pair for x in first.blocked if x.pair)
    return Widening(value, first.dtype, first.codes.pair, blocked)


def _outline(each: Elementwise) -> object:
    op = each.op
    return op.name, op.result.type, {name: op.attributes[name] for name in op.attributes}
