"""Kernels that are held ready for a range of sizes, and the rule that picks one."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from gemmgen.model.forks import cached_property
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Problem
from gemmgen.model.recorded import in_one_step
from gemmgen.model.spec import Spec


class Sizes(NamedTuple):
    """The count of a Problem, and its average m, n and k."""

    problems: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(problem: Problem) -> "Sizes":
        return Sizes(problem.count, problem.m, problem.n, problem.k)

    def is_within(self, bound: "Sizes") -> bool:
        return all(size <= most for size, most in zip(self, bound, strict=True))


class Route(Struct, frozen=True):
    """The numbers of the kernels to try for sizes `up_to` a bound.

    The last takes no workspace, and has no precondition but the bounds of edited IR.
    """

    up_to: Sizes
    kernels: tuple[int, ...]


class Routing(Struct, frozen=True, dict=True):
    """The routes for one Spec and target.

    They were planned for sizes from `least` up to the last route's, and can run any.
    """

    target: str
    spec: Spec
    least: Sizes
    routes: tuple[Route, ...]

    def covers(self, sizes: Sizes) -> bool:
        return self.least.is_within(sizes) and sizes.is_within(self.routes[-1].up_to)

    def route(self, sizes: Sizes) -> Route:
        return self.routes[self._number(*sizes)]

    @cached_property
    def _number(self) -> Callable[..., int]:
        corners = [route.up_to for route in self.routes]

        @in_one_step
        def number(*sizes: int) -> int:
            p, m, n, k = map(min, sizes, corners[-1])
            for i, (most_p, most_m, most_n, most_k) in enumerate(corners):
                if m <= most_m and n <= most_n and k <= most_k and p <= most_p:
                    return i
            raise AssertionError("the last route has the largest sizes")

        return number


class Held(Struct, frozen=True):
    """A kernel and its printed configuration. For a bundle, a CPU kernel is an object file too."""

    config: str
    kernel: Kernel
    object_file: bytes | None = None


class Selection(Struct, frozen=True):
    routing: Routing
    kernels: tuple[Held, ...]

    def in_order(self, problem: Problem) -> list[Held]:
        return [self.kernels[number] for number in self.routing.route(Sizes.of(problem)).kernels]
