"""`check=True` finds what the kernels would clamp or leave undefined, and writes nothing."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.test_errors import refused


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
