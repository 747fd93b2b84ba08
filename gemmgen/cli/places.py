"""The chips and the device that `--target` and `--device` name."""

from collections.abc import Sequence

from gemmgen.arrays.array import Device
from gemmgen.calls.machines import best_device, device_for, machine_of, runs
from gemmgen.model.errors import DeviceError
from gemmgen.runtime.cards import present_cards
from gemmgen.targets.chip import Chip, chip_named
from gemmgen.targets.heuristics.choose import Machine


def chips_named(targets: Sequence[str]) -> list[Chip]:
    return list(dict.fromkeys(chip_named(name) for given in targets for name in given.split(",")))


def place_for(target: str | None, ordinal: int | None) -> tuple[Device, Machine]:
    device = best_device() if target is None else device_for(chip_named(target))
    if ordinal is not None and device.ordinal != ordinal:
        device = device._replace(ordinal=ordinal)
        if device not in present_cards() or (target and not runs(chip_named(target), device)):
            raise DeviceError(f"--device is {ordinal}, but there is no such card to run on")
    machine = machine_of(device)
    return device, machine if target is None else machine._replace(chip=chip_named(target))
