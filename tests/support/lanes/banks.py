"""Counts the bank conflicts of an AMD kernel's k loop, from the addresses that its lanes use.

Which lanes are served together is from Composable Kernel's "Understanding AMD GPU LDS and Bank
Conflicts" for CDNA 2 and 3, and from published measurements for the other chips.
"""

import ctypes
import re
from collections import Counter

import msgspec
import numpy as np

from tests.support.lanes.library import library

_ACCESS = re.compile(
    r"(?m)^.*\b(load|store) (?:<(\d+) x )?(\w+)\b.*, (ptr addrspace\(3\) %[\w.]+),.*$"
)
_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8}
_SITES = 4096
_OF_EIGHT = [[0, 20], [4, 16], [8, 28], [12, 24]]
# The first of each four lanes, among 32.
_WIDE_READS = {
    "gfx90a": _OF_EIGHT,
    "gfx942": _OF_EIGHT,
    "gfx950": [[0, 12, 20, 24], [4, 8, 16, 28]],
    "gfx1100": _OF_EIGHT,
    "gfx1201": [[0, 4], [8, 12], [16, 20], [24, 28]],
}


def worst_conflicts(lanes, run):
    """The most words that one bank must serve at once, by kind of access. `run` takes a k."""
    sites = []

    def noted(access):
        kind, count, scalar, place = access.groups()
        sites.append((kind, int(count or 1) * (_BYTES.get(scalar) or int(scalar[1:]) // 8)))
        return f"call void @llvm.amdgcn.note(i32 {len(sites) - 1}, {place})\n{access[0]}"

    def edit(kernel):
        sites.clear()
        text = (
            _ACCESS.sub(noted, kernel.binary.decode())
            + "declare void @llvm.amdgcn.note(i32, ptr)\n"
        )
        return msgspec.structs.replace(kernel, binary=text.encode())

    counts = np.ctypeslib.as_array((ctypes.c_int64 * _SITES).in_dll(library(), "noted_counts"))
    table = (ctypes.c_int64 * 64 * _SITES).in_dll(library(), "noted_addresses")
    lanes.edit, seen = edit, []
    for k in (128, 256):
        counts[:] = 0
        run(k)
        seen.append(counts.copy())
    worst = Counter()
    for site in np.flatnonzero(seen[0] != seen[1]):
        kind, width = sites[site]
        worst[kind] = max(worst[kind], _conflicts(lanes.target, kind, width, table[site]))
    return dict(worst)


def _conflicts(target, kind, width, addresses):
    wave = 64 if target.startswith("gfx9") else 32
    banks = 64 if (target, kind) == ("gfx950", "load") else 32
    together = min(wave, banks * 4 // max(width, 4))
    phases = [range(first, first + together) for first in range(0, wave, together)]
    if (kind, width) == ("load", 16):
        phases = [
            [half + first + i for first in quads for i in range(4)]
            for half in range(0, wave, 32)
            for quads in _WIDE_READS[target]
        ]
    words = ({(addresses[x] + i) // 4 for x in phase for i in range(width)} for phase in phases)
    return max(max(Counter(word % banks for word in each).values()) for each in words)
