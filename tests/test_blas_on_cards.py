"""The BLAS for CUDA and HIP. With no GPU, its launches go to a mock."""

import ctypes
import json
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

from gemmgen import cache
from gemmgen.bundles.blas import building, selecting
from gemmgen.targets.chip import chip_named
from tests.support import blas
from tests.support.blas import Batch
from tests.support.c_bundle import cc, cuda_headers, hip_headers, sources

ROOT = Path(__file__).parent.parent
HIP_PROGRAM = r"""
#define __HIP_PLATFORM_AMD__
#include <gemmgen_blas.h>
#include <hip/hip_runtime_api.h>
#include <string.h>
extern int block_bytes;
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  strcpy(properties->gcnArchName, "gfx942");
  properties->multiProcessorCount = 304;
  return device;
}
int main(void) {
  const unsigned short minus_one_and_a_half = 0xbe00, least = 1, zero = 0;
  void *stream = (void *)7, *a = (void *)0x100000, *b = (void *)0x200000, *c = (void *)0x300000;
  block_bytes = STRIDED_BYTES;
  if (gemmgenHgemmStridedBatched(stream, GEMMGEN_OP_T, GEMMGEN_OP_N, 33, 40, 9,
          &minus_one_and_a_half, a, 10, 400, b, 11, 500, &least, c, 34, 2000, 6)) return 1;
  block_bytes = ARRAY_BYTES;
  if (gemmgenHgemmBatched(stream, 113, 111, 33, 40, 9, &zero, 0, 10, 0, 11, &zero, c, 34, 6))
    return 2;
  return gemmgenHgemmBatched(stream, 1, 0, 33, 40, 9, &zero, a, 8, b, 11, &zero, c, 34, 6) !=
         GEMMGEN_BAD_STRIDE;
}
"""


@pytest.fixture
def two_kernels(monkeypatch):
    monkeypatch.setattr(selecting, "MOST_KERNELS", 0)
    blas.keep_only(monkeypatch, lambda x: x.transposes == "TN")


def test_the_hip_source_launches_with_the_calls_arguments(two_kernels, tmp_path):
    headers, folder = hip_headers(), blas.build(tmp_path / "bundle", "h", "gfx942")
    wanted = building.wanted_on(chip_named("gfx942"), "h", [], None)
    fields = [[y.name for y in cache.kernel_for(x.kernels[0][0]).interface.fields] for x in wanted]
    sizes = (f"-D{x}_BYTES={8 * len(y)}" for x, y in zip(("STRIDED", "ARRAY"), fields, strict=True))
    (tmp_path / "main.c").write_text(HIP_PROGRAM)
    mock = ROOT / "tests/support/mock_hip.c", "-DhipGetDevicePropertiesR0600=unused"
    cc("-c", "-w", "-std=gnu11", *mock, "-o", tmp_path / "mock.o")
    files = tmp_path / "main.c", folder / "bundle_hip.c", tmp_path / "mock.o"
    cc(*sizes, f"-I{folder}", *headers, *files, "-o", tmp_path / "program")

    launches = [*map(json.loads, subprocess.check_output(tmp_path / "program").splitlines())]
    assert [x["stream"] for x in launches] == [7, 7]
    strided, array = (
        dict(zip(x, y["words"], strict=True)) for x, y in zip(fields, launches, strict=True)
    )
    scalars = (ctypes.c_double.from_buffer(ctypes.c_int64(strided[x])) for x in ("alpha", "beta"))
    assert [x.value for x in scalars] == [-1.5, 2**-24]
    assert [strided[f"{x}.address"] >> 20 for x in "abcd"] == [1, 2, 3, 3]
    assert {2 * x for x in (10, 400, 11, 500, 34, 2000)} <= set(strided.values())
    # The tables that are NULL are not followed.
    assert {y for x, y in array.items() if re.fullmatch(r"\w\.address.*entries", x)} == {0x300000}


def test_the_cuda_source_and_the_fortran_module_compile(two_kernels, tmp_path):
    folder = blas.build(tmp_path / "bundle", "z", "sm_80")
    cc("-c", *cuda_headers(), folder / "bundle_cuda.c", "-o", tmp_path / "blas.o")
    symbols = subprocess.check_output(["nm", tmp_path / "blas.o"], text=True)
    assert re.findall(r" [A-TV-Z] (\w+)", symbols) == [
        "gemmgenZgemmBatched",
        "gemmgenZgemmStridedBatched",
    ]
    if shutil.which("gfortran"):
        strict = "-std=f2008", "-Wall", "-Werror", "-fsyntax-only"
        subprocess.run(["gfortran", *strict, folder / "gemmgen_blas.f90"], cwd=tmp_path, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("letter", "dch")
def test_every_transpose_on_a_card(gpu, letter, tmp_path):
    folder = blas.build(tmp_path / "bundle", letter, gpu.target, ["8x8x8"] * (letter != "c"))
    cc("-O0", "-shared", "-fPIC", *sources(folder, gpu), "-o", tmp_path / "blas.so")
    for is_strided in (True, False):
        check_calls(gpu, ctypes.CDLL(tmp_path / "blas.so"), letter, is_strided)


def check_calls(gpu, library, letter, is_strided):
    shapes = [(99, (8, 8, 8), 0), (99, (8, 8, 8), 1), (70, (13, 5, 9), 0), (2, (6, 1, 0), 1)]
    shapes += [(5, (264, 136, 72), 0), (2, (131, 270, 67), 2)]
    for (count, shape, pad), beta, a, b in product(shapes, (0, 2), "NTC", "NTC"):
        batch = Batch.of(gpu, letter, a + b, count, shape, 2, beta, pad=pad)
        assert blas.on_a_card(library, batch, is_strided) == 0
        batch.check()
    shared = Batch.of(gpu, letter, "TN", 50, (24, 3, 16), shares_a=True)
    ignored = Batch.of(gpu, letter, "NT", 5, (264, 136, 72), alpha=0, pad=0)
    assert blas.on_a_card(library, shared, is_strided) == 0
    assert blas.on_a_card(library, ignored, is_strided, a=None, b=None) == 0
    shared.check()
    ignored.check()
