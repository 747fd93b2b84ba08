"""Notices the small shapes that a program keeps multiplying on the CPU.

Each then gets a kernel for its exact shape, which gives the same bits.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from gemmgen.model.config import Config, Tile, TinyCpuConfig
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Problem
from gemmgen.targets.cpu.small.geometry import SHAPE

PROBLEMS_THAT_REPAY_A_COMPILE = 2**22
"""So many small problems take about as long as one compile does."""
_MOST_SHAPES = 4096

_tallies: dict[tuple[Kernel, Tile], list[int]] = {}
_repeated: defaultdict[Kernel, list[Tile]] = defaultdict(list)
on_a_repeated_shape: list[Callable[[], None]] = []


def counted(
    kernel: Kernel, values: Mapping[str, float], launch: Callable[[], None]
) -> Callable[[], None]:
    """The launch, which also counts its problems if the kernel says that it has a shape."""
    if not values.get(SHAPE[0]):
        return launch
    if len(_tallies) >= _MOST_SHAPES:
        _tallies.clear()
    *sizes, count = (int(values[x]) for x in SHAPE)
    key = kernel, Tile(*sizes)
    left = _tallies.setdefault(key, [PROBLEMS_THAT_REPAY_A_COMPILE])

    def launch_and_count() -> None:
        launch()
        left[0] -= count
        if left[0] <= 0:
            _note(*key)

    return launch_and_count


def exact_config(kernel: Kernel, problem: Problem) -> Config | None:
    """The configuration for a shape that has repeated with this kernel, or else None.

    Sizes that are being recorded are only compared.
    """
    sizes = problem.m, problem.n, problem.k
    shape = next((x for x in _repeated.get(kernel, ()) if x == sizes), None)
    return TinyCpuConfig(shape) if shape else None


def _note(kernel: Kernel, shape: Tile) -> None:
    if shape not in _repeated[kernel]:
        _repeated[kernel].append(shape)
        for notify in on_a_repeated_shape:
            notify()
