"""Finds a call's kernel: in a loaded bundle, in the cache, or from the compiler."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import le

from gemmgen import cache, records
from gemmgen.arrays.array import Device
from gemmgen.calls import repeats
from gemmgen.calls.folding import forms_of
from gemmgen.calls.machines import targets_of
from gemmgen.calls.prepared import Prepared, first_to_fit, prepare
from gemmgen.calls.simplest import forms_in_order, held_form
from gemmgen.compiler.messages import Recipe
from gemmgen.model.config import Config
from gemmgen.model.errors import ArgumentError, Error, NoCompilerError
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.recorded import cached_unless_recorded
from gemmgen.model.selection import Routing, Selection, Sizes
from gemmgen.targets.heuristics.choose import Machine, candidates, offered, route

# Outside the sizes that it was built for, a bundle's kernel may be this much slower by estimate.
_SLOWDOWN_THAT_SPARES_A_COMPILE = 1.25

_bundles: dict[str, Sequence[Selection]] = {}
_planned: dict[int | None, dict[tuple[Routing, tuple[Alignment, ...]], Selection]] = {}
"""What plans over ranges have compiled, by their limit on the workspace."""
on_new_choices: list[Callable[[], None]] = []
"""Called when a bundle, a plan or a tuning record may have changed which kernel a call gets."""


def add_bundle(name: str, selections: Sequence[Selection]) -> None:
    """Makes a bundle's kernels available to calls, before those of earlier bundles."""
    _bundles.pop(name, None)
    _bundles[name] = selections
    forget_choices()


def add_planned(selection: Selection, alignments: tuple[Alignment, ...], limit: int | None) -> None:
    """Makes a plan's kernels available to calls within its sizes that are no less aligned."""
    _planned[limit] = _planned.get(limit, {}) | {(selection.routing, alignments): selection}
    forget_choices()


def forget_choices() -> None:
    prepared_for.cache_clear()  # type: ignore[attr-defined]
    for forget in on_new_choices:
        forget()


repeats.on_a_repeated_shape.append(forget_choices)


def choose(problem: Problem, machine: Machine, pinned: str | None, limit: int | None) -> Config:
    name = pinned or records.winner(problem, machine, limit)
    for config in offered(problem, machine, limit) if name else ():
        if str(config) == name:
            return config
    if pinned is not None:
        legal = ", ".join(map(str, candidates(problem, machine, limit)))
        raise ArgumentError(f"config is {pinned!r}; this problem's candidates are {legal}")
    return next(offered(problem, machine, limit))


def held_for(
    problem: Problem,
    machine: Machine,
    limit: int | None,
    selections: Sequence[Selection],
    names: Iterable[str] = (),
    follows_routes: bool = True,
) -> Prepared | None:
    """The first held kernel to fit: of those with the `names`, and then of those on its routes."""
    every = [x for selection in selections for x in selection.kernels]
    named = (x for name in names for x in every if x.config == name)
    routed = (x for selection in selections if follows_routes for x in selection.in_order(problem))
    return first_to_fit((x.kernel for x in chain(named, routed)), problem, machine.capacity, limit)


@cached_unless_recorded(1024)
def prepared_for(
    problem: Problem, device: Device, machine: Machine, pinned: str | None, limit: int | None
) -> Prepared:
    """The kernel for a call as given. A bundle serves whichever form of it was built."""
    loaded = [x for bundle in reversed(list(_bundles.values())) for x in bundle]
    usable = usable_among(loaded, device)
    if not pinned and (found := _covered(forms_of(problem), usable, machine, limit)):
        return found
    problem, *_ = forms = forms_in_order(problem, machine, pinned, limit)
    if bundled := [x for x in usable if x.routing.spec == problem.spec]:
        names = [pinned] if pinned else _near_the_best(problem, machine, limit)
        if found := held_for(problem, machine, limit, bundled, names, follows_routes=False):
            return found
    recipe = Recipe(problem.spec, choose(problem, machine, pinned, limit), machine.chip.name)
    planned = usable_among([] if pinned else _planned_for(forms, limit), device)
    is_usual = planned and not records.winner(problem, machine, limit)
    if is_usual and (found := _covered(forms, planned, machine, limit, [str(recipe.config)])):
        return found
    try:
        kernel = cache.kernel_for(recipe)
        kernel = kernel if pinned else _for_a_repeated_shape(kernel, recipe, problem)
        return prepare(kernel, problem, machine.capacity, limit)
    except NoCompilerError as error:
        form, bundled = held_form(forms, usable)
        if not pinned and (found := held_for(form, machine, limit, bundled)):
            return found
        raise NoCompilerError(f"{_missing(recipe, loaded, device)}, and {error}") from None


def _for_a_repeated_shape(kernel: Kernel, recipe: Recipe, problem: Problem) -> Kernel:
    """The kernel for this exact shape, if it has repeated and that compiles; or else `kernel`."""
    if config := repeats.exact_config(kernel, problem):
        with suppress(Error):
            return cache.kernel_for(Recipe(recipe.spec, config, recipe.target))
    return kernel


def usable_among(selections: Sequence[Selection], device: Device) -> list[Selection]:
    """The selections that the device runs, those of the newest target first."""
    targets = targets_of(device) if selections else []
    return [x for target in targets for x in selections if x.routing.target == target]


def _planned_for(forms: Sequence[Problem], limit: int | None) -> list[Selection]:
    """The plans' selections that suit one of the forms.

    A less aligned call is left out, since it would get only a plan's slow last resort.
    """
    return [
        selection
        for (routing, least), selection in _planned.get(limit, {}).items()
        if any(
            x.spec == routing.spec and all(map(le, chain(*least), chain(*x.alignments)))
            for x in forms
        )
    ]


def _covered(
    forms: Sequence[Problem],
    selections: Sequence[Selection],
    machine: Machine,
    limit: int | None,
    names: Iterable[str] = (),
) -> Prepared | None:
    """A kernel that was planned for the sizes of one of the forms."""
    form, held = held_form(forms, selections)
    is_covered = held and held[0].routing.covers(Sizes.of(form))
    return held_for(form, machine, limit, held, names) if is_covered else None


def _near_the_best(problem: Problem, machine: Machine, limit: int | None) -> list[str]:
    ranked = list(route(problem, machine, limit))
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
