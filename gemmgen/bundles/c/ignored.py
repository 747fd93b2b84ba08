"""C for the operands that an alpha or a beta of 0 ignores, which may be NULL.

The host cannot look for a NULL in a card's table, so an ignored table is never followed.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gemmgen.model import fields
from gemmgen.model.roles import multiplier_of
from gemmgen.model.spec import Operand, Spec

ROW_SLOT, ROW_BYTES = "row_slot", "row_bytes"
"""The slots of `gg_read_one_row`."""


def is_ignored(spec: Spec, operand: Operand) -> str:
    """The condition in C under which an operand is ignored, or "" if it never is."""
    scalar = multiplier_of(operand.name)
    if not scalar or spec[scalar].storage != "number":
        return ""
    return f"!args->{scalar}" + f" && !args->{scalar}_imaginary" * (spec[scalar].dtype.parts > 1)


def without_k(spec: Spec) -> Iterator[str]:
    """C that sets k to 0 where the factors are absent, in the reader's own copy of the arguments.

    Some kernels copy factors whatever alpha is, but none reads one that is empty.
    """
    if factors := _factors(spec, spec.operands):
        yield f"const int lacks_factors = {_is_absent(spec, factors)};"
        yield from ["if (lacks_factors) args->k = 0;"] * (spec.mode != "grouped")


def stand_ins(spec: Spec, operands: Sequence[Operand], slot: Callable[[str], str]) -> Iterator[str]:
    """C that points absent `operands` at memory that can be read, once they are described."""
    places = {x.name: f"operands + {number}" for number, x in enumerate(operands)}
    for x in (x for x in _factors(spec, operands) if x.storage == "table"):
        yield f"if (lacks_factors) gg_replace_table({places[x.name]}, {places['d']});"
        if spec.mode == "grouped":
            own, k = f"({places[x.name]})", x.axes.index("k")
            yield f"if (lacks_factors) {own}->size_columns[{k}] = 0, {own}->sizes[{k}] = 0;"
    if "c" in places and is_ignored(spec, c := spec["c"]):
        call = f"gg_read_the_output({places['c']}, {places['d']})"
        if c.taken or replace(c, name="d") != spec["d"]:
            address = fields.address("c")
            address = fields.column(address).constant if c.storage == "table" else address
            call = f"gg_read_one_row({places['c']}, {places['d']}, v, {slot(address)}, is_a_call)"
        yield f"if ({_is_absent(spec, [c])}) {call};"


def _factors(spec: Spec, operands: Sequence[Operand]) -> list[Operand]:
    """The factors with their scales and zero points, if a number can have them ignored."""
    in_memory = (x for x in operands if x.storage != "number" and is_ignored(spec, x))
    return [x for x in in_memory if multiplier_of(x.name) == multiplier_of("a")]


def _is_absent(spec: Spec, operands: Sequence[Operand]) -> str:
    is_null = " || ".join(f"!args->{x.name}" for x in operands)
    return is_ignored(spec, operands[0]) + f" && ({is_null})" * (operands[0].storage == "array")
