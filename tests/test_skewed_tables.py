"""The choice and the grid for tables whose problems differ widely in size."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.calls.kinds import kinds_of
from gemmgen.model import fields
from gemmgen.model.problem import Kind
from gemmgen.plans.planned import planned_call
from gemmgen.targets.heuristics.cells import cell_of
from tests.support.products import derived_fields

SMALL = [(16, 16, 16)] * 15


def kinds(sizes):
    return kinds_of(dict(zip("mnk", np.array(sizes).T, strict=True)))


def planned(sizes, dtype, target):
    m, n, k = np.array(sizes).T.copy()
    addresses = Placeholder((len(sizes),), "int64")
    a, b, d = (
        Pointers(addresses, dtype, x, (x[1], 1), alignment=16) for x in [(m, k), (k, n), (m, n)]
    )
    return planned_call(gemmgen.gemm_grouped, (a, b), target, {"out": d})


def test_a_heavy_kind_is_a_real_problem():
    tall, wide = (90000, 64, 64), (64, 80000, 64)
    assert kinds([*SMALL, tall, (0, 9999, 9999), wide]) == (Kind(2, *tall), Kind(15, 16, 16, 16))


def test_there_are_no_kinds_where_an_average_serves():
    assert not kinds(np.random.default_rng(0).integers(1, 513, (256, 3)))
    assert not kinds([*SMALL, (90000, 16, 16)])
    assert not kinds([(0, 4, 4), (4, 0, 9)])


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_the_heavy_problem_decides(dtype, target):
    large = planned([(3000, 3000, 3000), *SMALL], dtype, target).config
    assert large.tile.m * large.tile.n >= 64 * 64
    assert not large.sliced
    assert planned([*SMALL, (48, 64, 300_000)], dtype, target).config.sliced


def test_tall_and_wide_problems_get_about_as_many_blocks_as_tiles():
    call = planned([(90000, 64, 64), (64, 90000, 64), *SMALL], "float32", "sm_80")
    tiles = 2 * 90000 * 64 // (call.config.tile.m * call.config.tile.n)
    assert tiles // 4 < derived_fields(call)[fields.WORKERS] < 4 * tiles


def test_tables_of_slight_work_share_their_cells():
    drawn = np.random.default_rng(0).integers(5, 8, (20, 2, 3)) * 8
    drawn[:, 1] = 32
    cells = [cell_of(planned(x, "bfloat16", "sm_90a").problem, "") for x in drawn]
    assert len({(x.m, x.n, x.k) for x in cells}) == 1


def test_a_cell_counts_the_heavy_problems_tiles_and_spans_many_light_ones():
    tables = ([(1100, 1551, 960), (x, x, 2 * x), (x, x, 2 * x)] for x in (25, 28, 32))
    ((heavy, _),) = {cell_of(planned(x, "float32", "sm_90a").problem, "").kinds for x in tables}
    assert (heavy.m, heavy.n) == (9 * 128, 13 * 128)
