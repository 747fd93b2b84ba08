"""TMA's descriptors, and copies through them.

An array's map is encoded by the host and passed in the argument block. A table has a map for
each problem, which a first launch writes into the workspace.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model import facts, fields
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import TENSOR_MAP_BYTES, TensorMap
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper.geometry import COUNTER_BYTES, stored_depth
from gemmgen.targets.cuda.hopper.ring import Barrier
from gemmgen.targets.cuda.threads import CLUSTER_SPACE
from gemmgen.targets.parts.scope import Box, Scope

Shift = dict[str, Int | int]
"""A box's corner within the tile, by axis."""

_EVICT_FIRST = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"


def leaving_first() -> ir.Value:
    return llvm.inline_asm(types.integer(64), [], _EVICT_FIRST, "=l")


@dataclass(frozen=True)
class BoxMap(ABC):
    """Moves boxes of `rows` rows by `width` adjacent elements, swizzled as wide as a row.

    It is map `number` of the kernel's `total`.
    """

    access: Access
    width: int
    rows: int
    number: int
    total: int

    def __post_init__(self) -> None:
        # Only the map's extent stops a box at the end of k, and a box starts on 16 bytes.
        access = self.access
        has_step = any(step != 1 for piece in access.slices for step in piece.steps)
        has_step |= bool(access.pair) and access.operand.gate == "interleaved"
        if has_step or {"k", access.unit_axis} & set(access.trimmed):
            raise UnsupportedError(
                f"sm_90a cannot slice {access.operand.name} with a step, along k or along its rows"
            )

    @property
    def inner(self) -> str:
        return self.access.unit_axis

    @property
    def outer(self) -> str:
        return self.access.axes.replace("p", "").replace(self.inner, "")

    @property
    def rounds_to_tf32(self) -> bool:
        """TMA rounds a factor to the nearest TF32 as it loads it. wgmma alone would truncate."""
        return self.access.dtype == DType.FLOAT32 and "k" in self.access.axes

    @property
    def row_bytes(self) -> int:
        return self.width * self.access.operand.dtype.size

    @property
    def box_bytes(self) -> int:
        return self.rows * self.row_bytes

    def load(
        self,
        tile: Scope,
        shift: Shift,
        buffer: Pointer,
        arrival: Barrier,
        blocks: int,
        is_passing: bool,
    ) -> None:
        """Copy a box to the same place in so many `blocks`, with zeros outside the problem.

        What `is_passing` is the first to leave L2. Any hint, even for the usual policy, slows the
        loads that several blocks make of one box.
        """
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            Pointer.at(buffer.address(32), CLUSTER_SPACE).value,
            self.descriptor(tile).value,
            list(map(i32, self._corner(tile, tile.box(self.access), shift))),
            arrival.place.value,
            [],
            multicast_mask=Int.of(2**blocks - 1, 16).value if blocks > 1 else None,
            l2_cache_hint=leaving_first() if is_passing else None,
        )

    def store(self, tile: Scope, box: Box, shift: Shift, buffer: Pointer) -> None:
        corner = list(map(i32, self._corner(tile, box, shift)))
        # Results are not read again here, so they should leave L2 before the factors do.
        nvvm.cp_async_bulk_tensor_global_shared_cta(
            self.descriptor(tile).value, buffer.value, corner, l2_cache_hint=leaving_first()
        )

    @abstractmethod
    def descriptor(self, scope: Scope) -> Pointer: ...

    def _corner(self, tile: Scope, box: Box, shift: Shift) -> list[Int]:
        inner, outer = (box.origin[x] + shift.get(x, 0) for x in (self.inner, self.outer))
        return [inner // 2 if self._is_packed else inner, outer]

    @property
    def _is_packed(self) -> bool:
        """Whether the map counts bytes of two elements."""
        return self.access.operand.dtype.bits == 4

    def _label(self, axis: str) -> str:
        return self.access.labels[self.access.axes.index(axis)]


class ArrayMap(BoxMap):
    """The one tensor map that serves all of an array's problems.

    Where offsets cut k, a group's last box must not take in its neighbour's values, which may be
    NaN. So the map has two axes that both step by a row. The second moves to the box's first row.
    The first is one box long, and a short box starts before 0 on it, so that zeros lead its rows.
    Both factors shift alike, which leaves the sums as they were.

    The address must be the operand's own: TMA touches it when it fills in zeros.
    """

    def descriptor(self, scope: Scope) -> Pointer:
        return scope.arguments.block + (self.number - self.total) * TENSOR_MAP_BYTES

    def prefetch(self, scope: Scope) -> None:
        nvvm.prefetch(self.descriptor(scope).value, tensormap=True)

    def description(self, split: str) -> TensorMap:
        operand, rows = self.access.operand, self._label(self.outer)
        size, stride = partial(facts.size, operand), partial(facts.stride, operand)
        extents: list[str | int] = [size(self._label(self.inner)), size(rows)]
        extents[0] = stored_depth(operand.name) if self._is_packed else extents[0]
        strides = [stride(rows)]
        if rows == split == "k":
            extents.insert(1, self.rows)
            strides.append(stride(rows))
        for axis in reversed(operand.batch_axes):
            extents.append(fields.rows(operand.name) if axis == operand.taken else size(axis))
            strides.append(stride(axis))
        return TensorMap(
            operand.dtype.size,
            fields.address(operand.name),
            tuple(extents),
            tuple(strides),
            (self.width, self.rows, *[1] * (len(extents) - 2)),
            self.row_bytes,
            self.rounds_to_tf32,
        )

    def _corner(self, tile: Scope, box: Box, shift: Shift) -> list[Int]:
        corner = super()._corner(tile, box, shift)
        if tile.group and self._label(self.outer) == tile.program.split:
            corner[1] += tile.group.start
            if tile.program.split == "k":
                corner.insert(1, box.sizes[self.outer] - self.rows)
        operand = self.access.operand
        if self.access.pair:
            corner[0 if self._label(self.inner) == "n" else 1] += tile.first_column(self.access)
        batch = box.origin if "p" in box.origin else tile.batch_position(operand)
        if self.access.index:
            # TMA gives zeros for a matrix past the last.
            numbers, first = tile.arguments.numbers(self.access.index, batch), Int.of(0)
            batch[operand.taken] = numbers.holds(first).select(numbers.number(first), numbers.rows)
        return corner + [batch[axis] for axis in reversed(operand.batch_axes)]


class TableMap(BoxMap):
    def descriptor(self, scope: Scope) -> Pointer:
        maps = Pointer.at(scope.arguments.integer(fields.WORKSPACE)) + COUNTER_BYTES
        return maps + (scope.indices["p"].to(64) * self.total + self.number) * TENSOR_MAP_BYTES

    def acquire(self, problem: Scope) -> None:
        """Fence a map that a kernel wrote, as a block must before it uses it."""
        place = self.descriptor(problem).value
        nvvm.fence_proxy_acquire(nvvm.MemScopeKind.GPU, place, i32(TENSOR_MAP_BYTES))

    def write(self, problem: Scope, draft: Pointer) -> None:
        """Write a problem's map, by way of a `draft` in shared memory: each edit rewrites it."""
        assert problem.group
        field, view = nvvm.TensormapField, problem.whole(self.access)
        sizes = [
            problem.group.sizes[self._label(x)] * self.access.width(x)
            for x in (self.inner, self.outer)
        ]
        sizes[0] = sizes[0].divided_up(2) if self._is_packed else sizes[0]

        def replace(which: nvvm.TensormapField, value: ir.Value, axis: int | None = None) -> None:
            nvvm.tensormap_replace(which, draft.value, new_value=value, ord=axis)

        def choose(which: nvvm.TensormapField, choice: str) -> None:
            nvvm.tensormap_replace(which, draft.value, new_value_attr=ir.Attribute.parse(choice))

        # In pieces, since LLVM would copy a whole map byte by byte.
        blank, pieces = vectors.splat(i32(0), 4), range(0, TENSOR_MAP_BYTES, 16)
        for piece in pieces:
            (draft + piece).store(blank, 16)
        replace(field.GLOBAL_ADDRESS, view.start.address().value)
        replace(field.RANK, i32(len(sizes) - 1))
        for axis, (extent, box) in enumerate(zip(sizes, (self.width, self.rows), strict=True)):
            replace(field.GLOBAL_DIM, i32(extent), axis)
            replace(field.BOX_DIM, i32(box), axis)
            replace(field.ELEMENT_STRIDE, i32(1), axis)
        # A single row's pitch may be anything, aligned or not.
        replace(field.GLOBAL_STRIDE, (sizes[1] > 1).select(view.strides[self.outer], 0).value, 0)
        element = "tf32" if self.rounds_to_tf32 else f"u{8 * view.dtype.size}"
        choose(field.ELEMTYPE, f"#nvvm.tensormap_elemtype<{element}>")
        choose(field.SWIZZLE_MODE, f"#nvvm.tensormap_swizzle_mode<b{self.row_bytes}>")
        for piece in pieces:
            (self.descriptor(problem) + piece).store((draft + piece).load(blank.type, 16), 16)


def box_maps(boxes: list[tuple[Access, int, int]]) -> dict[Access, BoxMap]:
    """A map for each access, given its box's width and rows."""
    storages = {access.operand.storage for access, _, _ in boxes}
    if len(storages) > 1:
        raise UnsupportedError("sm_90a needs its factors and outputs all in tables, or none")
    kind = TableMap if storages == {"table"} else ArrayMap
    return {box[0]: kind(*box, number, len(boxes)) for number, box in enumerate(boxes)}
