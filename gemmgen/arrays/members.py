"""The arrays that a Pointers stands for, held so that its copy points at the copied arrays."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.array import Array, Layout, alignment_of
from gemmgen.arrays.libraries import view


class Window(NamedTuple):
    """A NumPy or CuPy view, as a part of the array that it was cut from.

    Those libraries copy a view into an array of its own, so a copy of `Pointers.of(list(out))`
    would otherwise miss the copy of `out`. PyTorch's copies of views still share their memory.
    """

    base: Any
    offset: int
    layout: Layout


class Member(NamedTuple):
    """One of the arrays that a Pointers holds.

    `held` is an array or a Window, and `given` the caller's view that a Window stands for.
    """

    held: Any
    given: weakref.ref[Any] | None = None

    def to_copy(self) -> Any:
        """What a copy takes: the caller's view if that is alive, since it may be copied too."""
        given = self.given and self.given()
        return self.held if given is None else given

    def entry(self, name: str) -> Array:
        if not isinstance(self.held, Window):
            return view(name, self.held)
        base, offset, layout = self.held
        whole = _bytes_of(base)
        address = whole.address + offset
        layout = layout._replace(alignment=alignment_of(address))
        return whole._replace(layout=layout, address=address, owner=base)


def members_of(arrays: Sequence[Any], entries: Sequence[Array]) -> tuple[list[Member], list[Array]]:
    """Returns each array's Member, and its entry again with no hold on the caller's view."""
    starts: dict[int, int] = {}
    members, kept = [], []
    for array, entry in zip(arrays, entries, strict=True):
        base = getattr(entry.owner, "base", None)
        if type(base) is not type(entry.owner) or not _keeps_its_order(base):
            # The entry of a lazily negated tensor is a copy, which is not what the caller changes.
            members.append(Member(array if isinstance(array, type(entry.owner)) else entry.owner))
            kept.append(entry)
            continue
        if id(base) not in starts:
            starts[id(base)] = _bytes_of(base).address
        window = Window(base, entry.address - starts[id(base)], entry.layout)
        members.append(Member(window, weakref.ref(entry.owner)))
        kept.append(entry._replace(owner=base))
    return members, kept


def _keeps_its_order(base: Any) -> bool:
    """Whether its copy has each byte in the same place. CuPy's copies are always row-major."""
    return bool(base.flags.forc if isinstance(base, np.ndarray) else base.flags.c_contiguous)


def _bytes_of(base: Any) -> Array:
    return view("base", base.ravel("A").view(np.int8))
