"""What only the hopper family has: elastic tiles, clusters, claims, bulk copies and its slices."""

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, ROW
from gemmgen.targets.cuda.hopper import choose
from tests.support import references
from tests.support.products import check_product, configs

pytestmark = pytest.mark.gpu


@pytest.fixture
def hopper(gpu):
    if gpu.architecture != "sm_90":
        pytest.skip("not a Hopper card")
    return gpu


@pytest.fixture
def always_in_bulk(monkeypatch):
    """A plan or a bundle may give such a kernel any pitch."""
    monkeypatch.setattr(choose, "repays_bulk_copies", lambda *_: True)


def placed(x, row, column):
    return x + row % 7 - column % 5


@pytest.mark.parametrize(
    "pattern",
    [
        "192x256.*elastic$",
        "256x256.*coop.*elastic",
        "32x64.*elastic",
        "4blocks-elastic",
        "128x128.*elastic",
    ],
)
def test_a_group_of_every_height(hopper, pattern):
    sizes = hopper.random.permutation(280)
    a, b = hopper.integers(sizes.sum() + 9, 72), hopper.integers(280, 72, 136)
    arrays = hopper.input(a), hopper.input(b), hopper.put(np.cumsum(sizes))
    d = hopper.output((len(a), 136))
    (config,) = configs(pattern, gemmgen.gemm_ragged, *arrays, out=d.array)
    gemmgen.gemm_ragged(*arrays, out=d.array, config=config)
    d.check(np.vstack([references.ragged(a[:-9], b, sizes, "m")[0], np.zeros((9, 136))]))


@pytest.mark.parametrize(
    "pattern", ["128x256.*2blocks-elastic", "-64x128.*elastic", "4blocks-elastic"]
)
def test_the_pieces_of_a_last_wave_know_their_rows(hopper, pattern):
    options = {"epilogue": placed, "extras": (ROW, COLUMN)}
    for count, m, n in [(1, 1, 8), (3, 17, 264), (67, 130, 200), (70, 100, 520), (2, 4300, 264)]:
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
    layouts = [{"transposed": name in transposed} for name in "abd"]
    for m, n in [(8, 8), (64, 72), (72, 136), (136, 200), (200, 264), (328, 64)]:
        check_product(
            hopper, "256x256.*2blocks|4blocks", "float16", (3, m, n, 200), layouts, most=None
        )


@pytest.mark.parametrize("pattern", ["128x128.*claimed", "192x256.*claimed"])
def test_every_replay_claims_its_tiles_anew(hopper, pattern):
    """Groups along k, so that some tiles have no steps."""
    torch, a, b = hopper.torch, hopper.integers(264, 3000), hopper.integers(3000, 520)
    arrays = hopper.input(a, transposed=True), hopper.input(b), hopper.put(np.zeros(60, np.int32))
    d = hopper.output((60, 264, 520))
    (config,) = configs(pattern, gemmgen.gemm_ragged, *arrays, out=d.array)
    gemmgen.gemm_ragged(*arrays, out=d.array, config=config)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemmgen.gemm_ragged(*arrays, out=d.array, config=config)
    for ends in (np.sort(hopper.random.integers(0, 31, 60)) * 97 for _ in range(3)):
        arrays[2].copy_(hopper.put(ends))
        graph.replay()
        d.check([a[:, i:j] @ b[i:j] for i, j in zip([0, *ends], ends, strict=False)])


@pytest.mark.parametrize("pitch", [None, 9003])
def test_every_sliced_tile(hopper, pitch):
    layouts = [{"pitch": pitch}, {}, {}]
    check_product(hopper, "hopper.*sliced", "bfloat16", (2, 133, 70, 9001), layouts, most=None)


@pytest.mark.usefixtures("always_in_bulk")
@pytest.mark.parametrize("out_dtype", ["float16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("pattern", ["64x256.*bulk", "128x128.*bulk"])
def test_rows_of_every_length_and_alignment(hopper, pattern, out_dtype):
    for n in [*range(2, 36), 63, 65, 127, 129, 197, 241, 255, 257, 271, 530]:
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
    for config in configs("bulk", gemmgen.gemm_ragged, *arrays, **options):
        for output in outputs:
            output.reset()
        gemmgen.gemm_ragged(*arrays, config=config, **options)
        outputs[0].check(gate - up)
        outputs[1].check(placed(up, *np.ogrid[: len(a), :139]))
