"""Quantized factors and outputs, element by element against float64 on the values they stand for.

A real card runs every candidate. Most calls allow no workspace, so that there are fewer.
"""

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Quantized, take
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.plans.planned import planned_call
from gemmgen.targets.heuristics.choose import general
from tests.support import references
from tests.support.assembler import amd_assembly, assemble, spilled_bytes
from tests.support.products import configs, each_family
from tests.support.quantized import (
    ACTIVATIONS,
    E4M3,
    FORMATS,
    NIBBLES,
    Format,
    QuantizedOutput,
    as_multiplied,
    blocks_of,
    drawn,
    quantized,
    spread,
    values_of,
)
from tests.test_page_edges import fenced  # noqa: F401

OTHER_ELEMENTS = {
    "e5m2": Format("float8_e5m2", "float32", (16, 256)),
    "e4m3fnuz": Format("float8_e4m3fnuz", "float16", (1, 64)),
    "e5m2fnuz": Format("float8_e5m2fnuz", "bfloat16", (None, 1)),
}
NO_WORKSPACE = {"max_workspace": 0}
GATED = {"epilogue": lambda gate, up: gate - 2 * up}


def gated(x, gate):
    left, right = references.columns(x, gate)
    return left - 2 * right


def check(outputs, expected, function, *arrays, step=1, **options):
    """`outputs` and `expected` are lists for a table. Returns the configurations that ran."""
    is_table = isinstance(outputs, list)
    pairs = list(zip(outputs, expected, strict=True)) if is_table else [(outputs, expected)]
    options["out"] = [x.array for x in outputs] if is_table else outputs.array
    chosen = each_family(function, *arrays, **options)[::step]
    for config in chosen:
        function(*arrays, config=config, **options)
        for output, values in pairs:
            output.check(values)
            output.reset()
    return chosen


def extremes(place, form, dtype, shape):
    """Every code in each column, under the least and the greatest scales and others. Those that
    `dtype` cannot hold are zeros, and NaN is only in the last matrix."""
    count = 16 if form.element in NIBBLES else 256
    codes = (sum(np.indices(shape, sparse=True)) % count).astype(np.uint8)
    blocks = blocks_of(shape, form.block)
    scalar = NUMPY_DTYPES["float8_e8m0fnu" if form.scales == "uint8" else form.scales]
    limits = ml_dtypes.finfo(scalar)
    ends = np.array([limits.smallest_subnormal, limits.tiny, 2**-5, 1.37, limits.max], np.float64)
    scales = ends[sum(np.indices(blocks, sparse=True)) % len(ends)].astype(scalar)
    zeros = place.random.integers(0, 16, blocks) if form.zeros == "array" else form.zeros
    with np.errstate(invalid="ignore"):
        fits = abs(values_of(form, codes, scales, zeros)) <= float(ml_dtypes.finfo(dtype).max)
    nothing = spread(zeros, shape, form.block) if np.ndim(zeros) else zeros or 0
    codes = np.where(fits, codes, nothing)
    if form.block[0]:
        scales[-1, 0, 0] = np.nan
    if form.element.startswith("float8"):
        codes[-1, -1, 5] = np.array(np.nan, NUMPY_DTYPES[form.element]).view(np.uint8)
    return quantized(place, form, codes, scales, zeros)


@pytest.mark.parametrize("name", [*FORMATS, *OTHER_ELEMENTS])
def test_each_format(anywhere, name):
    place, form, sizes = anywhere, (FORMATS | OTHER_ELEMENTS)[name], [19, 0, 0, 2]
    dtype, shape = "float16" if form.scales == "float16" else "bfloat16", (len(sizes), 260, 2880)
    options = {} if name == "mxfp4" else NO_WORKSPACE
    ends, d = place.put(np.cumsum(sizes)), place.output((sum(sizes), shape[1]), "float32")
    a, (w, values) = place.integers(sum(sizes), shape[2]), drawn(place, form, *shape)
    arrays, expected = (place.input(a, dtype), w.mT, ends), references.ragged(a, values.mT, sizes)
    # Of the 8-bit formats, whose kernels differ little, only one runs every candidate.
    step = 1 if name == "block-fp8" or form.element in NIBBLES else 4
    ran = check(d, expected[0], gemmgen.gemm_ragged, *arrays, step=step, **options)

    # Each row of A now picks one column of the weights, so that no sum hides an element.
    a = np.equal.outer(np.linspace(0, shape[2] - 1, len(a)).astype(int), range(shape[2])) * 1.0
    w, values = extremes(place, form, dtype, shape)
    exact, rounded = (
        references.ragged(a, x.mT, sizes)[0] for x in (values, as_multiplied(values, dtype))
    )
    for config in ran:
        arrays = place.input(a, dtype), w.mT, ends
        gemmgen.gemm_ragged(*arrays, out=d.array, config=config, **options)
        d.check_near(exact, np.nan_to_num(abs(rounded - exact)))
        d.reset()


@pytest.mark.parametrize(("form", "dtype"), [("mxfp4", "bfloat16"), ("block-fp8", "float32")])
def test_a_backward_pass_sums_down_the_blocks(anywhere, form, dtype):
    """With float32, the weights are A."""
    place, counts = anywhere, np.array([37, 0, 20])
    (w, values), x = drawn(place, form, 3, 150, 200), place.integers(3, 37, 150)
    arrays, expected = (place.input(x, dtype), w), x @ values
    if dtype == "float32":
        arrays, expected = (w.mT, arrays[0].mT), expected.mT
    expected[np.arange(expected.shape[1]) >= counts[:, None]] = np.nan
    d = place.output(expected.shape, "float32")
    check(d, expected, gemmgen.gemm, *arrays, counts=place.put(counts), **NO_WORKSPACE)


def test_offsets_cut_k_inside_bytes_and_blocks(anywhere):
    """A NaN scale shows in the groups that reach its block, and in no other."""
    place, form, ends = anywhere, FORMATS["int4-zeros"], [3, 3, 64, 137, 199]
    codes, zeros = place.random.integers(0, 16, (40, 200)), place.random.integers(0, 16, (40, 7))
    scales = 2.0 ** place.random.integers(-2, 2, (40, 7))
    scales[5, 2] = np.nan
    (w, values), b = quantized(place, form, codes, scales, zeros), place.integers(200, 50)
    expected = np.stack([values[:, x:y] @ b[x:y] for x, y in zip([0, *ends], ends, strict=False)])
    arrays = w, place.input(b, "float16"), place.put(np.array(ends))
    d = place.output(expected.shape, "float32")
    check(d, expected, gemmgen.gemm_ragged, *arrays, **NO_WORKSPACE)


def test_a_gates_second_half_starts_inside_a_byte_and_a_block(anywhere):
    place = anywhere
    (w, values), a = drawn(place, "nvfp4", 2, 70, 2 * 75), place.integers(2, 21, 70)
    d, options = place.output((2, 21, 75), "float32"), {"gate": "halves", **GATED, **NO_WORKSPACE}
    check(d, gated(a @ values, "halves"), gemmgen.gemm, place.input(a, "bfloat16"), w, **options)


def test_a_table_of_unaligned_weights_with_an_interleaved_gate(anywhere):
    place, shapes = anywhere, [(5, 70, 200), (0, 16, 32), (40, 2, 34), (3, 10, 0)]
    a = [place.integers(m, k) for m, _, k in shapes]
    w = [drawn(place, "int4", n, k, pitch=101, shift=n % 3) for _, n, k in shapes]
    expected = [gated(x @ y.T, "interleaved") for x, (_, y) in zip(a, w, strict=True)]
    arrays = [place.input(x, "bfloat16") for x in a], [x.T for x, _ in w]
    d = [place.output(x.shape, "float32") for x in expected]
    check(d, expected, gemmgen.gemm_grouped, *arrays, gate="interleaved", **GATED, **NO_WORKSPACE)


def test_nothing_is_read_past_a_partial_block(anywhere, fenced):  # noqa: F811
    place, form = anywhere, FORMATS["int4-zeros"]
    codes, zeros = place.random.integers(0, 16, (33, 74)), place.random.integers(0, 16, (33, 3))
    scales, a = 2.0 ** place.random.integers(-2, 2, (33, 3)), place.integers(5, 74)
    packed = fenced(codes[:, ::2] | codes[:, 1::2] << 4, dtype="uint8")
    own = {"element": "uint4", "zeros": fenced(zeros, dtype="uint8")}
    w = Quantized(packed, fenced(scales, dtype="float16"), form.block, **own)
    d, expected = place.output((5, 33), "float32"), a @ values_of(form, codes, scales, zeros).T
    check(d, expected, gemmgen.gemm, fenced(a, dtype="float16"), w.T, **NO_WORKSPACE)


def test_both_factors_with_taken_rows_and_matrices(anywhere):
    """The first of each is NaN, since a kernel may read that in place of one that is left out."""
    place, sizes, experts = anywhere, [5, 0, 30], np.array([-1, 1, 3])
    (a, left), (w, values) = (
        drawn(place, ACTIVATIONS, 20, 2880),
        drawn(place, "block-fp8", 4, 130, 2880),
    )
    a.scales[0] = w.scales[0] = np.nan
    rows = place.random.choice([-1, -1, *range(1, 20)], 35)
    left, values = left[rows] * (rows > 0)[:, None], values[experts] * (experts > 0)[:, None, None]
    arrays = take(a, place.put(rows)), take(w, place.put(experts)).mT, place.put(np.cumsum(sizes))
    d = place.output((35, 130), "float32")
    check(d, references.ragged(left, values.mT, sizes)[0], gemmgen.gemm_ragged, *arrays)


def test_both_factors_of_int8_in_short_blocks_with_b_along_n(anywhere):
    """Their scales are near opposite ends of float32's range."""
    place, form = anywhere, Format("int8", "float32", (1, 32))
    codes = [place.random.integers(-128, 128, x) for x in ((2, 37, 70), (2, 70, 45))]
    a, left = quantized(place, form, codes[0], 2.0 ** place.random.integers(110, 112, (2, 37, 3)))
    scales = 2.0 ** place.random.integers(-120, -118, (2, 3, 45))
    b, right = quantized(place, form._replace(block=(32, 1)), codes[1], scales)
    check(place.output((2, 37, 45), "float32"), left @ right, gemmgen.gemm, a, b, **NO_WORKSPACE)


def test_an_fp8_layers_first_product_gives_the_seconds_factor(anywhere):
    place, sizes = anywhere, [5, 0, 70]
    (a, left), (w, values) = (
        drawn(place, ACTIVATIONS, 80, 300),
        drawn(place, "block-fp8", 3, 2 * 200, 300),
    )
    expected = np.zeros((80, 200))
    expected[:75] = gated(references.ragged(left[:75], values.mT, sizes)[0], "halves")
    d, ends = QuantizedOutput(place, expected.shape, 128), place.put(np.cumsum(sizes))
    check(d, expected, gemmgen.gemm_ragged, a, w.mT, ends, gate="halves", **GATED)


@pytest.mark.parametrize(
    ("dtype", "codes", "block"), [("bfloat16", "int8", 32), ("int8", "float8_e5m2", 128)]
)
def test_a_quantized_output_of_plain_factors(anywhere, dtype, codes, block):
    """Its rows may start and end anywhere, and a row of zeros has the least scale."""
    place = anywhere
    for n, layout in (272, {}), (301, {"pitch": 303}):
        a, b = place.integers(2, 37, 50), place.integers(2, n, 50)
        a[1, 3] = 0
        d = QuantizedOutput(place, (2, 37, n), block, codes, **layout)
        arrays, options = (place.input(a, dtype), place.input(b, dtype).mT), {"scale_d": 0.25}
        check(d, a @ b.mT / 4, gemmgen.gemm, *arrays, **options)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_amd_widens_and_scales(lanes, target):
    lanes.target = target
    (a, left), (w, values) = (
        drawn(lanes, ACTIVATIONS, 70, 300),
        drawn(lanes, "block-fp8", 140, 300),
    )
    check(QuantizedOutput(lanes, (70, 140), 32), left @ values.T, gemmgen.gemm, a, w.T)
    (w, values), a = drawn(lanes, "mxfp4", 150, 200), lanes.integers(70, 150)
    d = lanes.output((70, 200), "float32")
    check(d, a @ values, gemmgen.gemm, lanes.input(a, "bfloat16"), w)


def stand_in(shape, block, dtype=E4M3, scales="float32", **more):
    stored = (*shape[:-1], shape[-1] // (1 + (more.get("element") in NIBBLES)))
    parts = Placeholder(stored, dtype), Placeholder(blocks_of(shape, block), scales)
    return Quantized(*parts, block, **more)


TOKENS, ENDS = Placeholder((8192, 2048), "bfloat16"), Placeholder((8,), "int32")
MXFP4 = stand_in((8, 4096, 2048), (1, 32), "uint8", "uint8", element="float4_e2m1fn").mT
BOTH = stand_in((8192, 2048), (1, 128)), stand_in((8, 4096, 2048), (128, 128)).mT


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
def test_scales_leave_the_sums_unless_a_step_could_cross_a_block(target):
    def are_scaled(function, *arrays):
        return [x.scaled for x in configs("staged", function, *arrays, target=target)]

    default, *others = are_scaled(gemmgen.gemm_ragged, *BOTH, ENDS)
    assert default
    assert not all(others)
    for depth, can_be_cut in (128, False), (None, True):
        x = stand_in((512, 2048), (1, depth))
        assert any(are_scaled(gemmgen.gemm_ragged, x, x.T, ENDS)) == can_be_cut
    x = stand_in((512, 2048), (1, 16))
    assert not any(are_scaled(gemmgen.gemm, x, x.T))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("factors", [(TOKENS, MXFP4), BOTH], ids=["one", "both"])
def test_invariant_candidates_take_one_way_through_k(target, factors):
    arrays = *factors, ENDS
    with gemmgen.configure(batch_invariant=True):
        found = configs("", gemmgen.gemm_ragged, *arrays, target=target)
        planned = planned_call(gemmgen.gemm_ragged, arrays, target, {})
    found.append(general(planned.problem, planned.machine))
    assert len({(type(x), x.tile.k, x.scaled) for x in found}) == 1
    assert not any(x.sliced for x in found)


def test_the_default_kernels_use_tensor_cores_and_do_not_spill():
    ptx, report = assemble("sm_80", gemmgen.gemm_ragged, (TOKENS, MXFP4, ENDS))
    assert "m16n8k16.row.col.f32.bf16" in ptx
    # The tile scheduler's state waits on the stack while a tile is multiplied.
    assert spilled_bytes(report) <= 64, report
    ptx, report = assemble("sm_89", gemmgen.gemm_ragged, (*BOTH, ENDS))
    assert "m16n8k32.row.col.f32.e4m3.e4m3" in ptx
    assert spilled_bytes(report) <= 32, report
    assert "fp8_fp8" in amd_assembly("gfx950", gemmgen.gemm_ragged, *BOTH, ENDS)
