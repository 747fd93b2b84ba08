"""Takes work off each summed element of the `vector` stage."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.passes.traversal import find, producer, run_passes


def simplify_sums(module: ir.Module) -> None:
    _drop_tile_masks(module)
    for k_loop in find(module.operation, "scf.for"):
        _skip_dropped_products(k_loop)
    run_passes(module, "cse")


def _drop_tile_masks(module: ir.Module) -> None:
    """Drop the selects with which the schedule zeroes sums outside the output. Those are never
    written."""
    for select in find(module.operation, "arith.select"):
        if producer(select.operands[0], "vector.create_mask"):
            _bypass(select, select.operands[1])


def _skip_dropped_products(k_loop: ir.Operation) -> None:
    """Turn `select(condition, initial value, sums)` into a loop of no steps.

    So alpha = 0 costs nothing for each element, and reads neither A nor B.
    """
    start, stop, _, *initial_values = k_loop.operands
    selects = []
    for sums, initial in zip(k_loop.results, initial_values, strict=True):
        for user in _users(sums):
            if user.name != "arith.select" or list(user.operands)[1:] != [initial, sums]:
                return
            selects.append((user, sums))
    conditions = {select.operands[0] for select, _ in selects}
    if len(conditions) != 1 or not _is_known_outside(condition := conditions.pop(), k_loop):
        return
    with ir.InsertionPoint(k_loop):
        k_loop.operands[1] = arith.select(condition, start, stop)
    for select, sums in selects:
        _bypass(select, sums)


def _is_known_outside(condition: ir.Value, k_loop: ir.Operation) -> bool:
    is_scalar = not isinstance(condition.type, ir.VectorType)
    return is_scalar and condition.owner.operation.parent != k_loop.parent


def _users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def _bypass(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()
