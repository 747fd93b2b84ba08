"""`gemmgen tune`: times each problem's candidates, and stores the fastest."""

from collections.abc import Sequence

from typer import echo

from gemmgen.calls.machines import name_of
from gemmgen.cli.places import place_for
from gemmgen.cli.problem import Line, identity_of
from gemmgen.cli.sources import Problems
from gemmgen.model.problem import Problem
from gemmgen.plans.planned import PlannedCall
from gemmgen.plans.tuning import Trial, tuned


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
            if (identity := identity_of(sketch)) not in seen:
                seen.add(identity)
                tuned(PlannedCall.of(sketch, machine), report, device)

    problems.for_each(each)
