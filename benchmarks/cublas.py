"""The two cuBLAS calls that PyTorch does not expose.

cuBLAS is column-major, so each product is given to it transposed: B, then A.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import torch

from benchmarks.workload import Triple

# cudaDataType and cublasComputeType_t.
_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_DEFAULT_ALGORITHM = -1


def batched(parts: Sequence[Triple]) -> Callable[[], None]:
    """One shape for all, so each of the sizes is a number."""
    tail = len(parts), _compute_type(parts), _DEFAULT_ALGORITHM
    return _bind("cublasGemmBatchedEx", parts, lambda values: values[0], tail)


def grouped(parts: Sequence[Triple]) -> Callable[[], None]:
    """A group for each problem, so each of the sizes is an array."""
    parts = [part for part in parts if part[2].numel()]
    tail = len(parts), _integers([1] * len(parts)), _compute_type(parts)
    return _bind("cublasGemmGroupedBatchedEx", parts, _integers, tail)


def _bind(
    name: str,
    parts: Sequence[Triple],
    passed: Callable[[list[int]], object],
    tail: Sequence[object],
) -> Callable[[], None]:
    a, b, d = zip(*parts, strict=True)
    real = ctypes.c_double if a[0].dtype == torch.float64 else ctypes.c_float
    alpha, beta = ((real * len(parts))(*[value] * len(parts)) for value in (1, 0))
    tables = []

    def transposes(matrices: Sequence[torch.Tensor]) -> object:
        return passed([int(x.stride(1) != 1) for x in matrices])

    def operand(matrices: Sequence[torch.Tensor]) -> list[object]:
        tables.append(torch.tensor([x.data_ptr() for x in matrices], device="cuda"))
        pitches = passed(list(map(_pitch, matrices)))
        return [ctypes.c_void_p(tables[-1].data_ptr()), _TYPES[a[0].dtype], pitches]

    sizes = [passed([x.shape[axis] for x in side]) for side, axis in ((d, 1), (d, 0), (a, 1))]
    arguments = [transposes(b), transposes(a), *sizes, alpha, *operand(b), *operand(a)]
    arguments += [beta, *operand(d), *tail]

    def call(_kept_alive: object = tables) -> None:
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        if status := getattr(_library(), name)(handle, *arguments):
            raise RuntimeError(f"{name} returned status {status}")

    return call


def _pitch(matrix: torch.Tensor) -> int:
    """A lone row's stride may be anything, but cuBLAS wants it to span the row."""
    outer = int(matrix.stride(1) != 1)
    return int(max(matrix.stride(outer), matrix.shape[1 - outer]))


def _compute_type(parts: Sequence[Triple]) -> int:
    return _COMPUTE_64F if parts[0][0].dtype == torch.float64 else _COMPUTE_32F


def _integers(values: list[int]) -> object:
    return (ctypes.c_int * len(values))(*values)


@cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(f"libcublas.so.{torch.version.cuda.partition('.')[0]}")
