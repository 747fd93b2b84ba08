"""Integers that record what is computed from them, and what is decided by them.

Code that checks and sizes a call runs once on these. `calls/decisions.py` then repeats just its
arithmetic for other sizes, for as long as each decision comes out the same. Any use that is not
recorded as arithmetic counts as a decision on the exact value, so nothing can be overlooked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from hashlib import blake2b
from inspect import isfunction
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct, structs

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")


class Step(NamedTuple):
    """One operation. `function` is a format with a place for each operand, or a callable."""

    function: str | Callable[..., int]
    operands: tuple[Name | int, ...]


Name = str


class Decision(NamedTuple):
    """A branch that was taken: the `names` had these values, or the one name was true or false."""

    names: tuple[Name, ...]
    outcome: tuple[Hashable, ...] | bool


class Recording:
    def __init__(self) -> None:
        self.steps: dict[Step, Recorded] = {}
        self.decisions: dict[Decision, None] = {}


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    token = _recording.set(record := Recording())
    try:
        yield record
    finally:
        _recording.reset(token)


_NEUTRAL = {"*": 1, "//": 1, "+": 0, "-": 0}


def _operator(spelling: str, function: Callable[..., int], is_reflected: bool = False) -> Any:
    def apply(own: Recorded, other: object) -> Any:
        if not isinstance(other, int | Recorded):
            return NotImplemented
        if other is own and spelling in ("==", "!=", "<", "<=", ">", ">="):
            return function(0, 0)
        if isinstance(other, int) and other == _NEUTRAL.get(spelling) and not is_reflected:
            return own
        return _step(
            f"{{}} {spelling} {{}}", function, (other, own) if is_reflected else (own, other)
        )

    return apply


class Recorded:
    """An integer that records its uses.

    It is no `int`, since Python's own functions would then read its value unseen. Nor can it be
    hashed, since a cache would keep it.
    """

    def __init__(self, name: Name, value: int) -> None:
        self.name, self.value = name, value

    __add__ = __radd__ = _operator("+", operator.add)
    __mul__ = __rmul__ = _operator("*", operator.mul)
    __sub__, __rsub__ = (_operator("-", operator.sub, x) for x in (False, True))
    __floordiv__, __rfloordiv__ = (_operator("//", operator.floordiv, x) for x in (False, True))
    __mod__, __rmod__ = (_operator("%", operator.mod, x) for x in (False, True))
    __eq__, __ne__ = _operator("==", operator.eq), _operator("!=", operator.ne)
    __lt__, __le__ = _operator("<", operator.lt), _operator("<=", operator.le)
    __gt__, __ge__ = _operator(">", operator.gt), _operator(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _step(abs, abs, (self,))

    def __bool__(self) -> bool:
        _current().decisions[Decision((self.name,), bool(self.value))] = None
        return bool(self.value)

    def __index__(self) -> int:
        return int(cast(int, settled(self)))

    def __float__(self) -> float:
        return float(self.__index__())

    def __repr__(self) -> str:
        return repr(self.__index__())


def settled(whole: Value) -> Value:
    """The same tuples, dicts and Structs with plain integers in them, by one decision on all."""
    if (record := _recording.get()) is None:
        return whole
    found: dict[Name, int] = {}
    result = _replaced(whole, Recorded, lambda x: found.setdefault(x.name, x.value))
    if found:
        record.decisions[Decision(tuple(found), tuple(found.values()))] = None
    return cast(Value, result)


def decided_by_result(function: Callable[..., Value], whole: Any, *others: Hashable) -> Value:
    """Calls a pure function. Only its result is a decision, and not the integers in `whole`."""
    if _recording.get() is None:
        return function(whole, *others)
    found: dict[Name, tuple[_Slot, Recorded]] = {}
    outline = _replaced(
        whole, Recorded, lambda x: found.setdefault(x.name, (_Slot(len(found)), x))[0]
    )
    table = _table(function, outline, others)
    return cast(Value, settled(_step(table, table, tuple([x for _, x in found.values()]))))


class _Slot(Struct, frozen=True):
    place: int


@lru_cache(maxsize=1024)
def _table(
    function: Callable[..., Any], outline: Any, others: tuple[Hashable, ...]
) -> Callable[..., Any]:
    def result(integers: tuple[int, ...]) -> Any:
        token = _recording.set(None)
        try:
            return function(_replaced(outline, _Slot, lambda x: integers[x.place]), *others)
        finally:
            _recording.reset(token)

    return partial(_remembered, result)


@lru_cache(maxsize=8192)
def _remembered(function: Callable[[tuple[int, ...]], Any], *integers: int) -> Any:
    return function(integers)


def _replaced(whole: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(whole, kind):
        return replace(whole)
    if isinstance(whole, dict):
        return {key: _replaced(x, kind, replace) for key, x in whole.items()}
    if not isinstance(whole, tuple | Struct):
        return whole
    old = whole if isinstance(whole, tuple) else structs.astuple(whole)
    new = [_replaced(x, kind, replace) for x in old]
    if all(map(operator.is_, old, new)):
        return whole
    return tuple.__new__(type(whole), new) if isinstance(whole, tuple) else type(whole)(*new)


def in_one_step(function: Function, spelling: str = "") -> Function:
    """Returns a pure function of integers that is recorded as one step, so that its own branches
    are no decisions. A `spelling` as an expression spares a call."""
    # Of the sizes that have ever changed, most are as they were in the last call.
    repeated = spelling or (lru_cache(64)(function) if isfunction(function) else function)

    @wraps(function)
    def apply(*operands: Any) -> Any:
        if _recording.get() is None or not any(isinstance(x, Recorded) for x in operands):
            return function(*operands)
        return _step(repeated, function, operands)

    return cast(Function, apply)


def cached_unless_recorded(size: int) -> Callable[[Function], Function]:
    """An lru_cache that is passed by during a recording, which must see each step."""

    def decorate(function: Function) -> Function:
        cached = lru_cache(size)(function)

        @wraps(function)
        def either(*arguments: Any) -> Any:
            return (cached if _recording.get() is None else function)(*arguments)

        either.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
        return cast(Function, either)

    return decorate


def _current() -> Recording:
    record = _recording.get()
    assert record, "a recorded integer has outlived its recording"
    return record


def _step(
    key: str | Callable[..., int], function: Callable[..., int], operands: tuple[Any, ...]
) -> Recorded:
    steps = _current().steps
    step = Step(key, tuple([x.name if isinstance(x, Recorded) else int(x) for x in operands]))
    if step not in steps:
        value = function(*(x.value if isinstance(x, Recorded) else x for x in operands))
        # By what it computes, so that a name means the same in every recording.
        steps[step] = Recorded(f"v{blake2b(repr(step).encode(), digest_size=8).hexdigest()}", value)
    return steps[step]
