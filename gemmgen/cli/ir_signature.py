"""The flags for IR that has no comment with them, as `Plan.ir` gives it.

Only the operands' types and layouts are read. The arithmetic is the IR's own affair.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gemmgen.cli.flags import Given
from gemmgen.model.formula import MOST_ARGUMENTS
from gemmgen.model.roles import ROLES, Place, Role, numbered
from gemmgen.sketches.extents import packed, times

_ARGUMENT = re.compile(r"%[\w.$-]+: ([^%{]+?) \{([^{}]*gemm\.name[^{}]*)\}")
_VIEW = re.compile(r"memref<(?:\?x)*(.+?), strided<\[(.*?)\]")
_TYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 32, 64)},
    **{f"complex<f{bits}>": f"complex{2 * bits}" for bits in (32, 64)},
    **{f"f8{x}": f"float8_{x.lower()}" for x in ("E4M3FN", "E5M2", "E4M3FNUZ", "E5M2FNUZ")},
    "bf16": "bfloat16",
}
# With any other, only the caller knows the operand's shape.
_KNOWN_LABELS = {"name", "axes", "gate"}


class _Argument(NamedTuple):
    type: str
    labels: Mapping[str, str]

    @property
    def role(self) -> Role | None:
        return ROLES.get(self.labels.get("name", "").rstrip("0123456789"))


def flags_for(text: str, given: Given) -> list[str]:
    """The flags that state the IR's operands; none if its signature does not say enough."""
    arguments = [
        _Argument(type_, dict(re.findall(r'gemm\.(\w+) = "(\w*)"', labels)))
        for type_, labels in _ARGUMENT.findall(text)
    ]
    known = {x.labels.get("name"): x.role for x in arguments if x.labels.keys() <= _KNOWN_LABELS}
    if not arguments or len(known) < len(arguments) or None in known.values():
        return []
    gate = next((x.labels["gate"] for x in arguments if "gate" in x.labels), "")
    if "offsets" in known:
        mode = "ragged"
    elif "gemm.table" in arguments[0].type:
        mode = "array" if re.search(r"\{uniform\}", text) else "grouped"
    else:
        mode = "strided"
    words = ["--mode", mode, *(y for x in arguments for y in _operand(x, gate))]
    words += ["--gate", gate] * bool(gate)
    last = max((i for i in range(MOST_ARGUMENTS) if numbered("extra", i) in known), default=-1)
    # An index such as ROW takes a number, but is no argument.
    extras = [x if (x := numbered("extra", i)) in known else "ROW" for i in range(last + 1)]
    outputs = sum(bool(x and x.place == Place.OUTPUT) for x in known.values())
    if extras or outputs > 1 or (gate and "activation" not in given):
        words += [
            "--epilogue",
            "argument=0/" + ("tuple" if outputs > 1 else "return") + ":0" * outputs,
        ]
    return words + ["--extras", ",".join(extras)] * bool(extras)


def _operand(argument: _Argument, gate: str) -> Iterator[str]:
    name, role, view = argument.labels["name"], argument.role, _VIEW.search(argument.type)
    assert role
    if not view:
        value = (
            "1"
            if argument.type.startswith("i")
            else "1+0j"
            if "complex" in argument.type
            else "1.0"
        )
        yield from ("--number", f"{name}={value}")
        return
    axes, strides = argument.labels.get("axes", ""), view[2].split(", ")
    unit = next((axis for axis, x in zip(axes, strides, strict=False) if x == "1"), "")
    is_a_table, every = "gemm.table" in argument.type, axes
    if not is_a_table and role.place != Place.FACTOR and axes.strip("p"):
        every = "p" * ("p" in axes) + "mn"
    sizes = {x: role.halved(x, gate) if x in axes else "1" for x in every}
    order = sorted(every, key=lambda x: x == unit)
    steps = dict(zip(order, packed(tuple(sizes[x] for x in order)), strict=True))
    spacing = "1" if unit or not role.axes else "2"
    lists = ",".join(sizes.values()), ",".join(times(spacing, steps[x]) for x in every)
    yield "--table" if is_a_table else "--array"
    yield ":".join([name, _TYPES.get(view[1], view[1]), *lists])
