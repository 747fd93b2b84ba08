"""How the workers of a launch share its tiles or problems."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from iree.compiler.dialects import llvm

from gemmgen.dialects.control import IntVariable, loop, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.kernel import Field
from gemmgen.targets.cpu.shells import given_worker
from gemmgen.targets.parts.scope import Scope


class Solo:
    """The crew of a CPU's walker: one thread."""

    size = 1

    def lane(self) -> Int:
        return Int.of(0, 32)

    def fetch(self, value: Int, lane: Int | int) -> Int:
        return value

    broadcast = fetch

    def variable(self, initial: Int | int, bits: int = 64) -> IntVariable:
        return IntVariable(initial, bits)

    def tally(self, condition: Int) -> Int:
        return condition.select(1, 0)


def own_number(scope: Scope) -> Int:
    number = IntVariable(given_worker())
    with when(number.get() < 0):
        number.set(_draw(scope, fields.NEXT_WORKER, Int.of(1)))
    return number.get()


class Claims:
    """Numbers, taken a run at a time. The first runs are dealt to the workers in turn, for so many
    `rounds`, and the rest come from a counter that all share."""

    def __init__(self, scope: Scope, worker: Int, rounds: Int | int = 1) -> None:
        self._scope, self._run = scope, scope.arguments.integer(fields.TILES_PER_CLAIM)
        self._round = self._run * scope.arguments.integer(fields.WORKERS)
        self._dealt = self._round * rounds
        self.number, self._left = IntVariable(worker * self._run), IntVariable(self._run)

    def advance(self) -> None:
        """Move to the next number. It serves only where there is one round."""
        self.number.set(self.number.get() + 1)
        self._left.set(self._left.get() - 1)
        with when(self._left.get().equals(0)):
            self.number.set(self._claim())
            self._left.set(self._run)

    @contextmanager
    def each(self, exists: Callable[[Int], Int]) -> Iterator[Int]:
        with repeat_while(lambda: exists(self.number.get())):
            yield self.number.get()
            self.advance()

    @contextmanager
    def runs_below(self, count: Int) -> Iterator[tuple[Int, Int]]:
        with repeat_while(lambda: self.number.get() < count):
            first = self.number.get()
            yield first, (first + self._run).at_most(count)
            self.number.set(following := first + self._round)
            with when((following >= self._dealt) & (self._dealt < count)):
                self.number.set(self._claim())

    @contextmanager
    def each_below(self, count: Int) -> Iterator[Int]:
        with self.runs_below(count) as run, loop(*run) as number:
            yield number

    def _claim(self) -> Int:
        return self._dealt + _draw(self._scope, fields.NEXT_TILE, self._run)


def _draw(scope: Scope, counter: str, count: Int) -> Int:
    """The first of `count` numbers that no other worker gets."""
    add, relaxed = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
    return Int(
        llvm.atomicrmw(add, scope.arguments.slot(Field(counter)).value, count.value, relaxed)
    )
