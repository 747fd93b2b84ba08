"""Batch axes that share a factor become rows or columns of one product."""

import json

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, PROBLEM, ROW, Placeholder, records
from gemmgen.calls import folding
from gemmgen.plans.planned import planned_call
from tests.support.c_bundle import CBundle
from tests.support.folding import in_order, never_folding, picking
from tests.support.products import configs


def sizes_of(*arrays, target="sm_90a", **options):
    """The folded batch, m and n, and the operands that are picked."""
    problem = planned_call(gemmgen.gemm, arrays, target, options).problem
    picked = " ".join(x.name for x in problem.spec.operands if x.picked)
    return problem.count, problem.m, problem.n, picked


def shaped(*shape, order=None, dtype="bfloat16"):
    return Placeholder(shape, dtype, **in_order(shape, order or range(len(shape))))


WEIGHT = shaped(2048, 2048)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "x86-64-v3"])
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (shaped(300, 1, 2048), WEIGHT, (1, 300, 2048, "")),
        (shaped(6, 7, 50, 2048), WEIGHT, (1, 2100, 2048, "")),
        (
            shaped(9, 5, 2048),
            Placeholder((9, 2048, 512), "bfloat16", strides=(0, 512, 1)),
            (1, 45, 512, ""),
        ),
        (shaped(10, 3, 4, 1, 128), shaped(10, 3, 1, 128, 900), (30, 4, 900, "")),
        (WEIGHT, shaped(300, 2048, 1), (1, 2048, 300, "")),
        (
            Placeholder((200, 3, 2048), "bfloat16", strides=(2**17, 2048, 1)),
            WEIGHT,
            (1, 600, 2048, "a"),
        ),
        (WEIGHT, shaped(500, 2048, 4), (1, 2048, 2000, "b d")),
        (shaped(3, 1024, 2048, order=(1, 0, 2)), WEIGHT, (3, 1024, 2048, "")),
        (shaped(300, 1, 64), shaped(300, 64, 64), (300, 1, 64, "")),
    ],
)
def test_the_form_of_a_call(target, a, b, expected):
    assert sizes_of(a, b, target=target) == expected


def test_axes_merge_in_any_order_that_all_operands_share():
    a, out = (shaped(5, 6, 7, 2048, order=(2, 0, 1, 3)) for _ in range(2))
    assert sizes_of(a, WEIGHT, out=out) == (1, 210, 2048, "")


def test_rows_may_be_picked_in_the_factor_or_in_the_output():
    a = shaped(200, 3, 2048, order=(1, 0, 2))
    for number, picked in enumerate("ad"):
        with picking(number):
            assert sizes_of(a, WEIGHT) == (1, 600, 2048, picked)


def test_no_side_outgrows_its_limit():
    assert sizes_of(shaped(2**16, 2**16, 8), shaped(8, 8))[:2] == (2**16, 2**16)


@pytest.mark.parametrize("target", ["sm_90a", "x86-64-v3"])
def test_a_tiny_batch_keeps_its_shape_unless_it_is_of_vectors(target):
    shared, many, vectors = (
        shaped(*x, dtype="float32") for x in [(8, 8), (10**5, 8, 8), (10**5, 1, 8)]
    )
    assert (
        sizes_of(shared, many, target=target)
        == sizes_of(many, shared, target=target)
        == (10**5, 8, 8, "")
    )
    assert sizes_of(vectors, shared, target=target) == (1, 10**5, 8, "")


def test_each_runs_number_is_exact():
    for length in (1, 2, 3, 7, 20, 511, 2**30 + 1, 2**31 - 1):
        multiplier, shift = folding._reciprocal(length)
        top = (2**31 - 1) // length * length
        assert multiplier < 2**32
        for row in (0, length - 1, length, top - 1, top, 2**31 - 1):
            assert row * multiplier >> shift == row // length


def test_merged_rows_keep_their_own_scalars_and_bias(anywhere):
    a, b = anywhere.integers(3, 7, 1, 40), anywhere.integers(3, 1, 40, 24)
    alpha, bias = anywhere.integers(3, 7), anywhere.integers(3, 1, 1, 24)
    arrays = anywhere.input(a), anywhere.input(b)
    options = {"alpha": anywhere.input(alpha, "float32"), "bias": anywhere.input(bias)}
    assert sizes_of(*arrays, target=None, **options) == (3, 7, 24, "")
    anywhere.check(gemmgen.gemm(*arrays, **options), alpha[..., None, None] * (a @ b) + bias)


@pytest.mark.parametrize(("index", "rows"), [(ROW, 3), (PROBLEM, 3), (COLUMN, 15)])
def test_an_epilogue_sees_the_calls_own_indices(host, index, rows):
    a, b = host.integers(5, 3, 8), host.integers(8, 4)
    arrays, options = (host.input(a), host.input(b)), {"epilogue": np.add, "extras": (index,)}
    assert sizes_of(*arrays, target=None, **options)[1] == rows
    own = np.indices((5, 3, 4))[[PROBLEM, ROW, COLUMN].index(index)]
    host.check(gemmgen.gemm(*arrays, **options), a @ b + own)


def test_a_gates_columns_are_not_folded():
    assert sizes_of(WEIGHT, shaped(500, 2048, 4), activation="swiglu")[:3] == (500, 2048, 2)


def run_picked(place, pattern, a, b, layouts, picked, dtype=None):
    """With C in place and a bias for each problem, which are picked wherever the output is."""
    shape = (a @ b).shape
    c, bias = place.integers(*shape), place.integers(*shape[:-2], 1, shape[-1])
    d = place.output(shape, dtype, c, **layouts[2])
    arrays = place.input(a, dtype, **layouts[0]), place.input(b, dtype, **layouts[1]), d.array
    options = {"out": d.array, "bias": place.input(bias, dtype, pitch=shape[-1])}
    with picking():
        assert sizes_of(*arrays, target=None, **options)[3] == picked
        gemmgen.gemm(
            *arrays, config=configs(pattern, gemmgen.gemm, *arrays, **options)[0], **options
        )
    d.check(a @ b + c + bias)


UNREPACKED = r"cpu-48|staged-32x32(?!.*(repacked|sliced))"


@pytest.mark.parametrize("pitch", [48, 43])
def test_picked_rows(anywhere, pitch):
    a, b = anywhere.integers(2, 23, 3, 43), anywhere.integers(2, 1, 43, 24)
    layouts = in_order(a.shape, (0, 2, 1, 3), pitch), {}, {"strides": (4000, 160, 32, 1)}
    run_picked(anywhere, UNREPACKED, a, b, layouts, "a c bias d")


@pytest.mark.parametrize("columns", [8, 11])
def test_picked_columns_along_the_unit_stride(anywhere, columns):
    a, b = anywhere.integers(37, 43), anywhere.integers(9, 43, columns)
    run_picked(anywhere, UNREPACKED, a, b, ({}, {"pitch": columns}, {"pitch": columns}), "b c d")


@pytest.mark.parametrize("columns", [8, 11])
def test_picked_columns_with_no_asynchronous_copy(lanes, columns):
    lanes.target = "gfx942"
    test_picked_columns_along_the_unit_stride(lanes, columns)


def test_both_sides_are_picked_and_repacked(hopper):
    a, b = hopper.integers(9, 1, 5, 72), hopper.integers(7, 72, 12)
    layouts = in_order(a.shape, (2, 1, 0, 3)), {}, {}
    run_picked(hopper, "hopper-64.*rows-repacked_ab", a, b, layouts, "a b c bias d")


def test_an_edit_gets_the_call_as_given(host):
    a, b = host.integers(2, 5, 3, 8), host.integers(2, 1, 8, 4)
    arrays = host.input(a), host.input(b)
    plan = gemmgen.plan(gemmgen.gemm, *arrays)
    assert "folded from 10 of 3 x 4 x 8" in plan.explain()
    assert "gemm.gather" in plan.ir("linalg")
    assert "gemm.gather" not in plan.ir("tiled")
    edited = plan.with_ir(plan.ir("linalg").replace("arith.mulf", "arith.addf"))
    assert "folded" not in edited.explain()
    host.check(edited(*arrays), a @ b + 1)


def test_a_plan_over_a_range_holds_every_form(host, no_bundles, uninstall):
    a, b = Placeholder((range(1, 40), 3, 40), "float32"), host.integers(40, 24)
    right = b.astype(np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, right)
    uninstall()
    for count in (1, 2, 17, 39):
        a = host.integers(count, 3, 40)
        for function in (plan, gemmgen.gemm):
            host.check(function(a.astype(np.float32), right), a @ b)


def grouped_queries(place):
    """Its folded Spec has fewer batch axes than its own."""
    a, b = place.integers(2, 5, 3, 40), place.integers(2, 1, 40, 24)
    return (place.input(a), place.input(b)), a @ b


@pytest.mark.parametrize("is_old", [True, False])
def test_a_bundle_serves_the_form_that_it_holds(host, is_old, tmp_path, no_bundles, uninstall):
    arrays, expected = grouped_queries(host)
    with never_folding() if is_old else picking():
        gemmgen.build([gemmgen.plan(gemmgen.gemm, *arrays)], tmp_path / "bundle")
    uninstall()
    plan = gemmgen.load(tmp_path / "bundle")["gemm_0"]
    assert ("folded" in plan.explain()) != is_old
    for function in (plan, gemmgen.gemm):
        host.check(function(*arrays), expected)


def test_only_an_older_record_keeps_a_call_unfolded(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path))
    arrays = shaped(300, 1, 2048), WEIGHT
    planned = planned_call(gemmgen.gemm, arrays, "sm_90a", {})
    with never_folding():
        slowest = str(configs("", gemmgen.gemm, *arrays, target="sm_90a")[-1])
    records.store(planned.given, planned.machine, None, slowest, 1.0)
    assert sizes_of(*arrays)[:2] == (1, 300)

    (path,) = records.stored_records()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    records._records.cache_clear()
    assert sizes_of(*arrays)[:2] == (300, 1)
    assert str(planned_call(gemmgen.gemm, arrays, "sm_90a", {}).config) == slowest


def test_c_folds_the_calls_whose_strides_allow_it(place, tmp_path):
    a, b, other = (
        place.integers(2, 40, 3, 40),
        place.integers(2, 1, 40, 24),
        place.integers(2, 40, 40, 24),
    )
    left = place.input(a, **in_order(a.shape, (0, 2, 1, 3)))
    with picking():
        gemmgen.build(
            {"product": gemmgen.plan(gemmgen.gemm, left, place.input(b), alpha=2)},
            tmp_path / "kernels",
        )
    # A status that no call gives shows which way this one went.
    for source in (tmp_path / "kernels").glob("bundle_*.c"):
        mark = "if (v[GG_count] == 2 && threads == 77) return 77;"
        last = "if (!status) status = gg_run"
        source.write_text(source.read_text().replace(last, f"{mark}\n{last}"))
    bundle = CBundle(tmp_path / "kernels", place)
    for right, folds in ((b, True), (other, False)):
        d, arrays = place.output((2, 40, 3, 24), pitch=24), (left, place.input(right))
        assert bundle.call("product", gemmgen.gemm, *arrays, out=d.array, alpha=2) == 0
        d.check(2 * a @ right)
        status = bundle.call("product", gemmgen.gemm, *arrays, out=d.array, change={"threads": 77})
        assert (status == 77) == folds


def test_new_batch_sizes_are_replayed(host, monkeypatch):
    b = host.integers(40, 24)
    right, made = b.astype(np.float32), []
    build = folding._folded
    monkeypatch.setattr(folding, "_folded", lambda *x: made.append(1) or build(*x))
    with picking():
        for counts in (range(2050, 2060), range(2060, 2080)):
            known = len(made)
            for count in counts:
                a = host.integers(3, count, 40).transpose(1, 0, 2)
                host.check(gemmgen.gemm(a.astype(np.float32), right), a @ b)
    assert len(made) == known > 0
