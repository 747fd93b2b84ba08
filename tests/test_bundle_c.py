import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.plans.outline import outline
from gemmgen.plans.plan import Plan
from tests.support import calls
from tests.support.c_bundle import CBundle, cc, cuda_headers, hip_headers, sources
from tests.support.programs import command, output_of

ROOT = Path(__file__).parent.parent
EXAMPLE = "build -r f32_r -m 128 -n 64 -k 96 --batch_mode 1 --batch_count 4 --beta 1 --name batched"


def built(folder, place, function, arrays, options):
    gemmgen.build({"product": gemmgen.plan(function, *arrays, **options)}, folder / "kernels")
    return CBundle(folder / "kernels", place)


def test_the_pointer_array_example(place, tmp_path):
    if place.architecture.startswith("gfx"):
        pytest.skip("the example has no HIP side")
    target = "cpu" if place.architecture == "cpu" else "sm_80 sm_90a"
    output_of(command(f"{EXAMPLE} --target {target} -o", tmp_path / "kernels"))
    where = ["-DON_CUDA"] * (target != "cpu")
    program = ROOT / "examples/pointer_array.c"
    cc(*where, program, *sources(tmp_path / "kernels", place), "-o", tmp_path / "program")
    assert subprocess.check_output([tmp_path / "program"], text=True) == "0 wrong elements\n"


@pytest.mark.parametrize("make", calls.CALLS)
def test_c_gives_the_right_result_with_a_workspace_and_without(place, make, tmp_path):
    function, arrays, options, _ = make(place)
    bundle = built(tmp_path, place, function, arrays, options)
    for has_workspace in (True, False):
        _, arrays, options, outputs = make(place)
        assert (
            bundle.call("product", function, *arrays, has_workspace=has_workspace, **options) == 0
        )
        calls.check(outputs)


@pytest.mark.parametrize("make", [calls.plain, calls.unaligned, calls.long_sum, calls.array])
def test_c_wants_the_workspace_that_python_does(place, make, tmp_path):
    function, arrays, options, _ = make(place)
    bundle = built(tmp_path, place, function, arrays, options)
    bundle.call("product", function, *arrays, **options)
    wanted = gemmgen.plan(function, *arrays, **options).workspace_bytes
    assert bundle.workspace_bytes == (wanted and wanted + 128)


def test_one_function_runs_any_size_and_alignment(place, tmp_path):
    """It was planned for a large batch of one small shape."""
    function, arrays, options, _ = calls.tiny(place)
    bundle = built(tmp_path, place, function, arrays, options)
    for *batch, m, n, k in [
        (7, 4, 5, 3),
        (1, 4, 5, 3),
        (2, 4, 5, 4),
        (3, 70, 1, 9),
        (2, 3, 3, 0),
        (0, 4, 5, 3),
    ]:
        for shift in (0, 1):
            layouts = [{"pitch": max(x, 2), "shift": shift} for x in (k, n, n)]
            arrays, d, expected = calls.strided(place, "float64", batch, m, n, k, layouts)
            pitches = {f"ld{x}": y["pitch"] for x, y in zip("abd", layouts, strict=True)}
            assert bundle.call("product", function, *arrays, out=d.array, change=pitches) == 0
            d.check(expected)


def test_wrong_arguments_write_nothing(host, tmp_path):
    function, arrays, options, ((d, _),) = calls.plain(host)
    bundle = built(tmp_path, host, function, arrays, options)
    changes = [({"size": 8}, -1), ({"k": -1}, -2), ({"m": 2**31}, -2), ({"b": None}, -3)]
    for change, status in [*changes, ({"ldd": 0}, -4), ({"stride_d": 0}, -4), ({"n": 0}, 0)]:
        assert bundle.call("product", function, *arrays, change=change, **options) == status
    d.check_untouched()


def test_two_bundles_link_into_one_program(host, tmp_path):
    a = Placeholder((8, 8), "float32")
    for name in ("first", "second"):
        gemmgen.build({name: gemmgen.plan(gemmgen.gemm, a, a)}, tmp_path / name)
    (tmp_path / "main.c").write_text(
        '#include "first/bundle.h"\n#include "second/bundle.h"\n'
        "int main(void) { return first(0, 0) != second(0, 0); }\n"
    )
    linked = [x for name in ("first", "second") for x in sources(tmp_path / name, host)]
    cc(tmp_path / "main.c", *linked, "-o", tmp_path / "program")
    subprocess.run([tmp_path / "program"], check=True)


def test_the_cuda_source_compiles(tmp_path):
    a = Placeholder((8, range(1000, 1002), 1000), "bfloat16"), Placeholder((1000, 1001), "bfloat16")
    table = Pointers(Placeholder((9,), "int64"), "float16", (1024, 1024))
    plans = [
        gemmgen.plan(gemmgen.gemm, *a, target="sm_90a"),
        gemmgen.plan(gemmgen.gemm_array, table, table, out=table, target="sm_90a"),
    ]
    gemmgen.build(plans, tmp_path / "kernels")
    cc("-c", *cuda_headers(), tmp_path / "kernels/bundle_cuda.c", "-o", tmp_path / "kernels.o")
    assert b"cuTensorMapEncodeTiled" in (tmp_path / "kernels.o").read_bytes()


HIP_PROGRAM = r"""
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>
#include "bundle.h"
extern int block_bytes;
static const char *architecture;
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  strcpy(properties->gcnArchName, architecture);
  properties->multiProcessorCount = 304;
  return device;
}
int main(int count, char **words) {
  architecture = words[count - 1];
  block_bytes = BLOCK_BYTES;
  product_args args = {.size = sizeof args, .batch_count = 1, .m = 33, .n = 40, .k = 90000,
      .a = (void *)0x1000, .lda = 90000, .b = (void *)0x2000, .ldb = 40, .d = (void *)0x3000,
      .ldd = 40, .alpha = 0, .workspace = (void *)0x4000, .workspace_bytes = 1 << 30};
  return -product(&args, (void *)7);
}
"""


def test_the_hip_source_launches_what_python_would(tmp_path):
    arrays = Placeholder((33, 90000), "float32"), Placeholder((90000, 40), "float32")
    plan = Plan(outline(gemmgen.gemm, arrays, "gfx942", {}))
    assert "sliced" in str(plan.config)
    gemmgen.build({"product": plan}, tmp_path / "kernels")
    prepared, program = plan._first, tmp_path / "program"
    interface = prepared.kernel.interface
    (tmp_path / "main.c").write_text(HIP_PROGRAM)
    mock = [
        "-w",
        "-std=gnu11",
        "-DhipGetDevicePropertiesR0600=unused",
        ROOT / "tests/support/mock_hip.c",
    ]
    cc("-c", *mock, "-o", tmp_path / "mock.o")
    files = tmp_path / "main.c", tmp_path / "kernels/bundle_hip.c", tmp_path / "mock.o"
    size = f"-DBLOCK_BYTES={8 * len(interface.fields)}"
    cc(size, f"-I{tmp_path}/kernels", *hip_headers(), *files, "-o", program)

    values = prepared.fields | {"alpha": 0, "workspace": 0x4000}
    values |= {"a.address": 0x1000, "b.address": 0x2000, "d.address": 0x3000}
    output = subprocess.check_output([program, "gfx942:sramecc+:xnack-"], text=True)
    for line, launch in zip(output.splitlines(), interface.launches, strict=True):
        assert json.loads(line) == {
            "function": launch.function,
            "device": 0,
            "grid": [values[launch.grid], 1, 1],
            "block": [launch.threads, 1, 1],
            "shared": launch.shared_bytes,
            "stream": 7,
            "words": [values[x.name] for x in interface.fields],
        }
    assert subprocess.run([program, "gfx90a"]).returncode == 5


@pytest.mark.parametrize("flags", ["--lda 9 --ldd 8 --batch_count 2", "--batch_count 2 --transA T"])
def test_stock_iree_runs_a_vmfb(host, tmp_path, flags):
    line = f"build -r s -m 7 -n 300 -k 200 {flags} --alpha 2 --bias_vector --use_e --vmfb"
    output_of(command(f"{line} --activation_type relu --target cpu -o", tmp_path / "kernels"))
    (module,) = tmp_path.glob("kernels/gemm_0.*.vmfb")
    a = host.integers(*((2, 200, 9) if "--lda" in flags else (2, 7, 200)))
    b, bias = host.integers(2, 300, 200), host.integers(7)
    for name, values in {"a": a, "b": b, "bias": bias}.items():
        np.save(tmp_path / name, values.astype(np.float32))
    files = [f"--input=@{x}.npy" for x in ("a", "b", "bias")] + [f"--output=@{x}.npy" for x in "de"]
    runner = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
    subprocess.run(
        [*runner, f"--module={module}", "--function=gemm", *files], cwd=tmp_path, check=True
    )
    expected = 2 * b @ (a[..., :7] if "--lda" in flags else a.mT) + bias
    host.check(np.load(tmp_path / "e.npy"), expected)
    host.check(np.load(tmp_path / "d.npy")[..., :7], np.maximum(expected, 0))
