"""Brings the contents of a bundle of an earlier format up to the present one."""

from collections.abc import Callable

from msgspec.structs import replace

from gemmgen.bundles.manifest import Contents, SelectionEntry
from gemmgen.model.terms import fact, is_at_most
from gemmgen.targets.wide_sums import LONGEST_NARROW_SUM


def upgraded(contents: Contents, stored_format: int) -> Contents:
    for upgrade in _UPGRADES[stored_format - 1 :]:
        plans = {
            name: replace(plan, selections=tuple(map(upgrade, plan.selections)))
            for name, plan in contents.plans.items()
        }
        contents = replace(contents, plans=plans)
    return contents


def _from_format_1(selection: SelectionEntry) -> SelectionEntry:
    """Its int8 kernels all sum in 32 bits, and do not say so. The bound is on the average k, so
    that no call is lost whose sums were all short enough."""
    if not selection.routing.spec.has_exact_sums:
        return selection
    is_short = is_at_most(fact("k"), LONGEST_NARROW_SUM)
    kernels = (
        replace(
            x, interface=replace(x.interface, preconditions=(*x.interface.preconditions, is_short))
        )
        for x in selection.kernels
    )
    return replace(selection, kernels=tuple(kernels))


_UPGRADES: list[Callable[[SelectionEntry], SelectionEntry]] = [_from_format_1]
