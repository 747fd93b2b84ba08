import numpy as np
import pytest

import gemmgen
from gemmgen.arrays.libraries import view
from gemmgen.arrays.taken import Taken
from gemmgen.calls.launch import bound, workspace_for
from gemmgen.calls.sorting import prepared_sort
from gemmgen.model.sorting import MOST_GROUPS
from tests.support.calls import picked
from tests.support.products import configs


@pytest.mark.parametrize(
    ("tokens", "top", "groups", "dtype"),
    [
        (1, 1, 1, np.int64),
        (0, 2, 5, np.int64),
        (333, 3, 37, np.int64),
        (1100, 4, 130, np.int64),
        (700, 2, MOST_GROUPS, np.int32),
    ],
)
def test_choices_are_sorted_stably_and_the_dropped_go_last(anywhere, tokens, top, groups, dtype):
    place, count = anywhere, tokens * top
    ids = place.random.integers(-1, groups + 1, count).astype(dtype)
    ids[count // 2 :: 50], ids[count // 3 : count // 2] = np.iinfo(dtype).min + 1, groups // 2
    sizes = {"order": count, "owners": count, "places": count, "ends": groups}
    outputs = {name: place.output((size,), "int32") for name, size in sizes.items()}
    given = view("ids", place.put(ids))
    values = {name: place.address(x.array) for name, x in outputs.items()}
    prepared = prepared_sort(given.layout.dtype, count, top, groups, given.device)
    _owner, workspace = workspace_for(prepared, given.device, given.library, 0)
    bound(prepared, prepared.fields | values | {"ids": given.address}, given.device, 0, workspace)()

    is_kept = (ids >= 0) & (ids < groups)
    kept = np.argsort(np.where(is_kept, ids, groups), kind="stable")[: is_kept.sum()]
    order, places = np.full((2, count), -1)
    order[: len(kept)], places[kept] = kept, np.arange(len(kept))
    ends = np.bincount(ids[is_kept], minlength=groups).cumsum()
    for stored, expected in zip(outputs.values(), [order, order // top, places, ends], strict=True):
        stored.check(expected)


@pytest.mark.parametrize("pitch", [304, 301])
@pytest.mark.parametrize("is_invariant", [False, True])
def test_each_problem_sums_rows_of_its_own(anywhere, pitch, is_invariant):
    place, rows, weights = anywhere, anywhere.integers(20, 300), anywhere.integers(7, 1, 10)
    places = place.random.integers(-1, 20, (7, 10))
    arrays = place.input(weights), Taken(place.input(rows, pitch=pitch), place.put(places), 0)
    with gemmgen.configure(batch_invariant=is_invariant):
        place.check(gemmgen.gemm(*arrays), weights @ picked(rows, places))
        if place.architecture != "cpu":
            assert str(configs("", gemmgen.gemm, *arrays)[0]).startswith("streamed")
