"""Finds a call's kernel: in a loaded bundle, in the cache, or from the compiler."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from gemmgen import cache, records
from gemmgen.arrays.array import Device
from gemmgen.calls.machines import targets_of
from gemmgen.calls.prepared import Prepared, first_to_fit, prepare
from gemmgen.compiler.messages import Recipe
from gemmgen.model.config import Config
from gemmgen.model.errors import ArgumentError, NoCompilerError
from gemmgen.model.problem import Problem
from gemmgen.model.selection import Selection, Sizes
from gemmgen.targets.heuristics.choose import Machine, candidates, rank

# Outside the sizes that it was built for, a bundle's kernel may be this much slower by estimate.
_SLOWDOWN_THAT_SPARES_A_COMPILE = 1.25

_bundles: dict[str, Sequence[Selection]] = {}
on_new_choices: list[Callable[[], None]] = []
"""Called when a bundle or a tuning record may have changed which kernel a call gets."""


def add_bundle(name: str, selections: Sequence[Selection]) -> None:
    """Later bundles go before earlier ones."""
    _bundles.pop(name, None)
    _bundles[name] = selections
    forget_choices()


def forget_choices() -> None:
    prepared_for.cache_clear()
    for forget in on_new_choices:
        forget()


def choose(problem: Problem, machine: Machine, pinned: str | None, limit: int | None) -> Config:
    legal = {str(config): config for config in candidates(problem, machine, limit)}
    if pinned is not None and pinned not in legal:
        raise ArgumentError(
            f"config is {pinned!r}; this problem's candidates are {', '.join(legal)}"
        )
    name = pinned or records.winner(problem, machine, limit)
    return legal.get(name) or next(iter(legal.values()))


@lru_cache(maxsize=1024)
def prepared_for(
    problem: Problem, device: Device, machine: Machine, pinned: str | None, limit: int | None
) -> Prepared:
    loaded = [x for bundle in reversed(list(_bundles.values())) for x in bundle]
    usable = usable_among(loaded, problem, device)

    def first(selections: Iterable[Selection], names: Sequence[str] | None) -> Prepared | None:
        held = [x for selection in selections for x in selection.in_order(problem)]
        if names is not None:
            every = [x for selection in selections for x in selection.kernels]
            held = [x for name in names for x in every if x.config == name]
        return first_to_fit((x.kernel for x in held), problem, machine.capacity, limit)

    if pinned:
        found = first(usable, [pinned])
    else:
        found = first([x for x in usable if x.routing.covers(Sizes.of(problem))], None)
        if usable and not found:
            found = first(usable, _near_the_best(problem, machine, limit))
    if found:
        return found
    recipe = Recipe(problem.spec, choose(problem, machine, pinned, limit), machine.chip.name)
    try:
        return prepare(cache.kernel_for(recipe), problem, machine.capacity, limit)
    except NoCompilerError as error:
        if not pinned and (found := first(usable, None)):
            return found
        raise NoCompilerError(f"{_missing(recipe, loaded, device)}, and {error}") from None


def usable_among(
    selections: Sequence[Selection], problem: Problem, device: Device
) -> list[Selection]:
    """The selections for this problem that the device runs, those of the newest target first."""
    alike = [x for x in selections if x.routing.spec == problem.spec]
    targets = targets_of(device) if alike else []
    return [x for target in targets for x in alike if x.routing.target == target]


def _near_the_best(problem: Problem, machine: Machine, limit: int | None) -> list[str]:
    ranked = rank(problem, machine, limit)
    slowest = ranked[0].cycles * _SLOWDOWN_THAT_SPARES_A_COMPILE
    return [str(x.config) for x in ranked if x.cycles <= slowest]


def _missing(recipe: Recipe, loaded: Sequence[Selection], device: Device) -> str:
    if not _bundles:
        return f"no bundle is loaded with a {recipe.target} kernel for {recipe.spec}"
    bundles = " and ".join(_bundles)
    targets = sorted({x.routing.target for x in loaded if x.routing.spec == recipe.spec})
    if targets and not set(targets) & set(targets_of(device)):
        return (
            f"the kernels in {bundles} for this call are for {', '.join(targets)},"
            f" but {device} is {recipe.target}"
        )
    return f"there is no {recipe.target} kernel {recipe.config} in {bundles} for {recipe.spec}"
