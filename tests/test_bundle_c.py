"""A bundle's C, compiled and called with no Python in between."""

import json
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.plans.plan import Plan
from gemmgen.plans.planned import planned_call
from tests.support import calls
from tests.support.c_bundle import (
    BAD_OFFSETS,
    BAD_POINTER,
    BAD_SIZE,
    BAD_STRIDE,
    OVERLAP,
    WRONG_STRUCT,
    CBundle,
    cc,
    cuda_headers,
    hip_headers,
    sources,
)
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
    # A reduction needs one.
    for has_workspace in (True, make in (calls.reduced, calls.reduced_groups)):
        _, arrays, options, outputs = make(place)
        assert (
            bundle.call("product", function, *arrays, has_workspace=has_workspace, **options) == 0
        )
        calls.check(outputs)

    # With an alpha of 0, the factors may be NULL.
    for stored, _ in outputs:
        stored.reset()
    function(*arrays, **options | {"alpha": 0})
    wanted = [(x, place.get(x.array).copy()) for x, _ in outputs]
    for stored, _ in outputs:
        stored.reset()
    nulls = {"alpha": 0, "alpha_imaginary": 0, "a": None, "b": None}
    assert bundle.call("product", function, *arrays, change=nulls, **options) == 0
    calls.check(wanted)


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        *product([gemmgen.gemm, gemmgen.gemm_grouped], ["alike", "transposed"]),
        (gemmgen.gemm, "gated"),
        (gemmgen.gemm_array, "alike"),
    ],
)
def test_c_may_be_null_where_beta_is_0(place, function, layout, tmp_path):
    is_listed = function != gemmgen.gemm
    a, b, c = place.integers(2, 40, 8), place.integers(2, 8, 48), place.integers(2, 40, 48)
    options, expected = {"beta": 2}, a @ b
    if layout == "gated":
        options |= {"gate": "halves", "epilogue": lambda gate, up: gate + up}
        expected = sum(np.split(expected, 2, axis=-1))
    arrays = [place.input(a), place.input(b), place.input(c, transposed=layout == "transposed")]
    arrays = [list(x) for x in arrays] if is_listed else arrays
    d = place.output(expected.shape)
    options |= {"out": list(d.array) if is_listed else d.array, "max_workspace": 0}
    bundle = built(tmp_path, place, function, arrays, options)
    call = partial(bundle.call, "product", function, *arrays, **options)
    assert call(change={"c": None}) == BAD_POINTER
    if place.architecture != "cpu" and (function, layout) == (gemmgen.gemm_grouped, "transposed"):
        assert call(change={"c": None, "beta": 0}) == BAD_POINTER
        return
    nulls = place.put(np.zeros(2, np.int64))
    for null in [None, *[place.address(nulls)] * is_listed]:
        d.reset()
        assert call(change={"c": null, "ldc": 0, "beta": 0}) == 0
        d.check(expected)
    if function != gemmgen.gemm_grouped and layout == "alike":
        assert call(change={"lda": 0, "ldb": 0, "ldc": 0}) == 0
        d.check(a[:, :1].repeat(40, 1) @ b[:, :1].repeat(8, 1) + 2 * c[:, :1])


def test_edited_ir_needs_every_operand(host, tmp_path):
    """It may read them whatever alpha is."""
    a, d = ones(2, 8, 8)
    plan = gemmgen.plan(gemmgen.gemm, a, a, max_workspace=0)
    edited = plan.with_ir(plan.ir().replace("arith.cmpf oeq", "arith.cmpf false"))
    gemmgen.build({"product": edited}, tmp_path / "kernels")
    call = partial(CBundle(tmp_path / "kernels", host).call, "product", gemmgen.gemm, a, a, out=d)
    assert call(change={"a": None, "alpha": 0}) == BAD_POINTER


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
    changes = [({"size": 8}, WRONG_STRUCT), ({"k": -1}, BAD_SIZE), ({"m": 2**31}, BAD_SIZE)]
    changes += [({"b": None}, BAD_POINTER), ({"ldd": 0}, BAD_STRIDE), ({"stride_d": 0}, BAD_STRIDE)]
    for change, status in [*changes, ({"n": 0}, 0)]:
        assert bundle.call("product", function, *arrays, change=change, **options) == status
    d.check_untouched()


def address(array, elements=0):
    return array.ctypes.data + elements * array.itemsize


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_offsets_on_the_cpu_must_be_ends_in_order(host, tmp_path, dtype):
    arrays, d = (ones(60, 8), ones(3, 8, 8), np.array([10, 10, 50], dtype)), ones(60, 8)
    bundle = built(tmp_path, host, gemmgen.gemm_ragged, arrays, {"out": d})
    call = partial(bundle.call, "product", gemmgen.gemm_ragged, *arrays, out=d)
    for ends in np.array([[30, 20, 10], [300, 500, 600], [-1, 20, 60], [10, 20, 61]], dtype):
        assert call(change={"offsets": address(ends)}) == BAD_OFFSETS
    assert (d == 1).all()
    assert (call(), d[:, 0].tolist()) == (0, [8] * 50 + [0] * 10)


def test_a_grouped_table_on_the_cpu_is_checked(host, tmp_path):
    """The second problem has no rows, the third no k, and a gate halves the outputs' n."""
    a, b = [ones(4, 3), ones(0, 3), ones(4, 0)], [ones(3, 8), ones(3, 8), ones(0, 8)]
    memory = ones(8, 4)
    d = [memory[:4], ones(0, 4), memory[4:]]
    options = {"out": d, "gate": "halves", "epilogue": lambda gate, up: gate + up}
    bundle = built(tmp_path, host, gemmgen.gemm_grouped, (a, b), options)

    def status(**columns):
        kept = {name: np.array(x, np.int64) for name, x in columns.items()}
        change = {name: address(x) for name, x in kept.items()}
        return bundle.call("product", gemmgen.gemm_grouped, a, b, change=change, **options)

    assert status(m=[4, -1, 4]) == status(k=[3, 2**31, 0]) == status(n=[8, 8, 7]) == BAD_SIZE
    assert status(a=[0, 0, 0]) == status(d=[address(d[0]), 0, 0]) == BAD_POINTER
    assert status(ldd=[4, 4, 3]) == BAD_STRIDE
    assert status(a=[address(memory, 15), 0, 0]) == OVERLAP
    assert (memory == 1).all()
    assert status(a=[address(a[0]), 0, 0], b=[address(b[0]), 0, 0]) == 0
    assert memory[:, 0].tolist() == [6] * 4 + [0] * 4


def test_a_pointer_array_on_the_cpu_is_checked(host, tmp_path):
    a, b, d = map(list, ones(3, 2, 8, 8))
    bundle = built(tmp_path, host, gemmgen.gemm_array, (a, b, d), {"out": d})
    call = partial(bundle.call, "product", gemmgen.gemm_array, a, b, d, out=d)
    for member, second, expected in [
        ("b", 0, BAD_POINTER),
        ("d", address(d[0]), OVERLAP),
        ("d", address(a[1], 63), OVERLAP),
    ]:
        table = np.array([address(d[0] if member == "d" else b[0]), second])
        assert call(change={member: address(table)}) == expected
    assert (np.array([a, b, d]) == 1).all()
    assert (call(), (np.array(d) == 9).all()) == (0, True)


def test_an_output_is_refused_only_where_it_shares_memory(host, tmp_path):
    """Two blocks of columns of one matrix, at every distance, in both directions."""
    a, b, c, d = ones(4, 2, 3, 3)
    bundle = built(tmp_path, host, gemmgen.gemm, (a, b, c), {"out": d})
    call = partial(bundle.call, "product", gemmgen.gemm, a, b, c, out=d)
    memory = ones(400)
    block = np.add.outer(np.add.outer([0, 32], [0, 8, 16]), [0, 1, 2])
    for name, sign, distance in product("ac", (1, -1), range(-60, 110)):
        change = {"d": address(memory, 200), "ldd": 8, "stride_d": 32}
        change |= {name: address(memory, 200 + distance), f"ld{name}": 8 * sign}
        change |= {f"stride_{name}": 32}
        other = distance + np.add.outer(np.add.outer([0, 32], np.arange(3) * 8 * sign), [0, 1, 2])
        is_in_place = name == "c" and (other == block).all()
        is_shared = np.intersect1d(block, other).size and not is_in_place
        assert call(change=change) == (OVERLAP if is_shared else 0), (name, sign, distance)
    assert call(change={"d": address(memory), "stride_d": 6}) == BAD_STRIDE
    assert call(change={"d": address(memory), "stride_d": 3, "ldd": 6}) == 0
    assert call(change={"c": address(d), "ldc": 0}) == OVERLAP
    assert call(change={"c": address(d), "ldc": 0, "beta": 0}) == 0


SMALL_STACK_PROGRAM = r"""
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include "bundle.h"
static float a[300 * 300], d[300 * 300];
static void *call(void *status) {
  product_args args = {.size = sizeof args, .batch_count = 1, .m = 300, .n = 300, .k = 300,
      .a = a, .lda = 300, .b = a, .ldb = 300, .d = d, .ldd = 300, .alpha = 1, .threads = 2};
  *(int *)status = product(&args, 0);
  return 0;
}
int main(void) {
  int status = 1;
  pthread_t thread;
  pthread_attr_t small;
  for (int i = 0; i < 300 * 300; i++) a[i] = 1;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
  pthread_attr_setguardsize(&small, 1 << 20);
  pthread_setattr_default_np(&small);
  if (pthread_create(&thread, 0, call, &status) || pthread_join(thread, 0)) return 1;
  for (int i = 0; i < 300 * 300; i++) status |= d[i] != 300;
  return status;
}
"""


def test_threads_with_the_least_stack(host, tmp_path):
    a = Placeholder((300, 300), "float32")
    gemmgen.build({"product": gemmgen.plan(gemmgen.gemm, a, a, max_workspace=0)}, tmp_path / "c")
    (tmp_path / "main.c").write_text(SMALL_STACK_PROGRAM)
    cc(tmp_path / "main.c", *sources(tmp_path / "c", host), "-o", tmp_path / "program")
    subprocess.run([tmp_path / "program"], check=True)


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
    plan = Plan(planned_call(gemmgen.gemm, arrays, "gfx942", {}))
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
