"""`gemmgen tune` and `gemmgen build`."""

from collections.abc import Sequence

import msgspec
from typer import echo

from gemmgen.bundles.building import Part, write_bundle
from gemmgen.bundles.c.names import check_names
from gemmgen.calls.machines import machine_like, name_of
from gemmgen.cli.bench import place_for
from gemmgen.cli.problem import Line
from gemmgen.cli.sources import Problems
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem
from gemmgen.plans.planned import PlannedCall
from gemmgen.plans.tuning import Trial, tuned
from gemmgen.sketches.sketch import Number, Sketch
from gemmgen.targets.chip import Chip, CpuChip, chip_named


def tune(problems: Problems, target: str | None) -> None:
    seen = set()

    def each(line: Line) -> None:
        device, machine = place_for(target, line.flags.device)

        def report(problem: Problem, trials: Sequence[Trial]) -> None:
            sizes = f"{problem.count} of {problem.m} x {problem.n} x {problem.k}"
            echo(f"{name_of(device)} ({machine.chip.name}): {sizes}, {problem.spec}")
            for config, seconds, fault in trials:
                result = f"{'rejected':>15}" if fault else f"{seconds * 1e6:12,.1f} us"
                note = fault or "stored" * (config == trials[0].config)
                echo(f"{result}  {config}  {note}".rstrip())

        for sketch in line.calls.values():
            if (identity := _identity(sketch)) not in seen:
                seen.add(identity)
                tuned(PlannedCall.of(sketch, machine), report, device)

    problems.for_each(each)


def chips_named(targets: Sequence[str]) -> list[Chip]:
    return list(dict.fromkeys(chip_named(name) for given in targets for name in given.split(",")))


def build(problems: Problems, targets: Sequence[str], folder: str, with_vmfb: bool) -> None:
    """Writes the problems as a bundle, unless any line is faulty."""
    chips = chips_named(targets)
    if with_vmfb and not any(isinstance(chip, CpuChip) for chip in chips):
        raise ArgumentError("--vmfb needs a CPU target")
    parts: dict[str, list[Part]] = {}
    seen = set()

    def each(line: Line) -> None:
        if (identity := (line.flags.name, *map(_identity, line.calls.values()))) in seen:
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


def _identity(sketch: Sketch) -> bytes:
    """Lines that differ only in the values of their scalars are one problem."""
    operands = [(x.name, x.scalar.layout) if isinstance(x, Number) else x for x in sketch.operands]
    return msgspec.json.encode([msgspec.structs.replace(sketch, operands=()), operands])
