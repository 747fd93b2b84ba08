"""Reads the flags that state each operand outright, as `sketches/line.py` writes them."""

import re
from collections.abc import Iterator
from typing import Any, cast

from msgspec.structs import replace

from gemmgen.arrays.array import Picking
from gemmgen.calls.options import Settings
from gemmgen.calls.shapes import check_size
from gemmgen.cli.flags import Flags
from gemmgen.cli.values import one_of, type_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.formula import (
    ARGUMENT,
    CONSTANT,
    FUNCTIONS,
    Formula,
    Index,
    Reduction,
    Step,
    parse_number,
)
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import ROLES, Place, numbered, role_of
from gemmgen.sketches.extents import packed
from gemmgen.sketches.line import WHOLE_SIDE
from gemmgen.sketches.sketch import Matrices, Number

_MATRICES = re.compile(
    r"(?P<name>\w+):(?P<type>\w+)"
    rf"(/(?P<block>([1-9][0-9]{{0,2}}|{WHOLE_SIDE})x([1-9][0-9]{{0,2}}|{WHOLE_SIDE})))?"
    r":(?P<shape>[\w,]*)"
    r"(:(?P<strides>[\w,-]*)(:(?P<largest>[0-9]+(,[0-9]+)?))?)?(@(?P<alignment>[0-9]+))?"
)
_TAKE = re.compile(r"(?P<name>\w+)=(?P<dimension>[0-9]):(?P<rows>[1-9][0-9]*|0)")
_REDUCTION = re.compile(r"(?<=[0-9])\.(sum|max)\.(mn|m|n)(?=:|$)")
_UNARY = (
    "conjugate negative absolute real imag invert exp log sqrt sin cos tanh erf erfc floor rint"
)


def operands_of(flags: Flags) -> dict[str, Matrices | Number]:
    found: dict[str, Matrices | Number] = {}
    for operand in _listed(flags):
        if found.setdefault(operand.name, operand) is not operand:
            raise ArgumentError(f"the operand {operand.name} is given twice")
    for name in (x for x in flags.conjugate or () if not isinstance(found.get(x), Matrices)):
        raise ArgumentError(f"--conjugate is {name!r}, which is no array or table")
    for text in flags.take or ():
        parts = _TAKE.fullmatch(text)
        taken = parts and found.get(parts["name"])
        if not parts or not isinstance(taken, Matrices) or taken.storage != "array":
            raise ArgumentError(f"--take is {text!r}; it must be NAME=DIMENSION:ROWS, of an array")
        if role_of(taken.name).part_of:
            raise ArgumentError(f"--take is {text!r}, but that is taken as its operand is")
        check_size(f"the rows in --take {text}", int(parts["rows"]))
        picking = Picking(int(parts["dimension"]), int(parts["rows"]))
        found[taken.name] = replace(taken, picking=picking)
    return found


def with_epilogue(flags: Flags, settings: Settings) -> Settings:
    """Adds --epilogue and --extras. Nothing in their text is evaluated."""
    extras = tuple(flags.extras.split(",")) if flags.extras else ()
    for i, name in enumerate(extras):
        if not flags.epilogue or name not in (numbered("extra", i), *Index.__members__):
            raise ArgumentError("--extras needs an --epilogue, and must be like extra,ROW,extra2")
    if not flags.epilogue:
        return settings
    *parts, last = flags.epilogue.split("/")
    steps: list[Step] = []
    try:
        for part in parts:
            steps.append(_step(part, len(steps), settings.products + len(extras)))
        part = last
        kind, results = _applied(_REDUCTION.sub("", part), len(steps))
        if not results or kind not in ("return", "tuple") or (kind == "return" and results[1:]):
            raise ValueError
    except ValueError:
        raise ArgumentError(f"--epilogue has a step that is not valid: {part!r}") from None
    found = [_REDUCTION.search(x) for x in last.split(":")[1:]]
    reductions = tuple(x and Reduction(*cast(Any, x.groups())) for x in found)
    formula = Formula(tuple(steps), results, reductions * any(reductions))
    return replace(settings, epilogue=formula, extras=extras, returns_tuple=kind == "tuple")


def _listed(flags: Flags) -> Iterator[Matrices | Number]:
    yield from (_matrices(flags, "array", text) for text in flags.array or ())
    yield from (_matrices(flags, "table", text) for text in flags.table or ())
    for text in flags.number or ():
        name, _, value = text.partition("=")
        try:
            yield Number(_checked_name("number", name), repr(parse_number(value)))
        except ValueError:
            raise ArgumentError(f"--number is {text!r}; it must be like alpha=1.5") from None


def _matrices(flags: Flags, storage: str, text: str) -> Matrices:
    if not (parts := _MATRICES.fullmatch(text)):
        raise ArgumentError(f"--{storage} is {text!r}; it must be NAME:TYPE:SHAPE[:STRIDES]")
    name = _checked_name(storage, parts["name"])
    shape, strides, largest = (
        tuple(parts[x].split(",")) if parts[x] else () for x in ("shape", "strides", "largest")
    )
    sides = parts["block"].split("x") if parts["block"] else []
    block = tuple(WHOLE if x == WHOLE_SIDE else int(x) for x in sides)
    strides = strides or packed(shape, block)
    if {len(strides), len(largest or shape)} != {len(shape)}:
        raise ArgumentError(f"--{storage} is {text!r}; its lists must be of one length")
    # The products of segments may have sizes of their own.
    own = zip(shape, role_of(name).axes if role_of(name).is_of_a_factor else "", strict=False)
    letters = [y if x[:1].isdecimal() else x for x, y in own]
    letters += shape[len(letters) :]
    if storage == "table" and "".join(letters).lower() not in _entry_shapes(name):
        allowed = " or ".join(",".join(x) or "empty" for x in _entry_shapes(name))
        raise ArgumentError(f"--table is {text!r}; its shape must be {allowed}")
    alignment = int(parts["alignment"] or WIDEST_ACCESS)
    one_of(f"the alignment of {name}", alignment, (1, 2, 4, 8, 16))
    return Matrices(
        name,
        type_of(f"the type of {name}", parts["type"]),
        "table" if storage == "table" else "array",
        shape,
        strides,
        alignment,
        name in (flags.conjugate or ()),
        tuple(map(int, largest)) or None,
        block=block,
    )


def _entry_shapes(name: str) -> list[str]:
    role = role_of(name)
    shapes = [role.axes, *role.axes, ""] if role.repeats else [role.axes]
    shapes += ["m1", "1n"] * (role.place == Place.OUTPUT)
    return list(dict.fromkeys(role.halved(x, gate) for x in shapes for gate in (False, True)))


def _checked_name(kind: str, name: str) -> str:
    role = ROLES.get(name.rstrip("0123456789"))
    if role is None or kind not in role.storages:
        raise ArgumentError(f"--{kind} names {name!r}, but no operand of that name can be one")
    return name


def _step(text: str, place: int, arguments: int) -> Step:
    kind, _, value = text.partition("=")
    if kind == CONSTANT:
        return Step(kind, text=repr(parse_number(value)))
    if kind == ARGUMENT and 0 <= int(value) < arguments:
        return Step(kind, text=str(int(value)))
    function, inputs = _applied(text, place)
    count = 3 if function == "where" else 1 if function in _UNARY.split() else 2
    if function not in FUNCTIONS or len(inputs) != count:
        raise ValueError
    return Step(function, inputs)


def _applied(text: str, place: int) -> tuple[str, tuple[int, ...]]:
    function, *numbers = text.split(":")
    inputs = tuple(map(int, numbers))
    if not all(0 <= x < place for x in inputs):
        raise ValueError
    return function, inputs
