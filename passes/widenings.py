"""Finds the generics that widen a product's factors, and moves them into its loop over k."""

from iree.compiler import ir

from gemmgen.passes.traversal import find, producer
from gemmgen.passes.views import unsliced

PRODUCTS = ("linalg.matmul", "linalg.batch_matmul")


def widenings(root: ir.Operation) -> dict[ir.Operation, int]:
    """Each generic that widens a factor, and which operand of a product it gives."""
    found = {}
    for product in find(root, *PRODUCTS):
        for side in range(2):
            if generic := producer(unsliced(product.operands[side])[0], "linalg.generic"):
                found[generic] = side
    return found


def epilogues(root: ir.Operation) -> list[ir.Operation]:
    earlier = widenings(root)
    return [x for x in find(root, "linalg.generic") if x not in earlier]


def fuse_widenings(root: ir.Operation) -> None:
    """Move each widening next to its tiled product. Their maps are identities, so a slice of one's
    result is that of the same slices."""
    wholes = widenings(root)
    for product in find(root, *PRODUCTS):
        for side in range(2):
            whole, slices = unsliced(product.operands[side])
            if not (generic := producer(whole, "linalg.generic")):
                continue
            with ir.InsertionPoint(product):
                operands = [_sliced(x, slices) for x in generic.operands]
                piece = generic.clone()
            for position, operand in enumerate(operands):
                piece.operands[position] = operand
            piece.result.set_type(operands[-1].type)
            product.operands[side] = piece.result
    for generic in wholes:
        # Only its sizes are still used.
        generic.result.replace_all_uses_with(generic.operands[len(generic.operands) - 1])


def _sliced(value: ir.Value, slices: list[ir.Operation]) -> ir.Value:
    for piece in slices:
        copy = piece.clone()
        copy.operands[0] = value
        copy.result.set_type(
            ir.RankedTensorType.get(piece.result.type.shape, value.type.element_type)
        )
        value = copy.result
    return value
