"""What the families that run on every GPU need from a vendor, and the launches that they give."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from iree.compiler import ir

from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.kernel import Launch, TensorMap, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CardChip
from gemmgen.targets.gpu.panel import Panel
from gemmgen.targets.parts.partials import Partials
from gemmgen.targets.parts.scan import Crew
from gemmgen.targets.parts.scope import Scope

GLOBAL_SPACE, SHARED_SPACE = 1, 3
NEAR_BYTES = 2**31

Lane = TypeVar("Lane", int, Int)
Registers = Sequence[ir.Value]
"""A lane's share of one real factor of an atom."""


class Read(NamedTuple, Generic[Lane]):
    """A lane's access to a panel: a position, and its bytes."""

    place: dict[str, Lane]
    width: int


class Near(NamedTuple):
    """An address: a `buffer` and a `step` into it that a warp's lanes share, and a lane's `own`
    further bytes. Neither is negative, and their sum is less than `NEAR_BYTES`."""

    buffer: Pointer
    step: Int
    own: Int


class Atom(Protocol):
    """One multiplication by a warp: `rows` by `depth`, times `depth` by `columns`.

    Of each of its rows of the sums, a lane holds one `run` of adjacent columns. Down and across, so
    many neighbouring atoms take `turns` at the positions that they cover together.
    """

    rows: int
    columns: int
    depth: int
    run: int
    turns: tuple[int, int]
    sums_steps_apart: bool = False
    """Each step along k starts from zero. That rounds less, and takes twice the registers."""
    stacks_parts: bool = False
    """`multiply` takes both parts of the down factor, register by register, and both their sums."""

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        """The panel in which the atom wants a step of a factor held. One with no padding is
        swizzled, as all are on AMD."""

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        """The lane's rows and its first column."""

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        """The lane's registers of a factor: for each of `count` atoms side by side from the `first`
        position, and for each part of its elements."""

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value: ...

    def finished(self, sums: ir.Value) -> ir.Value:
        """The sums, as they are to leave the k loop."""
        return sums


@runtime_checkable
class SwizzledAtom(Atom, Protocol):
    """An atom that can read a swizzled panel."""

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]: ...


class Warp(Crew, Protocol):
    number: Int

    def sync(self) -> None:
        """Order the lanes' accesses to shared memory."""


def late_lane(warp: Warp) -> Int:
    """The running lane's number, through a shuffle. So nothing made from it is computed early, to
    sit in registers all through the k loop."""
    return warp.fetch(warp.lane(), warp.lane()) % warp.size


class Hardware(Protocol):
    @property
    def chip(self) -> CardChip: ...

    def thread(self) -> Int: ...

    def block(self) -> Int: ...

    def warp(self) -> Warp: ...

    def afresh(self, scope: Scope) -> Scope:
        """The same place, with arguments that are loaded from here on, and not kept from before."""

    def late(self, number: Int) -> Int:
        """A number that a warp's lanes share, from which nothing is computed before this point."""

    def keep_order(self) -> None:
        """Start the reads so far before what follows, if the assembler would put them off."""

    def barrier(self) -> None: ...

    def meet(self, threads: int) -> None:
        """A barrier that the block's warps may reach at different places in the code."""

    def copy(self, shared: Pointer, source: Pointer, width: int, valid: Int | None) -> None:
        """Start to copy 4, 8 or 16 aligned bytes. Those past `valid` become zeros.

        With none valid, nothing is read.
        """

    def copy_in_line(self, shared: Pointer, source: Pointer | Near) -> None:
        """Start to copy 16 bytes a lane to consecutive places, on a chip that `loads_to_shared`.

        All lanes give the first place. Only a `wait` for all groups is sure to wait for it.
        """

    def buffer(self, start: Pointer) -> Pointer:
        """An address that a warp's lanes share, as the start of `Near` ones."""

    def load_near(self, source: Near) -> ir.Value:
        """16 aligned bytes, as words."""

    def prefetch(self, place: Pointer) -> None:
        """Start to bring an element's surroundings into L2."""

    def commit(self) -> None:
        """Close a group of this thread's copies or loads, which start before what follows."""

    def wait(self, pending: int) -> None:
        """Wait until all but the last `pending` of this thread's groups have arrived."""

    def let_next_launch_start(self) -> None:
        """Let a launch that `starts_early` begin, on a chip that `overlaps_launches`."""

    def wait_for_last_launch(self) -> None: ...

    def atom(self, program: TileProgram, factors: DType, columns: int) -> Atom:
        """The atom for a warp whose share of the tile has so many `columns`."""


class Entry(NamedTuple):
    """A launch, and what builds its body from a Scope or the arguments, and shared memory.

    The assembler keeps to few enough registers for `residents` blocks on a multiprocessor. Each
    `cluster` of consecutive blocks runs together, and they can reach each other's shared memory.
    """

    launch: Launch
    build: Callable[[Any, Pointer], None]
    residents: int = 1
    cluster: int = 1


class Precondition(NamedTuple):
    """The multiples of bytes on which an operand's rows must start and end."""

    operand: str
    start: int
    end: int = 1


class Entries(NamedTuple):
    """The launches that a family makes of a program, and all that they need."""

    entries: list[Entry]
    preconditions: tuple[Precondition, ...] = ()
    workspace: Workspace = Workspace()
    tensor_maps: tuple[TensorMap, ...] = ()
    partials: Sequence[Partials] = ()
