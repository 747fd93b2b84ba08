"""Plans over ranges of sizes."""

from itertools import product

import numpy as np
import pytest

import gemmgen
import gemmgen.cache
from gemmgen import Placeholder, Pointers
from gemmgen.model import terms
from gemmgen.model.facts import facts_of
from gemmgen.model.selection import Sizes
from gemmgen.plans.planned import planned_call
from gemmgen.plans.selecting import wanted_for
from gemmgen.targets.families import sizing
from gemmgen.targets.heuristics.choose import rank


def planned(place, function, *arrays, **options):
    """With a check that it compiles nothing more."""
    plan = gemmgen.plan(function, *arrays, target=place.target, **options)
    kernels = len(gemmgen.cache._kernels)

    def call(*arrays, **options):
        result = plan(*arrays, **options)
        assert len(gemmgen.cache._kernels) == kernels
        return result

    return call


def packed(place, values):
    return place.put(values.astype(place.dtype))


def test_a_strided_plan_holds_every_kernel_that_its_ranges_need(place):
    batch, m, n = range(1, 5), range(0, 700), range(1, 200)
    stand_ins = Placeholder((batch, m, 40), place.dtype), Placeholder((40, n), place.dtype)
    plan = planned(place, gemmgen.gemm, *stand_ins, bias=Placeholder((n,), place.dtype))
    for count, rows, columns in product((1, 4), (0, 1, 65, 699), (1, 2, 64, 199)):
        a, b, bias = (
            place.integers(count, rows, 40),
            place.integers(40, columns),
            place.integers(columns),
        )
        place.check(
            plan(packed(place, a), packed(place, b), bias=packed(place, bias)), a @ b + bias
        )


def test_a_ragged_plan_takes_any_number_of_tokens_and_groups(place):
    tokens, groups = range(1, 3000), range(2, 9)
    stand_ins = [Placeholder(x, place.dtype) for x in ((tokens, 32), (groups, 32, 48))]
    plan = planned(place, gemmgen.gemm_ragged, *stand_ins, Placeholder((groups,), "int32"))
    for rows, count in ((1, 2), (2999, 8), (300, 3)):
        a, b, ends = (
            place.integers(rows, 32),
            place.integers(count, 32, 48),
            [0] * (count - 1) + [rows],
        )
        d = plan(packed(place, a), packed(place, b), place.put(np.array(ends, np.int32)))
        place.check(d, a @ b[-1])


def test_each_group_may_have_its_own_size_in_the_range(place):
    a, b = Placeholder((range(1, 300), 24), place.dtype), Placeholder((24, 16), place.dtype)
    plan = planned(place, gemmgen.gemm_grouped, [a] * 3, [b] * 3)
    right = place.integers(24, 16)
    for rows in ((1, 299, 40), (7, 7, 7)):
        left = [place.integers(m, 24) for m in rows]
        results = plan([packed(place, x) for x in left], [packed(place, right)] * 3)
        for d, x in zip(results, left, strict=True):
            place.check(d, x @ right)
    with pytest.raises(ValueError, match=r"300 is not in the planned range\(1, 300\)"):
        plan(
            [packed(place, place.integers(m, 24)) for m in (1, 300, 2)], [packed(place, right)] * 3
        )


def test_pointers_take_ranges_of_length_and_shape(host):
    addresses, side = Placeholder((range(1, 9),), "int64"), range(2, 50)
    table = Pointers(addresses, "float32", (side, side))
    plan = planned(host, gemmgen.gemm_array, table, table, out=table)
    for count, size in ((1, 49), (8, 2)):
        a, b, d = host.integers(3, count, size, size).astype(np.float32)
        plan(list(a), list(b), out=list(d))
        host.check(d, a @ b)


def test_a_gate_halves_the_range_and_the_batch_may_be_last(host):
    a, b = (
        Placeholder((6, 4, range(2, 9)), "float32"),
        Placeholder((4, range(4, 41, 2), 1), "float32"),
    )
    out = Placeholder((6, range(2, 21), range(2, 9)), "float32")
    options = {"batch_axis": -1, "gate": "halves", "epilogue": lambda gate, up: gate - up}
    plan = planned(host, gemmgen.gemm, a, b, out=out, **options)
    a, b, d = host.integers(6, 4, 5), host.integers(4, 10, 1), np.zeros((6, 5, 5), np.float32)
    plan(packed(host, a), packed(host, b), out=d)
    host.check(d, np.einsum("mkp,kn->mnp", a, b[:, :5, 0] - b[:, 5:, 0]))


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.ones((12, 8), "f4"), r"12 is not in the planned range\(8, 33, 8\)"),
        (np.ones((40, 8), "f4"), "40 is not in"),
        (np.ones((8, 16), "f4").T, r"strides \(1, 16\), but was planned as .* strides \(8, 1\)"),
    ],
)
def test_a_call_outside_the_ranges_is_refused(a, message):
    b = np.ones((8, 8), "f4")
    with pytest.raises(ValueError, match=message):
        gemmgen.plan(gemmgen.gemm, Placeholder((range(8, 33, 8), 8), "float32"), b)(a, b)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((8, range(1, 9)), (8, 8), r"k is range\(1, 9\) in a, but one size in b"),
        ((8, range(1, 9)), (range(2, 9), 8), r"k is range\(1, 9\) in a, but range\(2, 9\) in b"),
        ((range(0), 8), (8, 8), "must rise from 0 or more, and hold a size"),
        ((range(9, 1, -1), 8), (8, 8), "must rise"),
    ],
)
def test_ranges_that_disagree_are_refused(a, b, message):
    with pytest.raises(ValueError, match=message):
        gemmgen.plan(gemmgen.gemm, Placeholder(a, "float32"), Placeholder(b, "float32"))


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize(
    ("batch_axes", "sizes", "message"),
    [
        (1, range(1, 2**31), "span 923521 combinations of powers of two, and the limit is 131072"),
        (4, range(1, 17), "at 16384 sizes, and the limit is 4096"),
    ],
)
def test_too_many_wide_ranges_are_refused(uninstall, target, batch_axes, sizes, message):
    uninstall()
    a = Placeholder((sizes,) * (batch_axes + 2), "float16")
    with pytest.raises(ValueError, match=message):
        gemmgen.plan(gemmgen.gemm, a, a, target=target)


@pytest.mark.parametrize(("batch_axes", "largest"), [(0, 2**31 - 1), (1, 2**18)])
def test_the_widest_ranges_have_kernels(batch_axes, largest):
    a = Placeholder((range(1, largest + 1),) * (batch_axes + 2), "float32")
    routing = wanted_for(planned_call(gemmgen.gemm, (a, a), "cpu", {}))[0].routing
    assert routing.covers(Sizes(largest**batch_axes, largest, largest, largest))


@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942"])
def test_few_kernels_come_near_the_best_estimate_throughout_a_range(target):
    a, b = Placeholder((range(1, 16385), 4096), "bfloat16"), Placeholder((4096, 4096), "bfloat16")
    whole = planned_call(gemmgen.gemm, (a, b), target, {})
    (wanted,) = wanted_for(whole)
    assert len(wanted.recipes) <= 8
    for m in (1, 7, 64, 100, 512, 1000, 4096, 16384):
        problem, (chip, capacity, _) = whole.sketch.problem({"m": m}), whole.machine
        facts = facts_of(problem, capacity, None)
        config = next(
            x
            for x in (
                wanted.recipes[i].config for i in wanted.routing.route(Sizes.of(problem)).kernels
            )
            if all(terms.evaluate(y, facts) for y in sizing(problem.spec, x, chip).conditions)
        )
        cycles = {x.config: x.cycles for x in rank(problem, whole.machine, None)}
        assert cycles[config] <= 1.2 * min(cycles.values())
