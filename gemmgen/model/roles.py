"""The table of roles: a row for each kind of operand, with all the rules that it follows.

Calls, plans, the log, the command line and bundles read these rows. So a new kind of operand needs
a row here, its option in `calls/options.py`, and its arithmetic in `compiler/elementwise.py` and
`measure/reference.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Literal, NamedTuple

from gemmgen.model.dtypes import FACTORS, FLOATS, FP8, INDICES, INTEGERS, DType
from gemmgen.model.quantization import SCALES, scales_of, zeros_of

Mode = Literal["strided", "array", "grouped", "ragged"]
Storage = Literal["number", "array", "table"]
"""A number is passed by value. A table has an address, sizes and strides for each problem."""


class Place(Enum):
    """Where an operand enters the arithmetic."""

    FACTOR = auto()
    BLOCKS = auto()
    """It has a value for each block of a quantized operand."""
    INDEX = auto()
    """It says where the problems lie, or which of an operand's rows are taken."""
    TERM = auto()
    """The built-in epilogue adds it, or multiplies by it."""
    EXTRA = auto()
    """The caller's epilogue takes it as an argument."""
    OUTPUT = auto()


class Broadcasting(Enum):
    """The shapes that an array may have."""

    MATMUL = auto()
    """Ranks and batches broadcast as in numpy.matmul."""
    NONE = auto()
    """The result's."""
    STRIDED = auto()
    """In `gemm`, any that broadcasts against the product. Otherwise the product's."""
    VECTOR = auto()
    """In `gemm`, likewise. Otherwise one vector, or one for each problem."""
    PROBLEMS = auto()
    """One value, or one for each problem."""
    LINES = auto()
    """One value, or one for each problem, row or column."""
    ANY = auto()
    """Any that broadcasts against the result, in every mode."""
    TAKEN = auto()
    """That of the dimension which it picks along."""


class Types(NamedTuple):
    """The element types that a role takes.

    `of_arrays` gives the types that an array may have, from A's and the first output's.

    `advice` is for one that no call takes, so it must be right whatever the other operands are. A
    value that `is_real` is never complex, and never takes part in integer arithmetic.
    """

    of_arrays: Callable[[DType, DType], tuple[DType, ...]]
    advice: str
    is_real: bool = False


def _floats(a: DType) -> tuple[DType, ...]:
    return tuple(x for x in FLOATS if x.parts <= a.parts)


def _held(a: DType) -> tuple[DType, ...]:
    """The floats whose every value the epilogue's type holds."""
    return (*(x for x in _floats(a) if x.real.size <= a.floating.real.size), *FP8)


def _addends(a: DType, d: DType) -> tuple[DType, ...]:
    holds_int32 = a == DType.INT8 or a.real == DType.FLOAT64
    return (*_held(a), DType.INT8, *(DType.INT32,) * holds_int32)


_OF_A = Types(lambda a, d: FACTORS, f"convert a and b to one of {', '.join(FACTORS)}")
_OF_B = Types(lambda a, d: a.partners, "convert it to a's type")
_OF_INDICES = Types(lambda a, d: INDICES, "convert it to int32 or int64")
_AS_THE_OUTPUT = Types(lambda a, d: (d,), "convert it to the output's type")
_OF_ADDENDS = Types(_addends, "convert it to a's type, or to the type of a's sums")
_OF_SCALARS = Types(
    lambda a, d: _floats(a) + (DType.INT32,) * (a == DType.INT8),
    "pass a number, or convert it to the type of a's sums",
)
_OF_SCALES = Types(
    lambda a, d: tuple(x for x in _held(a) if x.parts == 1), "convert it to float32", is_real=True
)
_OF_EXTRAS = Types(
    lambda a, d: _held(a) + INTEGERS,
    "convert it to int64 if it holds integers, and otherwise to a's type",
)
_OF_OUTPUTS = Types(
    lambda a, d: a.outputs + (a.real,) * (a.parts > 1),
    "leave out both out and out_dtype to get the default type, and convert the result",
)
_OF_BLOCK_SCALES = Types(lambda a, d: SCALES, "convert it to float32", is_real=True)
_OF_ZEROS = Types(lambda a, d: (DType.UINT8,), "convert it to uint8", is_real=True)

Storages = Mapping[Storage, tuple[Mode, ...]]
"""The modes in which an operand may have each storage."""

_PACKED: tuple[Mode, ...] = ("strided", "ragged")
_LISTED: tuple[Mode, ...] = ("array", "grouped")
_MATRICES: Storages = {"array": _PACKED, "table": _LISTED}
_VECTORS: Storages = {"array": _PACKED + _LISTED, "table": (*_LISTED, "ragged")}
_SCALARS: Storages = {"number": _PACKED + _LISTED, "array": _PACKED + _LISTED}
_VALUES: Storages = {**_SCALARS, "table": _LISTED}


@dataclass(frozen=True, eq=False)
class Role:
    """The rules of one kind of operand. Its values may run along the `axes`, of m, n and k."""

    name: str
    place: Place
    axes: str
    broadcasting: Broadcasting
    storages: Storages
    types: Types
    _: KW_ONLY
    option: str = ""
    """The argument that gives it, where that has another name."""
    is_positional: bool = False
    is_required: bool = False
    default: int | None = None
    one_for_each: Literal["call", "output", "extra"] = "call"
    is_before_the_gate: bool = False
    """It is as wide as the product. With a gate, the others are half as wide."""
    follows_batch_axis: bool = False
    needs: str = ""
    """An operand without which it has no meaning."""
    multiplies: tuple[str, ...] = ()
    """The operands that, as in BLAS, are not read where it is 0."""
    may_be_the_output: bool = False
    picks_for: str = ""
    """The role whose operand, where that is given by `take`, this is the index of."""
    part_of: str = ""
    """The role whose operand, where that is `Quantized`, this is the scales or zero points of."""

    @property
    def argument(self) -> str:
        return self.option or self.name

    @property
    def is_of_a_factor(self) -> bool:
        """Whether it has an entry for each product, where segments add up several."""
        return (self.part_of or self.picks_for or self.name) in ("a", "b")

    @property
    def is_written(self) -> bool:
        return self.place == Place.OUTPUT or self.part_of == "d"

    @property
    def repeats(self) -> bool:
        """Whether it may lack rows or columns in every mode, even in a table."""
        return self.broadcasting in (Broadcasting.LINES, Broadcasting.ANY)

    def storages_in(self, mode: Mode) -> list[Storage]:
        return [storage for storage, modes in self.storages.items() if mode in modes]

    def halved(self, axes: str, gate: object) -> str:
        """The axes as a Sketch writes them, with h for the half of n that a gate leaves."""
        return axes.replace("n", "h") if gate and not self.is_before_the_gate else axes

    def ragged_axes(self, split: str) -> str:
        """Its axes in a ragged call: packed along the axis that offsets cut, or else stacked."""
        return "p" * (split not in self.axes) + self.axes


# fmt: off
_GIVEN = (
    Role("a", Place.FACTOR, "mk", Broadcasting.MATMUL, _MATRICES, _OF_A,
         is_positional=True, is_required=True, follows_batch_axis=True),
    Role("b", Place.FACTOR, "kn", Broadcasting.MATMUL, _MATRICES, _OF_B,
         is_positional=True, is_required=True, follows_batch_axis=True, is_before_the_gate=True),
    Role("offsets", Place.INDEX, "", Broadcasting.PROBLEMS, {"array": ("ragged",)}, _OF_INDICES,
         is_positional=True, is_required=True),
    Role("counts", Place.INDEX, "", Broadcasting.PROBLEMS, {"array": ("strided",)}, _OF_INDICES),
    Role("segments", Place.INDEX, "", Broadcasting.PROBLEMS, {"array": ("strided", *_LISTED)},
         _OF_INDICES),
    Role("c", Place.TERM, "mn", Broadcasting.STRIDED, _MATRICES, _AS_THE_OUTPUT,
         is_positional=True, follows_batch_axis=True, is_before_the_gate=True,
         may_be_the_output=True),
    Role("bias", Place.TERM, "n", Broadcasting.VECTOR, _VECTORS, _OF_ADDENDS,
         is_before_the_gate=True),
    Role("alpha", Place.TERM, "", Broadcasting.PROBLEMS, _SCALARS, _OF_SCALARS,
         is_required=True, default=1, multiplies=("a", "b")),
    Role("beta", Place.TERM, "", Broadcasting.PROBLEMS, _SCALARS, _OF_SCALARS,
         needs="c", default=1, multiplies=("c",)),
    Role("scale_a", Place.TERM, "mn", Broadcasting.LINES, _VALUES, _OF_SCALES,
         is_before_the_gate=True),
    Role("scale_b", Place.TERM, "mn", Broadcasting.LINES, _VALUES, _OF_SCALES,
         is_before_the_gate=True),
    Role("scale_d", Place.TERM, "mn", Broadcasting.LINES, _VALUES, _OF_SCALES,
         one_for_each="output"),
    Role("extra", Place.EXTRA, "mn", Broadcasting.ANY, _VALUES, _OF_EXTRAS,
         option="extras", is_required=True, one_for_each="extra", follows_batch_axis=True),
    Role("d", Place.OUTPUT, "mn", Broadcasting.NONE, _MATRICES, _OF_OUTPUTS,
         option="out", is_required=True, one_for_each="output", follows_batch_axis=True),
)
# fmt: on


def _index_role(taken: Role) -> Role:
    return Role(
        f"{taken.name}_index",
        Place.INDEX,
        taken.axes,
        Broadcasting.TAKEN,
        {"array": _PACKED},
        _OF_INDICES,
        option=taken.argument,
        one_for_each=taken.one_for_each,
        is_before_the_gate=taken.is_before_the_gate,
        picks_for=taken.name,
    )


def _block_roles(whole: Role) -> tuple[Role, ...]:
    """They have the whole's shape, in which each of their values repeats over a block."""
    part = replace(
        whole,
        place=Place.BLOCKS,
        option=whole.argument,
        is_positional=False,
        is_required=False,
        part_of=whole.name,
    )
    storages: Storages = {**whole.storages, "number": _PACKED + _LISTED}
    scales = replace(part, name=scales_of(whole.name), types=_OF_BLOCK_SCALES)
    zeros = replace(part, name=zeros_of(whole.name), types=_OF_ZEROS, storages=storages)
    return (scales, zeros) if whole.place == Place.FACTOR else (scales,)


ARGUMENTS = {role.argument: role for role in _GIVEN}
"""The roles that have an argument of their own, by that."""

_INDICES = (_index_role(x) for x in _GIVEN if x.place != Place.INDEX)
_PARTS = (y for x in _GIVEN if x.place in (Place.FACTOR, Place.OUTPUT) for y in _block_roles(x))
_ROWS = (*_GIVEN[:-1], *_PARTS, *_INDICES, _GIVEN[-1])
ROLES = {role.name: role for role in _ROWS}
"""In the order of a kernel's arguments, which stored kernels depend on."""


def numbered(name: str, number: int) -> str:
    """The name of one of several operands of a role: d, d1, d2 and so on."""
    return f"{name}{number or ''}"


def number_in(operand: str) -> int:
    """The number that `numbered` gave an operand: 0 for d, and 1 for d1."""
    return int(operand.removeprefix(role_of(operand).name) or 0)


@cache
def role_of(operand: str) -> Role:
    return ROLES[operand.rstrip("0123456789")]


@cache
def index_of(operand: str) -> str:
    """The name of a taken operand's index: d_index1 for d1. Its scales share that."""
    role = role_of(operand)
    return f"{role.part_of or role.name}_index{operand.removeprefix(role.name)}"


@cache
def taken_by(index: str) -> str:
    """The operand that an index picks from: d1 for d_index1. Any other gives its own name."""
    role = role_of(index)
    return index.replace(role.name, role.picks_for or role.name)


@cache
def whole_of(part: str) -> str:
    """The operand that has these scales or zero points. Any other gives its own name."""
    role = role_of(part)
    return part.replace(role.name, role.part_of or role.name)


@cache
def argument_name(operand: str) -> str:
    """What the caller wrote for an operand: `out[1]` for d1."""
    role = role_of(operand)
    if role.picks_for:
        return f"{argument_name(taken_by(operand))}'s index"
    if role.part_of:
        return f"{argument_name(whole_of(operand))}'s {role.name.rpartition('_')[2]}"
    number = operand.removeprefix(role.name) or "0" * (role.one_for_each == "extra")
    return role.argument + f"[{number}]" * bool(number)


def multiplier_of(operand: str) -> str:
    """The scalar whose 0 means that the operand is not read, or "" if there is none."""
    return next((role.name for role in _ROWS if whole_of(operand) in role.multiplies), "")


@cache
def positional_names(mode: Mode) -> tuple[str, ...]:
    return tuple(x.name for x in _ROWS if x.is_positional and x.storages_in(mode))


class Slot(NamedTuple):
    """An operand that a call may have. `number` is its place in a tuple, if its option is one."""

    name: str
    role: Role
    number: int
    storages: Sequence[Storage]


@cache
def slots(mode: Mode, outputs: int, extras: tuple[str, ...]) -> tuple[Slot, ...]:
    """A call's possible operands, in the kernel's order. An index such as ROW is none."""
    counts = {"call": 1, "output": outputs, "extra": len(extras)}
    return tuple(
        Slot(numbered(role.name, i), role, i, role.storages_in(mode))
        for role in _ROWS
        for i in range(counts[role.one_for_each] if role.storages_in(mode) else 0)
        if role.one_for_each != "extra" or taken_by(numbered(role.name, i)) == extras[i]
    )
