"""The call that a problem's flags stand for, on placeholders or on random matrices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gemmgen.api import gemm, gemm_array
from gemmgen.arrays.array import CPU, Device
from gemmgen.arrays.driver_library import DeviceCopy
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.arrays.placeholder import Placeholder
from gemmgen.arrays.pointers import Pointers
from gemmgen.cli.flags import ProblemFlags


def function_of(problem: ProblemFlags) -> Callable[..., Any]:
    return gemm_array if problem.batch_mode else gemm


def keywords(problem: ProblemFlags, operands: Mapping[str, Any]) -> dict[str, Any]:
    named = {"out" if name == "d" else name: operand for name, operand in operands.items()}
    return {**named, "alpha": problem.alpha, "beta": problem.beta}


def placeholder(problem: ProblemFlags, name: str) -> Placeholder | Pointers:
    stored, count = problem.stored(name), problem.batch_count
    if problem.batch_mode:
        return Pointers(Placeholder((count,), "int64"), problem.dtype, stored.shape, stored.strides)
    return Placeholder((count, *stored.shape), problem.dtype, (stored.stride, *stored.strides))


class Batch:
    """Random matrices on the host, as `values`, and as `argument` where the kernel runs."""

    def __init__(
        self, problem: ProblemFlags, name: str, device: Device, random: np.random.Generator
    ) -> None:
        stored = problem.stored(name)
        shape = problem.batch_count, stored.columns, stored.pitch
        memory = (random.random(shape, np.float32) - 0.5).astype(NUMPY_DTYPES[problem.dtype])
        if name == "d":
            memory[...] = np.nan
        columns = memory[:, :, : stored.rows]
        self.values = columns if stored.is_transposed else columns.mT
        self._copy = None if device == CPU else DeviceCopy(memory, device)
        if self._copy:
            self._copy.send()
        self.argument: Any = (
            Pointers.of([self._placed(matrix) for matrix in self.values])
            if problem.batch_mode
            else self._placed(self.values)
        )

    def fetch(self) -> None:
        if self._copy:
            self._copy.fetch()

    def _placed(self, window: np.ndarray) -> Any:
        return self._copy.view(window) if self._copy else window
