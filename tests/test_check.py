"""Wrong offsets and tables are refused, with nothing written: on the host always, and on a card
with `check=True`."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.test_errors import ones, refused


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([3, 2, 8], r"offsets\[1\] is 2, but its group starts at 3"),
        ([-1, 2, 8], r"offsets\[0\] is -1, but its group starts at 0"),
        ([3, 3, 9], r"offsets\[2\] is 9, but m ends at 8"),
    ],
)
def test_offsets(anywhere, ends, message):
    arrays, d = [anywhere.input(np.ones(x)) for x in [(8, 8), (3, 8, 8)]], anywhere.output((8, 8))
    offsets = anywhere.put(np.array(ends, np.int32))
    refused(ValueError, message, gemmgen.gemm_ragged, *arrays, offsets, out=d.array, check=True)
    d.check_untouched()


@pytest.mark.parametrize("ends", [[30, 20, 10], [300, 500, 600], [-1, 20, 60]])
@pytest.mark.parametrize("groups", [3, 300])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_wrong_offsets_on_the_host_are_refused_cold_and_warm(ends, groups, library):
    put = pytest.importorskip(library).asarray
    arrays = put(ones(60, 4)), put(ones(groups, 4, 4))
    offsets, d = put(np.zeros(groups, np.int64)), put(ones(60, 4))
    plan = gemmgen.plan(gemmgen.gemm_ragged, *arrays, offsets, out=d)
    for function in (gemmgen.gemm_ragged, plan) * 2:
        offsets[-3:], d[...] = put(ends), 7
        refused(ValueError, "offsets are the groups' ends", function, *arrays, offsets, out=d)
        assert (d == 7).all()
        offsets[-3:] = put([30, 50, 60])
        assert (function(*arrays, offsets, out=d) == 4).all()


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
@pytest.mark.parametrize("offset", [0, 100_000])
def test_a_null_address_on_the_host_is_refused(name, offset):
    memory = {x: ones(2, 4, 4) for x in ("a", "b", "c", "out")}
    starts = {x: np.array([z.ctypes.data for z in y]) - 4 * offset for x, y in memory.items()}
    starts[name][1] = 0
    tables = {x: Pointers(y, "float32", (4, 4), offset=offset) for x, y in starts.items()}
    for function in (gemmgen.gemm_array, gemmgen.gemm_grouped):
        refused(ValueError, rf"{name}\[1\] has a null address", function, **tables)
    assert (memory["out"] == 1).all()


@pytest.mark.parametrize("check", [False, True])
def test_a_null_address_that_is_never_read_is_legal(check):
    null = Pointers(np.zeros(2000, np.int64), "float32", (4, 4))
    empty, out = [ones(0, 4)] * 2000, ones(2000, 4, 4)
    gemmgen.gemm_grouped(empty, null, out=empty, check=check)
    for config in gemmgen.plan(gemmgen.gemm_array, null, null, out=list(out)).candidates():
        out[...] = 1
        gemmgen.gemm_array(null, null, out=list(out), alpha=0, config=config, check=check)
        assert not out.any()


def test_good_offsets_pass(anywhere):
    arrays = [anywhere.input(np.ones(x)) for x in [(8, 8), (3, 8, 8)]]
    d = gemmgen.gemm_ragged(*arrays, anywhere.put(np.array([0, 8, 8])), check=True)
    anywhere.check(d, np.full((8, 8), 8))


@pytest.fixture
def grouped(card):
    """Two products of 8 x 8 ones, whose output's table a test may change."""
    ones, d = list(card.input(np.ones((2, 8, 8)))), card.output((2, 8, 8), pitch=8)

    def call(move=lambda starts: starts, rows=(8, 8), **promises):
        starts = card.put(np.array(move([card.address(x) for x in d.array])))
        out = Pointers(starts, card.dtype, (card.put(np.array(rows)), 8), **promises)
        gemmgen.gemm_grouped(ones, ones, out=out, check=True)

    return call, d


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": (8, 5)}, r"a\[1\] has shape \(8, 8\) and out\[1\] has shape \(5, 8\)"),
        ({"rows": (8, -1)}, r"out's shape\[0\] holds -1"),
        ({"max_shape": (4, 8)}, r"out's shape\[0\] holds 8, but max_shape is \(4, 8\)"),
        ({"move": lambda x: [x[0], x[0]]}, "out overlaps out"),
        ({"move": lambda x: [x[0], 0]}, r"out\[1\] has a null address"),
        ({"move": lambda x: [x[0], x[1] + 1]}, r"out\[1\] starts at .* multiples of 2"),
        ({"move": lambda x: [x[0], x[1] + 2], "alignment": 16}, r"out\[1\] .* multiples of 16"),
    ],
)
def test_device_tables(grouped, change, message):
    call, d = grouped
    refused(ValueError, message, call, **change)
    d.check_untouched()


def test_a_good_table_passes(grouped):
    call, d = grouped
    call(alignment=16, max_shape=(8, 8))
    d.check(np.full((2, 8, 8), 8))
