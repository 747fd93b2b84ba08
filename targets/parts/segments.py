"""Which products a problem adds up. Each is a `member` of its segment."""

from collections.abc import Callable, Mapping
from functools import reduce

from gemmgen.dialects import gemm
from gemmgen.dialects.control import IntVariable, loop, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.targets.parts.arguments import Arguments

MEMBER = "member"
"""The index of the loop over a segment's products."""


class Segment:
    """The products that one problem adds up. Its members run from `first` up to `stop`. The `sizes`
    are the problem's, and where those are uniform, k is each member's."""

    def __init__(
        self, arguments: Arguments, gather: gemm.Gather, problem: Int, sizes: Mapping[str, Int]
    ) -> None:
        self._gather, self._sizes = gather, sizes
        self.arguments = arguments
        """Those through which to reach the members."""
        self.first, self.stop = Int.of(0, 32), arguments.integer(fields.MEMBERS).to(32)
        if gather.has_ends:
            self.arguments = arguments.of_members(gemm.operand_of(gather.offsets))
            before = _end(arguments, gather, (problem - 1).at_least(0))
            self.first = (problem > 0).select(before, 0)
            self.stop = _end(arguments, gather, problem).at_least(self.first)

    def depth(self, member: Int) -> Int:
        """A member's k. In a table, one with too few rows or columns adds nothing."""
        if self._gather.uniform:
            return self._sizes["k"].to(32)
        operands = [x for x in map(gemm.operand_of, self._gather.sources) if x.is_of_a_factor]
        sizes = {
            axis: reduce(
                Int.at_most,
                (self.arguments.extent(x, axis, member) for x in operands if axis in x.axes),
            )
            for axis in "mnk"
        }
        covers = (sizes["m"] >= self._sizes["m"]) & (sizes["n"] >= self._sizes["n"])
        return covers.select(sizes["k"].at_least(0).at_most(LARGEST_SIZE), 0).to(32)

    def total(self, measure: Callable[[Int], Int] = lambda depth: depth) -> Int:
        """The sum of what each member's k gives, as far as a size can hold that."""
        if self._gather.uniform:
            total = (self.stop - self.first).to(64) * measure(self.depth(self.first).to(64))
        else:
            so_far = IntVariable(0)
            with loop(self.first, self.stop) as member:
                so_far.set(so_far.get() + measure(self.depth(member).to(64)))
            total = so_far.get()
        return total.at_most(LARGEST_SIZE).to(32)


def problem_with(arguments: Arguments, gather: gemm.Gather, member: Int) -> Int:
    """The problem whose segment has the member, or else the last."""
    low = IntVariable(0, 32)
    high = IntVariable(arguments.integer(fields.COUNT) - 1, 32)
    with repeat_while(lambda: low.get() < high.get()):
        middle = low.get() + (high.get() - low.get()) // 2
        is_later = _end(arguments, gather, middle) <= member
        low.set(is_later.select(middle + 1, low.get()))
        high.set(is_later.select(high.get(), middle))
    return low.get()


def _end(arguments: Arguments, gather: gemm.Gather, problem: Int) -> Int:
    ends = arguments.array(gemm.operand_of(gather.offsets))
    given = Int(ends.at({"p": problem}).load(ends.element, ends.dtype.size, is_invariant=True))
    return given.at_most(arguments.integer(fields.MEMBERS)).at_least(0).to(32)
