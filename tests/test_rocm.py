"""AMD's targets, executed lane by lane and read as assembly. No card has run them."""

import re

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, ROW, Placeholder, Pointers
from gemmgen.model import fields
from gemmgen.plans.planned import planned_call
from tests.support import references
from tests.support.assembler import amd_assembly
from tests.support.lanes.banks import worst_conflicts
from tests.support.products import check_product, configs, derived_fields
from tests.support.steady_path import steady_path

TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
FP8_PAIRS = [("float8_e4m3fn", "float8_e5m2"), ("float8_e5m2fnuz", "float8_e4m3fnuz")]
WHOLE_ROWS = r"staged.*aligned16,16$"

on_each_target = pytest.mark.parametrize("target", TARGETS)
# gfx90a differs from gfx942 only in its instructions.
on_each_kind = pytest.mark.parametrize("target", TARGETS[1:])


@pytest.fixture
def amd(lanes, target):
    lanes.target = target
    return lanes


def checkered(x, row, column):
    return np.where((row + column) % 2 == 0, x, -x)


@pytest.mark.parametrize("mode", ["strided", "array", "grouped", "ragged"])
@on_each_kind
def test_each_batch_mode(amd, mode):
    """With unaligned rows in the tables, and no size a whole tile."""
    sizes = [70, 0, 37] if mode in ("grouped", "ragged") else [70] * 3
    a, c = ([amd.integers(m, x) for m in sizes] for x in (75, 41))
    b, bias = amd.integers(3, 75, 41), amd.integers(3, 41)
    products = [np.maximum(2 * x @ y + z + w, 0) for x, y, z, w in zip(a, b, c, bias, strict=True)]
    options = {"alpha": 2, "activation": "relu", "epilogue": checkered, "extras": (ROW, COLUMN)}
    options["bias"] = amd.input(bias[:, None] if mode == "strided" else bias)
    if mode in ("array", "grouped"):
        function = gemmgen.gemm_array if mode == "array" else gemmgen.gemm_grouped
        arrays = [
            [amd.input(x, pitch=77, shift=i) for i, x in enumerate(each)] for each in (a, b, c)
        ]
        outputs = [amd.output(x.shape, pitch=43) for x in products]
        function(*arrays, out=[x.array for x in outputs], **options)
    else:
        join = np.stack if mode == "strided" else np.vstack
        ends = [amd.put(np.cumsum(sizes))] * (mode == "ragged")
        products, outputs = [join(products)], [amd.output(join(c).shape)]
        function = gemmgen.gemm_ragged if ends else gemmgen.gemm
        arrays = amd.input(join(a)), amd.input(b), *ends, amd.input(join(c))
        function(*arrays, out=outputs[0].array, **options)
    for d, x in zip(outputs, products, strict=True):
        d.check(checkered(x, *np.ogrid[: x.shape[-2], :41]))


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [
        *[(x, y) for x in ("float16", "int8") for y in ("", "ab")],
        *[("bfloat16", "b"), ("float32", ""), ("float64", "ab"), ("complex64", "d")],
    ],
)
@on_each_target
def test_each_atom_with_no_bank_conflict(amd, dtype, transposed):
    layouts = [{"transposed": name in transposed} for name in "abd"]
    a, b = amd.numbers(dtype, 150, 512), amd.numbers(dtype, 512, 139)
    left, right = amd.input(a, dtype, **layouts[0]), amd.input(b, dtype, **layouts[1])
    d = amd.output((150, 139), "int32" if dtype == "int8" else dtype, **layouts[2])
    options = {"out": d.array, "epilogue": checkered, "extras": (ROW, COLUMN)}
    largest = max(configs(WHOLE_ROWS, gemmgen.gemm, left, right, **options), key=lambda x: x.tile)

    def run(k):
        gemmgen.gemm(left[:, :k], right[:k], config=largest, **options)

    run(275)
    d.check(checkered(a[:, :275] @ b[:275], *np.ogrid[:150, :139]))
    # Loads straight to shared memory fill consecutive places.
    stores = {} if amd.target == "gfx950" else {"store": 1}
    assert worst_conflicts(amd, run) == {"load": 1, **stores}


@pytest.mark.parametrize("pair", FP8_PAIRS)
@on_each_target
def test_fp8_in_every_format(amd, pair):
    """Every finite value is in B once."""
    values = np.arange(256, dtype=np.uint8).view(amd.input([0], pair[1]).dtype).astype(float)
    b = np.zeros((70, 256))
    b[np.arange(256) % 70, np.arange(256)] = np.nan_to_num(values, posinf=0, neginf=0)
    a, d = amd.integers(40, 70), amd.output((40, 256), "float32")
    options = {"scale_a": 2, "epilogue": checkered, "extras": (ROW, COLUMN)}
    gemmgen.gemm(amd.input(a, pair[0]), amd.input(b, pair[1]), out=d.array, **options)
    d.check(checkered(2 * a @ b, *np.ogrid[:40, :256]))


@on_each_kind
def test_a_gate_and_a_tiny_kernel(amd):
    a, b = amd.integers(70, 40), amd.integers(40, 96)
    options = {"gate": "interleaved", "epilogue": np.subtract}
    d = gemmgen.gemm(amd.input(a), amd.input(b), **options)
    amd.check(d, np.subtract(*references.columns(a @ b, "interleaved")))
    check_product(amd, "tiny", "float32", (300, 3, 5, 7), [{"pitch": x} for x in (7, 5, 5)])


@pytest.mark.parametrize("dtype", ["float16", "float8_e5m2"])
@on_each_kind
def test_the_largest_gated_tile_fits_with_a_column_major_output(amd, dtype):
    a, b = amd.integers(70, 40), amd.integers(40, 96)
    arrays = amd.input(a, dtype), amd.input(b, dtype)
    d = amd.output((70, 48), "float16", transposed=True)
    options = {"out": d.array, "gate": "halves", "epilogue": np.subtract}
    largest = max(
        configs(WHOLE_ROWS, gemmgen.gemm, *arrays, **options), key=lambda x: x.tile.m * x.tile.n
    )
    gemmgen.gemm(*arrays, config=largest, **options)
    d.check(np.subtract(*references.columns(a @ b, "halves")))


@pytest.mark.parametrize(
    ("dtype", "mfma", "wmma"),
    [
        ("float16", r"f32_16x16x\d+_?f16", "f32_16x16x16_f16"),
        ("int8", r"i32_16x16x\d+_?i8", "i32_16x16x16_iu8"),
        ("float32", "f32_16x16x4_?f32", None),
        ("complex128", "f64_16x16x4_?f64", None),
    ],
)
@on_each_target
def test_matrix_instructions_overlap_the_next_loads(target, dtype, mfma, wmma):
    a = Placeholder((8, 2048, 2048), dtype)
    text = amd_assembly(target, gemmgen.gemm, a, a)
    wanted = f"v_mfma_{mfma}" if target.startswith("gfx9") else f"v_wmma_{wmma}" if wmma else "fma"
    # From the k loop's loads, which follow its barrier at once, to its first multiplication.
    step = re.search(rf"(?s)s_barrier.*?(buffer_load.*?){wanted}", "\n".join(steady_path(text)))[1]
    assert set(re.findall(r"(?:buffer|global)_load_(\w+)", step)) in ({"dwordx4"}, {"b128"})
    assert not re.search("vmcnt|loadcnt", step)


@on_each_target
def test_fp8_takes_the_chips_own_instruction(target):
    a = Placeholder((8, 2048, 2048), "float8_e4m3fnuz" if target == "gfx942" else "float8_e4m3fn")
    wanted = "bf16" if target in ("gfx90a", "gfx1100") else "fp8_fp8"
    assert re.search(
        rf"v_(mfma|wmma)_f32_16x16x\w+{wanted}", amd_assembly(target, gemmgen.gemm, a, a)
    )


@on_each_target
def test_the_other_modes_do_not_spill(target):
    column, tiny = Placeholder((256,), "int64"), Placeholder((10**5, 16, 16), "float16")
    table = Pointers(column, "float16", (column, column), alignment=2)
    tokens, experts = (
        Placeholder((8192, 2048), "bfloat16"),
        Placeholder((256, 2048, 1536), "bfloat16"),
    )
    assert "16x16x" in amd_assembly(target, gemmgen.gemm_grouped, table, table, out=table)
    assert "16x16x" in amd_assembly(
        target, gemmgen.gemm_ragged, tokens, experts, column, activation="geglu"
    )
    assert "ds_" in amd_assembly(target, gemmgen.gemm, tiny, tiny)


@pytest.mark.parametrize("side", [16, 200])
@on_each_target
def test_no_launch_has_more_threads_than_hip_counts(target, side):
    a = Placeholder((2**31 - 1, side, side), "float16", (0, side, 1))
    planned = planned_call(gemmgen.gemm, (a, a), target, {})
    config, chip = planned.recipe.config, planned.machine.chip
    blocks = derived_fields(planned)[fields.WORKERS]
    assert 0 < blocks * np.prod(config.warps) * chip.warp_size < 2**32
