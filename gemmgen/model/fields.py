"""The names of a kernel's arguments, which the compiler and the runtime must agree on.

A number goes by its operand's name. An array has an address, and a size and a stride in bytes
for each dimension. In a table each of those, and an offset, is a column.
"""

from functools import cache
from typing import NamedTuple

COUNT = "count"
MEMBERS = "members"
"""The most products that one problem can add up: with `segments`, all of the call's."""
MEMBER_K = "member_k"
"""The k of an average product, where a problem adds up several."""
WORKSPACE = "workspace"
WORKERS = "workers"
TILES_PER_CLAIM = "tiles_per_claim"
NEXT_WORKER = "next_worker"
NEXT_TILE = "next_tile"
LAUNCH_NUMBER = "launch_number"
SLICES = "slices"
"""How many workers share each tile's sum along k."""
TEAM_SIZE = "team_size"
"""How many blocks share the tiles of a warp's worth of a table's problems."""
TILE_HEIGHT = "tile_height"
"""The most rows down that an elastic tile takes."""
PIECE_BLOCKS = "piece_blocks"
"""Enough blocks for all segments and their slices. Only the slices have sums to leave."""
SET_UP_BLOCKS = "set_up_blocks"
REPACKING_BLOCKS = "repacking_blocks"
FINISHING_BLOCKS = "finishing_blocks"
FINISHERS = "finishers"
"""How many lanes share the slices of each sum, in the launch that adds them."""
JOINING_BLOCKS = "joining_blocks"
REPACKED_BYTES = "repacked_bytes"
"""The bytes of all the copies at the start of the workspace."""


@cache
def imaginary(number: str) -> str:
    return f"{number}.imaginary"


def repacked(operand: str) -> str:
    """The name of an operand's aligned copy in the workspace."""
    return f"{operand}.repacked"


def is_repacked(name: str) -> bool:
    return name.endswith(repacked(""))


def partials(output: str, part: int) -> str:
    """The offset in the workspace of the tiles' shares of a reduced output."""
    return f"{output}.partials{part}"


def reducible(axis: str) -> str:
    """The most rows or columns, of a problem or of all that are packed, that partials cover."""
    return f"reducible.{axis}"


def first_chunk(copy: str) -> str:
    """The bytes from the start of a table's copy to its first chunk. Its entries come before."""
    return f"{copy}.first_chunk"


def units(copy: str) -> str:
    """The 16-byte units in a repacked operand."""
    return f"{copy}.units"


def tiles(copy: str) -> str:
    """The tiles in an operand that is repacked by elements."""
    return f"{copy}.tiles"


def row_units(copy: str) -> str:
    return f"{copy}.row_units"


@cache
def address(operand: str) -> str:
    return f"{operand}.address"


def size(operand: str, dimension: int) -> str:
    return f"{operand}.size{dimension}"


def stride(operand: str, dimension: int) -> str:
    return f"{operand}.stride{dimension}"


def gap(operand: str, dimension: int) -> str:
    """The bytes, beyond a stride, from the last row of a run to the first of the next."""
    return f"{operand}.gap{dimension}"


def rows(operand: str) -> str:
    """How many rows or matrices a taken operand's index may pick from."""
    return f"{operand}.rows"


class RunFields(NamedTuple):
    """The runs along a picked axis. `row * multiplier >> shift` is `row // length`."""

    length: str
    multiplier: str
    shift: str


def runs(axis: str) -> RunFields:
    return RunFields(*(f"{axis}.run_{part}" for part in RunFields._fields))


def offset(operand: str) -> str:
    return f"{operand}.offset"


def unit(operand: str) -> str:
    """The bytes that one step of a table's strides and offset stands for."""
    return f"{operand}.unit"


class ColumnFields(NamedTuple):
    """A value for each problem: integers `width` bytes wide and `step` bytes apart at
    `entries`, or `constant` for all where the width is 0. `entries` can be read even then."""

    constant: str
    entries: str
    step: str
    width: str


def column(field: str) -> ColumnFields:
    return ColumnFields(*(f"{field}.{part}" for part in ColumnFields._fields))
