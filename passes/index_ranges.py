"""The IR's integers as sums of Terms, so that what they share cancels and the rest is bounded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isqrt, prod
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.model.terms import (
    Size,
    divided_up,
    equal,
    evaluate,
    facts_in,
    is_at_most,
    least,
    most,
    select,
)

LARGEST_FACT = 2**40
"""No size is larger, and `bounds.py` holds scalars to it, so that their sums do not overflow."""
_HUGE = 2**62
_RANGES = {"i1": (0, 1), "i32": (-(2**31), 2**31 - 1)}
_MAY_WRAP = "addi", "subi", "muli", "shli", "trunci", "index_cast", "index_castui"


class Atom(NamedTuple):
    """An integer from `low` to `high`. Where those differ, `source` tells it from others in that
    range."""

    low: Size
    high: Size
    source: ir.Value | None = None


@dataclass(frozen=True)
class Linear:
    """A constant, and a multiple of each of some atoms."""

    constant: int = 0
    multiples: Mapping[Atom, int] = field(default_factory=dict)

    @staticmethod
    def exactly(size: Size) -> Linear:
        return Linear(size) if isinstance(size, int) else Linear(0, {Atom(size, size): 1})

    @staticmethod
    def between(low: Size, high: Size, source: ir.Value) -> Linear:
        return Linear.exactly(low) if low == high else Linear(0, {Atom(low, high, source): 1})

    def __add__(self, other: Linear) -> Linear:
        multiples = {
            x: self.multiples.get(x, 0) + other.multiples.get(x, 0)
            for x in (*self.multiples, *other.multiples)
        }
        return Linear(self.constant + other.constant, {x: y for x, y in multiples.items() if y})

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        multiples = {x: y * factor for x, y in self.multiples.items() if factor}
        return Linear(self.constant * factor, multiples)

    @property
    def is_exact(self) -> bool:
        return all(x.source is None for x in self.multiples)

    def sides(self) -> tuple[Size, Size]:
        """What it subtracts and what it adds, when it is least."""
        pairs = self.multiples.items()
        taken = sum(x.high * -y for x, y in pairs if y < 0) + max(-self.constant, 0)
        return taken, sum(x.low * y for x, y in pairs if y > 0) + max(self.constant, 0)

    @property
    def low(self) -> Size:
        taken, added = self.sides()
        return added if taken == 0 else added - taken

    @property
    def high(self) -> Size:
        added, taken = (self * -1).sides()
        return added if taken == 0 else added - taken


def unknown(value: ir.Value) -> Linear:
    return Linear.between(*_range_of(value), value)


def result_of(
    value: ir.Value, operand: Callable[[ir.Value], Linear], need: Callable[[Linear], None]
) -> Linear:
    """An op's result as a Linear. It calls `need` with all that it assumes to be 0 or more."""
    result, (lowest, highest) = _unwrapped(value, operand, need), _range_of(value)
    may_wrap = value.owner.operation.name.removeprefix("arith.") in _MAY_WRAP
    if not may_wrap or max(_magnitude(result.low), _magnitude(result.high)) <= highest:
        return result
    # One that may wrap at even the smallest sizes is of use only if a later op clamps it.
    ends = (evaluate(x, dict.fromkeys(facts_in(x), 1)) for x in (result.low, result.high))
    if not all(lowest <= x <= highest for x in ends):
        return unknown(value)
    if highest == _HUGE and value.owner.operation.name in ("arith.muli", "arith.shli"):
        _hold_factors(value.owner.operation, operand, need)
    need(result - Linear(lowest))
    need(Linear(highest) - result)
    return result


def _hold_factors(
    op: ir.Operation, operand: Callable[[ir.Value], Linear], need: Callable[[Linear], None]
) -> None:
    """Keep a product from wrapping in its own bounds, which C and kernels compute in 64 bits."""
    x, y = map(operand, op.operands)
    y = Linear(1 << y.constant) if op.name == "arith.shli" else y
    for factor, other in ((x, y), (y, x)):
        limit = isqrt(_HUGE) if other.multiples else _HUGE // max(abs(other.constant), 1)
        for sign in (1, -1) if factor.multiples else ():
            need(Linear(limit) - factor * sign)


def _range_of(value: ir.Value) -> tuple[int, int]:
    return _RANGES.get(str(value.type), (-_HUGE, _HUGE))


def _magnitude(size: Size | str) -> int:
    """A bound on a size's absolute value, at any call."""
    if isinstance(size, int | str):
        return abs(size) if isinstance(size, int) else LARGEST_FACT
    each = list(map(_magnitude, size.operands))
    if size.function == "*":
        return prod(each)
    return sum(each) if size.function in ("+", "-") else max(each)


def _unwrapped(
    value: ir.Value, operand: Callable[[ir.Value], Linear], need: Callable[[Linear], None]
) -> Linear:
    """An op's result, were its type wide enough for any."""
    op = value.owner.operation
    name, types = op.name.removeprefix("arith."), {str(x.type) for x in (value, *op.operands)}
    if not types <= {"index", "i64", "i32", "i1"} and name not in ("cmpi", "extsi"):
        return unknown(value)
    if name == "constant":
        constant = int(op.attributes["value"].value)
        return Linear(constant & 1 if types == {"i1"} else constant)
    given = [operand(x) for x in op.operands]
    if "i1" in types:
        return _with_conditions(value, name, given)
    match name, given:
        case "addi", [x, y]:
            return x + y
        case "subi", [x, y]:
            return x - y
        case "index_cast" | "extsi" | "trunci", [x]:
            return x
        case "index_castui" | "extui", [x]:
            need(x)
            return x
        case "muli", [x, y] if not (x.multiples and y.multiples):
            return x * y.constant if x.multiples else y * x.constant
        case "shli", [x, y] if not y.multiples and 0 <= y.constant < 32:
            return x * (1 << y.constant)
        case "shrsi" | "shrui", [x, y] if not y.multiples and 0 <= y.constant < 32:
            name, given = "divsi", [x, Linear(2**y.constant)]
        case "andi", [_, y] if not y.multiples and y.constant >= 0:
            return Linear.between(0, y.constant, value)
    ends = _ends(name, given[0], given[1], need) if len(given) == 2 else None
    return Linear.between(*ends, value) if ends else unknown(value)


def _ends(
    name: str, x: Linear, y: Linear, need: Callable[[Linear], None]
) -> tuple[Size, Size] | None:
    is_exact = x.is_exact and y.is_exact
    if name in ("minui", "maxui") or (name == "muli" and not is_exact):
        need(x)
        need(y)
    if name == "muli":
        return x.low * y.low, x.high * y.high
    if name in ("minsi", "minui", "maxsi", "maxui"):
        choose = least if name.startswith("min") else most
        return choose(x.low, y.low), choose(x.high, y.high)
    if name[:-2] not in ("div", "floordiv", "ceildiv", "rem"):
        return None
    need(x)
    need(y - Linear(1))
    # A Term is computed even where those needs fail, so it must not then divide by 0.
    low, high, smallest, largest = most(x.low, 0), most(x.high, 0), most(y.low, 1), most(y.high, 1)
    if name.startswith("rem"):
        remainder = low % smallest
        return (remainder, remainder) if is_exact else (0, least(high, largest - 1))
    if name.startswith("ceil"):
        return divided_up(low, largest), divided_up(high, smallest)
    return low // largest, high // smallest


def _with_conditions(value: ir.Value, name: str, given: Sequence[Linear]) -> Linear:
    if name == "select":
        condition, x, y = given
        if not condition.is_exact:
            return Linear.between(least(x.low, y.low), most(x.high, y.high), value)
        low, high = select(condition.low, x.low, y.low), select(condition.low, x.high, y.high)
        return Linear.between(low, high, value)
    if name in ("extui", "index_castui"):
        return given[0]
    if len(given) != 2 or not all(x.is_exact for x in given):
        return unknown(value)
    left, right = (x.low for x in given)
    if name == "cmpi" and str(value.owner.operands[0].type) != "i1":
        # In the order of arith's predicates. The unsigned ones follow.
        signed = [
            equal(left, right),
            1 - equal(left, right),
            is_at_most(left + 1, right),
            is_at_most(left, right),
            is_at_most(right + 1, left),
            is_at_most(right, left),
        ]
        predicate = value.owner.attributes["predicate"].value
        if predicate < len(signed):
            return Linear.exactly(signed[predicate])
        differ_in_sign = 1 - equal(is_at_most(0, left), is_at_most(0, right))
        return Linear.exactly(1 - equal(differ_in_sign, signed[predicate - 4]))
    logic = {"andi": least(left, right), "ori": most(left, right), "xori": 1 - equal(left, right)}
    return Linear.exactly(logic[name]) if name in logic else unknown(value)
