"""A strided batch through a bundle's C, for calls that Python's own time would hide."""

import ctypes
import platform
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import gemmgen

_CALLER = """
#include "bundle.h"
int call(void) {{
  static const product_args args = {{
      .size = sizeof args, .batch_count = {count}, .m = {m}, .n = {n}, .k = {k}, .alpha = 1,
      .a = (void *){a}, .lda = {k}, .stride_a = {m} * {k},
      .b = (void *){b}, .ldb = {n}, .stride_b = {k} * {n},
      .d = (void *){d}, .ldd = {n}, .stride_d = {m} * {n}}};
  return product(&args, 0);
}}
"""


def call_from_c(a: np.ndarray, b: np.ndarray, d: np.ndarray) -> Callable[[], object]:
    """The arrays are dense, and must outlive it."""
    (count, m, k), n = a.shape, b.shape[-1]
    addresses = {name: x.ctypes.data for name, x in zip("abd", (a, b, d), strict=True)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "bundle")
        gemmgen.build({"product": gemmgen.plan(gemmgen.gemm, a, b, out=d)}, folder)
        (folder / "caller.c").write_text(_CALLER.format(count=count, m=m, n=n, k=k, **addresses))
        objects = folder.glob(f"{platform.machine()[:3]}*/*.o")
        sources = "caller.c", "bundle_cpu.c", *map(str, objects)
        command = "cc", "-O2", "-shared", "-fPIC", "-pthread", *sources, "-o", "caller.so"
        subprocess.run(command, cwd=folder, check=True)
        return partial(ctypes.CDLL(str(folder / "caller.so")).call)
