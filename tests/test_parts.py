"""Each part of each family on a small call. `make sanitize` runs these under compute-sanitizer."""

import re

import pytest

import gemmgen
from tests.support import calls
from tests.support.products import configs


def long_sum_of_halves(place):
    arrays, d, expected = calls.strided(place, "bfloat16", (), 72, 64, 9000)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def odd_rows_that_adjoin(place):
    arrays, d, expected = calls.strided(place, "float16", (3,), 75, 49, 40, ({}, {}, {"pitch": 49}))
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def doubles(place):
    arrays, d, expected = calls.strided(place, "float64", (2,), 70, 66, 100)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def small_groups(place):
    return calls.listed(place, gemmgen.gemm_grouped, [(40, 24, 56), (9, 64, 64)], "float64")


CALLS = [*calls.CALLS, long_sum_of_halves, odd_rows_that_adjoin, doubles, small_groups]


def one_of_each_kind(function, arrays, options, target=None):
    """Two configurations are of one kind if only their numbers differ."""
    found = configs("", function, *arrays, target=target, **options)
    return {re.sub(r"\d", "", str(config)): config for config in reversed(found)}


def test_the_calls_reach_every_part(host):
    host.dtype = "float16"
    kinds = {x for make in CALLS for x in one_of_each_kind(*make(host)[:3], "sm_90a")}
    families = {
        "hopper": "cooperative pingpong tma bulk rows paired repacked"
        " blocks elastic claimed sliced",
        "staged": "repacked sliced prefetched pipelined",
        "tiny": "problems",
    }
    for family, parts in families.items():
        for part in parts.split():
            assert any(x.startswith(family) and part in x for x in kinds), (family, part)


@pytest.mark.gpu
@pytest.mark.parametrize("make", CALLS)
def test_each_kind_of_configuration(gpu, make):
    function, arrays, options, outputs = make(gpu)
    for config in one_of_each_kind(function, arrays, options).values():
        for stored, _ in outputs:
            stored.reset()
        function(*arrays, **options, config=config)
        calls.check(outputs)
