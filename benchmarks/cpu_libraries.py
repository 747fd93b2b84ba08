"""libxsmm and MKL, where they are installed, on NumPy's arrays.

Each call has its kernels and tables made beforehand. Both take matrices with dense rows.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from ctypes import c_double, c_float, c_int8, c_long, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

Triple = tuple[np.ndarray, np.ndarray, np.ndarray]
Call = Callable[[], object]

_ROW_MAJOR, _AS_IT_IS, _FIXED_OFFSET = 101, 111, 173
_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_LARGEST_FOR_LIBXSMM = 128**3
# libxsmm is column-major, so the factors trade places. It leaves the batch to its caller.
_LIBXSMM_LOOPS = """
#include <libxsmm.h>
typedef void (*kernel)(const void *, const void *, void *);
void *dispatch(int is_double, int m, int n, int k) {
  const int flags = LIBXSMM_GEMM_FLAG_NONE, ahead = LIBXSMM_GEMM_PREFETCH_NONE;
  if (is_double)
    return libxsmm_dmmdispatch(n, m, k, &n, &k, &n, &(double){1}, &(double){0}, &flags, &ahead);
  return libxsmm_smmdispatch(n, m, k, &n, &k, &n, &(float){1}, &(float){0}, &flags, &ahead);
}
void strided(kernel f, long count, char *a, long sa, char *b, long sb, char *d, long sd) {
#pragma omp parallel for schedule(static)
  for (long i = 0; i < count; i++) f(b + i * sb, a + i * sa, d + i * sd);
}
void listed(kernel *f, long count, void **a, void **b, void **d) {
#pragma omp parallel for schedule(static, 16)
  for (long i = 0; i < count; i++) f[i](b[i], a[i], d[i]);
}
"""


class NotOfferedError(Exception):
    """The library is not installed, or has no call for the problem."""


def libxsmm_call(parts: Sequence[Triple]) -> Call:
    """`parts` are a strided batch, or each problem of a list."""
    _check_rows(parts)
    dtype, shapes = parts[0][0].dtype, _shapes(parts)
    if dtype.char not in "fd" or shapes.prod(axis=1).max() > _LARGEST_FOR_LIBXSMM:
        raise NotOfferedError("it takes small real matrices")
    library = _libxsmm()
    kernels = [library.dispatch(int(dtype.char == "d"), *x) for x in shapes.tolist()]
    if not all(kernels):
        raise NotOfferedError("it has no kernel for this shape")
    if parts[0][0].ndim == 2:
        tables = map(_pointer, _addresses(parts))
        return partial(library.listed, _array(kernels, np.uint64), c_long(len(parts)), *tables)
    strided = (y for x in parts[0] for y in (_pointer(x), c_long(x.strides[0])))
    return partial(library.strided, c_void_p(kernels[0]), c_long(len(parts[0][0])), *strided)


def mkl_call(parts: Sequence[Triple]) -> Call:
    _check_rows(parts)
    (a, b, d), shapes = parts[0], _shapes(parts)
    (m, n, k), layout = shapes[0].tolist(), (_ROW_MAJOR, _AS_IT_IS, _AS_IT_IS)
    if a.dtype == np.int8 and a.shape == (1, m, k) and a.min() >= 0:
        # One of its factors is unsigned.
        factors = _pointer(a), k, c_int8(0), _pointer(b), n, c_int8(0)
        sums = c_float(0), _pointer(d), n, _array([0], np.int32)
        head = *layout, _FIXED_OFFSET, m, n, k, c_float(1)
        return partial(_in_mkl("cblas_gemm_s8u8s32"), *head, *factors, *sums)
    if not (letter := _LETTERS.get(a.dtype.name)):
        raise NotOfferedError(f"it has no batch of {a.dtype}")
    if a.ndim == 2 or not hasattr(_mkl(), name := f"cblas_{letter}gemm_batch_strided"):
        return _mkl_groups(letter, [x for y in parts for x in zip(*_as_batches(y), strict=True)])
    scalar: Any = {"s": c_float, "d": c_double}.get(letter, lambda x: _array([x], a.dtype))
    left, right, output = ((_pointer(x), x.shape[2], x.strides[0] // x.itemsize) for x in parts[0])
    scaled = scalar(1), *left, *right, scalar(0), *output
    return partial(_in_mkl(name), *layout, m, n, k, *scaled, len(a))


def mkl_version() -> str:
    text = ctypes.create_string_buffer(200)
    if not hasattr(_mkl(), "MKL_Get_Version_String"):
        return "PyTorch's own MKL"
    _mkl().MKL_Get_Version_String(text, len(text))
    return "MKL " + text.value.decode().partition("Version ")[2].split()[0]


def _mkl_groups(letter: str, parts: Sequence[Any]) -> Call:
    """A group for each shape."""
    groups, which, members = np.unique(
        _shapes(parts), axis=0, return_inverse=True, return_counts=True
    )
    a, b, d = (
        _array(x[np.argsort(which.ravel(), stable=True)], np.int64) for x in _addresses(parts)
    )
    m, n, k = (_array(x, np.int32) for x in groups.T)
    plain = _array([_AS_IT_IS] * len(groups), np.int32)
    ones, zeros = (_array([x] * len(groups), parts[0][0].dtype) for x in (1, 0))
    operands = ones, a, k, b, n, zeros, d, n
    sizes = len(groups), _array(members, np.int32)
    function = _in_mkl(f"cblas_{letter}gemm_batch")
    return partial(function, _ROW_MAJOR, plain, plain, m, n, k, *operands, *sizes)


def _as_batches(part: Triple) -> list[np.ndarray]:
    return [x if x.ndim == 3 else x[None] for x in part]


def _check_rows(parts: Sequence[Triple]) -> None:
    ranks = {x.ndim for part in parts for x in part}
    is_whole = ranks == {2} or (ranks == {3} and len(parts) == len({len(x) for x in parts[0]}) == 1)
    if not is_whole or not all(x.size and x.flags.c_contiguous for part in parts for x in part):
        raise NotOfferedError("these calls are written for one batch of dense matrices")


def _shapes(parts: Sequence[Triple]) -> np.ndarray:
    return np.array([(*d.shape[-2:], a.shape[-1]) for a, _, d in parts])


def _addresses(parts: Sequence[Triple]) -> np.ndarray:
    return np.array([[x.ctypes.data for x in part] for part in parts], np.int64).T.copy()


def _array(values: Any, dtype: Any) -> c_void_p:
    return _pointer(np.ascontiguousarray(values, dtype))


def _pointer(array: np.ndarray) -> c_void_p:
    """It keeps the array alive."""
    return array.ctypes.data_as(c_void_p)


def _in_mkl(name: str) -> Any:
    if not hasattr(_mkl(), name):
        raise NotOfferedError(f"{mkl_version()} has no {name}")
    return getattr(_mkl(), name)


@cache
def _mkl() -> ctypes.CDLL:
    """That of MKLROOT or of this environment, or else the older one inside PyTorch."""
    root = Path(os.environ.get("MKLROOT", sys.prefix))
    if not (found := sorted(root.glob("lib/libmkl_rt.so*"))):
        return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    # It then shares PyTorch's threads, but must not bind to the same names in PyTorch's MKL.
    os.environ.update(MKL_THREADING_LAYER="GNU", MKL_INTERFACE_LAYER="LP64")
    ctypes.CDLL("libgomp.so.1", os.RTLD_GLOBAL)
    return ctypes.CDLL(str(found[0]), os.RTLD_NOW | os.RTLD_DEEPBIND)


@cache
def _libxsmm() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command = "cc -O2 -fopenmp -shared -fPIC -x c - -x none -l:libxsmm.a -l:libxsmmnoblas.a"
        command += " -lm -ldl -pthread -o loops.so"
        run = subprocess.run(
            command.split(), input=_LIBXSMM_LOOPS, text=True, cwd=folder, capture_output=True
        )
        if run.returncode:
            raise NotOfferedError("it is not installed")
        library = ctypes.CDLL(f"{folder}/loops.so")
    library.dispatch.restype = c_void_p
    return library
