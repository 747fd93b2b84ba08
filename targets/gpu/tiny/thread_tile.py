"""One thread's sums in a tiny block."""

import itertools
from collections.abc import Mapping, Sequence

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu.tiny.image import Image
from gemmgen.targets.gpu.tiny.threads import ThreadMap
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope

_UNROLL = 4


class ThreadTile:
    """A thread's sums. Each product's are one vector, in a Fragment's order."""

    def __init__(
        self,
        problem: Scope,
        threads: ThreadMap,
        corner: Mapping[str, Int],
        initial: Sequence[ir.Value],
    ) -> None:
        program = self._program = problem.program
        self._threads, self._corner = threads, corner
        run, rows = threads.runs[program.across], threads.share[program.down]
        self._places = [
            (row, first + i)
            for first in range(0, threads.share[program.across], run)
            for row in range(rows)
            for i in range(run)
        ]
        self._sums = [Variable(vectors.splat(x, len(self._places))) for x in initial]

    def multiply(self, stage: Pointer, images: Mapping[Image, int]) -> None:
        """Add one step's products. Each image comes with its offset in the stage."""
        depth, run = self._program.tile["k"], self._threads.runs["k"]
        unrolled = max(x for x in range(run, max(run, _UNROLL) + 1, run) if depth % x == 0)
        with loop(Int.of(0, 32), depth, unrolled) as first:
            for k in (first + i for i in range(0, unrolled, run)):
                self._add(
                    {
                        x.access: self._load(x, stage + (at + x.offset({"k": k})))
                        for x, at in images.items()
                    }
                )

    def _add(self, loaded: Mapping[Access, list[list[ir.Value]]]) -> None:
        def spread(access: Access, step: int, side: int) -> ir.Value:
            elements = loaded[access.pair or access.stored][step][access.part]
            return vectors.lanes_of(elements, (place[side] for place in self._places))

        for product, sums in zip(self._program.products, self._sums, strict=True):
            down, across = (product.factor(x) for x in (self._program.down, self._program.across))
            for step in range(self._threads.runs["k"]):
                sums.set(
                    vectors.multiply_add(spread(down, step, 0), spread(across, step, 1), sums.get())
                )

    def fragment(self, last: tuple[Int, Int]) -> Fragment:
        threads, down, across = self._threads, self._program.down, self._program.across
        rows = [
            self._corner[down] + (start + i)
            for start in threads.run_starts(down)
            for i in range(threads.runs[down])
        ]
        columns, run = threads.run_starts(across), threads.runs[across]
        return Fragment(
            rows, self._corner[across], columns, run, [x.get() for x in self._sums], last
        )

    def _load(self, image: Image, start: Pointer) -> list[list[ir.Value]]:
        """For each k of one run, and each part or half, the thread's rows or columns."""
        threads, dtype = self._threads, image.dtype
        axis = "m" if "m" in image.sizes else "n"
        run, depth = threads.runs[axis], threads.runs["k"]
        start += image.offset({x: self._corner[x] for x in "pq"})
        type_ = types.lanes(image.vector * dtype.parts, types.held(dtype))
        step, halves = 1, [0]
        if image.access.takes_pairs:
            is_interleaved = image.access.operand.gate == "interleaved"
            step, halves = (2, [0, 1]) if is_interleaved else (1, [0, threads.box[axis]])
        parts = list(itertools.product(halves, range(dtype.parts)))
        elements: list[list[list[ir.Value]]] = [[[] for _ in parts] for _ in range(depth)]
        for first in threads.run_starts(axis):
            position = self._corner[axis] + first
            if threads.may_overhang(axis, first):
                position = position.at_most(threads.box[axis] - run)
            own, loaded = start + image.offset({axis: position * step}), {}
            for i, k in itertools.product(range(run), range(depth)):
                for (half, part), held in zip(parts, elements[k], strict=True):
                    place = {axis: i * step + half, "k": k}
                    lane = place.get(image.inner, 0) % image.vector
                    offset = image.offset(place) - lane * dtype.size
                    if offset not in loaded:
                        loaded[offset] = (own + offset).load(type_, image.vector * dtype.size)
                    held.append(vectors.lane(loaded[offset], lane * dtype.parts + part))
        sums = types.element(self._program.sums_dtype)
        return [
            [vectors.widen(vectors.from_lanes(x), dtype, sums) for x in each] for each in elements
        ]
