"""Quantized operands on the way from a call to its kernel: lists, warm calls, folding, errors."""

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers, Quantized, api, take
from gemmgen.calls import lookup
from gemmgen.calls.folding import forms_of
from gemmgen.calls.machines import machine_of
from gemmgen.calls.simplest import simplest
from gemmgen.plans.planned import MODES, bind_in_order
from tests.support.places import MARGIN
from tests.support.quantized import ACTIVATIONS, E4M3, blocks_of, drawn
from tests.test_quantize import check_quantized

FLOAT32 = {"out_dtype": "float32"}


@pytest.fixture
def full_calls(monkeypatch):
    """A list that grows with each call that is checked in full."""
    made, note = [], api.log.note
    monkeypatch.setattr(api.log, "note", lambda call: made.append(0) or note(call))
    lookup.forget_choices()
    return made


def unset(place, *shape, block=(1, 32), dtype=E4M3):
    """A Quantized to write, all of whose codes and scales are 1."""
    codes = place.output(shape, dtype, values=1).array
    return Quantized(codes, place.output(blocks_of(shape, block), "float32", 1).array, block)


def checked(function, *arrays, **options):
    return bind_in_order(MODES[function], arrays, options, dry=True)


def pinned(function, *arrays, out=None, **options):
    """Other sizes then need no other kernel."""
    call = checked(function, *arrays, out=out, **options)
    return {**options, "config": lookup.choose(call.problem, machine_of(call.device), None, None)}


def test_groups_of_their_own_sizes_are_right_and_soon_warm(place, full_calls):
    """Nibbles with zero points on one side, and a gate, into quantized outputs."""
    options = {"gate": "interleaved", "epilogue": lambda x, y: x - y}
    for turn in range(6):
        sizes = [(3 + turn, 48, 96 + 32 * turn), (0, 16, 64), (17, 80 + 16 * turn, 32)]
        a = [place.integers(m, k) for m, _, k in sizes]
        b, values = zip(*(drawn(place, "int4-zeros", 2 * n, k) for _, n, k in sizes), strict=True)
        arrays = [place.input(x, "float16") for x in a], tuple(x.mT for x in b)
        out = [unset(place, m, n) for m, n, _ in sizes]
        options = options if turn else pinned(gemmgen.gemm_grouped, *arrays, out=out, **options)
        assert gemmgen.gemm_grouped(*arrays, out=out, **options) is out
        for found, x, y in zip(out, a, values, strict=True):
            check_quantized(place, found, x @ y[::2].T - x @ y[1::2].T)
    assert len(full_calls) <= 3

    wrong = b[2].with_parts(b[2].values, b[2].scales[1:], b[2].zeros)
    with pytest.raises(ValueError, match=r"b's scales\[2\] has shape \(1, 319\).*shape \(1, 320\)"):
        gemmgen.gemm_grouped(arrays[0], (*arrays[1][:2], wrong.mT), out=out, **options)
    out[2].scales = out[0].scales[:1, :1]
    with pytest.raises(ValueError, match=r"out's scales\[2\] has shape \(1, 1\)"):
        gemmgen.gemm_grouped(*arrays, out=out, **options)
    shared = place.output((30, 5), "float32").array
    out[0].scales, out[2].scales = shared[:8, :2], shared[7:24]
    with pytest.raises(ValueError, match="out's scales overlaps out's scales"):
        gemmgen.gemm_grouped(*arrays, out=out, **options)


def test_new_results_are_as_wide_as_the_nibbles(place, full_calls):
    options = None
    for n in (48, 80, 112):
        a, (b, values) = place.integers(2, 5, 40), drawn(place, "mxfp4", 2, 40, n)
        each = [b.with_parts(b.values[i], b.scales[i], None) for i in range(2)]
        arrays = [*place.input(a, "bfloat16")], each
        options = options or pinned(gemmgen.gemm_array, *arrays, **FLOAT32)
        found = gemmgen.gemm_array(*arrays, **options)
        for x, y in zip(found, a @ values, strict=True):
            place.check(x, y)
    assert len(full_calls) <= 2


def test_pointers_to_quantized_matrices(place, full_calls):
    """`Pointers.of` a list, and raw addresses with their sizes on the device."""
    sizes, k = [(20, 130), (3, 40)], 300
    a, left = zip(*(drawn(place, ACTIVATIONS, m, k) for m, _ in sizes), strict=True)
    b, right = zip(*(drawn(place, "block-fp8", n, k) for _, n in sizes), strict=True)

    def raw(parts, dtype):
        columns = [(place.address(x), x.shape[0], place.strides(x)[0]) for x in parts]
        addresses, rows, pitches = map(place.put, np.array(columns).T)
        return Pointers(addresses, dtype, (rows, parts[0].shape[1]), (pitches, 1))

    values, scales = raw([x.values for x in b], E4M3), raw([x.scales for x in b], "float32")
    tables = Pointers.of(a), Quantized(values, scales, (128, 128)).mT
    results = [unset(place, *x, block=(1, 128)) for x in sizes]
    out = Pointers.of(results)
    for check in (False, False, True):
        assert gemmgen.gemm_grouped(*tables, out=out, check=check) is out
        for found, x, y in zip(results, left, right, strict=True):
            check_quantized(place, found, x @ y.T)
    assert len(full_calls) == 2
    wrong = Quantized(values, scales, (64, 128)).mT
    with pytest.raises(ValueError, match=r"b's scales\[0\] .* it must have shape \(3, 3\)"):
        gemmgen.gemm_grouped(tables[0], wrong, out=out, check=True)
    with pytest.raises(ValueError, match="needs out"):
        gemmgen.gemm_grouped(*tables)


def test_counts_with_scales_whose_rows_are_contiguous(place):
    """As DeepEP delivers tokens."""
    a, left = drawn(place, ACTIVATIONS, 3, 24, 256, scale_layout={"transposed": True})
    (b, right), counts = drawn(place, "block-fp8", 3, 130, 256), np.array([24, 0, 7], np.int32)
    assert place.strides(a.scales)[1] == 1
    a.scales[2, 7:] = np.nan
    d = place.output((3, 24, 130), "float32", values=5)
    gemmgen.gemm(a, b.mT, out=d.array, counts=place.put(counts))
    d.check(np.where(np.arange(24)[:, None] < counts[:, None, None], left @ right.mT, 5))


@pytest.mark.parametrize("split", ["n", "k"])
def test_offsets_may_cut_blocks_and_bytes(place, split):
    ends = np.array([37, 37, 95])
    groups = (np.arange(100) >= ends[:, None]).sum(0) == np.arange(3)[:, None, None]
    b, values = drawn(place, "mxfp4", 40, 100)
    if split == "n":
        a = place.integers(3, 9, 40)
        expected = (a @ values * groups).sum(0)
    else:
        a, b = place.integers(9, 100), b.mT
        expected = a * groups @ values.T
    found = gemmgen.gemm_ragged(place.input(a, "bfloat16"), b, place.put(ends), **FLOAT32)
    place.check(found, expected)


def test_a_stack_broadcasts_against_a_vector(place):
    (a, values), x = drawn(place, "nvfp4", 2, 1, 20, 48), place.integers(48)
    bias = place.integers(20)
    found = gemmgen.gemm(a, place.input(x, "float16"), bias=place.input(bias), **FLOAT32)
    place.check(found, values @ x + bias)


def test_plain_int8_factors_give_a_quantized_output_beside_another(place):
    a, b, c = place.integers(9, 16), place.integers(16, 40), place.integers(9, 40)
    arrays = place.input(a, "int8"), place.input(b, "int8"), place.input(c, "bfloat16")
    out = unset(place, 9, 40, dtype="int8")
    options = {"epilogue": lambda x: (x, 2 * x), "out_dtype": (None, "float32")}
    for _ in range(2):
        first, second = gemmgen.gemm(*arrays, out=(out, None), **options)
        assert first is out
        check_quantized(place, out, a @ b + c)
        place.check(second, 2 * (a @ b + c))


def test_new_views_and_sizes_are_warm_and_what_changes_is_seen(place, full_calls):
    (a, left), (w, right) = (
        drawn(place, ACTIVATIONS, 50, 256),
        drawn(place, "block-fp8", 2, 64, 256),
    )
    d, options, memory = unset(place, 60, 64), None, place.put(np.ones(256, np.float32))
    d.scales = place.strided(memory, (60, 2), (2, 1), MARGIN)
    for m in range(20, 40):
        rows, ends = place.random.permutation(50)[:m], place.put(np.array([7, m]))
        arrays, out = (take(a, place.put(rows)), w.mT, ends), take(d, place.put(rows))
        options = options or pinned(gemmgen.gemm_ragged, *arrays, out=out)
        assert gemmgen.gemm_ragged(*arrays, out=out, alpha=m / 4, **options) is out
        expected = np.concatenate([left[rows[:7]] @ right[0].T, left[rows[7:]] @ right[1].T])
        check_quantized(place, d, expected * m / 4, rows)
    assert len(full_calls) <= 3

    def call(**changes):
        changed = w.mT
        for name, value in changes.items():
            setattr(changed, name, value)
        gemmgen.gemm_ragged(arrays[0], changed, ends, out=out, alpha=m / 4, **options)

    with pytest.raises(ValueError, match=r"b's scales has shape \(2, 1, 1\)"):
        call(scales=w.mT.scales[:, :1])
    with pytest.raises(ValueError, match=r"it must have shape \(2, 2, 2\)"):
        call(block=(128, 32))
    with pytest.raises(TypeError, match="b's scales has type int32"):
        call(scales=place.put(np.ones((2, 2, 1), np.int32)))
    with pytest.raises(ValueError, match="out's scales overlaps b's scales"):
        call(scales=place.strided(memory, (2, 2, 1), place.strides(w.mT.scales), MARGIN))


def test_parts_that_change_in_place_are_seen():
    codes, scales = np.full((4, 32), 2, np.int8), np.ones((4, 1), np.float32)
    x, w = np.ones((32, 32), np.float32), Quantized(codes, scales, (1, 32))
    for _ in range(2):
        assert (gemmgen.gemm(w, x) == 64).all()
    scales.shape = 1, 4
    with pytest.raises(ValueError, match=r"must have shape \(4, 1\)"):
        gemmgen.gemm(w, x)
    scales.shape, codes.dtype = (4, 1), np.uint8
    with pytest.raises(TypeError, match="a has type uint8"):
        gemmgen.gemm(w, x)


def test_autograd_learns_of_a_write_to_scales():
    torch = pytest.importorskip("torch")
    x = torch.ones(5, 40)
    out = gemmgen.quantize(x, (1, 32))
    for _ in range(3):
        before = out.scales._version
        gemmgen.gemm(x[:, :8], x[:1].expand(8, 40), out=out)
        assert out.scales._version > before


def stand_in(*shape, block=(1, 32), dtype=E4M3, scales="float32", strides=None, **options):
    stored = *shape[:-1], shape[-1] // (2 if "4" in options.get("element", "") else 1)
    blocks = Placeholder(blocks_of(shape, block), scales, strides)
    return Quantized(Placeholder(stored, dtype), blocks, block, **options)


def plain(*shape, dtype="bfloat16", strides=None):
    return Placeholder(shape, dtype, strides)


FP4 = {"dtype": "uint8", "scales": "uint8", "element": "float4_e2m1fn"}


@pytest.mark.parametrize(
    ("a", "b", "out", "count_and_m"),
    [
        (plain(64, 2, 256), stand_in(512, 256, **FP4).T, None, (1, 128)),
        (plain(64, 2, 256), stand_in(512, 256, **FP4).T, stand_in(64, 2, 512), (1, 128)),
        (stand_in(64, 2, 256), stand_in(512, 256, block=(128, 32)).T, None, (1, 128)),
        (stand_in(64, 1, 256, **FP4), plain(256, 512), None, (1, 64)),
        (plain(64, 2, 256, strides=(1024, 256, 1)), stand_in(512, 256).T, None, (1, 128)),
        # Rows that share a scale, and scales that no one stride steps through.
        (stand_in(64, 2, 256, block=(16, 32)), plain(256, 512), None, (64, 2)),
        (stand_in(64, 2, 256, strides=(16, 1, 2)), plain(256, 512), None, (64, 2)),
    ],
)
def test_a_shared_weight_folds_the_batch_where_blocks_allow(a, b, out, count_and_m):
    problem = forms_of(checked(gemmgen.gemm, a, b, out=out).problem)[0]
    assert (problem.count, problem.m) == count_and_m


def test_folded_calls_are_right(place):
    """The codes are shared in both, but the scales only in the first."""
    x, (w, values) = place.integers(40, 2, 64), drawn(place, "int4", 70, 64)
    a, out = place.input(x, "bfloat16"), unset(place, 40, 2, 70)
    call = checked(gemmgen.gemm, a, w.T, out=out)
    assert simplest(call.problem, machine_of(call.device), None).fold
    check_quantized(place, gemmgen.gemm(a, w.T, out=out), x @ values.T)

    codes = place.strided(place.put(np.full(70 * 32, 0x9A, np.uint8)), (40, 70, 32), (0, 32, 1), 0)
    scales = place.integers(40, 70, 1)
    w = Quantized(codes, place.input(scales, "bfloat16"), (1, 128), element="uint4", zeros=8)
    expected = x @ (np.tile([2, 1], 32) * scales).mT
    check_quantized(place, gemmgen.gemm(a, w.mT, out=out), expected)


def arrays(*shapes_and_types):
    return [np.zeros(shape, getattr(ml_dtypes, x, x)) for shape, x in shapes_and_types]


@pytest.mark.parametrize(
    ("values", "scales", "block", "options", "message"),
    [
        (((9, 70), E4M3), ((9, 2), "float32"), (1, 32), {}, r"must have shape \(9, 3\)"),
        (((2, 9, 35), "uint8"), ((9, 3), "uint8"), (1, 32), {"element": "float4_e2m1fn"},
         r"for \(2, 9, 70\) elements .* must have shape \(2, 9, 3\)"),
        (((70,), E4M3), ((3,), "float32"), (1, 32), {}, "a matrix, or a stack"),
        (((9, 70), E4M3), ((9, 9), "float32"), (1, 8), {}, r"block is \(1, 8\)"),
        (((9, 70), E4M3), ((9, 3), "float32"), (True, 32), {}, "block is"),
        (((9, 70), E4M3), ((9, 3), "float32"), 32, {}, "two sides"),
        (((9, 70), E4M3), ((9, 3), "float64"), (1, 32), {}, "scales has type float64"),
        (((9, 70), "uint8"), ((9, 3), "uint8"), (1, 32), {}, "give their bytes and element"),
        (((9, 8), "int32"), ((9, 2), "uint8"), (1, 32), {"element": "uint4", "zeros": 8}, "bytes"),
        (((9, 8), "uint4"), ((9, 1), "uint8"), (1, 32), {"element": "uint4", "zeros": 8}, "bytes"),
        (((9, 8), "uint8"), ((9, 1), "uint8"), (1, 32), {"element": "int4"}, "element is 'int4'"),
        (((9, 8), "uint8"), ((9, 1), "uint8"), (1, 32), {"element": "uint4"}, "need zero points"),
        (((9, 8), "int8"), ((9, 1), "uint8"), (1, 32), {"zeros": 0}, "only uint4 and uint8"),
        (((9, 8), "uint8"), ((9, 1), "uint8"), (1, 32), {"element": "uint8", "zeros": np.nan},
         "finite"),
        (((9, 8), "uint8"), ((9, 1), "uint8"), (1, 32),
         {"element": "uint8", "zeros": np.zeros((1, 9), np.uint8)}, r"zeros has shape \(1, 9\)"),
    ],
)  # fmt: skip
def test_parts_that_do_not_fit_are_refused(values, scales, block, options, message):
    with pytest.raises(gemmgen.Error, match=message):
        Quantized(*arrays(values, scales), block, **options)


X, W, ENDS = plain(8, 64), stand_in(32, 64).T, plain(2, dtype="int32")
STACK, OUT = stand_in(2, 32, 64).mT, stand_in(8, 32)
GEMM, GROUPED, RAGGED = gemmgen.gemm, gemmgen.gemm_grouped, gemmgen.gemm_ragged


@pytest.mark.parametrize(
    ("function", "given", "options", "message"),
    [
        (GEMM, (plain(8, 32), stand_in(32, 64, **FP4).T), {}, "k is 32 in a and 64 in b"),
        (GEMM, (plain(8, 64, dtype="float64"), W), {}, "a is float64 and b is quantized"),
        (GEMM, (plain(8, 64, dtype="int8"), W), {}, "both must be fp8"),
        (GEMM, (stand_in(8, 64, **FP4), W), {}, "both must be fp8"),
        (GEMM, (stand_in(8, 64, block=(1, 64)), W), {}, "a has blocks of 64 and b of 32"),
        (GEMM, (stand_in(8, 64, block=(1, 1)), stand_in(64, 8, block=(1, 1))), {}, "more than 1"),
        (GEMM, (W.T, plain(64, 8)), {"compute": "tf32"}, "the factors multiply as bfloat16"),
        (GEMM, (X, W), {"bias": stand_in(1, 32)}, "bias is Quantized"),
        (GEMM, (X, W, OUT), {}, "c is Quantized"),
        (GEMM, (plain(8, 64, 2), stand_in(64, 32, 2)), {"batch_axis": -1}, "batch_axis is -1"),
        (GEMM, (X, W), {"out": stand_in(8, 32, block=(1, 16))}, r"\(1, 32\) or \(1, 128\)"),
        (GEMM, (X, W), {"out": stand_in(8, 32, scales="bfloat16")}, "with float32 scales"),
        (GEMM, (X, W), {"out": stand_in(8, 32, **FP4)}, "it must be fp8 or int8"),
        (GEMM, (X, W), {"out": stand_in(8, 64)}, r"the product has shape \(8, 32\)"),
        (GEMM, (X, W), {"out": OUT, "out_dtype": "int8"}, "out_dtype is int8"),
        (GEMM, (X, W), {"out": stand_in(8, 32, strides=(0, 1))}, "out's scales overlaps itself"),
        (GEMM, (X, W, plain(8, 32, dtype=E4M3)), {"out": OUT}, "where out is Quantized"),
        (GEMM, (plain(8, 32, 64), plain(64)), {"out": OUT}, "b is 1-D"),
        (GEMM, (plain(8, 32, 64), W), {"out": OUT, "epilogue": lambda x: x.sum(-1)}, "reduction"),
        (GEMM, ([W.T], plain(64, 8)), {}, "a is a list or a table of Quantized"),
        (RAGGED, (X, STACK, ENDS, plain(8, 32)), {"out": OUT}, "c cannot be copied"),
        (RAGGED, (plain(2, 8, 64), W, ENDS), {"out": OUT}, "offsets cut its columns"),
        (GROUPED, ([X], W), {}, "b is one Quantized"),
        (GROUPED, ([X, X], [W, plain(64, 32)]), {}, r"b\[1\] is a Placeholder"),
        (GROUPED, ([X, X], [W, stand_in(64, 32)]), {}, r"b\[1\]'s block is \(1, 32\)"),
        (GROUPED, ([X, X], [W, stand_in(32, 64, scales="uint8").T]), {}, r"b's scales\[1\]"),
        (GROUPED, ([W.T], []), {}, "b has 0 entries"),
        (GROUPED, ([X], [stand_in(2, 64, 32)]), {}, "it must be 2-D"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(function, given, options, message):
    with pytest.raises(gemmgen.Error, match=message):
        checked(function, *given, **options)


def test_take_needs_whole_rows():
    for x in (stand_in(64, 32, block=(16, 32)), stand_in(64, 32, block=(32, 1), **FP4).T):
        with pytest.raises(ValueError, match="of its own"):
            take(x, ENDS)


@pytest.mark.parametrize("dtype", ["uint8", "float8_e8m0fnu", "uint4", "float4_e2m1fn"])
def test_the_types_of_parts_are_no_plain_operands(dtype):
    x, narrow, ends = arrays(((2, 2), "float32"), ((2, 2), dtype), ((2,), dtype))
    for argument in ("a", "b", "c", "out", "bias", "scale_a", "scale_d"):
        with pytest.raises(TypeError, match=f"{argument} has type {dtype}"):
            gemmgen.gemm(**{"a": x, "b": x, argument: narrow[:1] if "_" in argument else narrow})
    for options in ({"out_dtype": dtype}, {"epilogue": np.add, "extras": (narrow,)}):
        with pytest.raises(TypeError, match=f"has type {dtype}"):
            gemmgen.gemm(x, x, **options)
    with pytest.raises(TypeError, match=f"offsets has type {dtype}"):
        gemmgen.gemm_ragged(x, x, ends)
    with pytest.raises(TypeError, match=f"has type {dtype}"):
        gemmgen.gemm_grouped([narrow], [narrow])


def test_the_halves_of_listed_weights_start_within_a_block(place):
    a, (b, values) = place.integers(5, 64), drawn(place, "block-fp8", 140, 64)
    options = {"gate": "halves", "epilogue": lambda x, y: x - y, **FLOAT32}
    (found,) = gemmgen.gemm_grouped([place.input(a, "bfloat16")], [b.T], **options)
    place.check(found, a @ values[:70].T - a @ values[70:].T)
