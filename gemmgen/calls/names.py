"""What the operands of a kernel are to its caller."""

from functools import cache

from gemmgen.model.spec import role

SCALES = ("scale_a", "scale_b", "scale_d")
BROADCAST = (*SCALES, "extra")
"""The roles that may repeat along the batch, the rows and the columns in every call."""
BEFORE_THE_GATE = ("b", "c", "bias", "scale_a", "scale_b")
"""These are as wide as the product. With a gate, the others are half as wide."""


def array_names(mode: str) -> tuple[str, ...]:
    """A call's positional arguments."""
    return ("a", "b", "offsets", "c") if mode == "ragged" else ("a", "b", "c")


@cache
def argument_name(operand: str) -> str:
    kind = role(operand)
    number = operand.removeprefix(kind)
    if kind == "extra":
        return f"extras[{number or 0}]"
    return ("out" if kind == "d" else kind) + (f"[{number}]" if number else "")
