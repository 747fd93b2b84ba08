"""What the staged and tiny families need from a vendor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from iree.compiler import ir

from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.kernel import Launch, Precondition, TensorMap, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.scope import Scope
from gemmgen.targets.walkers import Crew

Registers = Sequence[ir.Value]
"""A lane's share of one real factor of an atom."""


@dataclass(frozen=True)
class Panel:
    """One k step of a factor in shared memory: rows along `inner`, each followed by padding."""

    axis: str
    sizes: Mapping[str, int]
    dtype: DType
    inner: str
    padding_bytes: int

    @property
    def outer(self) -> str:
        return self.axis if self.inner == "k" else "k"

    @property
    def pitch(self) -> int:
        return self.sizes[self.inner] * self.dtype.size + self.padding_bytes

    @property
    def size(self) -> int:
        return self.sizes[self.outer] * self.pitch

    def offset(self, position: Mapping[str, Int | int]) -> Int | int:
        inner, outer = position.get(self.inner, 0), position.get(self.outer, 0)
        return inner * self.dtype.size + outer * self.pitch


class Atom(Protocol):
    """One multiplication by a warp: `rows` by `depth`, times `depth` by `columns`.

    Of each of its rows of the sums, a lane holds one `run` of adjacent columns.
    """

    rows: int
    columns: int
    depth: int
    run: int

    def layout(self, axis: str, unit_axis: str) -> tuple[str, int]:
        """The inner axis of a factor's panel, and the padding that spreads it over the banks."""

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        """The lane's rows and its first column."""

    def load(
        self, panel: Panel, corner: Pointer, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        """For each of `count` atoms side by side, each part of the factor's elements."""

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value: ...


class Warp(Crew, Protocol):
    number: Int

    def sync(self) -> None:
        """Order the lanes' accesses to shared memory."""


class Hardware(Protocol):
    warp_size: int
    shared_bytes: int

    def thread(self) -> Int: ...

    def block(self) -> Int: ...

    def blocks(self) -> Int: ...

    def warp(self) -> Warp: ...

    def barrier(self) -> None: ...

    def copy(self, shared: Pointer, source: Pointer, width: int, valid: Int | None) -> None:
        """Start to copy 4, 8 or 16 aligned bytes. Those past `valid` become zeros, unread."""

    def prefetch(self, place: Pointer) -> None:
        """Start to bring an element's surroundings into L2."""

    def commit(self) -> None:
        """Close a group of this thread's copies."""

    def wait(self, pending: int) -> None:
        """Until all but the last `pending` of this thread's groups have arrived."""

    def atom(self, program: TileProgram, factors: DType) -> Atom: ...


class Entry(NamedTuple):
    """A launch, and what builds its body from the arguments and the start of shared memory.

    The assembler keeps to few enough registers for `residents` blocks on a multiprocessor.
    """

    launch: Launch
    build: Callable[[Scope, Pointer], None]
    residents: int = 1


class Entries(NamedTuple):
    """What a family makes of a program."""

    entries: list[Entry]
    preconditions: tuple[Precondition, ...] = ()
    workspace: Workspace = Workspace()
    tensor_maps: tuple[TensorMap, ...] = ()
