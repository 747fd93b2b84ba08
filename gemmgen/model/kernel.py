"""A compiled kernel as plain data: all that a runtime needs to launch it."""

from typing import Literal

from msgspec import Struct

from gemmgen.model.fields import COUNT, REPACKED_BYTES, WORKERS
from gemmgen.model.terms import Size, fact

TENSOR_MAP_BYTES = 128
REPACKED_ENTRY_BYTES = 16
"""The address and the pitch of one matrix in a table's copy."""


class Field(Struct, frozen=True):
    """Eight bytes of the argument block. `model/fields.py` gives the names."""

    name: str
    kind: Literal["integer", "real"] = "integer"


class TensorMap(Struct, frozen=True):
    """A TMA descriptor for the host to encode. Axes run from the innermost out.

    A string names a field. `strides` are in bytes and omit the innermost axis. A map with an
    extent of 0 is never used.
    """

    element_bytes: int
    address: str
    extents: tuple[str | int, ...]
    strides: tuple[str, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    rounds_to_tf32: bool = False


class Launch(Struct, frozen=True):
    """One entry point. `grid` names the field that holds its number of blocks.

    One that `starts_early` may begin beside the launch before it, and waits for that itself.
    """

    function: str
    grid: str = WORKERS
    threads: int = 1
    shared_bytes: int = 0
    starts_early: bool = False


class Workspace(Struct, frozen=True):
    """Scratch memory, in bytes. The `partials` of reduced outputs come last."""

    per_problem: int = 0
    per_worker: int = 0
    fixed: int = 0
    partials: Size = 0

    @property
    def before_partials(self) -> Size:
        return self.per_problem * fact(COUNT) + self.per_worker * fact(WORKERS) + self.fixed


class Interface(Struct, frozen=True):
    """How to call a binary.

    Each launch, in order, takes the same argument block: the tensor maps, then the fields. The
    workspace starts with copies of the `repacked` operands, each at its offset field. The
    `preconditions` and the `derived` fields are computed from the facts of `model/facts.py`.
    """

    launches: tuple[Launch, ...]
    fields: tuple[Field, ...]
    tensor_maps: tuple[TensorMap, ...] = ()
    workspace: Workspace = Workspace()
    repacked: tuple[str, ...] = ()
    preconditions: tuple[Size, ...] = ()
    derived: tuple[tuple[str, Size], ...] = ()

    @property
    def workspace_bytes(self) -> Size:
        """The whole workspace's size, in terms of the facts and the derived fields."""
        return fact(REPACKED_BYTES) + self.workspace.before_partials + self.workspace.partials


class Kernel(Struct, frozen=True, cache_hash=True):
    """PTX, a code object or an IREE module, with its interface."""

    target: str
    binary: bytes
    interface: Interface
