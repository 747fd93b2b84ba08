"""Any call, on any target and in any configuration, gives the float64 result and no stray write.

`--hypothesis-profile long` draws more calls, and runs every candidate of each.
`--hypothesis-seed` draws others.
"""

import numpy as np
import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st

from gemmgen.calls import machines
from gemmgen.targets.chip import CpuChip, chips, runs_on_host
from tests.support.depth import is_thorough
from tests.support.drawn.cases import (
    MODES,
    TYPES,
    cases,
    cases_for_hopper,
    cases_that_fold,
    partly_indexed,
    partly_quantized,
    size_lists,
    sizes_that_fold,
)
from tests.support.drawn.operands import DrawnCall
from tests.support.folding import picking
from tests.support.places import Card
from tests.support.products import configs

CARDS = [name for name, chip in chips().items() if not isinstance(chip, CpuChip)]
LEVELS = [name for name, chip in chips().items() if name not in CARDS and runs_on_host(chip)]


def cards_to_play(request):
    only = request.config.getoption("lanes_target")
    return [only] if only else CARDS


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("mode", MODES)
def test_every_element_is_right(request, anywhere, monkeypatch, mode, kind):
    is_card, is_host = isinstance(anywhere, Card), anywhere.architecture == "cpu"
    targets = [None] if is_card else LEVELS if is_host else cards_to_play(request)
    if (MODES.index(mode) + [*TYPES].index(kind) + is_host) % 2 and not (is_card or is_thorough()):
        pytest.skip("the CPU and the lane runner take turns")

    @seed(f"{request.node.name} {request.config.getoption('hypothesis_seed')}")
    @given(
        partly_indexed(partly_quantized(cases(mode, kind))),
        size_lists(512 if is_card else 128),
        st.sampled_from(targets),
        st.integers(0, 2**32),
    )
    def check(case, sizes, target, values):
        anywhere.random, anywhere.target = np.random.default_rng(values), target
        if is_host:
            monkeypatch.setattr(machines, "host_chip", lambda: chips()[target])
        _run([DrawnCall(anywhere, case, each) for each in sizes], anywhere.random)

    check()


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((x, "halves") for x in MODES), *((x, "bytes") for x in MODES if x != "ragged-k")],
)
def test_every_element_is_right_on_hopper(request, hopper, mode, kind):
    """Few of the other test's draws are calls that this family takes."""
    ran = []

    @seed(f"{request.node.name} {request.config.getoption('hypothesis_seed')}")
    @given(
        cases_for_hopper(mode, kind),
        size_lists(512 if isinstance(hopper, Card) else 256),
        st.integers(0, 2**32),
    )
    def check(case, sizes, values):
        hopper.random = np.random.default_rng(values)
        ran.extend(_run([DrawnCall(hopper, case, x) for x in sizes], hopper.random, "hopper"))

    check()
    assert ran


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", TYPES)
def test_every_element_is_right_where_a_factor_is_shared(request, anywhere, kind):
    is_lanes = not isinstance(anywhere, Card) and anywhere.architecture != "cpu"
    targets = st.sampled_from(cards_to_play(request))

    @seed(f"{request.node.name} {request.config.getoption('hypothesis_seed')}")
    @given(cases_that_fold(kind), sizes_that_fold(), targets, st.integers(0, 2**32))
    def check(case, sizes, target, values):
        anywhere.random = np.random.default_rng(values)
        anywhere.target = target if is_lanes else None
        with picking(values % 2):
            _run([DrawnCall(anywhere, case, each) for each in sizes], anywhere.random)

    check()


def _run(calls, random, family=""):
    """Return the configurations that ran."""
    chosen, ran = None, []
    for call in calls:
        if call.is_empty:
            call.run_and_check()
            continue
        legal = configs("", call.function, *call.arrays, **call.options)
        if not (legal := [x for x in legal if str(x).startswith(family)]):
            continue
        chosen = chosen or _some_of(legal, random)
        for config in (x for x in legal if x in chosen):
            note(str(config))
            call.run_and_check(config=config)
            ran.append(config)
    return ran


def _some_of(legal, random):
    """Each costs a compile. A family with few candidates is as likely as one with many."""
    if is_thorough():
        return legal
    families = [[x for x in legal if type(x) is kind] for kind in dict.fromkeys(map(type, legal))]
    family = families[random.integers(len(families))]
    return [family[random.integers(len(family))]]
