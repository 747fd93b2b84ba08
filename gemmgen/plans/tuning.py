"""Times a plan's candidates, rejects the wrong ones, and records the fastest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import msgspec

from gemmgen import cache, records
from gemmgen.arrays.array import Device
from gemmgen.calls.lookup import forget_choices
from gemmgen.calls.machines import device_for, machine_of
from gemmgen.calls.prepared import prepare
from gemmgen.calls.simplest import simplest
from gemmgen.measure.placed import copies_of
from gemmgen.measure.scratch import Filling, Scratch
from gemmgen.measure.timing import Timer
from gemmgen.measure.verify import differs_from, verify
from gemmgen.model.config import Config
from gemmgen.model.errors import Error
from gemmgen.model.problem import Problem
from gemmgen.plans.planned import PlannedCall
from gemmgen.sketches.extents import Values
from gemmgen.sketches.samples import cells
from gemmgen.targets.heuristics.choose import candidates

# More than a card's L2 or a socket's L3 holds, as an application's other work would evict.
_ROTATING_BYTES = 128 * 2**20
_SECONDS_IN_A_ROUND = 0.01
_MOST_CALLS_IN_A_ROUND = 200
_MOST_COPIES = 8
_ROUNDS = 7
_SLOWDOWN_THAT_ENDS_A_TRIAL = 1.5


class Trial(NamedTuple):
    """One candidate's time for a call, or the `fault` for which it was rejected."""

    config: Config
    seconds: float = float("inf")
    fault: str | None = None


Report = Callable[[Problem, Sequence[Trial]], None]


def tuned(
    planned: PlannedCall,
    report: Report = lambda problem, trials: None,
    device: Device | None = None,
) -> PlannedCall:
    """Times the candidates, records the fastest, and returns the call with that one.

    Ranges are tuned at the sizes that their kernels are chosen at. `report` hears of each.
    """
    device = device or device_for(planned.machine.chip)
    sketch = planned.sketch.unpinned
    machine = machine_of(device)._replace(chip=planned.machine.chip)

    def form(sizes: Values) -> Problem:
        given = sketch.problem(sizes)
        return given if planned.edited_ir else simplest(given, machine, planned.max_workspace)

    config = planned.config
    planned = replace(planned, sketch=sketch, machine=machine, problem=form({}))
    samples = {form(x): x for cell in cells(sketch.ranges) for x in cell.samples}
    for problem, sizes in samples.items():
        if problem.is_empty or (planned.edited_ir and problem != planned.problem):
            continue
        trials = sorted(_trials(planned, problem, sizes, device), key=lambda x: x.seconds)
        report(problem, trials)
        best = trials[0]
        if best.fault:
            raise Error(f"every candidate was rejected; {best.config}: {best.fault}")
        config = best.config if problem == planned.problem else config
        if planned.edited_ir is None:
            records.store(problem, machine, planned.max_workspace, str(best.config), best.seconds)
            forget_choices()
    return replace(planned, config=config)


def _trials(planned: PlannedCall, problem: Problem, sizes: Values, device: Device) -> list[Trial]:
    limit = planned.max_workspace
    # The plan's own goes first: no other statement of an edited kernel's result exists.
    configs = sorted(candidates(problem, planned.machine, limit), key=lambda x: x != planned.config)
    scratch = Scratch(planned.sketch, sizes, Filling("rand_int"))
    recipes = [
        msgspec.structs.replace(planned.recipe, spec=problem.spec, config=x) for x in configs
    ]
    copies = copies_of(scratch, device, _ROTATING_BYTES, _MOST_COPIES)
    rejected, timers, right = [], {}, None
    for recipe, kernel in cache.kernels_for(recipes).items():
        if isinstance(kernel, Error):
            rejected.append(Trial(recipe.config, fault=str(kernel)))
            continue
        prepared = prepare(kernel, problem, planned.machine.capacity, limit)
        results = copies[0].results(prepared)
        # Small integers have exact sums, so most candidates agree to the bit.
        fault = differs_from(scratch, results, right) if right else None
        if planned.edited_ir is None and (fault or not right):
            fault = verify(scratch, results).fault
        if fault:
            rejected.append(Trial(recipe.config, fault=fault))
            continue
        right = right or results
        calls = int(_SECONDS_IN_A_ROUND / Timer(copies, prepared, 1).seconds_for_each()) + 1
        timers[recipe.config] = Timer(copies, prepared, min(calls, _MOST_CALLS_IN_A_ROUND))
    return _race(timers) + rejected


def _race(timers: dict[Config, Timer]) -> list[Trial]:
    """Times the candidates in turns, so that a change of clock speed falls on all alike."""
    times: dict[Config, list[float]] = {config: [] for config in timers}
    for turn in range(_ROUNDS if timers else 0):
        for config, timer in timers.items():
            times[config].append(timer.seconds_for_each())
        slowest = min(map(min, times.values())) * _SLOWDOWN_THAT_ENDS_A_TRIAL
        timers = {x: timer for x, timer in timers.items() if not turn or min(times[x]) <= slowest}
    return [Trial(config, median(seconds)) for config, seconds in times.items()]
