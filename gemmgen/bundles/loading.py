"""Opens a bundle."""

import os
from pathlib import Path

import msgspec

from gemmgen.bundles import manifest
from gemmgen.bundles.folder import path_of, read_whole
from gemmgen.bundles.manifest import Contents, PlanEntry, SelectionEntry, checksum
from gemmgen.bundles.upgrades import UPGRADES
from gemmgen.calls.folding import forms_of
from gemmgen.calls.lookup import add_bundle
from gemmgen.calls.machines import machine_like
from gemmgen.calls.simplest import held_form
from gemmgen.formats import Version, upgraded
from gemmgen.model.errors import StorageError
from gemmgen.model.kernel import Kernel
from gemmgen.model.selection import Held, Selection
from gemmgen.plans.plan import Plan
from gemmgen.plans.planned import PlannedCall
from gemmgen.targets.chip import chip_named
from gemmgen.targets.heuristics.choose import candidates


def load(folder: str | os.PathLike[str]) -> dict[str, Plan]:
    """Open a bundle that `gemmgen.build` wrote, and return its plans by name.

    Every file is checked against its checksum. From now on, ordinary calls find the bundle's
    kernels too, and so need no compiler. A bundle is code, so load only one that you trust.

    Args:
        folder: The bundle's folder. If a build is replacing it, the old bundle or the new one
            is loaded whole.

    Returns:
        A dict of each plan by its name. A plan runs on any of the targets it was built for.

    Raises:
        gemmgen.Error: The folder holds no bundle, a damaged one, or one of a newer format.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> import gemmgen
        >>> a = np.ones((8, 8), np.float32)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gemmgen.build({"square": gemmgen.plan(gemmgen.gemm, a, a)}, folder)
        ...     plans = gemmgen.load(folder)
        >>> float(plans["square"](a, a)[0, 0])
        8.0
    """
    path = path_of(folder)
    try:
        contents, files = read_whole(path, _read)
        plans = {name: _plan(entry, files) for name, entry in contents.plans.items()}
    except OSError as error:
        raise StorageError(f"{path} is no bundle: {manifest.NAME}: {error.strerror}") from error
    except RecursionError:
        raise _damaged(path, manifest.NAME, "it is nested too deeply") from None
    unedited = [x for x in plans.values() if x._planned.edited_ir is None]
    add_bundle(str(path), [selection for x in unedited for selection in x._bundled])
    return plans


def _read(path: Path) -> tuple[Contents, dict[str, bytes]]:
    """The manifest and the files, whose checksums keep out any file of another build."""
    contents = _contents(path)
    return contents, {name: _checked(path, name, x) for name, x in contents.files.items()}


def _contents(path: Path) -> Contents:
    try:
        text = (path / manifest.NAME).read_text("utf-8-sig")
        if (found := msgspec.json.decode(text, type=Version).format) > manifest.FORMAT:
            raise StorageError(
                f"the bundle in {path} has format {found}, and this gemmgen reads only up to"
                f" {manifest.FORMAT}; upgrade it"
            )
        whole = msgspec.json.decode(text, type=manifest.Manifest)
        if not whole.is_intact:
            raise _damaged(path, manifest.NAME, "its checksum is wrong")
        stored = msgspec.json.decode(whole.contents)
        return msgspec.convert(upgraded(stored, found, UPGRADES), Contents)
    except ValueError as error:
        raise _damaged(path, manifest.NAME, str(error)) from error


def _checked(path: Path, name: str, expected: str) -> bytes:
    try:
        data = (path / name).read_bytes()
    except OSError as error:
        raise _damaged(path, name, str(error.strerror)) from error
    if checksum(data) != expected:
        raise _damaged(path, name, "its checksum is wrong")
    return data


def _damaged(path: Path, name: str, reason: str) -> StorageError:
    return StorageError(f"the bundle in {path} is damaged: {name}: {reason}")


def _plan(entry: PlanEntry, files: dict[str, bytes]) -> Plan:
    """The Plan of a manifest's entry.

    Its `ir` and `explain` show its first target, in this release's nearest configuration.
    """
    selections = [_selection(x, files) for x in entry.selections]
    sketch, given, target = entry.sketch, entry.sketch.problem({}), selections[0].routing.target
    forms = forms_of(given) if entry.edited_ir is None else [given]
    problem, own = held_form(forms, [x for x in selections if x.routing.target == target])
    machine = machine_like(chip_named(target))
    legal = {str(x): x for x in candidates(problem, machine, sketch.settings.max_workspace)}
    held = (x.config for selection in own for x in selection.in_order(problem))
    config = next(legal[name] for name in (*held, *legal) if name in legal)
    return Plan(PlannedCall(sketch, machine, problem, config, entry.edited_ir), selections)


def _selection(entry: SelectionEntry, files: dict[str, bytes]) -> Selection:
    held = (
        Held(
            x.config,
            Kernel(entry.routing.target, files[x.binary], x.interface),
            files[x.object_file] if x.object_file else None,
        )
        for x in entry.kernels
    )
    return Selection(entry.routing, tuple(held))
