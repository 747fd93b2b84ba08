"""SSA integers and pointers with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from gemmgen.dialects import types

_DYNAMIC_INDEX = -(2**31)


class Int:
    """A signed integer, or with one bit a condition.

    The narrower of two operands is widened. Division and remainder need non-negative operands.
    """

    def __init__(self, value: ir.Value) -> None:
        if isinstance(value.type, ir.IndexType):
            value = arith.index_cast(types.integer(64), value)
        self.value = value
        self.bits: int = value.type.width

    @staticmethod
    def of(number: Int | int, bits: int = 64) -> Int:
        if isinstance(number, Int):
            return number.to(bits)
        return Int(arith.constant(types.integer(bits), number))

    def to(self, bits: int) -> Int:
        if bits == self.bits:
            return self
        convert = arith.trunci if bits < self.bits else arith.extsi
        return Int(convert(types.integer(bits), self.value))

    def as_index(self) -> ir.Value:
        return arith.index_cast(types.index(), self.value)

    def _apply(self, build: Callable[..., ir.Value], other: Int | int) -> Int:
        return Int(build(*same_width(self, other)))

    def _compare(self, predicate: arith.CmpIPredicate, other: Int | int) -> Int:
        return Int(arith.cmpi(predicate, *same_width(self, other)))

    def __add__(self, other: Int | int) -> Int:
        return self if other == 0 else self._apply(arith.addi, other)

    def __sub__(self, other: Int | int) -> Int:
        return self if other == 0 else self._apply(arith.subi, other)

    def __rsub__(self, other: int) -> Int:
        return Int.of(other, self.bits) - self

    def __mul__(self, other: Int | int) -> Int:
        return self if other == 1 else self._apply(arith.muli, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Int | int) -> Int:
        return self._apply(arith.divui, other)

    def __mod__(self, other: Int | int) -> Int:
        return self._apply(arith.remui, other)

    def __and__(self, other: Int | int) -> Int:
        return self._apply(arith.andi, other)

    def __or__(self, other: Int | int) -> Int:
        return self._apply(arith.ori, other)

    def __xor__(self, other: Int | int) -> Int:
        return self._apply(arith.xori, other)

    def __rshift__(self, other: Int | int) -> Int:
        return self._apply(arith.shrui, other)

    def __invert__(self) -> Int:
        return self ^ -1

    def __lt__(self, other: Int | int) -> Int:
        return self._compare(arith.CmpIPredicate.slt, other)

    def __le__(self, other: Int | int) -> Int:
        return self._compare(arith.CmpIPredicate.sle, other)

    def __gt__(self, other: Int | int) -> Int:
        return self._compare(arith.CmpIPredicate.sgt, other)

    def __ge__(self, other: Int | int) -> Int:
        return self._compare(arith.CmpIPredicate.sge, other)

    def equals(self, other: Int | int) -> Int:
        return self._compare(arith.CmpIPredicate.eq, other)

    def is_in_range(self, stop: Int | int) -> Int:
        """Whether it is from 0 up to a `stop` that is not negative. That takes one comparison."""
        return self._compare(arith.CmpIPredicate.ult, stop)

    def unsigned(self) -> Int:
        return Int(arith.extui(types.integer(64), self.value)) if self.bits < 64 else self

    def by_words(self, move: Callable[[Int], Int]) -> Int:
        """The result of passing it through a `move` that takes 32 bits at a time."""
        if self.bits < 64:
            return move(self)
        low, high = (move(x.to(32)).to(64) for x in (self, self // 2**32))
        return high * 2**32 | low & 2**32 - 1

    def at_most(self, other: Int | int) -> Int:
        return self._apply(arith.minsi, other)

    def at_least(self, other: Int | int) -> Int:
        return self._apply(arith.maxsi, other)

    def divided_up(self, divisor: Int | int) -> Int:
        return (self + (divisor - 1)) // divisor

    def select(self, if_true: Int | int, if_false: Int | int) -> Int:
        return Int(arith.select(self.value, *same_width(if_true, if_false)))

    def __bool__(self) -> bool:
        raise TypeError("a run-time condition needs `when`, not `if`")


def same_width(*numbers: Int | int) -> list[ir.Value]:
    bits = max((number.bits for number in numbers if isinstance(number, Int)), default=64)
    return [Int.of(number, bits).value for number in numbers]


def all_of(*conditions: Int | None) -> Int | None:
    """Whether all the conditions hold. None stands for one that always does."""
    given = [x for x in conditions if x is not None]
    return reduce(Int.__and__, given) if given else None


def i32(number: Int | int) -> ir.Value:
    return Int.of(number, 32).value


def opaque(value: ir.Value, register: str) -> ir.Value:
    """The same value, from which LLVM can compute nothing ahead of this point. `register` is its
    class, as inline assembly's constraints name it."""
    return llvm.inline_asm(value.type, [value], "", f"={register},0", has_side_effects=True)


class Pointer:
    """An address. Offsets count bytes, and accesses assume no alignment that is not stated."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @staticmethod
    def at(address: Int, address_space: int = 0) -> Pointer:
        return Pointer(llvm.inttoptr(types.pointer(address_space), address.value))

    def __add__(self, offset: Int | int) -> Pointer:
        if offset == 0:
            return self
        return Pointer(
            llvm.getelementptr(
                self.value.type,
                self.value,
                same_width(offset),
                [_DYNAMIC_INDEX],
                types.integer(8),
                llvm.GEPNoWrapFlags.none,
            )
        )

    def address(self, bits: int = 64) -> Int:
        return Int(llvm.ptrtoint(types.integer(bits), self.value))

    def where(self, condition: Int, otherwise: Pointer) -> Pointer:
        return Pointer(llvm.select(condition.value, self.value, otherwise.value))

    def load(self, type_: ir.Type, alignment: int = 1, is_invariant: bool = False) -> ir.Value:
        """The value here. LLVM merges repeated invariant loads, and lifts them over the kernel's
        stores."""
        return llvm.load(type_, self.value, alignment=alignment, invariant=is_invariant)

    def prefetch(self, level: int) -> None:
        """Bring it into the cache of that `level`, for reading. No address can make it fault."""
        llvm.intr_prefetch(self.value, rw=0, hint=4 - level, cache=1)

    def store(self, value: ir.Value, alignment: int = 1) -> None:
        llvm.store(value, self.value, alignment=alignment)
