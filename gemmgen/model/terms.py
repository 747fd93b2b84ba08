"""Integer arithmetic as data, so that Python and generated C size a launch by the same rules.

Every function here takes integers or Terms, and gives an integer if all that it took were.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Literal, TypeVar

from msgspec import Struct

from gemmgen.model.recorded import in_one_step

Value = TypeVar("Value")
Function = Literal["fact", "+", "-", "*", "/", "%", "==", "<=", "least", "most", "select"]

FUNCTIONS: dict[Function, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "<=": operator.le,
    "least": min,
    "most": max,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_BRANCHING: dict[Function, str] = {
    "least": "{0} if {0} < {1} else {1}",
    "most": "{0} if {0} > {1} else {1}",
    "select": "{1} if {0} else {2}",
}
RECORDED = FUNCTIONS | {x: in_one_step(FUNCTIONS[x], y) for x, y in _BRANCHING.items()}
"""For facts that may be Recorded."""


class Term(Struct, frozen=True, array_like=True):
    """An integer expression over named facts.

    A fact's one operand is its name. C rounds toward zero, so nothing negative is divided.
    """

    function: Function
    operands: tuple[int | str | Term, ...]

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _apply("+", self, other)

    def __sub__(self, other: Size) -> Size:
        return _apply("-", self, other)

    def __rsub__(self, other: int) -> Size:
        return _apply("-", other, self)

    def __mul__(self, other: Size) -> Size:
        return 0 if other == 0 else self if other == 1 else _apply("*", self, other)

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else _apply("/", self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _apply("/", other, self)

    def __mod__(self, other: Size) -> Size:
        return _apply("%", self, other)

    def __rmod__(self, other: int) -> Size:
        return _apply("%", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value yet")


Size = int | Term


def fact(name: str) -> Term:
    return Term("fact", (name,))


def least(*sizes: Size) -> Size:
    return reduce(lambda x, y: _apply("least", x, y), sizes)


def most(*sizes: Size) -> Size:
    return reduce(lambda x, y: _apply("most", x, y), sizes)


def equal(left: Size, right: Size) -> Size:
    return _apply("==", left, right)


def is_at_most(left: Size, right: Size) -> Size:
    return _apply("<=", left, right)


def divides(unit: int, size: Size) -> Size:
    return equal(size % unit, 0)


def select(condition: Size, chosen: Size, otherwise: Size) -> Size:
    return _apply("select", condition, chosen, otherwise)


def divided_up(size: Size, unit: Size) -> Size:
    return (size + (unit - 1)) // unit


def known(size: Size) -> int:
    """A size that was computed from integers alone."""
    assert isinstance(size, int)
    return size


def facts_in(size: Size | str) -> set[str]:
    if isinstance(size, Term):
        return {name for operand in size.operands for name in facts_in(operand)}
    return {size} if isinstance(size, str) else set()


def evaluate(
    size: Size | str,
    facts: Mapping[str, Value],
    functions: Mapping[Function, Callable[..., Value | int]] = FUNCTIONS,
) -> Value | int:
    """The value of a size. With other `functions`, facts may be arrays, or values in a kernel."""
    if not isinstance(size, Term):
        return facts[size] if isinstance(size, str) else size
    operands = [evaluate(x, facts, functions) for x in size.operands]
    return operands[0] if size.function == "fact" else functions[size.function](*operands)


def evaluate_in_turn(named: Iterable[tuple[str, Size]], facts: Mapping[str, int]) -> dict[str, int]:
    """The values of some named sizes, each of which may take those before it as facts."""
    values, so_far = {}, dict(facts)
    for name, size in named:
        values[name] = so_far[name] = evaluate(size, so_far, RECORDED)
    return values


def spelled(size: Size | str, spellings: Mapping[str, str], name: Callable[[str], str]) -> str:
    """A size as text, in which `name` spells the facts.

    `spellings` has a format for any function that is not to be written between its operands.
    """
    if not isinstance(size, Term):
        return name(size) if isinstance(size, str) else str(int(size))
    operands = [spelled(x, spellings, name) for x in size.operands]
    if size.function in spellings:
        return spellings[size.function].format(*operands)
    return operands[0] if size.function == "fact" else f"({f' {size.function} '.join(operands)})"


def _apply(function: Function, *operands: Size) -> Size:
    if all(isinstance(x, int) for x in operands):
        return int(FUNCTIONS[function](*operands))
    return Term(function, operands)
