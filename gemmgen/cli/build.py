"""`gemmgen build`: compiles problems into a bundle."""

from collections.abc import Sequence

from typer import echo

from gemmgen.bundles.building import Part, write_bundle
from gemmgen.bundles.c.names import check_names
from gemmgen.calls.machines import machine_like
from gemmgen.cli.places import chips_named
from gemmgen.cli.problem import Line, identity_of
from gemmgen.cli.sources import Problems
from gemmgen.model.errors import ArgumentError
from gemmgen.targets.chip import CpuChip


def build(problems: Problems, targets: Sequence[str], folder: str, with_vmfb: bool) -> None:
    """Writes the problems as a bundle, unless any line is faulty."""
    chips = chips_named(targets)
    if with_vmfb and not any(isinstance(chip, CpuChip) for chip in chips):
        raise ArgumentError("--vmfb needs a CPU target")
    parts: dict[str, list[Part]] = {}
    seen = set()

    def each(line: Line) -> None:
        if (identity := (line.flags.name, *map(identity_of, line.calls.values()))) in seen:
            return
        seen.add(identity)
        name = f"gemm_{len(parts)}" if line.flags.name is None else line.flags.name
        names = [name + ending for ending in line.calls]
        check_names(names)
        for taken in parts.keys() & names:
            raise ArgumentError(f"two problems have the name {taken}")
        planned = [line.planned(machine_like(chip)) for chip in chips]
        parts.update({name + ending: [Part(x[ending]) for x in planned] for ending in line.calls})

    problems.for_each(each)
    problems.stop_if_faulty()
    contents = write_bundle(parts, folder, with_vmfb)
    for name, entry in contents.plans.items():
        for chip in chips:
            count = sum(len(x.kernels) for x in entry.selections if x.routing.target == chip.name)
            echo(f"{name}: {count} kernel{'s' * (count > 1)} for {chip.name}")
