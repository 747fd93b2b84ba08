"""A traced function as data, and the kinds of number that its steps take and give."""

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from gemmgen.model.errors import ArgumentError, ArgumentTypeError

ARGUMENT, CONSTANT = "argument", "constant"

# A formula at any one of these limits compiles in a minute or so.
MOST_STEPS = 10_000
MOST_STEPS_IN_A_CHAIN = MOST_ARGUMENTS = 512
MOST_LONG_STEPS = 320
MOST_RESULTS = 256
_LONG_FUNCTIONS = ("exp", "log", "sin", "cos", "tanh", "erf", "erfc", "floor_divide", "remainder")
"""The functions that become many instructions."""


class Index(Enum):
    """An extra that stands for each element's place in the result.

    `ROW` and `COLUMN` are its indices, and in a ragged result run on through the groups. `PROBLEM`
    is the flat index in the batch, or the group's number.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = np.ones((2, 2), np.float32)
        >>> def causal(x, row, column):
        ...     return np.where(column <= row, x, 0)
        >>> gemmgen.gemm(a, a, epilogue=causal, extras=(gemmgen.ROW, gemmgen.COLUMN)).tolist()
        [[2.0, 0.0], [2.0, 2.0]]
    """

    ROW = "ROW"
    COLUMN = "COLUMN"
    PROBLEM = "PROBLEM"

    def __repr__(self) -> str:
        return f"gemmgen.{self.name}"


ROW, COLUMN, PROBLEM = Index


class Kind(IntEnum):
    """A kind of number. As in NumPy, a function's operands are promoted to their greatest."""

    BOOLEAN = 0
    INTEGER = 1
    REAL = 2
    COMPLEX = 3


class Signature(NamedTuple):
    """The kinds that a function takes and gives.

    Operands are promoted to at `least` one kind and may be at `most` another. The result has their
    kind, up to `result`.
    """

    least: Kind
    most: Kind
    result: Kind = Kind.COMPLEX


FUNCTIONS = {
    name: signature
    for names, signature in {
        "add multiply where conjugate": Signature(Kind.BOOLEAN, Kind.COMPLEX),
        "subtract negative": Signature(Kind.INTEGER, Kind.COMPLEX),
        "divide exp": Signature(Kind.REAL, Kind.COMPLEX),
        "absolute real imag": Signature(Kind.INTEGER, Kind.COMPLEX, Kind.REAL),
        "maximum minimum": Signature(Kind.BOOLEAN, Kind.REAL),
        "equal": Signature(Kind.INTEGER, Kind.COMPLEX, Kind.BOOLEAN),
        "less less_equal": Signature(Kind.INTEGER, Kind.REAL, Kind.BOOLEAN),
        "bitwise_and bitwise_or bitwise_xor invert": Signature(Kind.BOOLEAN, Kind.INTEGER),
        "floor_divide remainder left_shift right_shift": Signature(Kind.INTEGER, Kind.INTEGER),
        "log sqrt sin cos tanh erf erfc floor rint": Signature(Kind.REAL, Kind.REAL),
    }.items()
    for name in names.split()
}
"""Each function's Signature, by its name in NumPy or SciPy. The condition of `where` is not one of
its operands."""


class Step(NamedTuple):
    """A function of earlier steps; or an argument or a constant, whose number is the `text`.

    As text, NaN equals itself and -0.0 differs from 0.0, as a cache's key needs.
    """

    function: str
    inputs: tuple[int, ...] = ()
    text: str = ""

    @property
    def number(self) -> complex:
        return parse_number(self.text)


def parse_number(text: str) -> complex:
    """The bool, int, float or complex number that a constant's text spells."""
    if text in ("True", "False"):
        return text == "True"
    if text.lstrip("-").isdecimal():
        return int(text)
    return complex(text) if "j" in text else float(text)


class Reduction(NamedTuple):
    """A sum or a maximum that drops one `axis`; or both, and then the batch too."""

    function: Literal["sum", "max"]
    axis: Literal["n", "m", "mn"]


class Formula(Struct, frozen=True, cache_hash=True):
    """A traced function's steps, and the places of its results among them.

    Every step is needed for one of the `results`. If any is reduced, each has an entry among the
    `reductions`.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    reductions: tuple[Reduction | None, ...] = ()

    def reduction(self, number: int) -> Reduction | None:
        return self.reductions[number] if self.reductions else None

    def __str__(self) -> str:
        return f"a function of {', '.join(x.text or x.function for x in self.steps)}"

    def kinds(self, arguments: Sequence[Kind]) -> list[Kind]:
        """The kind of each step's value, given the arguments'."""
        kinds: list[Kind] = []
        for step in self.steps:
            if step.function == ARGUMENT:
                kinds.append(arguments[int(step.text)])
            elif step.function == CONSTANT:
                kinds.append(Kind((bool, int, float, complex).index(type(step.number))))
            else:
                least, most, result = FUNCTIONS[step.function]
                kind = max(least, *(kinds[x] for x in step.inputs[step.function == "where" :]))
                if kind > most:
                    raise _wrong_kind(step.function, kind, most)
                kinds.append(min(kind, result))
        return kinds

    def check_size(self) -> None:
        """Refuses a formula that would keep the compiler busy for minutes."""
        check_count(len(self.results), MOST_RESULTS, "outputs")
        # Every call traces its epilogue, and nearly all are too short to reach another limit.
        if len(self.steps) <= min(MOST_STEPS_IN_A_CHAIN, MOST_LONG_STEPS):
            return
        check_count(len(self.steps), MOST_STEPS, "steps")
        depths: list[int] = []
        for step in self.steps:
            depths.append(max((depths[x] + 1 for x in step.inputs), default=0))
        check_count(max(depths), MOST_STEPS_IN_A_CHAIN, "steps that each use the one before")
        long_steps = sum(x.function in _LONG_FUNCTIONS for x in self.steps)
        check_count(long_steps, MOST_LONG_STEPS, f"calls of {', '.join(_LONG_FUNCTIONS)}")


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ArgumentError(
            f"epilogue has {count} {what}, and the limit is {most};"
            " do a part of its work outside the call"
        )


def _wrong_kind(function: str, given: Kind, most: Kind) -> ArgumentTypeError:
    advice = "take its .real, its .imag or its abs()"
    if most == Kind.INTEGER:
        is_logic = FUNCTIONS[function].least == Kind.BOOLEAN
        advice = "put each comparison in brackets" if is_logic else "write it with / and np.floor"
    return ArgumentTypeError(
        f"epilogue applies {function} to a {given.name.lower()} number, but it takes"
        f" {most.name.lower()} ones; {advice}"
    )
