"""Reads tables a few problems at a time. One by one, their columns would take as many instructions
as a small product does."""

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import either, loop, on_stack, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.cpu.small.geometry import PROBLEMS_AT_ONCE
from gemmgen.targets.parts.arguments import Arguments

_WORD = 8


class CopiedColumns(Arguments):
    """The arguments of the problems from `first` up to `stop`. Each column that later code asks for
    is copied to the stack here, where this is made."""

    def __init__(self, arguments: Arguments, first: Int, stop: Int) -> None:
        super().__init__(arguments.block, arguments.layout, arguments.memory)
        self._first, self._count, self._copies = first, stop - first, dict[str, Pointer]()
        self._place = Int.of(0).value.owner

    def _column(self, name: str, problem: Int) -> Int:
        if name not in self._copies:
            with ir.InsertionPoint(self._place):
                self._copies[name] = self._copied(name)
        copy = self._copies[name] + (problem.to(64) - self._first) * _WORD
        return Int(copy.load(types.integer(64), _WORD))

    def _copied(self, name: str) -> Pointer:
        column, word = fields.column(name), types.integer(64)
        copy = on_stack(word, PROBLEMS_AT_ONCE, CACHE_LINE)
        width, step = map(self.integer, (column.width, column.step))
        constant = vectors.splat(self.integer(column.constant).value, PROBLEMS_AT_ONCE)
        dense, other = either(width.equals(_WORD) & step.equals(_WORD))
        with dense:
            entries = self._entry(name, self._first).value
            mask = vectors.first_lanes(self._count, PROBLEMS_AT_ONCE)
            copy.store(
                llvm.intr_masked_load(constant.type, entries, mask, pass_thru=constant, alignment=1)
            )
        with other:
            copy.store(constant)
            with when(width > 0), loop(0, self._count) as place:
                (copy + place * _WORD).store(super()._column(name, self._first + place).value)
        return copy
