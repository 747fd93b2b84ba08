"""Says in words why a plan has its configuration."""

from collections.abc import Sequence

from gemmgen import records
from gemmgen.calls.prepared import Prepared
from gemmgen.model.problem import Problem
from gemmgen.model.roles import argument_name
from gemmgen.model.selection import Selection
from gemmgen.model.spec import Spec
from gemmgen.plans.planned import PlannedCall
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.heuristics.choose import rank


def explanation(planned: PlannedCall, prepared: Prepared, held: Sequence[Selection]) -> str:
    problem, spec = planned.problem, planned.problem.spec
    average = " on average" * (spec.mode in ("grouped", "ragged"))
    lines = [
        f"{spec.mode} batch of {problem.count}: {types_of(spec)},"
        f" m x n x k = {problem.m} x {problem.n} x {problem.k}{average}",
        *_folding(planned),
        *(
            f"  {argument_name(name)}: {_layout(problem, name)}{_blocks(spec, name)}"
            for name in "abd"
        ),
        *choice_lines(planned, prepared),
        "Estimated cycles:",
    ]
    for candidate in rank(problem, planned.machine, planned.max_workspace):
        note = "" if candidate.is_eager else " (only if pinned or tuned, to spare compiles)"
        lines.append(f"{candidate.cycles:14,.0f}  {candidate.config}{note}")
    for selection in held:
        lines.append(f"Held for {selection.routing.target}, for {selection.routing.spec}:")
        for route in selection.routing.routes:
            configs = ", then ".join(selection.kernels[x].config for x in route.kernels)
            lines.append("  up to {} of {} x {} x {}: {}".format(*route.up_to, configs))
    return "\n".join(lines)


def types_of(spec: Spec) -> str:
    """A's type, or both factors' if either is quantized."""
    names = "ab" if spec.quantized else "a"
    return " by ".join("quantized " * (x in spec.quantized) + spec[x].dtype for x in names)


def choice_lines(planned: PlannedCall, prepared: Prepared) -> list[str]:
    """The configuration and its reason, the launches and the workspace."""
    chip, workers = (
        planned.machine.chip,
        planned.machine.capacity.within(planned.problem.max_sms)[0],
    )
    on_host = isinstance(chip, CpuChip)
    lines = [
        f"{chip.name}, {workers} {'threads' if on_host else 'multiprocessors'}:"
        f" {planned.config} {_reason(planned)}"
    ]
    for launch in prepared.kernel.interface.launches:
        count = prepared.fields[launch.grid]
        blocks = (
            f"{count} blocks of {launch.threads} threads, {launch.shared_bytes} shared bytes each"
        )
        lines.append(f"  {launch.function}: {f'{count} threads' if on_host else blocks}")
    return [*lines, f"  workspace: {prepared.workspace_bytes} bytes"]


def _folding(planned: PlannedCall) -> list[str]:
    given = planned.given
    sizes = f"{given.count} of {given.m} x {given.n} x {given.k}"
    return [f"  folded from {sizes}, which share a factor"] if planned.problem.fold else []


def _reason(planned: PlannedCall) -> str:
    problem, limit = planned.problem, planned.max_workspace
    if planned.sketch.settings.config:
        return "was pinned"
    if str(planned.config) == records.winner(problem, planned.machine, limit):
        return "was the fastest when tuned"
    best = rank(problem, planned.machine, limit)[0].config
    return (
        "has the lowest estimate for sizes like these"
        if planned.config == best
        else "was chosen earlier"
    )


def _blocks(spec: Spec, name: str) -> str:
    if not (parts := spec.parts_of(name)):
        return ""
    scales, zeros = parts[0], " and zero points" * any(x.block for x in parts[1:])
    sides = " by ".join(f"{scales.block_along(x) or 'all'} of {x}" for x in scales.axes[-2:])
    return f"; {scales.dtype} scales{zeros} for blocks of {sides}"


def _layout(problem: Problem, name: str) -> str:
    axis, start = problem.spec[name].unit_axis, problem.alignment(name).start
    if not axis:
        return "no unit stride within a matrix"
    runs = "".join(f", in runs along {x}" for x in problem.spec[name].picked)
    runs = f", taken along {taken}" if (taken := problem.spec[name].taken) else runs
    return f"contiguous along {axis}{runs}, in rows that start on multiples of {start} bytes"
