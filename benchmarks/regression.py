"""Finds the costs whose estimates best explain a machine's timings, and judges costs by them.

Only ratios within a problem decide a choice, so each problem has a clock of its own. Costs move by
factors, and are held toward where they start: one that no timing bears on stays as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.result import Sample
from gemmgen.targets.costs import Costs
from gemmgen.targets.heuristics.choose import Machine, candidates, case_of, cycles_of, rank

# Estimates within about this share of each other count as a toss-up, which makes regret smooth.
_TOSS_UP = 0.04
# Errors and regrets count by their squares up to these, and then linearly.
_USUAL_ERROR, _USUAL_REGRET = 0.1, 0.02
_WEIGHT_OF_ERRORS = 5
# Doubling a cost must spare one problem about 2% of its time.
_WEIGHT_OF_THE_START = 0.04
_MOST_STEPS, _LEAST_GAIN = 10, 0.005
_NUDGE, _LARGEST_MOVE = 0.01, 1.0
_DAMPINGS = (0.0, 0.1, 1.0, 10.0)

Key = tuple[str, str]
"""A cost's table, which is a family's name or empty, and its own name."""


class Score(NamedTuple):
    """A regret is the chosen candidate's time over the fastest's, less 1. `error` is the mean by
    which an estimate's logarithm is off, within its problem. In `untimed` problems the choice was
    not timed, and the next in rank stands for it."""

    mean_regret: float
    worst_regret: float
    error: float
    untimed: int


def score(samples: Sequence[Sample], machine: Machine, costs: Costs) -> Score:
    regrets, errors, untimed = [], [], 0
    for sample in samples:
        ranked = rank(sample.problem, machine, None, costs)
        timed = [x for x in ranked if str(x.config) in sample.seconds]
        seconds = np.array([sample.seconds[str(x.config)] for x in timed])
        ratios = np.log([x.cycles for x in timed] / seconds)
        regrets.append(seconds[0] / seconds.min() - 1)
        errors.append(np.abs(ratios - ratios.mean()).mean())
        untimed += timed[0] != ranked[0]
    return Score(float(np.mean(regrets)), float(max(regrets)), float(np.mean(errors)), untimed)


def flattened(costs: Costs) -> dict[Key, float]:
    own = msgspec.to_builtins(costs)
    tables = {name: own.pop(name) for name in list(own) if isinstance(own[name], dict)}
    return {(table, x): y for table, each in ({"": own} | tables).items() for x, y in each.items()}


def with_values(like: Costs, values: dict[Key, float]) -> Costs:
    tables: dict[str, Any] = {}
    for (table, name), value in values.items():
        (tables.setdefault(table, {}) if table else tables)[name] = float(value)
    return msgspec.convert(tables, type(like))


def fit(samples: Sequence[Sample], machine: Machine, start: Costs) -> Costs:
    """Damped Gauss-Newton steps in the costs' logarithms. The result has four digits."""
    model, first = _Model(samples, machine, start), flattened(start)

    def values(moves: np.ndarray) -> dict[Key, float]:
        return {key: first[key] * np.exp(x) for key, x in zip(first, moves, strict=True)}

    def residuals(moves: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        return np.concatenate([model.residuals(estimates), _WEIGHT_OF_THE_START**0.5 * moves])

    def loss(moves: np.ndarray) -> float:
        estimates = model.estimates(with_values(start, values(moves)))
        return float(np.square(residuals(moves, estimates)).sum())

    moves = np.zeros(len(first))
    for _ in range(_MOST_STEPS):
        estimates = model.estimates(with_values(start, values(moves)))
        here, slopes = residuals(moves, estimates), []
        for (table, _), nudged in zip(first, moves + _NUDGE * np.eye(len(first)), strict=True):
            changed = model.estimates(with_values(start, values(nudged)), table, estimates)
            slopes.append((residuals(nudged, changed) - here) / _NUDGE)
        least, moves = _best_step(loss, moves, np.array(slopes), here)
        if least > (1 - _LEAST_GAIN) * (here @ here):
            break
    return with_values(start, {key: float(f"{x:.4g}") for key, x in values(moves).items()})


def _best_step(
    loss: Callable[[np.ndarray], float], moves: np.ndarray, slopes: np.ndarray, here: np.ndarray
) -> tuple[float, np.ndarray]:
    tried = [(float(here @ here), moves)]
    for damping in _DAMPINGS:
        step = np.linalg.solve(slopes @ slopes.T + damping * np.eye(len(moves)), slopes @ here)
        moved = moves - step.clip(-_LARGEST_MOVE, _LARGEST_MOVE)
        tried.append((loss(moved), moved))
    return min(tried, key=lambda x: x[0])


class _Model:
    """Every timed candidate of every problem, end to end. Times and estimates are logarithms."""

    def __init__(self, samples: Sequence[Sample], machine: Machine, costs: Costs) -> None:
        found = [
            (number, config)
            for number, sample in enumerate(samples)
            for config in candidates(sample.problem, machine, None)
            if str(config) in sample.seconds
        ]
        cases = [case_of(x.problem, machine, None, costs) for x in samples]
        self._timed = [(cases[number], config) for number, config in found]
        self._families = np.array([config.__struct_config__.tag for _, config in found])
        _, self._starts, self._problems = np.unique(
            [number for number, _ in found], return_index=True, return_inverse=True
        )
        times = np.log([samples[number].seconds[str(config)] for number, config in found])
        self._slowdowns = self._over_the_least(times)
        # An error matters less, the slower its candidate is.
        self._weights = self._as_shares(np.exp(-self._slowdowns))

    def estimates(
        self, costs: Costs, family: str = "", others: np.ndarray | None = None
    ) -> np.ndarray:
        """With a `family`, only its candidates are estimated, and the rest are as in `others`."""
        found = np.zeros(len(self._timed)) if others is None else others.copy()
        for i in np.flatnonzero((self._families == family) | (not family)):
            case, config = self._timed[i]
            found[i] = np.log(cycles_of(case._replace(costs=costs), config))
        return found

    def residuals(self, estimates: np.ndarray) -> np.ndarray:
        """Each problem's expected regret, and each candidate's error."""
        chances = self._as_shares(np.exp(-self._over_the_least(estimates) / _TOSS_UP))
        regrets = self._sums(chances * self._slowdowns)
        errors = estimates - self._slowdowns
        errors -= self._sums(self._weights * errors)[self._problems]
        errors /= (1 + (errors / _USUAL_ERROR) ** 2) ** 0.25
        weighted = errors * np.sqrt(_WEIGHT_OF_ERRORS * self._weights)
        return np.concatenate([regrets / np.sqrt(regrets + _USUAL_REGRET), weighted])

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts)

    def _as_shares(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values / self._sums(values)[self._problems])

    def _over_the_least(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values - np.minimum.reduceat(values, self._starts)[self._problems])
