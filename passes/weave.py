"""Joins the two products of an interleaved gate into one, over all of the factor's columns.

Its rows are then copied whole, and each gate's sum lies beside its up's in one thread.
"""

from dataclasses import replace

from gemmgen.passes.tile_program import Product, TileProgram


def weave(program: TileProgram) -> TileProgram:
    """Any other program is returned as it is."""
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
    first = program.products[0]
    joined = Product((first.factor("m"), pair), first.initial)
    return replace(program, products=(joined,), woven=tuple(x.part for x in halves))
