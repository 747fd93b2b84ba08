"""Sums int8's products in 32 bits where the IR says 64, for a k too short to tell them apart."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import types
from gemmgen.passes.traversal import find, producer, unmasked


def narrow_sums(module: ir.Module) -> None:
    """Narrow the `vector` stage's sums. The kernel must then have a precondition on k."""
    for k_loop in find(module.operation, "scf.for"):
        starts: dict[ir.Type, ir.Value] = {}
        body = k_loop.regions[0].blocks[0]
        for number, step in enumerate(body.operations[-1].operands):
            contract = unmasked(step)
            if [str(types.scalar_of(x.type)) for x in contract.operands] == ["i8", "i8", "i64"]:
                _narrow(k_loop, number, [body.arguments[1 + number], contract.result, step], starts)


def _narrow(
    k_loop: ir.Operation, number: int, carried: list[ir.Value], starts: dict[ir.Type, ir.Value]
) -> None:
    """Narrow one product's sums. Products share their `starts`, since only those that start from
    one value can be woven."""
    sums, initial = k_loop.results[number], k_loop.operands[3 + number]
    wide, uses = sums.type, [(x.owner, x.operand_number) for x in sums.uses]
    narrow = ir.VectorType.get(wide.shape, types.integer(32))
    for value in (*carried, sums):
        value.set_type(narrow)
    if narrow not in starts:
        with ir.InsertionPoint(k_loop):
            starts[narrow] = arith.constant(narrow, _zeros(narrow))
    k_loop.operands[3 + number] = starts[narrow]
    constant = producer(initial, "arith.constant")
    starts_at_zero = constant is not None and constant.attributes["value"] == _zeros(wide)
    for user, position in uses:
        if starts_at_zero and user.operation.name == "arith.sitofp":
            continue
        with ir.InsertionPoint(user):
            widened = arith.extsi(wide, sums)
            user.operands[position] = widened if starts_at_zero else arith.addi(initial, widened)


def _zeros(type_: ir.Type) -> ir.Attribute:
    return ir.DenseElementsAttr.get_splat(type_, ir.IntegerAttr.get(type_.element_type, 0))
