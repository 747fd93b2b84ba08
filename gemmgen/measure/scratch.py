"""Random operands for a Sketch, on the host."""

import os
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from gemmgen.arrays.array import Array
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.measure.codes import Coding
from gemmgen.measure.regions import Region, aligned_bytes, array_region, table_region
from gemmgen.measure.segmented import EntrySizes, matching_ends, uneven_ends
from gemmgen.model.dtypes import INTEGERS, NIBBLES, UNSIGNED, DType
from gemmgen.model.errors import OutOfMemoryError
from gemmgen.model.quantization import scales_of, zeros_of
from gemmgen.model.roles import Place, taken_by, whole_of
from gemmgen.model.spec import Operand
from gemmgen.sketches.extents import Values
from gemmgen.sketches.sketch import Matrices, Sketch

DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "hpl": lambda random, size: random.uniform(-0.5, 0.5, size),
    "rand_int": lambda random, size: random.integers(-3, 4, size),
    "trig_float": lambda random, size: np.sin(random.integers(2**20) + np.arange(size)),
    "norm_dist": lambda random, size: random.standard_normal(size),
    "uniform_01": lambda random, size: random.random(size),
    "zero": lambda random, size: np.zeros(size),
}
# Values repeat after so many. It is prime, so that no tile's rows repeat.
_PERIOD = 1_000_003
_UNSET = 0xFF


class Filling(NamedTuple):
    """How scratch operands are drawn.

    `groups` are the sizes along a ragged axis. With `is_in_place`, C is the first output.
    """

    distribution: str
    groups: Sequence[int] | None = None
    is_in_place: bool = False


class Scratch:
    """Random operands for one call. `memory` has each region's bytes before any launch."""

    def __init__(self, sketch: Sketch, sizes: Values, filling: Filling) -> None:
        self.problem = problem = sketch.problem(sizes)
        self.numbers, self.filling = sketch.numbers, filling
        self._random = np.random.default_rng(0)
        self.tables = {
            x.name: x.table({**sketch.largest, **sizes})
            for x in sketch.operands
            if isinstance(x, Matrices) and x.storage == "table"
        }
        # Millions of problems have as many sizes, so the room for those is checked first.
        _check_room(max(problem.count, problem.products) * DType.INT64.size * len(self.tables))
        self.ends = self._ends() if problem.spec.packed_axis or problem.spec.has_segments else None
        self.entry_sizes = self.member_sizes = self._entry_sizes() if self.tables else {}
        if self.tables and problem.spec.has_segments:
            self._size_members()
        self.regions = {
            x.name: table_region(self.tables[x.name], x, self._sizes_of(x))
            if x.storage == "table"
            else array_region(problem, x)
            for x in problem.spec.operands
            if x.storage != "number"
        }
        self.size = sum(region.size for region in self.regions.values())
        # A kernel gets a copy of all, and verifying takes two more of each output.
        _check_room(2 * (self.size + sum(self.regions[x].size for x in problem.spec.written)))
        self.memory = {name: self._filled(region) for name, region in self.regions.items()}
        if filling.is_in_place:
            self.memory["d"] = self.memory["c"]

    @property
    def has_exact_sums(self) -> bool:
        """Whether the factors have so few bits that their sums have no error in any order."""
        zeros = (self.numbers[x] for x in map(zeros_of, "ab") if x in self.numbers)
        return self.filling.distribution == "rand_int" and all(x.layout in INTEGERS for x in zeros)

    def length(self, name: str, axis: str, problem: int) -> int:
        """An operand's positions along an axis; in an array, those of all problems."""
        if name not in self.tables:
            return self.problem.shape(name)[axis]
        is_gated = self.problem.spec[name].gate and axis == "n"
        return int(self._sizes_of(self.problem.spec[name])[axis][problem]) * (2 if is_gated else 1)

    def _sizes_of(self, table: Operand) -> EntrySizes:
        return self.member_sizes if table.is_of_a_factor else self.entry_sizes

    def _size_members(self) -> None:
        """Gives the products of a segment its sizes, unless the line states theirs."""
        self.member_sizes = members = self._entry_sizes(of_members=True)
        stated = {x: self.tables[y].shape["mn".index(x)] for x, y in zip("mn", "ab", strict=True)}
        if self.problem.spec.mode == "array" or not self.problem.count:
            return
        if not any(isinstance(x, Array) for x in stated.values()):
            self.ends = matching_ends(self.entry_sizes, members)
            return
        owners = np.searchsorted(cast(np.ndarray, self.ends), range(self.problem.members), "right")
        for axis in (x for x in "mn" if isinstance(stated[x], Array)):
            members[axis] = self.entry_sizes[axis][owners.clip(max=self.problem.count - 1)]
        if not all(isinstance(x, Array) for x in stated.values()):
            self.ends = matching_ends(self.entry_sizes, members)

    def _entry_sizes(self, of_members: bool = False) -> EntrySizes:
        """Each problem's sizes. Unknown ones are drawn around the average that was assumed."""
        problem, found = self.problem, {}
        count = problem.members if of_members else problem.count
        for axis in "mnk":
            found[axis] = np.full(count, problem.product_size(axis))
            if axis in problem.guessed:
                found[axis] = self._random.integers(0, 2 * problem.product_size(axis) - 1, count)
                found[axis] -= found[axis] % max(problem.spec[x].block_along(axis) for x in "ab")
        for operand in problem.spec.operands:
            if operand.storage == "number" or operand.reduced or operand.role.part_of:
                continue
            if problem.spec.has_segments and operand.is_of_a_factor != of_members:
                continue
            table = self.tables.get(operand.name)
            shape = table.shape if table else problem.shape(operand.name).values()
            for axis, size in zip(operand.axes, shape, strict=True):
                if axis in found and not isinstance(size, Array):
                    width = 2 if operand.gate and axis == "n" else 1
                    found[axis][...] = size * operand.block_along(axis) // width
        return found

    def _filled(self, region: Region) -> np.ndarray:
        memory, operand = aligned_bytes(region.size), region.operand
        memory[...] = _UNSET
        if operand.role.is_written:
            return memory
        is_an_index = operand.role.place == Place.INDEX
        pool = self._index(operand) if is_an_index else self._values(operand, region.size)
        for number, view in enumerate(region.views(memory)):
            # In the order of memory, and once where a stride is 0.
            view = view[(..., *(slice(None if x else 1) for x in view.strides))]
            view = view.transpose(np.argsort([-abs(x) for x in view.strides], kind="stable"))
            view[...] = np.resize(pool[number % max(len(pool), 1) :][: view.size], view.shape)
        return memory

    def _values(self, operand: Operand, size: int) -> np.ndarray:
        count, name = min(size // operand.dtype.size + 1, _PERIOD), self.filling.distribution
        if operand.role.part_of or operand.dtype in (*NIBBLES, *UNSIGNED):
            return self._quantized(operand, count)
        if operand.role.types.is_real:
            return self._random.choice(np.array([0.5, 1, 2], np.float32), count)
        if operand.dtype == DType.BOOL:
            return self._random.random(count) < 0.5
        draw = DISTRIBUTIONS["rand_int" if operand.dtype in INTEGERS and name != "zero" else name]
        values = draw(self._random, count)
        values = values + 1j * draw(self._random, count) if operand.dtype.parts > 1 else values
        return values.astype(NUMPY_DTYPES[operand.dtype])

    def _quantized(self, operand: Operand, count: int) -> np.ndarray:
        whole = self.problem.spec[whole_of(operand.name)]
        coding = Coding(self._random, whole.dtype, self.has_exact_sums)
        if operand.name == scales_of(whole.name):
            return coding.scales(operand.dtype, count)
        if operand.name == zeros_of(whole.name):
            return coding.zeros(count)
        zero = self.numbers.get(zeros_of(whole.name))
        return coding.codes(count, int(zero.value.real) if zero and coding.is_narrow else None)

    def _index(self, operand: Operand) -> np.ndarray:
        problem, taken = self.problem, taken_by(operand.name)
        if operand.name == problem.spec.cutter and self.ends is not None:
            return self.ends
        if operand.name == "counts":
            return self._random.integers(0, problem.whole_length + 1, max(problem.count, 1))
        rows, length = problem.rows(taken), max(prod(problem.shape(operand.name).values()), 1)
        if not problem.spec[taken].is_output:
            return self._random.integers(0, max(rows, 1), length)
        picks = self._random.permutation(max(rows, length))[:length]
        return np.where(picks < rows, picks, -1)

    def _ends(self) -> np.ndarray:
        """The offsets or the segments. Unless their sizes are given, groups are uneven."""
        problem = self.problem
        if self.filling.groups is not None or not problem.count:
            return np.cumsum(self.filling.groups or [0])
        total = problem.members if problem.spec.has_segments else problem.whole_length
        return uneven_ends(self._random, problem.count, total)


def _check_room(size: int) -> None:
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > present:
        raise OutOfMemoryError(
            f"the operands need {size} bytes, and this host has {present} of memory"
        )
