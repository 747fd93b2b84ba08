"""Packs a kernel's argument block."""

import struct
from collections.abc import Mapping, Sequence
from operator import itemgetter

from gemmgen.model.kernel import Field

Values = Mapping[str, float]


class FieldPacker:
    def __init__(self, layout: Sequence[Field]) -> None:
        self._select = itemgetter(*(field.name for field in layout))
        self._struct = struct.Struct("".join("d" if x.kind == "real" else "q" for x in layout))

    def pack(self, values: Values) -> bytes:
        return self._struct.pack(*self._select(values))
