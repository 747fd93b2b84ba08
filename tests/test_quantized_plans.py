"""Quantized operands in plans, bundles and their C, the log and the command line."""

import json
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import gemmgen
import gemmgen.log
from gemmgen import Placeholder, Quantized, records
from gemmgen.arrays.array import CPU
from gemmgen.cache import kernel_for
from gemmgen.calls.lookup import forget_choices
from gemmgen.calls.machines import machine_of
from gemmgen.calls.prepared import prepare
from gemmgen.cli.bench import bench
from gemmgen.cli.build import build
from gemmgen.cli.line_parser import given_by
from gemmgen.cli.problem import line_from
from gemmgen.cli.sources import Problems
from gemmgen.cli.stages import ir
from gemmgen.measure.placed import copies_of
from gemmgen.measure.scratch import Filling, Scratch
from gemmgen.measure.verify import verify
from gemmgen.model.facts import Capacity
from gemmgen.plans import tuning
from gemmgen.plans.planned import MODES, PlannedCall, bind_in_order, planned_call
from gemmgen.sketches.line import line_of
from gemmgen.targets.heuristics.choose import candidates
from tests.support import quantized_calls
from tests.support.c_bundle import (
    BAD_POINTER,
    BAD_SIZE,
    BAD_STRIDE,
    BAD_ZERO_POINT,
    OVERLAP,
    CBundle,
)
from tests.support.quantized import ACTIVATIONS, FORMATS, drawn, spread


def parsed(flags):
    return line_from(given_by(flags.removeprefix("gemmgen bench").split()))


def benched(capsys, place, flags):
    bench(parsed(f"{flags} -v -i 1"), place.target, as_json=True)
    return json.loads(capsys.readouterr().out)


def mxfp4(n, packed, groups):
    codes, scales = Placeholder((n, packed), "uint8"), Placeholder((n, groups), "uint8")
    return Quantized(codes, scales, (1, 32), element="float4_e2m1fn")


def contiguous(place, w):
    copies = (place.put(np.ascontiguousarray(place.get(x))) for x in (w.values, w.scales))
    return Quantized(*copies, w.block, element=w.element, zeros=w.zeros)


@pytest.mark.parametrize("make", quantized_calls.CALLS)
def test_a_logged_call_replays_and_verifies(place, make, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("GEMMGEN_LOG", str(tmp_path / "log"))
    function, arrays, options, _ = make(place)
    call = bind_in_order(MODES[function], arrays, options, dry=True)
    gemmgen.log.note(call)
    line = (tmp_path / "log").read_text()
    replayed, problem = parsed(line).sketch.problem({}), call.problem
    assert (replayed.spec, replayed.fields) == (problem.spec, problem.fields)
    assert replayed.alignments == problem.alignments
    assert benched(capsys, place, line)["fault"] is None


@pytest.mark.parametrize("make", quantized_calls.CALLS)
def test_a_bundle_serves_c_its_plan_and_ordinary_calls(
    place, make, tmp_path, no_bundles, uninstall
):
    function, arrays, options, check = make(place)
    gemmgen.build({"product": gemmgen.plan(function, *arrays, **options)}, tmp_path / "kernels")
    bundle = CBundle(tmp_path / "kernels", place)
    assert bundle.call("product", function, *arrays, **options) == 0
    check()
    nulls = dict.fromkeys(x + y for x in "ab" for y in ("", "_scales")) | {"alpha": 0}
    assert bundle.call("product", function, *arrays, change=nulls, **options) == 0
    uninstall()
    for run in (gemmgen.load(tmp_path / "kernels")["product"], function):
        _, arrays, options, check = make(place)
        run(*arrays, **options)
        check()


def built(folder, place, make):
    function, arrays, options, check = make(place)
    gemmgen.build({"product": gemmgen.plan(function, *arrays, **options)}, folder / "kernels")
    bundle = CBundle(folder / "kernels", place)
    return (
        lambda **x: bundle.call("product", function, *arrays, change=x, **options),
        options,
        check,
    )


def test_c_refuses_half_a_byte_and_a_zero_point_that_its_kernel_cannot_hold(place, tmp_path):
    status, options, check = built(tmp_path, place, quantized_calls.adapters)
    assert status(b_zeros=256) == status(b_zeros=-1) == BAD_ZERO_POINT
    assert (status(n=139), status(b_scales=None)) == (BAD_SIZE, BAD_POINTER)
    assert status(b_scales=place.address(options["out"]) + 8) == OVERLAP
    assert np.isnan(place.get(options["out"])).all()
    assert status() == 0
    check()
    header = (tmp_path / "kernels/bundle.h").read_text()
    assert "uint4, k x n, contiguous along n, two to a byte along n" in header
    assert "bfloat16, k x n, one for each block of 1 x 128" in header


def test_c_checks_an_outputs_scales_as_it_does_an_output(place, tmp_path):
    status, options, _ = built(tmp_path, place, quantized_calls.dispatched)
    codes, scales = options["out"].values, options["out"].scales
    assert status(stride_d_scales_n=0) == status(stride_d_scales_m=4) == BAD_STRIDE
    assert status(d_scales=place.address(codes)) == OVERLAP
    assert status(a_scales=place.address(scales)) == OVERLAP
    assert (place.get(scales) == 1).all()


def test_c_folds_a_batch_only_if_it_shares_the_scales_too(place, tmp_path):
    status, options, check = built(tmp_path, place, quantized_calls.shared)
    assert "gg_fold_" in next((tmp_path / "kernels").glob("bundle_*.c")).read_text()
    assert status() == 0
    check()
    once, scales = place.get(options["out"]).copy(), place.put(np.arange(120, 126, dtype=np.uint8))
    steps = {"b_scales": place.address(scales), "stride_b_scales_k": 0, "stride_b_scales_n": 0}
    assert status(**steps) == 0
    shared = place.get(options["out"]).copy()
    assert (shared != once).any()
    assert status(**steps, stride_b_scales=1) == 0
    place.check(options["out"], shared * 2.0 ** np.arange(6)[:, None, None])


def test_c_finds_a_gates_second_half_among_a_groups_bytes(place, tmp_path):
    (w, values), x = (
        drawn(place, FORMATS["int4"]._replace(block=(16, 1)), 40, 22),
        place.integers(3, 40),
    )
    arrays, d = ([place.input(x, "bfloat16")], [w]), place.output((3, 11), "float32")
    options = {"out": [d.array], "gate": "halves", "epilogue": lambda x, y: x - y}
    status, *_ = built(tmp_path, place, lambda _: (gemmgen.gemm_grouped, arrays, options, None))
    if place.architecture == "cpu":
        whole = np.array([22])
        assert status(half_n=whole.ctypes.data) == BAD_SIZE
    assert status() == 0
    d.check(x @ (values[:, :11] - values[:, 11:]))


def test_c_refuses_a_group_with_half_a_byte(host, tmp_path):
    status, _, _ = built(tmp_path, host, quantized_calls.groups)
    depths = np.array([96, 33, 16])
    assert status(k=depths.ctypes.data) == BAD_SIZE


def test_strides_follow_ranges_in_blocks(place):
    """k's range is that of the bytes, doubled."""
    x, w = Placeholder((3, range(16, 97, 16)), "bfloat16"), mxfp4(20, range(8, 49, 8), range(1, 4))
    where = {"out_dtype": "float32", "target": place.target}
    plan = gemmgen.plan(gemmgen.gemm, x, w.T, **where)
    compiles = gemmgen.cache_info().compiles
    for k in (16, 48, 96):
        (weights, values), left = drawn(place, "mxfp4", 20, k), place.integers(3, k)
        arrays = place.put(left.astype(ml_dtypes.bfloat16)), contiguous(place, weights).T
        place.check(plan(*arrays), left @ values.T)
        place.check(gemmgen.gemm(*arrays, out_dtype="float32"), left @ values.T)
    assert gemmgen.cache_info().compiles == compiles
    assert "bfloat16 by quantized float4_e2m1fn" in repr(plan)
    assert "float8_e8m0fnu scales for blocks of 32 of k by 1 of n" in plan.explain()

    other, _ = drawn(place, FORMATS["mxfp4"]._replace(block=(1, 16)), 20, 96)
    with pytest.raises(
        gemmgen.Error, match=r"b's scales is .* \(16, 1\).* planned as .* \(32, 1\)"
    ):
        plan(arrays[0], contiguous(place, other).T)


@pytest.mark.parametrize(
    ("k", "w", "reason"),
    [
        (range(32, 97, 32), mxfp4(8, range(16, 49, 16), 3), "it must have a range from 1 to 3"),
        (96, mxfp4(8, 48, range(1, 4)), r"has range\(1, 4\) where its operand has one size"),
        (range(2, 97), mxfp4(8, range(1, 49), range(1, 4)), r"k is range\(2, 97\) in a, but"),
    ],
)
def test_ranges_that_do_not_agree_are_named(k, w, reason):
    with pytest.raises(gemmgen.Error, match=reason):
        gemmgen.plan(gemmgen.gemm, Placeholder((3, k), "bfloat16"), w.T)


@pytest.mark.parametrize("form", [*FORMATS, ACTIVATIONS])
@pytest.mark.parametrize("layout", [{}, {"transposed": True}])
def test_a_line_keeps_every_format(host, form, layout):
    w, _ = drawn(host, form, 2, 130, 300, scale_layout=layout)
    for arrays in [(np.ones((5, 300), np.float32), w.mT), (w, np.ones(300, np.float16))]:
        planned = planned_call(gemmgen.gemm, arrays, "cpu", {})
        sketch = parsed(line_of(planned.sketch)).sketch
        assert sketch.operands == planned.sketch.operands
        assert sketch.problem({}) == bind_in_order("strided", arrays, {}, dry=True).problem


def with_zero_point(place, x, taken, zero):
    """The product of the call with `adapters`."""
    w = taken.source
    pairs, scales = place.get(w.values), place.get(w.scales).astype(np.float64)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(w.shape).astype(np.float64)
    values = (codes - zero) * spread(scales, w.shape, w.block)
    return place.get(x).astype(np.float64) @ values[place.get(taken.index)]


def test_an_edit_changes_the_format(place):
    function, arrays, options, _ = quantized_calls.adapters(place)
    plan = gemmgen.plan(function, *arrays, **options)
    assert plan.ir().count("arith.subf") == 1
    edited = plan.with_ir(plan.ir().replace("arith.subf", "arith.addf"))
    place.check(edited(*arrays, **options), with_zero_point(place, *arrays, -8))


def test_a_plan_takes_another_zero_point(place):
    function, (x, taken), options, _ = quantized_calls.adapters(place)
    plan, w = gemmgen.plan(function, x, taken, **options), taken.source
    for zeros in (3, 7.5):
        other = Quantized(w.values, w.scales, w.block, element="uint4", zeros=zeros)
        found = plan(x, gemmgen.take(other, taken.index), **options)
        place.check(found, with_zero_point(place, x, taken, zeros))


def test_tuning_keeps_right_candidates_and_records_the_blocks(place, monkeypatch, tmp_path):
    monkeypatch.setattr(records, "_folder", lambda: tmp_path)
    if place.architecture == "cpu":
        monkeypatch.setattr(tuning, "candidates", lambda *given: candidates(*given)[:2])
    function, arrays, options, check = quantized_calls.dispatched(place)
    planned, trials = planned_call(function, arrays, None, options), []
    tuned = tuning.tuned(planned, lambda _, each: trials.extend(each))
    assert trials
    assert [x.fault for x in trials if x.fault] == []
    records._records.cache_clear()
    assert records.winner(planned.problem, tuned.machine, None) == str(tuned.config)
    function(*arrays, **options)
    check()
    forget_choices()
    out = Quantized(options["out"].values, options["out"].scales[..., :2], (1, 128))
    other = planned_call(function, arrays, None, options | {"out": out})
    assert not records.winner(other.problem, tuned.machine, None)


@pytest.mark.parametrize("distribution", ["hpl", "rand_int"])
def test_verification_catches_one_wrong_code_or_scale(host, distribution):
    function, arrays, options, _ = quantized_calls.dispatched(host)
    planned = planned_call(function, arrays, None, options)
    scratch = Scratch(planned.sketch, {}, Filling(distribution))
    scratch.regions["counts"].views(scratch.memory["counts"])[0][...] = 12, 5
    prepared = prepare(kernel_for(planned.recipe), planned.problem, Capacity(1, 0), None)
    results = copies_of(scratch, CPU, 0, 1)[0].results(prepared)
    assert verify(scratch, results).fault is None
    (codes,), (scales,) = (scratch.regions[x].views(results[x]) for x in ("d", "d_scales"))
    column = 128 + int(abs(codes[1, 4, 128:].astype(float)).argmax())
    for array, where, change, fault in [
        (codes, (1, 4, column), lambda x: x / 2, f"out[1, 4, {column}] is"),
        (scales, (1, 4, 4), lambda x: x * 1.25, "out's scales[1, 4, 128] is"),
        (scales, (1, 5, 0), lambda x: 1, "the padding of out's scales was written"),
    ]:
        right = array[where].copy()
        array[where] = change(float(right))
        assert verify(scratch, results).fault.startswith(fault)
        array[where] = right


@pytest.mark.parametrize("distribution", ["hpl", "rand_int"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4_zeros", "int8", "channel_int8"])
def test_scratch_codes_and_scales_are_finite_and_varied(name, distribution):
    scratch = Scratch(parsed(f"--a_format {name} -k 512").sketch, {}, Filling(distribution))
    for part in (x for x in scratch.regions if x.startswith("a")):
        values = scratch.regions[part].views(scratch.memory[part])[0].astype(float)
        assert np.isfinite(values).all()
        assert len(np.unique(values)) >= 4


def test_verification_follows_each_code_scale_and_zero_point():
    """The reference is not blind to any of them."""
    sketch = parsed("--a_format int4_zeros:32 -m 6 -n 5 -k 70 --c_type s --d_type s").sketch
    planned = PlannedCall.of(sketch, machine_of(CPU))
    scratch = Scratch(sketch, {}, Filling("rand_int"))
    prepared = prepare(kernel_for(planned.recipe), planned.problem, Capacity(1, 0), None)
    results = copies_of(scratch, CPU, 0, 1)[0].results(prepared)
    assert verify(scratch, results).fault is None
    for name, change in [
        ("a", lambda x: x ^ 16),
        ("a_scales", lambda x: 2 * x),
        ("a_zeros", np.invert),
    ]:
        (view,) = scratch.regions[name].views(scratch.memory[name])
        right = view[0, 5, -1].copy()
        view[0, 5, -1] = change(right)
        assert verify(scratch, results).fault.startswith("out[0, 5, ")
        view[0, 5, -1] = right


@pytest.mark.parametrize(
    ("flags", "form"),
    [
        ("--a_format block_fp8", "block-fp8"),
        ("--a_format block_fp8:e8_r", "block-fp8-ue8m0"),
        ("--a_format group_fp8", ACTIVATIONS),
        ("--a_format channel_fp8", "channel-fp8"),
        ("--a_format channel_int8:f16_r", "channel-int8"),
        ("--a_format mxfp4", "mxfp4"),
        ("--a_format MXFP8", "mxfp8"),
        ("--a_format nvfp4 --scaleA 0", "nvfp4"),
        ("--a_format int4", "int4"),
        ("--a_format int4_zeros:32:float16", "int4-zeros"),
        ("--a_format int8", "uint8"),
        ("--transA T --a_type f4_r --scaleA 3", "mxfp4"),
        ("--transA T --a_type f4_r --scaleA 6", "nvfp4"),
        ("--transA T --a_type f8_r --scaleA 3 --scaleABlockRowSize 32", "mxfp8"),
        (
            "--transA T --a_type f8_r --scaleA 3 --scaleABlockRowSize 128 --scaleABlockColSize 1",
            ACTIVATIONS._replace(scales="uint8"),
        ),
        ("--transA T --a_type i4_r --scaleA 1008 --int4_encoding unsigned_bias8", "int4"),
        (
            "--transA T --a_type i4_r --scaleA 1009 --int4_encoding unsigned_bias8",
            FORMATS["int4-zeros"]._replace(scales="bfloat16"),
        ),
    ],
)
def test_flags_name_a_format_as_it_is_stored(host, flags, form):
    w, _ = drawn(host, form, 2, 130, 320)
    w = w.with_parts(*(np.ascontiguousarray(x) if np.ndim(x) else x for x in w.parts))
    x, d = (np.zeros((2, 5, size), ml_dtypes.bfloat16).mT for size in (320, 130))
    wanted = bind_in_order("strided", (w, x), {"out": d}, dry=True).problem
    found = parsed(f"-r bf16_r -m 130 -n 5 -k 320 --batch_count 2 {flags}").sketch.problem({})
    assert (found.spec, found.fields) == (wanted.spec, wanted.fields)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "-r bf16_r --a_type f4_r --scaleA 3 -m 40 -n 5 -k 96 --lda 64 --batch_count 2",
            {"a_type": "f4_r", "scaleA": 3, "lda": 64, "stride_a": 6144},
        ),
        (
            "--a_format block_fp8 --b_format group_fp8 --mode ragged -m 140 -n 3 -n 0 -n 9 -k 300",
            {"transA": "T", "b_type": "f8_r", "compute_type": "f32_r"},
        ),
        (
            "--grouped_gemm --b_format nvfp4 -m 9 -n 20 -k 34 --ldb 40 -m 7 -n 3 -k 96 --ldb 96",
            {"ldb": [40, 96], "scaleB": 1},
        ),
        ("--batch_mode 1 --batch_count 3 --a_format int8_zeros:all -k 40", {"a_type": "u8_r"}),
    ],
)
def test_bench_verifies(place, capsys, flags, expected):
    row = benched(capsys, place, flags)
    assert {name: row[name] for name in ("fault", *expected)} == {"fault": None, **expected}


def test_bench_counts_the_narrow_weights_and_their_scales():
    scratch = Scratch(parsed("--a_format mxfp4 -m 64 -n 2 -k 256").sketch, {}, Filling("hpl"))
    assert scratch.size == 64 * (256 // 2 + 256 // 32) + 2 * (2 * 256 + 2 * 64)


PLAIN = "--array a:h:m,k --array d:h:m,n"
NIBBLES = f"{PLAIN} --array b:uint4/2x1:k,n:1,k"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-r f4_r --scaleA 3 --scaleB 3", "A is f4_r in blocks and B is f4_r in blocks, which is"),
        ("-r d --a_format mxfp4", "and B is f64_r, which is not supported"),
        ("--a_type f4_r", "--a_type is f4_r, which needs block scales"),
        ("--a_type f6_r --scaleA 3", "--a_type is 'f6_r'"),
        ("--scaleA 3", "--scaleA is 3, which is for fp8 or f4_r, but --precision is f16_r"),
        ("--a_type f8_r --scaleA 7", "e5m3 scales are not supported"),
        ("--b_type f4_r --scaleB 1001", "tiled layout of the scales is hipBLASLt's own"),
        ("--a_type f8_r --scaleA 1006", "--scaleA is 1006, which is for i4_r"),
        ("--a_type i4_r --scaleA 1006", "--int4_encoding is signed; only unsigned_bias8"),
        ("--a_type f8_r --scaleA 3 --scaleABlockColSize 32", "are 32 and 32; where --scaleA is 3"),
        ("--b_type f8_r --scaleB 4 --scaleBBlockColSize 32", "must be 1 and the other 16"),
        ("--a_format mxfp4 --scaleA 3", "--scaleA is 3; it must be 0 or 1 or 2"),
        ("--a_format mxfp4 --a_type f8_r", "--a_format is mxfp4, whose elements are f4_r"),
        ("--a_format mxfp6", "--a_format is 'mxfp6'; it must be block_fp8 or"),
        ("--a_format int4:48", "after the name may come a group's length"),
        ("--a_format block_fp8 --b_format mxfp8", "a has blocks of 128 and b of 32"),
        ("--a_format mxfp4 -k 33", "along k, so that cannot be 33"),
        ("--a_format mxfp4 -k 32:64", "cannot be 33; give its range an even start and step"),
        ("--a_format mxfp4 --lda 131", "--lda is 131, but two elements share a byte"),
        ("--a_format mxfp4 --gradient --bias_vector --bias_source b", "not supported with block"),
        (f"{PLAIN} --array b:uint4:k,n", "whose block says which two share a byte"),
        (f"{PLAIN} --array b:h/1x2:k,n", "b has a block, which only scales"),
        (NIBBLES, "b has type uint4"),
        (f"{NIBBLES} --number b_zeros=8", "b_zeros needs both b and b_scales"),
        (f"{NIBBLES} --array b_scales:h/32x1:k,n", "in b, zeros is None, but"),
        (f"{NIBBLES} --array b_scales:h:k,n", "b_scales needs a block after its type"),
        (f"{NIBBLES} --array b_scales:h/48x1:k,n", "in b, block is (48, 1)"),
        (f"{NIBBLES} --array b_scales:h/32x1:4,n", "they must have one shape"),
        (f"{NIBBLES} --array b_scales:d/32x1:k,n --number b_zeros=8", "scales has type float64"),
        (f"{NIBBLES} --array b_scales:h/32x1:k,n --take b=0:9", "rows that share their scales"),
        (
            "--array a:h:m,k --array b:h:k,n --array d:f8_r:m,n --array d_scales:s/1x32:m,n:1,0",
            "out's scales overlaps itself",
        ),
    ],
)
def test_a_line_that_is_no_format_is_refused(flags, reason):
    with pytest.raises(gemmgen.Error, match=re.escape(reason)):
        parsed(flags)


@pytest.mark.parametrize(("text", "dtype"), [("8.0", "int64"), ("256", "float32")])
def test_a_zero_point_on_a_line_has_the_type_that_a_call_gives_it(text, dtype):
    line = parsed(f"{NIBBLES} --array b_scales:h/32x1:k,n --number b_zeros={text}")
    assert line.sketch.problem({}).spec["b_zeros"].dtype == dtype


def test_ir_and_build_take_a_format(tmp_path, capsys):
    flags = "--a_format int4_zeros:32 -m 6 -n 5 -k 70 --c_type s --d_type s"
    ir(parsed(flags), "cpu", "linalg", None, is_quiet=True)
    assert "%a_widened = linalg.generic" in capsys.readouterr().out
    build(Problems(given_by(flags.split()), []), ["cpu"], tmp_path / "kernels", with_vmfb=True)
    (module,) = (tmp_path / "kernels").glob("*.vmfb")
    inputs = "6x35xi8=33", "5x70xf16=1", "6x3xf16=0.5", "6x3xi8=1"
    runner = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
    arguments = [f"--module={module}", "--function=gemm", *(f"--input={x}" for x in inputs)]
    assert "5x6xf32=[17.5 17.5 " in subprocess.check_output([*runner, *arguments], text=True)
