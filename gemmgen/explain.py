"""Says in words why a plan has its configuration."""

from gemmgen.calls.launch import Prepared
from gemmgen.calls.names import argument_name
from gemmgen.model.config import Config
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.choose import Machine, rank


def explanation(
    problem: Problem,
    machine: Machine,
    config: Config,
    prepared: Prepared,
    max_workspace: int | None,
) -> str:
    spec, ranked = problem.spec, rank(problem, machine, max_workspace)
    on_host = isinstance(machine.chip, CpuChip)
    average = " on average" * (spec.mode in ("grouped", "ragged"))
    reason = "has the lowest estimate" if config == ranked[0].config else "was pinned"
    lines = [
        f"{spec.mode} batch of {problem.count}: {spec['a'].dtype},"
        f" m x n x k = {problem.m} x {problem.n} x {problem.k}{average}",
        *(f"  {argument_name(name)}: {_layout(problem, name)}" for name in "abd"),
        f"{machine.chip.name}, {machine.workers} {'threads' if on_host else 'multiprocessors'}:"
        f" {config} {reason}",
    ]
    for launch in prepared.kernel.interface.launches:
        count = prepared.fields[launch.grid]
        blocks = (
            f"{count} blocks of {launch.threads} threads, {launch.shared_bytes} shared bytes each"
        )
        lines.append(f"  {launch.function}: {f'{count} threads' if on_host else blocks}")
    lines += [f"  workspace: {prepared.workspace_bytes} bytes", "Estimated cycles:"]
    for candidate in ranked:
        note = (
            "" if candidate.is_eager else " (the batch is too small to compile this shape unasked)"
        )
        lines.append(f"{candidate.cycles:14,.0f}  {candidate.config}{note}")
    return "\n".join(lines)


def _layout(problem: Problem, name: str) -> str:
    axis, start = problem.spec[name].unit_axis, problem.alignment(name).start
    if not axis:
        return "no unit stride within a matrix"
    return f"contiguous along {axis}, in rows that start on multiples of {start} bytes"
