"""Plans of fixed sizes: what they keep, what may change, and what they refuse."""

import gc
import re
import weakref

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.targets.chip import CpuChip, chips, runs_on_host

CPU_LEVELS = [name for name, x in chips().items() if isinstance(x, CpuChip) and not x.extends]


def test_planning_runs_nothing_and_keeps_no_array(place):
    a, d = place.input(place.integers(8, 8)), place.output((8, 8))
    gemmgen.plan(gemmgen.gemm, a, a, out=d.array)
    d.check_untouched()
    plan, watcher = gemmgen.plan(gemmgen.gemm, a, a), weakref.ref(a)
    del a
    gc.collect()
    assert watcher() is None
    assert plan.config == plan.candidates()[0]


def test_scalars_may_change_and_otherwise_stay(place):
    a, b, c = place.integers(3, 2, 16, 16)
    arrays = [place.input(x) for x in (a, b, c)]
    plan = gemmgen.plan(gemmgen.gemm, *arrays, alpha=2, beta=3, activation="relu")
    place.check(plan(*arrays), np.maximum(2 * a @ b + 3 * c, 0))
    place.check(plan(*arrays[:2], c=arrays[2], alpha=-1), np.maximum(3 * c - a @ b, 0))


def test_another_alignment(place):
    a, b = place.integers(2, 40, 40)
    arrays = place.input(a), place.input(b)
    plan = gemmgen.plan(gemmgen.gemm, *arrays, out=place.output((40, 40)).array)
    for shift in (0, 1):
        d = place.output((40, 40), shift=shift)
        plan(*arrays, out=d.array)
        d.check(a @ b)


def test_placeholders_stand_for_arrays(place):
    target = "cpu" if place.dtype == "float32" else "sm_90a"
    stand_ins = [Placeholder((9, 8), place.dtype), Placeholder((2, 8, 8), place.dtype, (64, 1, 8))]
    plan = gemmgen.plan(gemmgen.gemm_ragged, *stand_ins, Placeholder((2,), np.int32), target=target)
    a, b = place.integers(9, 8), place.integers(2, 8, 8)
    left, right = place.input(a, pitch=8), place.input(b, transposed=True, pitch=8)
    d = plan(left, right, place.put(np.array([4, 9], np.int32)))
    place.check(d, np.concatenate([a[:4] @ b[0], a[4:] @ b[1]]))


def test_placeholders_stand_for_tables(host):
    table = Pointers(Placeholder((3,), "int64"), "float32", (8, 8))
    plan = gemmgen.plan(gemmgen.gemm_array, table, table, out=table)
    a, b, d = host.integers(3, 3, 8, 8).astype(np.float32)
    plan(list(a), Pointers.of(list(b)), out=list(d))
    host.check(d, a @ b)


def test_placeholders_stand_for_sizes(host):
    column = Placeholder((2,), "int64")
    table = Pointers(column, "float32", (column, 8))
    b = [host.input(np.eye(8))] * 2
    plan = gemmgen.plan(gemmgen.gemm_grouped, table, b, out=table)
    for rows in ([3, 20], [7, 1]):
        a, d = [host.integers(m, 8) for m in rows], [host.output((m, 8)) for m in rows]
        plan([host.input(x) for x in a], b, out=[x.array for x in d])
        for output, expected in zip(d, a, strict=True):
            output.check(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.ones((4, 8), "f4")}, r"a is float32 with shape \(4, 8\).*planned.*\(8, 8\)"),
        ({"b": np.ones((8, 8), "f4").T}, r"b is .*strides \(1, 8\).*planned.*strides \(8, 1\)"),
        ({"bias": None}, "bias is None, but was planned as float32"),
        ({"c": np.ones((8, 8), "f4")}, "c is float32.*planned as None"),
        ({"activation": "relu"}, "activation is 'relu', but was planned as None"),
    ],
)
def test_calls_unlike_the_plan_are_refused(change, message):
    planned = {"a": np.ones((8, 8), "f4"), "b": np.ones((8, 8), "f4"), "bias": np.ones(8, "f4")}
    with pytest.raises(gemmgen.Error, match=message):
        gemmgen.plan(gemmgen.gemm, **planned)(**planned | change)


def test_a_plan_for_another_chip_does_not_run():
    a = np.ones((8, 8), np.float16)
    with pytest.raises(gemmgen.Error, match=r"a is on cpu.*the plan is for sm_90a"):
        gemmgen.plan(gemmgen.gemm, a, a, target="sm_90a")(a, a)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("level", CPU_LEVELS)
def test_each_cpu_level_that_this_host_runs(host, level, dtype, transposed):
    if not runs_on_host(chips()[level]):
        pytest.skip(f"this host does not run {level}")
    for n in range(67, 131, 7):
        a, b = host.numbers(dtype, 2, 37, 301), host.numbers(dtype, 2, 301, n)
        arrays = [host.input(x, dtype, transposed=transposed) for x in (a, b)]
        d = host.output((2, 37, n), dtype)
        gemmgen.plan(gemmgen.gemm, *arrays, out=d.array, target=level)(*arrays, out=d.array)
        d.check(a @ b)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v3", r"vfmadd\w+ps.*ymm"),
        ("x86-64-v4", r"vfmadd\w+ps.*zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_cpu_level_uses_its_vectors(target, instruction):
    a = Placeholder((4, 256, 256), "float32")
    assert re.search(instruction, gemmgen.plan(gemmgen.gemm, a, a, target=target).ir("asm"))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_x86_keeps_its_sums_in_registers(target, dtype):
    """A small change to the loop can make LLVM spill them, which halves the speed."""
    a = Placeholder((4, 256, 256), dtype)
    text = gemmgen.plan(gemmgen.gemm, a, a, target=target).ir("asm")
    loops = [x for x in re.split(r"\n\.LBB|\n\tj", text) if x.count("vfmadd") >= 24]
    assert loops
    assert not re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", "".join(loops))


def test_workspace_can_be_capped(host):
    a, b = host.integers(2, 600, 600).astype(np.float32)
    free = gemmgen.plan(gemmgen.gemm, a, b)
    assert free.workspace_bytes > 0
    for limit in (0, free.workspace_bytes - 1):
        capped = gemmgen.plan(gemmgen.gemm, a, b, max_workspace=limit)
        assert capped.workspace_bytes <= limit
        host.check(capped(a, b), a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_newer_card_runs_the_oldest_target(gpu, dtype):
    if not gpu.architecture.startswith("sm_"):
        pytest.skip("not an NVIDIA card")
    a, b = gpu.integers(2, 2, 200, 200)
    arrays = gpu.input(a, dtype), gpu.input(b, dtype)
    gpu.check(gemmgen.plan(gemmgen.gemm, *arrays, target="sm_80")(*arrays), a @ b)
