"""Which chip a device is, and which device runs a chip's kernels."""

from contextlib import suppress

from gemmgen.arrays.array import CPU, Device
from gemmgen.model.errors import DeviceError, UnsupportedError
from gemmgen.model.facts import Capacity
from gemmgen.runtime.cards import card, card_count, present_cards
from gemmgen.runtime.cpu_threads import thread_count
from gemmgen.targets.chip import (
    Chip,
    CpuChip,
    CudaChip,
    RocmChip,
    card_chip,
    chips,
    host_chip,
    runs_on_host,
)
from gemmgen.targets.heuristics.choose import Machine


def machine_of(device: Device) -> Machine:
    if device.kind == "cpu":
        return machine_like(host_chip())
    found = card(device)
    capacity = Capacity(found.multiprocessors, found.clusters_of_four, True, found.shared_bytes)
    return Machine(card_chip(found.architecture), capacity, found.name)


def machine_like(chip: Chip) -> Machine:
    """A typical machine with this chip, for planning with no device."""
    if isinstance(chip, CpuChip):
        return Machine(chip, Capacity(thread_count(), 0, is_a_card=False))
    clusters = chip.clusters_of_four if isinstance(chip, CudaChip) else 0
    return Machine(chip, Capacity(chip.multiprocessors, clusters, True, chip.own_shared_bytes))


def runs(chip: Chip, device: Device) -> bool:
    if isinstance(chip, CpuChip):
        return device == CPU and runs_on_host(chip)
    return device.is_card and chip.runs_on(card(device).architecture)


def targets_of(device: Device) -> list[str]:
    """The targets whose kernels a device runs, the newest first."""
    return [name for name, chip in reversed(chips().items()) if runs(chip, device)]


def name_of(device: Device) -> str:
    return "CPU" if device == CPU else card(device).name


def best_device() -> Device:
    for found in present_cards():
        with suppress(UnsupportedError):
            card_chip(card(found).architecture)
            return Device(*found)
    return CPU


def device_for(chip: Chip) -> Device:
    devices = [CPU]
    if not isinstance(chip, CpuChip):
        kind = "hip" if isinstance(chip, RocmChip) else "cuda"
        devices = [Device(kind, ordinal) for ordinal in range(card_count(kind))]
    for device in devices:
        if runs(chip, device):
            return device
    raise DeviceError(f"the target is {chip.name}, but nothing here runs it")
