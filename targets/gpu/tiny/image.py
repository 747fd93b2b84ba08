"""The layout in shared memory of all that a tiny block takes of one operand."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from gemmgen.dialects.values import Int
from gemmgen.model.config import Run
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu.geometry import BANK_BYTES, BANKS, bank_cycles
from gemmgen.targets.gpu.tiny.geometry import PADDING_ALLOWANCE
from gemmgen.targets.gpu.tiny.threads import ThreadMap

_MOST_PADDING_UNITS = 4


class Image:
    """An operand in shared memory, with its axes in memory's order so that copies are wide.

    Each axis gets the padding that leaves the first warp's accesses the fewest bank conflicts.
    """

    def __init__(self, access: Access, run: Run, threads: ThreadMap, warp_size: int) -> None:
        self.access, self.run, self.dtype = access, run, access.dtype
        others = access.axes.replace("p", "")[::-1] + ("" if run.is_common else "qp")
        self.sizes = {axis: threads.box[axis] for axis in run.axes + others}
        if access.takes_pairs:
            self.sizes["n"] *= 2
        self.inner = next(iter(self.sizes))
        self.vector = min(threads.runs.get(self.inner, 1), WIDEST_ACCESS // self.dtype.size)
        if (access.operand.gate, self.inner) == ("interleaved", "n"):
            self.vector = min(2 * self.vector, WIDEST_ACCESS // self.dtype.size)
        width = self.vector * self.dtype.size
        lanes = [threads.corner(x) for x in range(min(warp_size, threads.count))]
        most = PADDING_ALLOWANCE * prod(self.sizes.values()) * self.dtype.size

        def rank(layout: tuple[dict[str, int], int]) -> tuple[bool, int, int]:
            strides, size = layout
            addresses = [sum(lane.get(x, 0) * y for x, y in strides.items()) for lane in lanes]
            return size > most, _cycles(addresses, width), size

        paddings = product(*self._paddings(max(width, run.width)))
        self.strides, size = min(map(self._padded, paddings), key=rank)
        self.size = -(-size // WIDEST_ACCESS) * WIDEST_ACCESS

    def offset(self, position: Mapping[str, Int | int]) -> Int | int:
        return sum(position[x] * stride for x, stride in self.strides.items() if x in position)

    def offset_in_run(self, byte: Int) -> Int:
        """Where a byte of the first run lies, past the padding before it."""
        offset, dense, padded = byte, self.dtype.size, self.dtype.size
        for axis in self.run.axes:
            if padding := self.strides[axis] - padded:
                offset += byte.to(32) // dense * padding
            dense, padded = dense * self.sizes[axis], self.strides[axis] * self.sizes[axis]
        return offset

    def _paddings(self, unit: int) -> list[Sequence[int]]:
        """The paddings that may go before each axis. None may cut a copy in two."""
        choices: list[Sequence[int]] = []
        below = self.dtype.size
        for axis, size in self.sizes.items():
            is_free = axis != self.inner and size > 1 and below % self.run.width == 0
            choices.append(range(0, unit * _MOST_PADDING_UNITS * is_free + 1, unit))
            below *= size
        return choices

    def _padded(self, paddings: Sequence[int]) -> tuple[dict[str, int], int]:
        strides, below = {}, self.dtype.size
        for (axis, size), padding in zip(self.sizes.items(), paddings, strict=True):
            strides[axis] = below + padding
            below = strides[axis] * size
        return strides, below


def _cycles(addresses: Sequence[int], width: int) -> int:
    """The time of a warp's access, whose lanes are served a row of the banks at a time."""
    width = max(width, BANK_BYTES)
    lanes = BANKS * BANK_BYTES // width
    return sum(bank_cycles(addresses[i:][:lanes], width) for i in range(0, len(addresses), lanes))
