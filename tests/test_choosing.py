"""The choice of family and tile, which needs no device and compiles nothing."""

from itertools import product

import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.model.dtypes import FLOATS, FP8
from gemmgen.plans.planned import planned_call
from gemmgen.targets.chip import card_chip, chips
from gemmgen.targets.heuristics.choose import general
from tests.support.products import derived_fields


def chosen(target, dtype, count, m, n, k, **options):
    arrays = Placeholder((count, m, k), dtype), Placeholder((count, k, n), dtype)
    return planned_call(gemmgen.gemm, arrays, target, options).recipe


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "words"),
    [
        ("bfloat16", (8, 3072, 1536, 1280), {}, ["hopper", "tma"]),
        ("bfloat16", (8, 3071, 1535, 1279), {}, ["hopper", "rows", "repacked_ab"]),
        ("bfloat16", (8, 3071, 1535, 1279), {"max_workspace": 0}, ["staged", "aligned2,2"]),
        ("float32", (8, 3072, 1536, 1280), {}, ["staged", "aligned16,16"]),
        ("float64", (500_000, 6, 5, 7), {}, ["tiny"]),
        ("float32", (1, 33, 33, 903168), {}, ["staged", "sliced"]),
        ("bfloat16", (1, 256, 256, 300_000), {}, ["hopper", "sliced"]),
        ("float32", (300, 1, 900, 700), {}, ["dots"]),
        ("float32", (300, 4, 900, 700), {}, ["staged-4x"]),
        ("float32", (1, 6_000_000, 3, 3), {}, ["tiny"]),
    ],
)
def test_each_family_takes_its_own_problems(dtype, shape, options, words):
    config = str(chosen("sm_90a", dtype, *shape, **options).config)
    assert all(word in config for word in words), config


def test_a_small_factor_is_not_read_by_thousands_of_small_tiles():
    arrays = Placeholder((24, 40), "bfloat16"), Placeholder((306, 40, 200), "bfloat16")
    assert planned_call(gemmgen.gemm, arrays, "sm_90a", {}).config.tile.n >= 128


def test_the_cpu_packs_nothing_for_dot_products():
    assert chosen("x86-64-v4", "float32", 3000, 1, 1, 700).config.tile.m == 1


@pytest.mark.parametrize("target", chips())
def test_every_problem_has_a_kernel_with_no_workspace(target):
    shapes = [
        (1, 1, 1, 1),
        (0, 5, 5, 5),
        (3, 0, 5, 5),
        (3, 5, 5, 0),
        (1, 9, 9, 2**31 - 1),
        (2**31 - 1, 1, 1, 1),
    ]
    for dtype, (count, m, n, k) in product(FLOATS, [*shapes, (4, 999, 777, 555)]):
        column = Placeholder((count,), "int64")
        strided = Placeholder((count, m, k), dtype), Placeholder((count, k, n), dtype)
        calls = [
            (gemmgen.gemm, strided, None),
            (gemmgen.gemm_ragged, (Placeholder((m, k), dtype), strided[1], column), None),
        ]
        if count < 9:
            a, b, d = (Pointers(column, dtype, x) for x in [(m, k), (k, n), (m, n)])
            calls += [(gemmgen.gemm_array, (a, b), d), (gemmgen.gemm_grouped, (a, b), d)]
        for function, arrays, out in calls:
            planned = planned_call(function, arrays, target, {"out": out, "max_workspace": 0})
            sizes = derived_fields(planned)
            assert not sizes.get("repacked_bytes")
            assert sizes["workers"] < 2**31
            assert target.startswith(("x86", "aarch")) or "sliced" not in str(planned.recipe.config)


@pytest.mark.parametrize("target", chips())
def test_every_type_gate_and_output_layout_has_a_general_kernel(target):
    for dtype, gate, strides in product(
        [*FLOATS, *FP8, "int8"], (None, "halves", "interleaved"), (None, (1, 300))
    ):
        if gate and "complex" in dtype:
            continue
        a, columns = Placeholder((300, 300), dtype), 150 if gate else 300
        out = Placeholder((300, columns), dtype, strides)
        planned = planned_call(
            gemmgen.gemm,
            (a, a),
            target,
            {"out": out, "gate": gate, "activation": gate and "swiglu"},
        )
        assert str(general(planned.problem, planned.machine)).startswith(("cpu", "staged"))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cpu", "float32"), *product(["sm_80", "sm_90a"], ["bfloat16", "float32", "float64"])],
)
def test_sweeping_m_needs_few_kernels(target, dtype):
    """A single row has no pitch, so it may get another shortlist."""
    sweep = [*range(2, 512, 7), *range(512, 16385, 149)]
    for count, n, k in [(1, 4096, 4096), (3, 1000, 520)]:
        assert len({chosen(target, dtype, count, m, n, k) for m in sweep}) <= 8


@pytest.mark.parametrize(
    ("architecture", "target"),
    [
        ("sm_80", "sm_80"),
        ("sm_86", "sm_86"),
        ("sm_87", "sm_86"),
        ("sm_89", "sm_89"),
        ("sm_90", "sm_90a"),
        ("sm_100", "sm_100"),
        ("sm_103", "sm_100"),
        ("sm_110", "sm_80"),
        ("sm_121", "sm_120"),
        ("gfx90a", "gfx90a"),
        ("gfx1100", "gfx1100"),
        ("gfx1151", "gfx1151"),
        ("gfx1201", "gfx1201"),
    ],
)
def test_each_card_has_a_target(architecture, target):
    assert card_chip(architecture).name == target


@pytest.mark.parametrize("architecture", ["sm_75", "gfx908"])
def test_an_older_card_is_refused(architecture):
    with pytest.raises(gemmgen.Error, match=f"is {architecture}; kernels need sm_80 .* gfx90a"):
        card_chip(architecture)


@pytest.mark.parametrize("target", ["cpu", "sm_89"])
def test_a_plan_explains_itself(target):
    a = Placeholder((3, 200, 200), "float32")
    plan = gemmgen.plan(gemmgen.gemm, a, a, target=target)
    assert f"{plan.config} has the lowest estimate" in plan.explain()
    assert "Capacity(" not in plan.explain()
    assert all(str(config) in plan.explain() for config in plan.candidates())
    other = plan.candidates()[1]
    assert (
        f"{other} was pinned"
        in gemmgen.plan(gemmgen.gemm, a, a, target=target, config=other).explain()
    )


@pytest.mark.parametrize(
    ("n", "pitch", "storer"),
    [(197, 197, "bulk"), (197, 199, "rows"), (129, 129, "rows"), (521, 521, "rows")],
    ids=["adjoining", "apart", "in the same banks", "longer than a tile"],
)
def test_the_storer_of_unaligned_rows(n, pitch, storer):
    a, b = Placeholder((900, 200, 64), "float16"), Placeholder((900, 64, n), "float16")
    out = Placeholder((900, 200, n), "float16", (200 * pitch, pitch, 1))
    assert planned_call(gemmgen.gemm, [a, b], "sm_90a", {"out": out}).config.storer == storer
