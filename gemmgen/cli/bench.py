"""`gemmgen bench`: runs a problem, times it, and checks it if asked."""

from typing import NamedTuple

import msgspec
from typer import echo

from gemmgen import cache
from gemmgen.arrays.array import Device
from gemmgen.calls.machines import name_of
from gemmgen.calls.prepared import prepare
from gemmgen.cli import report
from gemmgen.cli.places import place_for
from gemmgen.cli.problem import Line
from gemmgen.cli.values import one_of
from gemmgen.measure.placed import copies_of
from gemmgen.measure.scratch import DISTRIBUTIONS, Filling, Scratch
from gemmgen.measure.timing import Timer
from gemmgen.measure.verify import Verdict, verify
from gemmgen.model.errors import ArgumentError, Error
from gemmgen.model.kernel import Kernel
from gemmgen.plans.planned import PlannedCall


def bench(line: Line, target: str | None, as_json: bool) -> None:
    flags, sketch = line.flags, line.sketch
    for letter in sketch.ranges:
        raise ArgumentError(f"{letter} is a range, which only build, tune and ir take")
    one_of("--initialization", flags.initialization, DISTRIBUTIONS)
    device, machine = place_for(target, flags.device)
    (planned, kernel, scratch, seconds, verdict), *others = (
        _measured(line, x, device) for x in line.planned(machine).values()
    )
    for other in others:
        seconds += other.seconds
        if verdict and other.verdict and other.verdict.fault and not verdict.fault:
            verdict = verdict._replace(fault=f"in the bias, {other.verdict.fault}")

    columns, config = report.columns(line, scratch, seconds, verdict), str(planned.config)
    if as_json:
        known = {"device": name_of(device), "target": machine.chip.name, "config": config}
        checked = {"fault": verdict.fault} if verdict else {}
        echo(msgspec.json.encode(known | {"mode": sketch.mode} | columns | checked).decode())
    else:
        echo(f"Device: {name_of(device)} ({machine.chip.name}), {config}")
        echo("\n".join(report.csv_lines(columns)))
    if flags.print_kernel_info and not as_json:
        names = "+".join(x.function for x in kernel.interface.launches)
        echo(f"    --Solution index: 0\n    --Solution name:  {config}")
        echo(f"    --kernel name:    {names}")
    if verdict and verdict.fault:
        raise Error(f"verification failed: {verdict.fault}")
    speed = f"{seconds * 1e6:,.1f} us a call, {columns['hipblaslt-Gflops']:,.1f} GFLOP/s"
    echo(speed + ", verified" * flags.verify, err=True)


class _Measured(NamedTuple):
    planned: PlannedCall
    kernel: Kernel
    scratch: Scratch
    seconds: float
    verdict: Verdict | None


def _measured(line: Line, planned: PlannedCall, device: Device) -> _Measured:
    flags, sketch, machine = line.flags, planned.sketch, planned.machine
    is_in_place = flags.c_equal_d and any(x.name == "c" for x in sketch.operands)
    scratch = Scratch(sketch, {}, Filling(flags.initialization, line.shape.cuts, is_in_place))
    kernel = cache.kernel_for(planned.recipe)
    prepared = prepare(kernel, planned.problem, machine.capacity, planned.max_workspace)
    calls = max(flags.iters, 1)
    copies = copies_of(scratch, device, flags.rotating * 2**20, calls)
    if prepared.unchecked:
        # This tests edited IR's bounds, which a timed launch does not.
        copies[0].results(prepared)
    seconds = Timer(copies, prepared, calls, flags.cold_iters).seconds_for_each()
    verdict = verify(scratch, copies[0].results(prepared)) if flags.verify else None
    return _Measured(planned, kernel, scratch, seconds, verdict)
