"""What only the hopper family has: wgmma, elastic tiles, clusters, claims and bulk copies."""

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, ROW
from gemmgen.plans.planned import planned_call
from gemmgen.targets.heuristics import hopper as choose
from tests.support import references
from tests.support.folding import in_order, picking
from tests.support.places import Card, assert_near
from tests.support.products import check_product, configs

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@pytest.fixture
def always_in_bulk(monkeypatch):
    """A plan or a bundle may give such a kernel any pitch."""
    monkeypatch.setattr(choose, "repays_bulk_copies", lambda *_: True)


def placed(x, row, column):
    return x + row % 7 - column % 5


def layouts_of(transposed):
    return [{"transposed": name in transposed} for name in "abd"]


def by_place(place, on_a_card, on_lanes):
    return on_a_card if isinstance(place, Card) else on_lanes


def replaying(place, call):
    """Return what makes the call again: on a card, as a graph."""
    call()
    if not isinstance(place, Card):
        return call
    with place.torch.cuda.graph(graph := place.torch.cuda.CUDAGraph()):
        call()
    return graph.replay


@pytest.mark.parametrize("transposed", ["a", "b", "ab", "ad"])
@pytest.mark.parametrize("pattern", ["128x128.*pingpong-tma$", "128x128.*elastic"])
def test_transposed_factors(hopper, pattern, transposed):
    check_product(hopper, pattern, "bfloat16", (2, 136, 200, 330), layouts_of(transposed))


@pytest.mark.parametrize(
    ("pattern", "types"),
    [
        ("128x128.*cooperative", (E4M3, E4M3, "bfloat16")),
        ("128x192", (E5M2, E5M2, "float32")),
        ("128x256", (E4M3, E5M2, E4M3)),
        ("256x128", (E5M2, E4M3, "float16")),
        ("128x128.*pingpong", (E4M3, E4M3, E5M2)),
        ("64x16", (E4M3, E4M3, "float32")),
        ("128x192", ("int8", "int8", "int8")),
        ("128x256.*2blocks-elastic", ("int8", "int8", "bfloat16")),
    ],
)
def test_factors_of_eight_bits(hopper, pattern, types):
    a, b = hopper.integers(2, 264, 700), hopper.integers(2, 700, 272)
    arrays = hopper.input(a, types[0]), hopper.input(b, types[1], transposed=True)
    d = hopper.output((2, 264, 272), types[2])
    config = configs(f"hopper-{pattern}", gemmgen.gemm, *arrays, out=d.array)[0]
    gemmgen.gemm(*arrays, out=d.array, config=config)
    d.check(a @ b)


@pytest.mark.parametrize(
    ("pattern", "transposed"),
    [
        ("256x192.*2blocks", "b"),
        ("128x256.*2blocks-elastic", ""),
        ("256x256.*tma-2blocks$", "a"),
        ("-64x64.*tma$", "d"),
    ],
)
def test_tf32_in_every_layout(hopper, pattern, transposed):
    shape, layouts = (2, 136, 200, 332), layouts_of(transposed)
    check_product(hopper, pattern, "float32", shape, layouts, compute="tf32")


@pytest.mark.parametrize("in_a_table", [False, True])
def test_tf32_is_rounded_to_nearest(hopper, in_a_table):
    """Both factors are turned, one in registers and one in its stage."""
    values = np.resize([2048.75, 2049.25, -2049.5, 1, 2051], (64, 64))
    rounded = np.resize([2048, 2050, -2050, 1, 2052], (64, 64))
    for a, b in [(values, np.eye(64)), (np.eye(64), values)]:
        arrays = [hopper.input(a, "float32", transposed=True), hopper.input(b, "float32")]
        d = hopper.output((64, 64), "float32")
        function, out = (gemmgen.gemm_array, [d.array]) if in_a_table else (gemmgen.gemm, d.array)
        arrays = [[x] for x in arrays] if in_a_table else arrays
        config = configs("hopper-64x64.*tma$", function, *arrays, out=out, compute="tf32")[0]
        function(*arrays, out=out, compute="tf32", config=config)
        d.check(rounded)


@pytest.mark.parametrize(
    ("pattern", "dtype"),
    [
        ("256x256.*tma.*-2blocks$", "float16"),
        ("128x128.*pingpong-tma-paired$", "float32"),
        ("-64x64.*tma", "float16"),
        ("128x256.*tma-2blocks-elastic", "float16"),
        ("128x128.*cooperative-tma-elastic", "float32"),
    ],
)
def test_matrices_follow_the_steps_through_the_ring(hopper, pattern, dtype):
    """C is the output too, and all problems share the mask. With k of 0, those are all steps."""
    options = {"epilogue": lambda x, mask: x * mask, "beta": 2}
    config = None
    for count, m, n, k in [(3, 328, 272, 200), (7, 40, 80, 8), (2, 136, 144, 0)]:
        a, b, c = (hopper.integers(count, *x) for x in [(m, 200), (200, n), (m, n)])
        mask, d = hopper.integers(m, n), hopper.output(c.shape, dtype)
        d.array[...] = hopper.input(c, dtype)
        arrays = hopper.input(a)[..., :k], hopper.input(b)[:, :k], d.array
        options |= {"extras": (hopper.input(mask, "int8"),), "out": d.array}
        config = config or configs(pattern, gemmgen.gemm, *arrays, **options)[0]
        assert config.loads_inputs
        gemmgen.gemm(*arrays, config=config, **options)
        d.check((a[..., :k] @ b[:, :k] + 2 * c) * mask)


def test_loading_a_matrix_leaves_a_name_as_it_is():
    a, name = gemmgen.Placeholder((512, 512), "float16"), "hopper-128x128x64-5-pingpong-tma-paired"
    planned = planned_call(gemmgen.gemm, (a, a, a), "sm_90a", {"config": name})
    assert planned.config.loads_inputs


@pytest.mark.parametrize("pattern", ["128x64.*tma(-paired)?$", "128x128.*tma.*claimed"])
def test_a_matrix_after_an_interleaved_gate_in_ragged_groups(hopper, pattern):
    sizes = [162, 0, 7, 246, 129]
    a, b = hopper.integers(sum(sizes), 72), hopper.integers(5, 72, 336)
    arrays, extra = (
        (hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))),
        a[:, :1] + b[0, 0, :168],
    )
    d = hopper.output(extra.shape)
    options = {"gate": "interleaved", "epilogue": lambda gate, up, x: gate - 2 * up + x}
    options |= {"extras": (hopper.input(extra),), "out": d.array}
    config = configs(pattern, gemmgen.gemm_ragged, *arrays, **options)[0]
    assert config.loads_inputs
    gemmgen.gemm_ragged(*arrays, config=config, **options)
    gate, up = references.columns(references.ragged(a, b, sizes, "m")[0], "interleaved")
    d.check(gate - 2 * up + extra)


@pytest.mark.parametrize("pattern", ["128x256.*cooperative-tma", "128x256.*2blocks-elastic$"])
def test_vectors_along_both_axes_of_ragged_groups(hopper, pattern):
    sizes = [162, 0, 7, 246, 129]
    a, b = hopper.integers(sum(sizes), 72), hopper.integers(5, 72, 328)
    arrays = hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))
    rows, bias = hopper.integers(len(a), 1), hopper.integers(5, 1, 328)
    d = hopper.output((len(a), 328), "float32")
    options = {"scale_a": hopper.input(rows, "float32"), "bias": hopper.input(bias[:, 0])}
    config = configs(pattern, gemmgen.gemm_ragged, *arrays, out=d.array, **options)[0]
    gemmgen.gemm_ragged(*arrays, out=d.array, config=config, **options)
    d.check(references.ragged(a, b, sizes, "m")[0] * rows + np.repeat(bias[:, 0], sizes, 0))


def test_a_long_fp8_sum_is_promoted(hopper):
    """With one sign, so that wgmma's truncated sums would drift."""
    arrays = [
        hopper.input(hopper.random.uniform(0.5, 2, shape), E4M3, transposed=shape[1] == 24)
        for shape in [(16, 16384), (16384, 24)]
    ]
    a, b = (hopper.get(x).astype(np.float64) for x in arrays)
    config = configs("hopper-64x16", gemmgen.gemm, *arrays, out_dtype="float32")[0]
    d = gemmgen.gemm(*arrays, out_dtype="float32", config=config)
    assert_near(hopper.get(d), a @ b, 2**-10 * (a @ b))


@pytest.mark.parametrize(
    ("gate", "pattern", "dtype", "transposed"),
    [
        *(
            (gate, *rest)
            for gate in ("halves", "interleaved")
            for rest in [
                ("pingpong-tma", "float16", ""),
                ("cooperative.*2blocks$", "float16", "ab"),
                ("cooperative", "int8", "b"),
                ("cooperative", E4M3, "b"),
            ]
        ),
        ("halves", "192x128.*elastic", "float16", ""),
        ("interleaved", "192x128.*elastic", "float16", ""),
        ("interleaved", "128x64.*cooperative.*elastic", "int8", "b"),
        ("halves", "pingpong-tma", "float16", "d"),
    ],
)
def test_a_gate(hopper, gate, pattern, dtype, transposed):
    a, b, bias = hopper.integers(2, 136, 200), hopper.integers(2, 200, 336), hopper.integers(336)
    of_a, of_b, of_d = layouts_of(transposed)
    arrays = hopper.input(a, dtype, **of_a), hopper.input(b, dtype, **of_b)
    d = hopper.output((2, 136, 168), "float16", **of_d)
    options = {"gate": gate, "epilogue": lambda gate, up: 2 * gate - up, "out": d.array}
    options["bias"] = hopper.input(bias, "float32")
    config = configs(pattern, gemmgen.gemm, *arrays, **options)[0]
    gemmgen.gemm(*arrays, config=config, **options)
    first, second = references.columns(a @ b + bias, gate)
    d.check(2 * first - second)


@pytest.mark.parametrize(
    "pattern",
    [
        "192x256.*pingpong.*elastic$",
        "256x256.*coop.*elastic",
        "32x64.*elastic",
        "4blocks-elastic",
        "128x128.*elastic",
    ],
)
def test_a_group_of_every_height(hopper, pattern):
    sizes = hopper.random.permutation(np.arange(0, 280, by_place(hopper, 1, 5)))
    a, b = hopper.integers(sizes.sum() + 9, 72), hopper.integers(len(sizes), 72, 136)
    arrays = hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))
    d = hopper.output((len(a), 136))
    (config,) = configs(pattern, gemmgen.gemm_ragged, *arrays, out=d.array)
    gemmgen.gemm_ragged(*arrays, out=d.array, config=config)
    groups = np.split(a, np.cumsum(sizes))[:-1]
    d.check(np.vstack([*map(np.matmul, groups, b), np.zeros((9, 136))]))


@pytest.mark.parametrize(
    "pattern", ["128x256.*2blocks-elastic", "-64x128.*elastic", "4blocks-elastic"]
)
def test_the_pieces_of_a_last_wave_know_their_rows(hopper, pattern):
    options = {"epilogue": placed, "extras": (ROW, COLUMN)}
    # Each of these ends in a wave that is partly full.
    larger = by_place(
        hopper,
        [(67, 130, 200), (70, 100, 520), (2, 4300, 264)],
        [(3, 130, 200), (3, 100, 520), (1, 300, 200)],
    )
    for count, m, n in [(1, 1, 8), (3, 17, 264), *larger]:
        a, b, c = (hopper.integers(count, *x) for x in [(m, 80), (80, n), (m, n)])
        arrays, d = [hopper.input(x) for x in (a, b, c)], hopper.output(c.shape)
        (config,) = configs(pattern, gemmgen.gemm, *arrays, out=d.array, **options)
        gemmgen.gemm(*arrays, out=d.array, config=config, **options)
        d.check(placed(a @ b + c, *np.ogrid[:m, :n]))


def test_an_elastic_tile_writes_two_outputs_of_ragged_groups(hopper):
    sizes = [162, 0, 7, 46, 129, 1, 83]
    a, b = hopper.integers(sum(sizes), 72), hopper.integers(7, 72, 264)
    arrays = hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))
    outputs = [hopper.output((len(a), 264)) for _ in range(2)]
    options = {"epilogue": lambda x: (x, -x), "out": tuple(x.array for x in outputs)}
    (config,) = configs("128x256.*2blocks-elastic$", gemmgen.gemm_ragged, *arrays, **options)
    gemmgen.gemm_ragged(*arrays, config=config, **options)
    for output, sign in zip(outputs, (1, -1), strict=True):
        output.check(sign * references.ragged(a, b, sizes, "m")[0])


@pytest.mark.parametrize("transposed", ["", "ab", "d"])
def test_a_cluster_at_every_edge(hopper, transposed):
    layouts = layouts_of(transposed)
    for m, n in [(8, 8), (64, 72), (72, 136), (136, 200), (200, 264), (328, 64)]:
        check_product(
            hopper, "256x256.*2blocks|4blocks", "float16", (3, m, n, 200), layouts, most=None
        )


@pytest.mark.parametrize("pattern", ["128x128.*claimed", "192x256.*claimed"])
def test_every_replay_claims_its_tiles_anew(hopper, pattern):
    """Groups along k, so that some tiles have no steps."""
    count, k = by_place(hopper, (60, 3000), (6, 400))
    a, b, offsets = hopper.integers(264, k), hopper.integers(k, 520), np.zeros(count, np.int32)
    arrays = hopper.input(a, transposed=True), hopper.input(b), hopper.put(offsets)
    d = hopper.output((count, 264, 520))
    (config,) = configs(pattern, gemmgen.gemm_ragged, *arrays, out=d.array)
    replay = replaying(hopper, lambda: gemmgen.gemm_ragged(*arrays, out=d.array, config=config))
    for ends in (np.sort(hopper.random.integers(0, k // 97 + 1, count)) * 97 for _ in range(3)):
        arrays[2][...] = hopper.put(ends)
        replay()
        d.check([a[:, i:j] @ b[i:j] for i, j in zip([0, *ends], ends, strict=False)])


@pytest.mark.parametrize(
    ("pattern", "dtype"),
    [
        ("256x128.*paired-2blocks$", "float16"),
        ("128x128.*cooperative-tma-elastic$", "bfloat16"),
        ("128x128.*cooperative-tma-paired$", E4M3),
        ("64x64.*rows-sliced", "float16"),
    ],
)
def test_warps_pick_a_factors_rows(hopper, pattern, dtype):
    """Time-major tokens. Their rows end inside a unit of 16 bytes."""
    a, b, c = hopper.integers(47, 7, 1099), hopper.integers(1099, 136), hopper.integers(47, 7, 136)
    left = hopper.input(a, dtype, **in_order(a.shape, (1, 0, 2), pitch=1104))
    arrays = left, hopper.input(b, dtype, transposed=True), hopper.input(c, "float32")
    d = hopper.output(c.shape, "float32", pitch=136)
    hopper.multiprocessors = 36 if "sliced" in pattern else 4  # A card keeps its own.
    with picking():
        assert planned_call(gemmgen.gemm, arrays, None, {"out": d.array}).problem.spec["a"].picked
        config = configs(pattern, gemmgen.gemm, *arrays, out=d.array)[0]
        gemmgen.gemm(*arrays, out=d.array, config=config)
    d.check(a @ b + c)


@pytest.mark.parametrize("pitch", [None, 9003])
def test_every_sliced_tile(hopper, pitch):
    layouts = [{"pitch": pitch}, {}, {}]
    hopper.multiprocessors = 36  # A card keeps its own.
    check_product(hopper, "hopper.*sliced", "bfloat16", (2, 133, 70, 9001), layouts, most=None)


@pytest.mark.usefixtures("always_in_bulk")
@pytest.mark.parametrize("out_dtype", ["float16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("pattern", ["64x256.*bulk", "128x128.*bulk"])
def test_rows_of_every_length_and_alignment(hopper, pattern, out_dtype):
    lengths = [*range(2, 36), 63, 65, 127, 129, 197, 241, 255, 257, 271, 530]
    for n in lengths[:: by_place(hopper, 1, 3)]:
        for gap in (0, 3):
            layouts = [{}, {}, {"pitch": n + gap, "shift": 1 + 2 * (n % 19)}]
            shape = 2, 2 + 37 * n % 140, n, 24
            check_product(hopper, pattern, "float16", shape, layouts, out_dtype=out_dtype)


@pytest.mark.usefixtures("always_in_bulk")
def test_unaligned_ragged_groups_with_two_outputs_and_a_gate(hopper):
    sizes = [162, 0, 7, 46, 129, 1, 83]
    a, b = hopper.integers(sum(sizes), 72), hopper.integers(7, 72, 2 * 139)
    arrays = hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))
    outputs = [hopper.output((len(a), 139), x, pitch=139) for x in ("float16", "float32")]
    options = {
        "gate": "interleaved",
        "epilogue": lambda gate, up, row, column: (gate - up, placed(up, row, column)),
        "extras": (ROW, COLUMN),
        "out": tuple(x.array for x in outputs),
    }
    sums = references.ragged(a, b, sizes, "m")[0]
    gate, up = sums[:, ::2], sums[:, 1::2]
    pattern = by_place(hopper, "bulk", "-64x32.*bulk|cooperative-bulk.*2blocks")
    for config in configs(pattern, gemmgen.gemm_ragged, *arrays, **options):
        for output in outputs:
            output.reset()
        gemmgen.gemm_ragged(*arrays, config=config, **options)
        outputs[0].check(gate - up)
        outputs[1].check(placed(up, *np.ogrid[: len(a), :139]))
