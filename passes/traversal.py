"""Finding and replacing ops, and running MLIR's own passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from iree.compiler import ir, passmanager


def walk(op: ir.Operation) -> list[ir.Operation]:
    """Every op inside this one, outer ones first."""
    found = []

    def visit(child: ir.Operation) -> ir.WalkResult:
        found.append(child)
        return ir.WalkResult.ADVANCE

    op.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:]


def find(op: ir.Operation, *names: str) -> list[ir.Operation]:
    return [child for child in walk(op) if child.name in names]


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that defines a value, if it is one of those named."""
    owner = value.owner
    if isinstance(owner, ir.Block) or owner.operation.name not in names:
        return None
    return owner.operation


def unmasked(value: ir.Value) -> ir.Operation:
    """The op that computes a value, inside its `vector.mask` if it has one."""
    mask = producer(value, "vector.mask")
    return (mask.regions[0].blocks[0].operations[0] if mask else value.owner).operation


def is_inside(op: ir.Operation, ancestor: ir.Operation) -> bool:
    parent = op.parent
    return parent is not None and (parent == ancestor or is_inside(parent, ancestor))


def run_passes(module: ir.Module, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


@contextmanager
def replacing(op: ir.Operation) -> Iterator[Callable[[ir.Value], None]]:
    """Gives the function to call with the value that takes the op's place."""
    with ir.InsertionPoint(op):
        yield op.result.replace_all_uses_with
    op.erase()
