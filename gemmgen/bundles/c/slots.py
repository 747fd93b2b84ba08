"""The places in the array `v`, in which a bundle's C holds one call's facts and fields."""

from collections.abc import Iterator

from gemmgen.bundles.c import ignored
from gemmgen.bundles.c.names import identifier
from gemmgen.model import facts, fields
from gemmgen.model.spec import Operand, Spec

MEMORY, WORKSPACE_BYTES = "memory", "workspace_bytes"
COMMON = (
    *(fields.COUNT, "m", "n", "k", *map(facts.largest, "mn"), facts.PROCESSORS, facts.LIMIT),
    *(facts.CLUSTERS_OF_FOUR, facts.KNOWS_SIZES, ignored.ROW_SLOT, ignored.ROW_BYTES),
    *(fields.MEMBERS, fields.MEMBER_K, facts.SHARED_BYTES),
    *(MEMORY, WORKSPACE_BYTES, fields.WORKSPACE, fields.WORKERS, fields.LAUNCH_NUMBER),
)
"""The slots that the fixed sources use, each as GG_ and its name."""


class Slots:
    """Numbers the values of one Spec's calls. An operand's are in the order of operands.c."""

    def __init__(self, spec: Spec, prefix: str) -> None:
        self._prefix = prefix
        self._names = dict.fromkeys(name for x in spec.operands for name in _slots_of(x))

    def __getitem__(self, name: str) -> str:
        if name in COMMON:
            return f"GG_{identifier(name)}"
        self._names.setdefault(name)
        return self._prefix + identifier(name)

    def value(self, name: str) -> str:
        return f"v[{self[name]}]"

    def __len__(self) -> int:
        return len(COMMON) + len(self._names)

    def declaration(self) -> str:
        first, *rest = (self[name] for name in self._names)
        return "enum {\n  " + ",\n  ".join([f"{first} = {len(COMMON)}", *rest]) + "\n};"


def _slots_of(operand: Operand) -> Iterator[str]:
    name, dimensions = operand.name, range(len(operand.axes))
    if operand.storage == "number":
        yield from (name, fields.imaginary(name))
        return
    yield from (facts.base(name), facts.start(name), facts.end(name))
    if operand.storage == "array":
        yield fields.address(name)
        yield from (each(name, x) for x in dimensions for each in (fields.size, fields.stride))
        yield from [fields.rows(name)] * bool(operand.taken)
        return
    yield from (fields.unit(name), *fields.column(fields.address(name)))
    yield from fields.column(fields.offset(name))
    for x in dimensions:
        yield fields.stride(name, x)
        yield from (*fields.column(fields.size(name, x)), *fields.column(fields.stride(name, x)))
