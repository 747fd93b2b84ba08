"""Counts the bank conflicts of a kernel's k loop, from the addresses that its lanes use.

AMD's manuals do not say which lanes are served together, and docs/amd.md names the sources that do.
NVIDIA's ldmatrix takes one matrix at a time.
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
# Intrinsics that start with an address in shared memory: the kind of access, and its bytes.
_INTRINSICS = {
    "amdgcn.ds.read.tr16.b64": ("load", 8),
    "nvvm.ldmatrix": ("load", 16),
    "nvvm.cp.async.cg": ("store", 16),
}
_CALL = re.compile(
    rf"(?m)^.*call .*@llvm\.({'|'.join(_INTRINSICS)})\S*\(ptr addrspace\(3\)[^%,]* (%[\w.]+).*$"
)
_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8}
_SITES = 4096
_OF_EIGHT = [[0, 20], [4, 16], [8, 28], [12, 24]]
_IN_ORDER = [[0, 4], [8, 12], [16, 20], [24, 28]]
# The first of each four lanes, among 32.
_WIDE_READS = {
    "gfx90a": _OF_EIGHT,
    "gfx942": _OF_EIGHT,
    "gfx950": [[0, 12, 20, 24], [4, 8, 16, 28]],
    **dict.fromkeys(["gfx1100", "gfx1101", "gfx1102", "gfx1151"], _OF_EIGHT),
    **dict.fromkeys(["gfx1200", "gfx1201", "sm_80"], _IN_ORDER),
}


def worst_conflicts(lanes, run):
    """The most words that one bank must serve at once, by kind of access. `run` takes a k."""
    sites = []

    def noted(access):
        kind, count, scalar, place = access.groups()
        sites.append((kind, int(count or 1) * (_BYTES.get(scalar) or int(scalar[1:]) // 8)))
        return _noting(len(sites) - 1, place, access[0])

    def noted_call(call):
        sites.append(_INTRINSICS[call[1]])
        return _noting(len(sites) - 1, f"ptr addrspace(3) {call[2]}", call[0])

    def edit(kernel):
        sites.clear()
        text = (
            _CALL.sub(noted_call, _ACCESS.sub(noted, kernel.binary.decode()))
            + "declare void @llvm.amdgcn.note(i32, ptr)\n"
        )
        return msgspec.structs.replace(kernel, binary=text.encode())

    counts = np.ctypeslib.as_array((ctypes.c_int64 * _SITES).in_dll(library(), "noted_counts"))
    table = (ctypes.c_int64 * 64 * _SITES).in_dll(library(), "noted_addresses")
    lanes.edit, seen = edit, []
    for k in (256, 512):
        counts[:] = 0
        run(k)
        seen.append(counts.copy())
    worst = Counter()
    for site in np.flatnonzero(seen[0] != seen[1]):
        kind, width = sites[site]
        worst[kind] = max(worst[kind], _conflicts(lanes.target, kind, width, table[site]))
    return dict(worst)


def _noting(site, place, line):
    return f"call void @llvm.amdgcn.note(i32 {site}, {place})\n{line}"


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
