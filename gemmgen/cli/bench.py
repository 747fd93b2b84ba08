"""`gemmgen bench`: runs one problem, times it, and checks it if asked."""

import os
from contextlib import suppress
from functools import partial

import numpy as np
from typer import echo

from gemmgen.arrays.array import CPU, Device
from gemmgen.cli import operands, report
from gemmgen.cli.flags import ProblemFlags
from gemmgen.cli.timing import seconds_for_each
from gemmgen.cli.verify import verify
from gemmgen.model.errors import ArgumentError, DeviceError, Error, UnsupportedError
from gemmgen.plans import plan
from gemmgen.runtime.cards import card, card_count, present_cards
from gemmgen.targets.chip import Chip, CpuChip, RocmChip, card_chip, chip_named, host_chip


def bench(
    problem: ProblemFlags, target: str | None, checks: bool, warm_ups: int, calls: int
) -> None:
    device, chip = _best_device() if target is None else _device_for(chip_named(target))
    function = operands.function_of(problem)
    # Planning first refuses what cannot run before any memory is filled.
    stand_ins = {name: operands.placeholder(problem, name) for name in problem.operands}
    plan(function, target=chip.name, **operands.keywords(problem, stand_ins))
    _check_memory(problem)
    random = np.random.default_rng(0)
    batches = {name: operands.Batch(problem, name, device, random) for name in problem.operands}
    keywords = operands.keywords(problem, {name: x.argument for name, x in batches.items()})
    planned = plan(function, target=chip.name, **keywords)
    seconds = seconds_for_each(partial(planned, **keywords), device, warm_ups, calls)
    verdict = None
    if checks:
        batches["d"].fetch()
        verdict = verify(problem, {name: batch.values for name, batch in batches.items()})

    name = "CPU" if device == CPU else card(device).name
    echo(f"Device: {name} ({chip.name}), {planned.config}")
    echo("\n".join(report.csv_lines(problem, seconds, verdict)))
    if verdict and verdict.fault:
        raise Error(f"verification failed: {verdict.fault}")
    speed = f"{seconds * 1e6:,.1f} us a call, {report.flop(problem) / 1e9 / seconds:,.1f} GFLOP/s"
    echo(speed + ", verified" * checks, err=True)


def _check_memory(problem: ProblemFlags) -> None:
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if problem.stored_bytes > present:
        raise ArgumentError(
            f"the matrices take {problem.stored_bytes} bytes, and this host has {present} of memory"
        )


def _best_device() -> tuple[Device, Chip]:
    for found in present_cards():
        with suppress(UnsupportedError):
            return Device(*found), card_chip(card(found).architecture)
    return CPU, host_chip()


def _device_for(chip: Chip) -> tuple[Device, Chip]:
    if isinstance(chip, CpuChip):
        return CPU, chip
    kind = "hip" if isinstance(chip, RocmChip) else "cuda"
    for device in (Device(kind, ordinal) for ordinal in range(card_count(kind))):
        if chip.runs_on(card(device).architecture):
            return device, chip
    raise DeviceError(f"--target is {chip.name}, but there is no such card here")
