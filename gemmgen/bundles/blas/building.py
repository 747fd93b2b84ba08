"""Compiles a BLAS for its targets, and writes it as a bundle."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gemmgen.bundles import folder as folders
from gemmgen.bundles.blas.files import blas_files
from gemmgen.bundles.blas.selecting import Shape, chosen
from gemmgen.bundles.blas.variants import Variant, letters_on, variants
from gemmgen.bundles.building import as_object, compiled_kernels, finish, stored_kernel
from gemmgen.bundles.manifest import PlanEntry, SelectionEntry
from gemmgen.calls.machines import machine_like
from gemmgen.compiler.messages import Recipe
from gemmgen.model.kernel import Kernel
from gemmgen.model.selection import Held, Routing, Sizes
from gemmgen.model.terms import equal, fact
from gemmgen.targets.chip import Chip, CpuChip


class VariantKernels(NamedTuple):
    """A variant's kernels for one target, each with the one shape that it is for, if any."""

    variant: Variant
    routing: Routing
    kernels: list[tuple[Recipe, Shape | None]]


def write_blas(
    letters: Sequence[str],
    chips: Sequence[Chip],
    shapes: Sequence[Shape],
    max_workspace: int | None,
    folder: str | os.PathLike[str],
) -> list[VariantKernels]:
    """Writes a BLAS for these types and chips, and returns its kernels.

    Its plans are for C alone, which spares the compile of each CPU kernel for Python.
    """
    path = folders.path_of(folder)
    folders.check_replaceable(path)
    wanted = [x for chip in chips for x in wanted_on(chip, letters, shapes, max_workspace)]
    compiled = compiled_kernels([recipe for x in wanted for recipe, _ in x.kernels])
    files, selections = dict[str, bytes](), defaultdict(list)
    for variant, routing, kernels in wanted:
        held = (_held(recipe, compiled[recipe], shape) for recipe, shape in kernels)
        entries = tuple(stored_kernel(routing.target, x, files, "blas") for x in held)
        selections[variant].append(SelectionEntry(routing, entries))
    plans = {x: PlanEntry(x.sketch(), None, tuple(each)) for x, each in selections.items()}
    objects = {name: x for name, x in files.items() if name.endswith(".o")}
    finish(path, objects | blas_files(plans, files), {})
    return wanted


def wanted_on(
    chip: Chip, letters: Sequence[str], shapes: Sequence[Shape], max_workspace: int | None
) -> Iterator[VariantKernels]:
    """The kernels of each variant for one chip.

    A card takes no workspace, so that a call allocates nothing, and a graph can capture it.
    """
    machine, is_a_card = machine_like(chip), not isinstance(chip, CpuChip)
    limit = 0 if is_a_card else max_workspace
    # A row-major call has m and n the other way round.
    turned = [] if is_a_card else [(n, m, k) for m, n, k in shapes]
    shapes = list(dict.fromkeys([*shapes, *turned]))
    for letter in (x for x in letters_on(is_a_card) if x in letters):
        for variant, any_size, exact in variants(letter, is_a_card):
            choices, routes = chosen(variant, machine, limit, any_size, shapes * exact)
            spec = variant.problem().spec
            recipes = [Recipe(spec, x.config, chip.name) for x in choices]
            kernels = [(as_object(x) or x, y.shape) for x, y in zip(recipes, choices, strict=True)]
            if kernels:
                routing = Routing(chip.name, spec, Sizes(0, 0, 0, 0), routes)
                yield VariantKernels(variant, routing, kernels)


def _held(recipe: Recipe, kernel: Kernel, shape: Shape | None) -> Held:
    sizes = (equal(fact(axis), size) for axis, size in zip("mnk", shape or (), strict=False))
    needs = tuple(dict.fromkeys((*sizes, *kernel.interface.preconditions)))
    own = replace(kernel, interface=replace(kernel.interface, preconditions=needs))
    return Held(str(recipe.config), own, kernel.binary if recipe.packaging == "object" else None)
