"""The staged family, on a card and lane by lane."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from tests.support.assembler import assemble, spilled_bytes
from tests.support.folding import never_folding
from tests.support.lanes.banks import worst_conflicts
from tests.support.products import check_product, configs

TYPES = ["float16", "float32", "float64", "complex64", "complex128"]
DIRECT = r"staged.*\d(-pipelined)?$"


def layouts(transposed, **layout):
    return [{"transposed": name in transposed, **layout} for name in "abd"]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_tile(card, dtype):
    check_product(card, DIRECT, dtype, (2, 139, 168, 203), most=None)


@pytest.mark.parametrize("transposed", ["ab", "bd"])
@pytest.mark.parametrize("dtype", [*TYPES, "bfloat16"])
def test_transposes(card, dtype, transposed):
    check_product(card, DIRECT, dtype, (2, 70, 83, 77), layouts(transposed))


@pytest.mark.parametrize(
    ("dtype", "transposed"), [("float32", ""), ("float32", "ab"), ("complex64", "b")]
)
def test_tf32_tiles(card, dtype, transposed):
    check_product(card, DIRECT, dtype, (2, 70, 83, 77), layouts(transposed), compute="tf32")


@pytest.mark.parametrize(("dtype", "transposed"), [("float32", "ab"), ("complex128", "b")])
def test_the_tile_for_a_few_rows_takes_factors_either_way(card, dtype, transposed):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no such tile")
    check_product(card, "staged-4x32", dtype, (2, 3, 83, 77), layouts(transposed))


def test_the_tile_for_a_few_rows_keeps_small_terms_of_a_long_sum(card):
    """One by one, each would be lost beside the first."""
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no such tile")
    a = np.ones((1, 640))
    a[0, :64] = 2**24, *[0] * 63
    arrays = card.input(a, "float32"), card.input(np.ones((640, 8)), "float32")
    config = configs(r"staged-4x32.*\d$", gemmgen.gemm, *arrays)[0]
    card.check(gemmgen.gemm(*arrays, config=config), np.full((1, 8), a.sum()))


def test_a_small_sliced_tile_keeps_small_terms_of_a_long_sum(card):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no such tile")
    a = np.ones((16, 2048))
    a[:, :32] = 2**24, *[0] * 31
    arrays = card.input(a, "float32"), card.input(np.ones((2048, 24)), "float32")
    (config,) = configs("staged-32x32x32.*sliced", gemmgen.gemm, *arrays)
    card.check(gemmgen.gemm(*arrays, config=config), np.full((16, 24), a[0].sum()))


def test_a_pipelined_tile_takes_any_number_of_steps(card):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no such tile")
    for k in (0, 1, 8, 9, 24, 32, 41):
        check_product(card, "128x128x8.*pipelined", "float32", (1, 40, 70, k))


@pytest.mark.parametrize(
    ("tile", "dtype", "transposed", "options"),
    [
        ("64x64x64", "bfloat16", "", {}),
        ("32x32x32.*sliced", "float16", "ab", {}),
        ("64x64x64", "int8", "a", {"out_dtype": "int32"}),
    ],
)
def test_unaligned_steps_wait_in_registers(card, tile, dtype, transposed, options):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD's always do")
    shape, pattern = (1, 37, 29, 531), f"staged-{tile}.*buffered"
    check_product(card, pattern, dtype, shape, layouts(transposed, pitch=533), **options)


@pytest.mark.parametrize(
    ("dtype", "transposed", "options"),
    [
        ("bfloat16", "", {}),
        ("int8", "", {"out_dtype": "int32", "max_workspace": 0}),
        ("float32", "b", {"compute": "tf32"}),
    ],
)
def test_a_large_tile_meets_no_bank_conflict(lanes, dtype, transposed, options):
    lanes.target = "sm_80"
    a, b, layout = lanes.integers(70, 512), lanes.integers(512, 139), layouts(transposed)
    left, right = lanes.input(a, dtype), lanes.input(b, dtype, **layout[1])
    config = configs(r"128x256.*16-pipelined-roomy", gemmgen.gemm, left, right, **options)[0]

    def run(k):
        return gemmgen.gemm(left[:, :k], right[:k], config=config, **options)

    assert worst_conflicts(lanes, run) == {"load": 1, "store": 1}
    lanes.check(run(275), a[:, :275] @ b[:275])


def test_tf32_rounds_to_nearest(card):
    rounded = 2049 if card.architecture.startswith("gfx") else 2050
    a, b = card.input(np.eye(128), "float32"), card.input(np.full((128, 128), 2049), "float32")
    # The tile for a few rows stays strict.
    config = configs(r"staged-\d\d", gemmgen.gemm, a, b, compute="tf32")[0]
    card.check(gemmgen.gemm(a, b, compute="tf32", config=config), np.full((128, 128), rounded))


@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
def test_the_other_targets(lanes, target):
    lanes.target = target
    check_product(lanes, DIRECT, "float64", (2, 70, 83, 77), layouts("a"))


@pytest.mark.parametrize(
    ("dtype", "shift", "transposed"),
    [
        ("float16", 1, ""),
        ("bfloat16", 3, "ab"),
        ("float16", 2, "b"),
        ("float16", 4, "a"),
        ("float32", 1, ""),
        ("float32", 2, "a"),
        ("float64", 1, "b"),
    ],
)
def test_every_alignment(card, dtype, shift, transposed):
    check_product(
        card, DIRECT, dtype, (2, 70, 83, 77), layouts(transposed, shift=shift, pitch=88 + shift)
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_no_unit_stride(card, dtype):
    check_product(card, DIRECT, dtype, (2, 40, 41, 70), [{"strides": (3, 500, 7)}] * 3)


@pytest.mark.parametrize("transposed", ["", "ab"])
def test_repacked_factors(card, transposed):
    check_product(
        card, "staged.*repacked_ab$", "float16", (3, 70, 83, 77), layouts(transposed, pitch=85)
    )


def test_repacking_does_not_expand_a_broadcast(card):
    a, b = card.integers(40, 33), card.integers(50, 33, 8)
    arrays = card.input(a, pitch=33), card.input(b)
    with never_folding():
        config = configs("repacked_a$", gemmgen.gemm, *arrays)[0]
        plan = gemmgen.plan(gemmgen.gemm, *arrays, config=config)
        card.check(plan(*arrays), a @ b)
    assert plan.workspace_bytes < 2 * arrays[0].nbytes


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_long_skewed_table_on_the_device(card, dtype):
    """Several teams, a problem that takes each of its blocks several tiles, and any alignment."""
    sizes = card.random.integers(0, 24, (70, 3))
    sizes[40] = 530, 400, 9
    a = [card.integers(m, k) for m, n, k in sizes]
    b = [card.integers(k, n) for m, n, k in sizes]
    left, right = (
        [card.input(x, dtype, shift=i % 5 // 2) for i, x in enumerate(each)] for each in (a, b)
    )
    d = [card.output((m, n), dtype, shift=i % 3) for i, (m, n, k) in enumerate(sizes)]

    def table(arrays):
        rows = [[card.address(x), *x.shape, (x.shape[1] // 8 + 1) * 8] for x in arrays]
        address, m, n, pitch = (card.put(column) for column in np.array(rows).T)
        return Pointers(address, dtype, (m, n), (pitch, 1))

    alpha = card.integers(70)
    out = table([x.array for x in d])
    gemmgen.gemm_grouped(table(left), table(right), out=out, alpha=card.input(alpha, "float32"))
    for output, x, y, scale in zip(d, a, b, alpha, strict=True):
        output.check(scale * x @ y)


@pytest.mark.parametrize(
    ("target", "dtype", "compute", "instruction"),
    [
        ("sm_80", "bfloat16", "strict", "m16n8k16.row.col.f32.bf16"),
        ("sm_80", "float64", "strict", "m8n8k4.row.col.f64"),
        ("sm_80", "int8", "strict", "m16n8k32.row.col.s32.s8.s8"),
        ("sm_86", "float8_e4m3fn", "strict", "m16n8k16.row.col.f32.f16"),
        ("sm_100", "float8_e4m3fn", "strict", "cvt.rn.f16x2.e4m3x2"),
        ("sm_120", "float8_e5m2", "strict", "m16n8k32.row.col.f32.e5m2.e5m2"),
        ("sm_89", "float8_e4m3fn", "strict", "m16n8k32.row.col.f32.e4m3.e4m3"),
        ("sm_89", "float16", "strict", "m16n8k16.row.col.f32.f16"),
        ("sm_89", "float32", "tf32", "m16n8k8.row.col.f32.tf32"),
        ("sm_90a", "float32", "strict", "fma.rn.f32"),
        ("sm_90a", "float64", "strict", "m16n8k8.row.col.f64"),
    ],
)
def test_each_target_assembles_its_atoms(target, dtype, compute, instruction):
    a = Placeholder((8, 2048, 2048), dtype)
    ptx, report = assemble(target, gemmgen.gemm, (a, a), compute=compute)
    assert instruction in ptx
    assert "cp.async.cg" in ptx
    # A few values that only the walker and the storer use may wait on the stack.
    assert spilled_bytes(report) <= 32, report
