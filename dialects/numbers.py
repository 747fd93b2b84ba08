"""Scalars and vectors of any real type, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from gemmgen.dialects import types, vectors

Build = Callable[..., ir.Value]
_FLOAT, _INTEGER = arith.CmpFPredicate, arith.CmpIPredicate


class Number:
    """A scalar or a vector: of floats, of signed integers, or with one bit of conditions.

    Both operands of an operator have one type, which a Python number takes.
    """

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.scalar = types.scalar_of(value.type)
        self.is_float = isinstance(self.scalar, ir.FloatType)

    @staticmethod
    def constant(number: float, scalar: ir.Type) -> Number:
        given = float(number) if isinstance(scalar, ir.FloatType) else int(number)
        return Number(arith.constant(scalar, given))

    def like(self, other: Number | float) -> Number:
        if isinstance(other, Number):
            return other
        constant = Number.constant(other, self.scalar)
        if isinstance(self.value.type, ir.VectorType):
            return Number(vectors.splat(constant.value, self.value.type.shape[0]))
        return constant

    def to(self, scalar: ir.Type) -> Number:
        return Number(vectors.convert(self.value, scalar))

    def bits(self) -> Number:
        return self.reinterpreted(types.integer(self.scalar.width))

    def reinterpreted(self, scalar: ir.Type) -> Number:
        return Number(vectors.reinterpret(self.value, scalar))

    def apply(self, build: Build, *others: Number | float) -> Number:
        return Number(build(self.value, *(self.like(other).value for other in others)))

    def _either(self, if_float: Build, otherwise: Build, other: Number | float) -> Number:
        return self.apply(if_float if self.is_float else otherwise, other)

    def _compare(self, if_float: object, otherwise: object, other: Number | float) -> Number:
        operands = self.value, self.like(other).value
        if self.is_float:
            return Number(arith.cmpf(if_float, *operands))
        return Number(arith.cmpi(otherwise, *operands))

    def __add__(self, other: Number | float) -> Number:
        return self._either(arith.addf, arith.addi, other)

    def __sub__(self, other: Number | float) -> Number:
        return self._either(arith.subf, arith.subi, other)

    def __rsub__(self, other: float) -> Number:
        return self.like(other) - self

    def __mul__(self, other: Number | float) -> Number:
        return self._either(arith.mulf, arith.muli, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Number | float) -> Number:
        return self.apply(arith.divf, other)

    def __rtruediv__(self, other: float) -> Number:
        return self.like(other) / self

    def __neg__(self) -> Number:
        return self.apply(arith.negf) if self.is_float else 0 - self

    def __abs__(self) -> Number:
        return self.apply(math.absf if self.is_float else math.absi)

    def __and__(self, other: Number | int) -> Number:
        return self.apply(arith.andi, other)

    def __or__(self, other: Number | int) -> Number:
        return self.apply(arith.ori, other)

    def __xor__(self, other: Number | int) -> Number:
        return self.apply(arith.xori, other)

    def __invert__(self) -> Number:
        return self ^ -1

    def __lshift__(self, other: Number | int) -> Number:
        return self.apply(arith.shli, other)

    def __rshift__(self, other: Number | int) -> Number:
        return self.apply(arith.shrsi, other)

    def __lt__(self, other: Number | float) -> Number:
        return self._compare(_FLOAT.OLT, _INTEGER.slt, other)

    def __le__(self, other: Number | float) -> Number:
        return self._compare(_FLOAT.OLE, _INTEGER.sle, other)

    def __gt__(self, other: Number | float) -> Number:
        return self._compare(_FLOAT.OGT, _INTEGER.sgt, other)

    def __ge__(self, other: Number | float) -> Number:
        return self._compare(_FLOAT.OGE, _INTEGER.sge, other)

    def equals(self, other: Number | float) -> Number:
        return self._compare(_FLOAT.OEQ, _INTEGER.eq, other)

    def is_nan(self) -> Number:
        return Number(arith.cmpf(_FLOAT.UNO, self.value, self.value))

    def at_least(self, other: Number | float) -> Number:
        """The larger of the two. NaN in either gives NaN, as in `at_most`."""
        return self._either(arith.maximumf, arith.maxsi, other)

    def at_most(self, other: Number | float) -> Number:
        return self._either(arith.minimumf, arith.minsi, other)

    def times_plus(self, factor: Number | float, addend: Number | float) -> Number:
        """This times the factor, plus the addend, rounded once."""
        return self.apply(math.fma, factor, addend)

    def where(self, condition: Number, otherwise: Number | float) -> Number:
        return Number(arith.select(condition.value, self.value, self.like(otherwise).value))

    def unless(self, condition: Number, instead: Number | float) -> Number:
        return self.like(instead).where(condition, self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time condition needs `where`, not `if`")
