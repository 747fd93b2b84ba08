"""Loops, branches and variables as `with` blocks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from iree.compiler import ir
from iree.compiler.dialects import llvm, scf

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, Pointer, i32, same_width


@contextmanager
def _body(block: ir.Block) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.yield_([])


def when(condition: Int) -> AbstractContextManager[None]:
    return _body(scf.IfOp(condition.value).then_block)


def either(condition: Int) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The two arms of one branch, each to be filled in a `with` block."""
    branch = scf.IfOp(condition.value, has_else=True)
    return _body(branch.then_block), _body(branch.else_block)


@contextmanager
def loop(start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
    op = scf.ForOp(*same_width(start, stop, step))
    with _body(op.body):
        yield Int(op.induction_variable)


@contextmanager
def repeat_while(condition: Callable[[], Int]) -> Iterator[None]:
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.condition(condition().value, [])
    with _body(op.after.blocks.append()):
        yield


def at_function_entry() -> ir.InsertionPoint:
    block = ir.InsertionPoint.current.block
    while block.owner.operation.name not in ("func.func", "llvm.func"):
        block = block.owner.operation.block
    return ir.InsertionPoint.at_block_begin(block)


def on_stack(type_: ir.Type, count: int = 1, alignment: int | None = None) -> Pointer:
    # LLVM keeps an allocation in registers only if it is made in the entry block.
    with at_function_entry():
        return Pointer(llvm.alloca(types.pointer(), i32(count), type_, alignment=alignment))


class Variable:
    """A value that loops and branches may change. LLVM turns it into registers."""

    def __init__(self, initial: ir.Value) -> None:
        self._type = initial.type
        self._slot = on_stack(self._type).value
        self.set(initial)

    def get(self) -> ir.Value:
        return llvm.load(self._type, self._slot)

    def set(self, value: ir.Value) -> None:
        llvm.store(value, self._slot)


class IntVariable:
    """A `Variable` that holds an `Int`."""

    def __init__(self, initial: Int | int, bits: int = 64) -> None:
        self._bits = bits
        self._variable = Variable(Int.of(initial, bits).value)

    def get(self) -> Int:
        return Int(self._variable.get())

    def set(self, number: Int | int) -> None:
        self._variable.set(Int.of(number, self._bits).value)
