"""Runs one strided product under chosen configurations, and checks each exactly."""

import re

import pytest

import gemmgen
from gemmgen.model.facts import facts_of
from gemmgen.model.terms import evaluate, evaluate_in_turn
from gemmgen.plans.planned import planned_call
from gemmgen.runtime.cards import present_cards
from gemmgen.targets.families import sizing
from gemmgen.targets.heuristics.choose import candidates


def configs(pattern, function, *arrays, target=None, **options):
    """The candidates whose printed form matches, without compiling any."""
    planned = planned_call(function, arrays, target, options)
    found = candidates(planned.problem, planned.machine, options.get("max_workspace"))
    matching = [config for config in found if re.search(pattern, str(config))]
    if not matching and pattern == "hopper" and planned.machine.chip.name != "sm_90a":
        pytest.skip("not a Hopper card")
    assert matching, list(map(str, found))
    return matching


def derived_fields(planned):
    """The grids, which need no compiling either."""
    problem, (chip, capacity, _) = planned.problem, planned.machine
    facts = facts_of(problem, capacity, planned.max_workspace)
    conditions, derived = sizing(problem.spec, planned.config, chip)
    assert all(evaluate(x, facts) for x in conditions)
    return evaluate_in_turn(derived.items(), facts)


def each_family(function, *arrays, **options):
    """On a real card every candidate. Elsewhere, where compiling is dear, each family's first."""
    found = configs("", function, *arrays, **options)
    if present_cards():
        return found
    return list({type(config): config for config in reversed(found)}.values())


def check_product(place, pattern, dtype, shape, layouts=({}, {}, {}), most=1, **options):
    """`layouts` are those of A, B and the output. At `most` so many configurations are run."""
    *batch, m, n, k = shape
    a, b = place.numbers(dtype, *batch, m, k), place.numbers(dtype, *batch, k, n)
    left, right = place.input(a, dtype, **layouts[0]), place.input(b, dtype, **layouts[1])
    expected, out_dtype = a @ b, options.get("out_dtype", dtype)
    stand_in = place.output(expected.shape, out_dtype, **layouts[2]).array
    for config in configs(pattern, gemmgen.gemm, left, right, out=stand_in, **options)[:most]:
        d = place.output(expected.shape, out_dtype, **layouts[2])
        gemmgen.gemm(left, right, out=d.array, config=config, **options)
        d.check(expected)
