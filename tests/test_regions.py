"""The search for overlap, against a test of every pair."""

from itertools import product

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from gemmgen.calls import regions
from gemmgen.calls.regions import Regions, sharing_pair
from tests.test_errors import ones, refused


def bytes_of(row, element):
    address, rows, columns, down, across = row.tolist()
    places = product(range(rows), range(columns), range(element))
    return {address + i * down + j * across + byte for i, j, byte in places}


def drawn(random, element):
    count, pitch = random.integers(1, 6), random.choice([16, 24, 40])
    steps = [[pitch, pitch, pitch, 2 * pitch, -pitch, 1], [1, 1, 1, 2, 4, -1, pitch]]
    strides = np.stack([random.choice(x, count) for x in steps], axis=1) * element
    starts = 10_000 + random.integers(0, 200, (count, 1)) * element
    return Regions(np.hstack([starts, random.integers(0, 6, (count, 2)), strides]), element)


def test_a_pair_is_found_whenever_there_is_one():
    random, outcomes = np.random.default_rng(0), []
    for _ in range(1500):
        first, second = drawn(random, 2), drawn(random, random.choice([1, 2]))
        ours, theirs = ([bytes_of(row, x.element) for row in x.rows] for x in (first, second))
        for given, others in ((second, theirs), (None, ours)):
            pairs = product(range(len(ours)), range(len(others)))
            sharing = [(i, j) for i, j in pairs if ours[i] & others[j] and (given or i != j)]
            found = sharing_pair(first, given)
            assert found in (sharing or [None]), (first, given)
            outcomes.append(bool(sharing))
    assert 0.2 < np.mean(outcomes) < 0.8


CUTS = {
    "columns": lambda count: np.split(ones(4, 4 * count), count, axis=1),
    "every other column": lambda count: np.split(ones(4, 8 * count)[:, ::2], count, axis=1),
    "interleaved": lambda count: list(np.moveaxis(ones(4, 4, count), -1, 0)),
    "tiles": lambda count: [
        x for band in np.split(ones(8, 2 * count), 2) for x in np.split(band, count // 2, axis=1)
    ],
}


@pytest.mark.parametrize("name", CUTS)
def test_parts_of_one_array_are_told_apart_with_no_test_of_a_pair(name, monkeypatch):
    out, a = CUTS[name](4000), Pointers.of([ones(4, 4)] * 4000)
    monkeypatch.setattr(regions, "_may_meet", lambda *x: pytest.fail("pairs were tested"))
    gemmgen.gemm_array(a, a, out=out)
    assert (np.array(out) == 4).all()


@pytest.mark.parametrize("count", [64, 4000])
@pytest.mark.parametrize("check", [False, True])
def test_the_last_of_many_column_slices_overlaps(count, check):
    whole, a = np.zeros((4, 4 * count), np.float32), [ones(4, 4)] * count
    out = [*np.split(whole, count, axis=1)[:-1], whole[:, -5:-1]]
    message = f"out overlaps out: their entries {count - 1} and {count - 2}"
    refused(ValueError, message, gemmgen.gemm_array, a, a, out=out, check=check)
    factors = [*a[:-1], whole[:, -9:-5]]
    message = "out overlaps b"
    refused(ValueError, message, gemmgen.gemm_array, a[1:], factors[1:], out=out[:-1], check=check)
    assert not whole.any()


def test_what_shows_without_a_cards_addresses(card):
    a, d = card.input(np.ones((8, 8)), pitch=8), card.output((8, 8), pitch=8)
    addresses = card.put(np.array([card.address(d.array)]))
    out, squashed = (Pointers(addresses, "float16", (8, 8), (x, 1)) for x in (8, 4))
    refused(ValueError, "out overlaps a", gemmgen.gemm_array, out, [a], out=out)
    refused(ValueError, "overlaps itself", gemmgen.gemm_array, [a], [a], out=squashed)
    d.check_untouched()
