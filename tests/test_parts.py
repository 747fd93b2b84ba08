"""Each part of each family on a small call. `make sanitize` runs these under compute-sanitizer."""

import re
from typing import Literal, get_args, get_origin

import msgspec
import pytest

import gemmgen
from gemmgen.model.config import Config, CpuConfig, HopperConfig, StagedConfig, TinyConfig
from tests.support import calls
from tests.support.depth import is_thorough
from tests.support.places import Card
from tests.support.products import configs
from tests.support.quantized import ACTIVATIONS, drawn


def long_sum_of_halves(place):
    arrays, d, expected = calls.strided(place, "bfloat16", (), 72, 64, 9000)
    c = place.integers(*expected.shape)
    return (
        gemmgen.gemm,
        [*arrays, place.input(c, "bfloat16")],
        {"out": d.array},
        [(d, expected + c)],
    )


def odd_rows_that_adjoin(place):
    arrays, d, expected = calls.strided(place, "float16", (3,), 75, 49, 40, ({}, {}, {"pitch": 49}))
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def doubles(place):
    arrays, d, expected = calls.strided(place, "float64", (2,), 70, 66, 100)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def small_groups(place):
    return calls.listed(place, gemmgen.gemm_grouped, [(40, 24, 56), (9, 64, 64)], "float64")


def exact_long_sum(place):
    a, b = place.integers(9, 131100), place.integers(131100, 8)
    arrays, d = (place.input(a, "int8"), place.input(b, "int8")), place.output((9, 8), "float32")
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, a @ b)]


def batch_last(place):
    layouts = [{"strides": (1, 48 * columns, 48)} for columns in (64, 16, 16)]
    arrays, d, expected = calls.strided(place, "float32", (48,), 14, 16, 64, layouts)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def many_vectors(place):
    arrays, d, expected = calls.strided(place, "float32", (), 1100, 6, 5)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def time_major(place):
    a, b = place.integers(40, 9, 72), place.integers(72, 136)
    arrays = place.input(a, strides=(72, 40 * 72, 1)), place.input(b)
    d = place.output((40, 9, 136))
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, a @ b)]


def rounded_floats(place):
    arrays, d, expected = calls.strided(place, "float32", (), 136, 136, 72)
    return gemmgen.gemm, arrays, {"out": d.array, "compute": "tf32"}, [(d, expected)]


def one_long_sum_of_odd_rows(place):
    return calls.listed(place, gemmgen.gemm_grouped, [(24, 17, 9001), (9, 33, 21)])


def few_long_rows(place):
    arrays, d, expected = calls.strided(place, "bfloat16", (5,), 1, 333, 11)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def depth_with_scales(place):
    """On a card, enough for racecheck to see each stage's scales overwritten."""
    return 2368 if isinstance(place, Card) else 320


def four_bit_weights(place):
    k = depth_with_scales(place)
    (w, values), a = drawn(place, "int4-zeros", 136, k), place.integers(9, k)
    arrays, d = (place.input(a, "float16"), w.T), place.output((9, 136), "float32")
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, a @ values.T)]


def scaled_blocks(place):
    k = depth_with_scales(place)
    a, tokens = drawn(place, ACTIVATIONS, 70, k)
    w, values = drawn(place, "block-fp8", 136, k)
    d = place.output((70, 136), "float32")
    return gemmgen.gemm, (a, w.T), {"out": d.array}, [(d, tokens @ values.T)]


CALLS = [*calls.CALLS, long_sum_of_halves, odd_rows_that_adjoin, doubles, small_groups]
CALLS += [exact_long_sum, batch_last, many_vectors, time_major, rounded_floats]
CALLS += [one_long_sum_of_odd_rows, few_long_rows, four_bit_weights, scaled_blocks]

_EVERY_GPU = {
    "staged": "repacked sliced wide unaligned scaled",
    "tiny": "whole strips batch_last steps sliced",
    "dots": "sliced wide",
    "streamed": "streamed",
}
PARTS = {
    "cpu": {"cpu": "sliced wide one_row", "cpu-tiny": "lanes strips"},
    "gfx942": _EVERY_GPU,
    "sm_90a": _EVERY_GPU
    | {
        "staged": _EVERY_GPU["staged"] + " prefetched pipelined buffered thin",
        "hopper": "cooperative pingpong tma bulk rows paired repacked"
        " loaded 2blocks 4blocks elastic claimed scaled sliced",
    },
}
"""By target and family."""
_shares = {}


@pytest.fixture(params=PARTS, ids=lambda x: x if x == "cpu" else f"lanes-{x}")
def target(request):
    return request.param


@pytest.fixture
def chip(request, target, monkeypatch):
    """The CPU, or the lane runner as the target."""
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "4")
    place = request.getfixturevalue("host" if target == "cpu" else "lanes")
    place.target = target
    return place


def described(config):
    """Return its name, and words for the parts that its name shows only as numbers."""
    match config:
        case StagedConfig():
            parts = {"thin": min(config.tile[:2]) == 4, "unaligned": min(config.alignments) <= 2}
        case TinyConfig():
            is_last = any(run.axes.startswith("p") for run in config.runs[:2])
            words = {"mnk": "whole", "mn": "steps"}
            parts = {words.get(config.exact, "strips"): True, "batch_last": is_last}
        case HopperConfig():
            parts = {"loaded": config.loads_inputs}
        case CpuConfig():
            parts = {"one_row": min(config.tile[:2]) == 1}
        case _:
            parts = {}
    return "-".join([str(config), *(name for name, is_there in parts.items() if is_there)])


def one_of_each_kind(function, arrays, options):
    """Return the best of each kind, the best first. Those of a kind differ only in sizes."""
    kinds = {}
    for config in configs("", function, *arrays, **options):
        kinds.setdefault(re.sub(r"\d+(?!blocks)", "", described(config)), config)
    return kinds


def shares_with_no_card(chip):
    """Return the configurations that each call runs, since each costs a compile: the best of each
    family, and every kind that no earlier call has had, or if thorough, none of its function."""
    if chip.architecture not in _shares:
        shares, seen = {}, set()
        for make in CALLS:
            function, arrays, options, _ = make(chip)
            kinds, among = one_of_each_kind(function, arrays, options), is_thorough() and function
            best = {type(x): x for x in reversed(kinds.values())}.values()
            shares[make] = [x for y, x in kinds.items() if (among, y) not in seen or x in best]
            seen |= {(among, kind) for kind in kinds}
        _shares[chip.architecture] = shares
    return _shares[chip.architecture]


def check_each(call, chosen):
    function, arrays, options, outputs = call
    for config in chosen:
        for stored, _ in outputs:
            stored.reset()
        function(*arrays, **options, config=config)
        calls.check(outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("make", CALLS)
def test_each_kind_of_configuration(gpu, make):
    call = make(gpu)
    check_each(call, one_of_each_kind(*call[:3]).values())


@pytest.mark.parametrize("make", CALLS)
def test_each_kind_with_no_card(chip, make):
    check_each(make(chip), shares_with_no_card(chip)[make])


def test_those_reach_every_part(target, chip):
    ran = [x for share in shares_with_no_card(chip).values() for x in share]
    for family, parts in PARTS[target].items():
        names = " ".join(described(x) for x in ran if re.match(rf"{family}-\d", str(x)))
        assert [x for x in parts.split() if x not in names] == [], family


def test_the_parts_are_all_that_a_configuration_can_name():
    """So a new flag or choice fails here until some call reaches it."""
    for family in get_args(Config):
        tag = family.__struct_config__.tag
        listed = " ".join(x.get(tag, "") for x in PARTS.values()).split()
        # Only the A100 has such tiles, which test_staged.py and test_targets.py run.
        listed.append("roomy")
        for field in msgspec.structs.fields(family):
            if get_origin(field.type) is Literal:
                assert set(get_args(field.type)) <= set(listed), (tag, field.name)
            elif field.type is bool:
                assert any(x[:4] in field.name for x in listed), (tag, field.name)
