"""Compiles plans for their targets, and writes them as a bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gemmgen import cache
from gemmgen.bundles import folder as folders
from gemmgen.bundles import manifest
from gemmgen.bundles.c.files import c_files, linked_under
from gemmgen.bundles.c.names import check_names
from gemmgen.bundles.manifest import KernelEntry, PlanEntry, SelectionEntry, checksum
from gemmgen.bundles.standalone import standalone_recipe
from gemmgen.compiler.messages import Recipe
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, Error
from gemmgen.model.kernel import Kernel
from gemmgen.model.selection import Held, Selection
from gemmgen.plans.plan import Plan
from gemmgen.plans.planned import PlannedCall
from gemmgen.plans.selecting import Wanted, wanted_for
from gemmgen.targets.chip import CpuChip, CudaChip, RocmChip, chip_named

_SUFFIXES = {CpuChip: "vmfb", CudaChip: "ptx", RocmChip: "hsaco"}


class Part(NamedTuple):
    """A plan for one target, or for all that it has `bundled` kernels for."""

    planned: PlannedCall
    bundled: Sequence[Selection] = ()


def build(
    plans: Mapping[str, Plan | Sequence[Plan]] | Sequence[Plan], folder: str | os.PathLike[str]
) -> None:
    """Compile plans into a bundle: a folder that `gemmgen.load` opens, with C that needs no Python.

    Building needs no GPU, whatever the plans' targets. A build that fails changes nothing.

    Args:
        plans: A dict from names, which are C identifiers, to plans. A name may have a list of
            plans, which are one call planned for several targets. The plans of a plain list are
            called `gemm_0`, `gemm_1` and so on.
        folder: Where to write. It must be new, empty, or an earlier bundle with no file added or
            changed. That one is replaced, and the folder keeps its mode.

    Returns:
        None.

    Raises:
        gemmgen.Error: A plan or a name is wrong, a file in the folder would be lost, a kernel does
            not compile, or the folder cannot be written.

    Example:
        >>> import os
        >>> import tempfile
        >>> import gemmgen
        >>> a = gemmgen.Placeholder((8, 8), "float32")
        >>> square = gemmgen.plan(gemmgen.gemm, a, a, target="cpu")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gemmgen.build({"square": square}, folder)
        ...     list(gemmgen.load(folder)), "bundle.h" in os.listdir(folder)
        (['square'], True)
    """
    if isinstance(plans, Sequence) and not isinstance(plans, str):
        plans = {f"gemm_{number}": each for number, each in enumerate(plans)}
    if not isinstance(plans, Mapping):
        raise ArgumentTypeError(f"plans is {plans!r}; it must be a list of plans, or a dict")
    parts = {}
    for name, given in plans.items():
        each: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if not each or not all(isinstance(x, Plan) for x in each):
            raise ArgumentTypeError(f"{name} is {given!r}; it must be a plan, or a list of plans")
        parts[name] = [Part(x._planned, x._bundled) for x in each]
    write_bundle(parts, folder)


def write_bundle(
    parts: Mapping[str, Sequence[Part]], folder: str | os.PathLike[str], with_vmfb: bool = False
) -> manifest.Contents:
    path = folders.path_of(folder)
    _check(parts)
    folders.check_replaceable(path)
    unbuilt = {name: [x.planned for x in each if not x.bundled] for name, each in parts.items()}
    wanted = {name: [y for x in each for y in wanted_for(x)] for name, each in unbuilt.items()}
    modules = {
        f"{name}.{x.machine.chip.name}.vmfb": standalone_recipe(name, x)
        for name, each in unbuilt.items()
        for x in each
        if with_vmfb and isinstance(x.machine.chip, CpuChip)
    }
    recipes = [x for each in wanted.values() for one in each for x in one.recipes]
    compiled = compiled_kernels(
        [*recipes, *filter(None, map(as_object, recipes)), *modules.values()]
    )

    files = {x: compiled[y].binary for x, y in modules.items()}
    entries = {}
    for name, each in parts.items():
        selections = [_selection(x, compiled) for x in wanted[name]]
        selections += [x for part in each for x in part.bundled]
        first = each[0].planned
        stored = tuple(_stored(x, files, " ".join(parts)) for x in selections)
        entries[name] = PlanEntry(first.sketch, first.edited_ir, stored)
    return finish(path, files | c_files(entries, files), entries)


def finish(
    path: Path, files: Mapping[str, bytes], entries: dict[str, PlanEntry]
) -> manifest.Contents:
    """Writes the files, with their manifest."""
    # With no such file, Git on Windows would change line ends, and so checksums.
    files = {".gitattributes": b"* -text\n", **files}
    contents = manifest.Contents({x: checksum(files[x]) for x in sorted(files)}, entries)
    folders.write(path, files | {manifest.NAME: manifest.encoded(contents)})
    return contents


def _check(parts: Mapping[str, Sequence[Part]]) -> None:
    if not parts:
        raise ArgumentError("there are no plans to build")
    check_names(list(parts))
    for name, each in parts.items():
        calls = [(x.planned.sketch.unpinned, x.planned.edited_ir) for x in each]
        if any(x != calls[0] for x in calls):
            raise ArgumentError(f"the plans of {name} differ in more than their targets")
        targets = [
            target
            for planned, bundled in each
            for target in {x.routing.target for x in bundled} or {planned.machine.chip.name}
        ]
        for target in (x for x in targets if targets.count(x) > 1):
            raise ArgumentError(f"{name} has two plans for {target}")


def as_object(recipe: Recipe) -> Recipe | None:
    """The recipe for a CPU kernel's object file, which C links; None for a GPU's kernel."""
    is_cpu = isinstance(chip_named(recipe.target), CpuChip)
    return msgspec.structs.replace(recipe, packaging="object") if is_cpu else None


def compiled_kernels(recipes: Sequence[Recipe]) -> dict[Recipe, Kernel]:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Compiling", total=len(set(recipes)))
        outcomes = cache.kernels_for(recipes, lambda: bar.advance(task))
    kernels = {}
    for recipe, outcome in outcomes.items():
        if isinstance(outcome, Error):
            raise type(outcome)(f"{recipe.config} for {recipe.target}: {outcome}")
        kernels[recipe] = outcome
    return kernels


def _selection(wanted: Wanted, compiled: Mapping[Recipe, Kernel]) -> Selection:
    held = (
        Held(
            str(x.config),
            compiled[x],
            compiled[linked].binary if (linked := as_object(x)) else None,
        )
        for x in wanted.recipes
    )
    return Selection(wanted.routing, tuple(held))


def _stored(selection: Selection, files: dict[str, bytes], bundle: str) -> SelectionEntry:
    """A selection's entry in the manifest. Its binaries are added to the `files`."""
    target = selection.routing.target
    entries = (stored_kernel(target, x, files, bundle) for x in selection.kernels)
    return SelectionEntry(selection.routing, tuple(entries))


def stored_kernel(target: str, held: Held, files: dict[str, bytes], bundle: str) -> KernelEntry:
    config, kernel, object_file = msgspec.structs.astuple(held)
    stem = f"{target}/{checksum(kernel.binary)[:16]}"
    binary = f"{stem}.{_SUFFIXES[type(chip_named(target))]}"
    files[binary] = kernel.binary
    if object_file:
        files[f"{stem}.o"] = linked_under(object_file, bundle + stem)
    return KernelEntry(config, binary, f"{stem}.o" if object_file else None, kernel.interface)
