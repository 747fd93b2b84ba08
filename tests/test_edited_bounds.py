"""An edit never reads outside its operands."""

import re

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder
from gemmgen.model.errors import ArgumentError
from tests.support.c_bundle import CBundle
from tests.support.products import configs

MODES = ["strided", "array", "grouped", "ragged"]


def sliced(text, name, offsets, sizes, steps="1, 1", before=""):
    """With a slice of each of the operand's matrices in its place. `before` computes indices."""
    (load, tensor), is_batch = re.findall(rf"(%{name}_values = .* -> (.*))", text)[0], "%p " in text
    lists = zip(("0, ", "%p, ", "1, "), (offsets, sizes, steps), strict=True)
    where = " ".join(f"[{first * is_batch}{rest}]" for first, rest in lists)
    piece = f"%{name}_values = tensor.extract_slice %whole{where} : {tensor} to {tensor}"
    text = text.replace(load, load.replace(f"%{name}_values", "%whole"))
    return re.sub(r"(?m)^.*%k = memref.dim.*$", lambda x: f"{x[0]}\n{before}\n{piece}", text)


def with_maps(text, a, b):
    batch = "p, " * ("batch_matmul" in text)
    maps = ", ".join(f"affine_map<({batch}m, n, k) -> ({batch}{x})>" for x in (a, b, "m, n"))
    return text.replace("matmul ins", f"matmul indexing_maps = [{maps}] ins")


def times_own_rows(text, first="5", before=""):
    """A times the transpose of n of its own rows."""
    text = sliced(text, "a", f"{first}, 0", "%n, %k", before=before)
    return with_maps(text.replace("(%a_values, %b_values", "(%whole, %a_values"), "m, k", "n, k")


def call_of(place, mode, a, b):
    left, right = place.input(a), place.input(b)
    return {
        "strided": (gemmgen.gemm, left, right),
        "array": (gemmgen.gemm_array, [left], [right]),
        "grouped": (gemmgen.gemm_grouped, [left], [right]),
        "ragged": (gemmgen.gemm_ragged, left, right[None], place.put(np.array([len(a)]))),
    }[mode]


def refused(message):
    return pytest.raises(ArgumentError, match=f"the bounds of {message}")


@pytest.mark.parametrize("mode", MODES)
def test_a_slice_that_starts_at_row_5_and_keeps_m_rows(host, mode):
    plan = gemmgen.plan(*call_of(host, mode, *host.integers(2, 16, 16)))
    with refused("a at every size: it is off by 5"):
        plan.with_ir(sliced(plan.ir(), "a", "5, 0", "%m, %k"))


@pytest.mark.parametrize(
    ("name", "offsets", "sizes", "steps"),
    [
        ("b", "0, 1", "%k, %n", "1, 1"),
        ("b", "0, 0", "%k, %n", "2, 1"),
        ("b", "0, 0", "%k, %n", "1, -1"),
        ("b", "0, 0", "%n, %n", "1, 1"),
        ("c", "%back, 0", "%m, %n", "1, 1"),
        ("c", "0, 0", "%k, %k", "1, 1"),
    ],
)
def test_any_operands_slice(name, offsets, sizes, steps):
    a, b, c = (Placeholder(x, "float32") for x in [(24, 16), (16, 8), (24, 8)])
    plan, back = gemmgen.plan(gemmgen.gemm, a, b, c), "%back = arith.subi %n, %m : index"
    with refused(name):
        plan.with_ir(sliced(plan.ir(), name, offsets, sizes, steps, back))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: with_maps(x, "m, k", "n, k"), "b: it needs k <= n, but k is 16 and n is 8"),
        (lambda x: with_maps(x, "k, m", "k, n"), "a: it needs m <= k"),
        (lambda x: x.replace("empty(%m, %n)", "empty(%m, %k)"), "[bd]"),
        (lambda x: x.replace("in (%count)", "in (3)"), "a: it needs 3 <= count"),
        (lambda x: re.sub(r"(#map\d* = .*)-> \(d1\)", r"\1-> (d0)", x), "bias: it needs m <= n"),
    ],
)
def test_other_edits_that_would_read_outside(host, edit, message):
    call = call_of(host, "array", host.integers(24, 16), host.integers(16, 8))
    plan = gemmgen.plan(*call, bias=np.ones(8, np.float32))
    with refused(message):
        plan.with_ir(edit(plan.ir()))


def test_ranges_and_bundles_check_each_call(host, tmp_path, no_bundles, uninstall):
    a, b = host.integers(16, 8).astype(np.float32), np.ones((8, 8), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, Placeholder((range(10, 17), 8), "float32"), b)
    edited = plan.with_ir(times_own_rows(plan.ir()))
    gemmgen.build({"rows": edited}, tmp_path / "kernels")
    uninstall()
    d = host.output((12, 8), pitch=8)
    for each in (edited, gemmgen.load(tmp_path / "kernels")["rows"]):
        host.check(each(a[:13], b), a[:13] @ a[5:13].T)
        with refused(r"a: it needs \(n \+ 5\) <= m, but m is 12 and n is 8"):
            each(a[:12], b, out=d.array)
    bundle, fits = CBundle(tmp_path / "kernels", host), host.output((13, 8))
    assert bundle.call("rows", gemmgen.gemm, a[:12], b, out=d.array) == -2
    assert bundle.call("rows", gemmgen.gemm, a[:13], b, out=fits.array) == 0
    d.check_untouched()
    fits.check(a[:13] @ a[5:13].T)


def test_each_problem_of_a_list_is_checked(anywhere):
    a, b = anywhere.integers(40, 16), anywhere.input(np.ones((16, 8)))
    left = anywhere.input(a)
    arrays = [left[:13], left[:0], left[:12]], [b] * 3
    plan = gemmgen.plan(gemmgen.gemm_grouped, *arrays)
    with refused(r"a in problem 2: it needs \(n \+ 5\) <= m, but m is 12 and n is 8"):
        plan.with_ir(times_own_rows(plan.ir()))(*arrays)
    results = plan.with_ir(times_own_rows(plan.ir(), "4"))(*arrays)
    anywhere.check(results[2], a[:12] @ a[4:12].T)


def test_the_hosts_offsets_are_checked_at_every_call(host):
    a, b, ends = (
        host.input(host.integers(40, 16)),
        host.input(np.ones((2, 16, 8))),
        np.array([13, 40]),
    )
    plan = gemmgen.plan(gemmgen.gemm_ragged, a, b, ends)
    edited = plan.with_ir(times_own_rows(plan.ir()))
    for _ in range(2):
        host.check(edited(a, b, ends), np.vstack([x @ x[5:13].T for x in (a[:13], a[13:])]))
    ends[0] = 28
    with refused("a in problem 1"):
        edited(a, b, ends)


@pytest.mark.parametrize("family", ["staged", "hopper"])
def test_a_card_skips_a_group_that_is_too_small(card, family):
    a = card.integers(40, 64)
    arrays = card.input(a), card.input(np.ones((3, 64, 8))), card.put(np.array([13, 28, 40]))
    d = card.output((40, 8), values=1)
    config = configs(family, gemmgen.gemm_ragged, *arrays, out=d.array)[0]
    plan = gemmgen.plan(gemmgen.gemm_ragged, *arrays, out=d.array, config=config)
    edited = plan.with_ir(times_own_rows(plan.ir()))
    with refused("a in problem 2"):
        edited(*arrays, out=d.array, check=True)
    d.check_untouched()
    edited(*arrays, out=d.array)
    d.check(np.vstack([*(x @ x[5:13].T for x in (a[:13], a[13:28])), np.ones((12, 8))]))


def test_slices_that_a_scalar_and_the_problems_number_place(host):
    a, b = [host.input(host.integers(20, 16))] * 3, [np.ones((16, 8), np.float32)] * 3
    plan = gemmgen.plan(gemmgen.gemm_array, a, b, epilogue=lambda x, _: x, extras=(10,))
    first = """%shift = arith.index_cast %extra : i64 to index
        %first = arith.addi %shift, %problem : index"""
    edited = plan.with_ir(times_own_rows(plan.ir(), "%first", first))
    host.check(edited(a, b)[2], a[2] @ a[2][12:].T)
    for shift in (11, -1):
        with refused(f"a: .* extra is {shift}"):
            edited(a, b, extras=(shift,))


def test_slices_of_computed_sizes_keep_working(host):
    a, b = host.integers(100, 21), host.integers(21, 72)
    call = call_of(host, "strided", a, b)
    plan = gemmgen.plan(*call, config=configs("^(?!.*tiny)", *call)[0])
    half = """%two = arith.constant 2 : index
        %half = arith.divui %k, %two : index
        %rest = arith.subi %k, %half : index"""
    edited = plan.with_ir(sliced(plan.ir(), "a", "0, %half", "%m, %rest", before=half))
    host.check(edited(*call[1:]), a[:, 10:] @ b[:11])


def test_an_offset_that_cannot_be_foreseen_must_be_clamped(host):
    a = host.input(host.integers(20, 16))
    plan = gemmgen.plan(gemmgen.gemm, a, b := np.ones((16, 8), np.float32), alpha=30.0)
    any_row = """%whole_alpha = arith.fptosi %alpha : f32 to i64
        %row = arith.index_cast %whole_alpha : i64 to index
        %top = arith.constant 0 : index
        %last = arith.subi %m, %n : index
        %below = arith.maxsi %row, %top : index
        %clamped = arith.minsi %below, %last : index"""
    with refused("a: clamp"):
        plan.with_ir(times_own_rows(plan.ir(), "%row", any_row))
    host.check(
        plan.with_ir(times_own_rows(plan.ir(), "%clamped", any_row))(a, b), 30 * a @ a[12:].T
    )


@pytest.mark.parametrize(
    ("wrapping", "extra"),
    [
        ("%x = arith.trunci %extra : i64 to i32", 2**32 - 8),
        ("%y = arith.trunci %extra : i64 to i32\n%x = arith.addi %y, %y : i32", 2**31 - 4),
        ("%x = arith.muli %extra, %extra : i64", 2**32 - 1),
    ],
)
def test_an_offset_that_wraps_to_below_zero_is_refused(host, wrapping, extra):
    a, b = host.input(host.integers(20, 16)), np.ones((16, 8), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, b, epilogue=lambda x, _: x, extras=(0,))
    first = f"""{wrapping}
        %row = arith.index_cast %x : {wrapping[-3:]} to index
        %last = arith.subi %m, %n : index
        %first = arith.minsi %row, %last : index"""
    edited = plan.with_ir(times_own_rows(plan.ir(), "%first", first))
    host.check(edited(a, b), a @ a[:8].T)
    with refused(f"a: .* extra is {extra}"):
        edited(a, b, extras=(extra,))


def test_a_bound_does_not_wrap_in_c(host, tmp_path):
    a, b = host.integers(20, 16).astype(np.float32), np.ones((16, 8), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, b, epilogue=lambda x, _: x, extras=(0,))
    first = "%x = arith.muli %extra, %extra : i64\n%first = arith.index_cast %x : i64 to index"
    gemmgen.build(
        {"rows": plan.with_ir(times_own_rows(plan.ir(), "%first", first))}, tmp_path / "k"
    )
    bundle, d = CBundle(tmp_path / "k", host), host.output((20, 8))
    for extra, status in ((2**32, -2), (2, 0)):
        options = {"epilogue": lambda x, _: x, "extras": (extra,), "out": d.array}
        assert bundle.call("rows", gemmgen.gemm, a, b, **options) == status
    d.check(a @ a[4:12].T)


def test_an_unforeseen_offset_must_be_clamped_after_it_may_wrap(host):
    a, b = host.input(host.integers(20, 16)), np.ones((16, 8), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, b, alpha=3.0)
    first = """%any = arith.fptosi %alpha : f32 to i32
        %top = arith.constant 0 : i32
        %last = arith.constant 12 : i32
        %below = arith.maxsi %any, %top : i32
        %twice = arith.addi %below, %below : i32
        %above = arith.minsi %twice, %last : i32
        %clamped = arith.maxsi %above, %top : i32
        %first = arith.index_cast {} : i32 to index"""
    with refused("a: clamp"):
        plan.with_ir(times_own_rows(plan.ir(), "%first", first.format("%above")))
    edited = plan.with_ir(times_own_rows(plan.ir(), "%first", first.format("%clamped")))
    host.check(edited(a, b), 3 * a @ a[6:14].T)
