"""Writes the package's CPU launchers, which a new pin on IREE or a change to their text needs."""

from gemmgen.runtime.cpu_helpers import LAUNCHERS
from gemmgen.targets.chip import chip_named
from gemmgen.targets.cpu.backend import launcher

OLDEST_CHIPS = {"x86_64": "x86-64-v3", "aarch64": "aarch64"}

if __name__ == "__main__":
    for machine, chip in OLDEST_CHIPS.items():
        (LAUNCHERS / f"{machine}.vmfb").write_bytes(launcher(chip_named(chip)))
