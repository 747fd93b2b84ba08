"""Which elements of a tiny block each thread computes."""

from math import gcd
from typing import TypeVar

from gemmgen.dialects.values import Int
from gemmgen.model.config import TinyConfig
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram

Thread = TypeVar("Thread", int, Int)

_LONGEST_RUN_OF_BYTES = 4


class ThreadMap:
    """Each thread's elements. Along m and n, threads take turns at runs of adjacent elements, each
    one vector.

    `box` is the size of what the block takes. Its axis p counts whole inner batches, and q runs
    through one.
    """

    def __init__(self, program: TileProgram, config: TinyConfig) -> None:
        self.inner_batch = config.inner_batch
        self.box = {"p": config.problems // config.inner_batch, "q": config.inner_batch}
        self.box |= {axis: program.tile[axis] for axis in "mnk"}
        self.share = dict(zip("mn", config.thread_tile, strict=True))
        self.turns = {axis: -(-self.box[axis] // size) for axis, size in self.share.items()}
        self.runs = dict.fromkeys("mnk", 1)
        factors = [x for x in config.runs if x.operand in ("a", "b")]
        most = WIDEST_ACCESS // program.products[0].factors[0].operand.dtype.size
        for axis in {run.axes[:1] for run in config.runs} & set("mnk"):
            self.runs[axis] = gcd(most, self.box[axis], self.share.get(axis, 0))
        if program.products[0].factors[0].dtype.size == 1:
            # A run along k is widened all at once.
            self.runs["k"] = min(self.runs["k"], _LONGEST_RUN_OF_BYTES)
        # Neighbouring lanes should read neighbouring words.
        order = [program.across, program.down]
        order.insert(0 if any(x.axes[:1] in ("p", "q") for x in factors) else 2, "problem")
        self._radices = {axis: self.turns.get(axis, config.problems) for axis in order}
        self.count = config.problems * self.turns["m"] * self.turns["n"]

    def corner(self, thread: Thread) -> dict[str, Thread]:
        """A thread's first element in the box, and its problem's number in the block."""
        place = {}
        for axis, radix in self._radices.items():
            place[axis], thread = thread % radix * self.runs.get(axis, 1), thread // radix
        problem = place["problem"]
        return place | {"p": problem // self.inner_batch, "q": problem % self.inner_batch}

    def run_starts(self, axis: str) -> range:
        """Where a thread's runs start along an axis, counted from its corner."""
        step = self.turns[axis] * self.runs[axis]
        return range(0, self.share[axis] * self.turns[axis], step)

    def may_overhang(self, axis: str, start: int) -> bool:
        return start + self.turns[axis] * self.runs[axis] > self.box[axis]
