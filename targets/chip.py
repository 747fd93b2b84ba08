"""Chips as data: one TOML file each, in chips/."""

import tomllib
from functools import cache
from pathlib import Path
from typing import ClassVar

import msgspec

from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, DeviceError, UnsupportedError

HOST = "cpu"
_FOLDER = Path(__file__).with_name("chips")


class CpuChip(msgspec.Struct, frozen=True, cache_hash=True, tag_field="kind", tag="cpu"):
    """A processor. /proc/cpuinfo shows its `host_flags` on a host that can run its code.

    One instruction loads part of a vector if its elements have one of the `masked_sizes`.
    """

    name: str
    triple: str
    llvm_cpu: str
    host_flags: tuple[str, ...]
    vector_bytes: int
    register_rows: int
    register_vectors: int
    masked_sizes: tuple[int, ...] = ()

    @property
    def has_mask_registers(self) -> bool:
        return 1 in self.masked_sizes

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]


class GpuChip(msgspec.Struct, frozen=True, tag_field="kind"):
    """A GPU. `multiprocessors` is for planning with no card: a launch asks the device.

    The rest are one multiprocessor's, and its rates are for a cycle: from memory, and in the staged
    family's atoms. It has a rate for fp8 only if those multiply that itself. A chip that
    `copies_ahead` can copy to shared memory while its threads go on.
    """

    copies_ahead: ClassVar[bool]

    name: str
    warp_size: int
    multiprocessors: int
    shared_bytes: int
    register_bytes: int
    memory_bytes: int
    multiply_adds: dict[str, int]

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def overlaps_launches(self) -> bool:
        return False

    def largest_grid(self, threads: int) -> int:
        return 2**31 - 1


class CudaChip(GpuChip, frozen=True, tag="cuda"):
    """An NVIDIA GPU. `float64_atom` is the rows and depth of its fastest mma.sync. Like
    `multiprocessors`, `clusters_of_four` is for planning with no card."""

    copies_ahead: ClassVar[bool] = True

    capability: tuple[int, int]
    ptx: str
    float64_atom: tuple[int, int]
    clusters_of_four: int = 0

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= (9, 0)

    def runs_on(self, architecture: str) -> bool:
        """Whether a card runs its code. Newer ones do, unless its name ends in "a"."""
        if not architecture.startswith("sm_"):
            return False
        capability = divmod(int(architecture.removeprefix("sm_")), 10)
        return capability == self.capability or (
            capability > self.capability and self.name[-1] != "a"
        )


class Instruction(msgspec.Struct, frozen=True):
    """An MFMA or WMMA intrinsic, and the type in which it takes a lane's share of a factor.

    Its name has a place for each fp8 format. One that `deals_rows` gives its groups of lanes the
    rows of the sums in turn, and not in runs.
    """

    name: str
    operand: str
    deals_rows: bool = False


class RocmChip(GpuChip, frozen=True, tag="rocm"):
    """An AMD GPU. A 16-byte read of shared memory is served in `wide_read_phases`, given for each
    four of 32 lanes. With `repeats_factors`, both halves of a wave hold all of each factor."""

    copies_ahead: ClassVar[bool] = False

    banks: int
    wide_read_phases: tuple[int, ...]
    instructions: dict[DType, Instruction]
    repeats_factors: bool = False

    def runs_on(self, architecture: str) -> bool:
        return architecture == self.name

    def largest_grid(self, threads: int) -> int:
        """The most blocks in a launch, whose threads HIP counts in 32 bits."""
        return (2**32 - 1) // threads


CardChip = CudaChip | RocmChip
Chip = CpuChip | CardChip


@cache
def chips() -> dict[str, Chip]:
    return {
        path.stem: msgspec.convert({"name": path.stem, **tomllib.loads(path.read_text())}, Chip)
        for path in sorted(_FOLDER.glob("*.toml"))
    }


def chip_named(target: object) -> Chip:
    if target == HOST:
        return host_chip()
    if not isinstance(target, str) or target not in chips():
        raise ArgumentError(f"target is {target!r}; the targets are {', '.join([HOST, *chips()])}")
    return chips()[target]


@cache
def host_flags() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def runs_on_host(chip: CpuChip) -> bool:
    return host_flags().issuperset(chip.host_flags)


@cache
def host_chip() -> CpuChip:
    """The widest level that this processor runs."""
    usable = [x for x in chips().values() if isinstance(x, CpuChip) and runs_on_host(x)]
    if not usable:
        raise DeviceError("this processor has none of AVX-512, AVX2 and NEON")
    return max(usable, key=lambda chip: chip.vector_bytes)


@cache
def card_chip(architecture: str) -> CardChip:
    """The card's own target, or else the oldest that it runs."""
    cards = [x for x in chips().values() if not isinstance(x, CpuChip)]
    usable = [x for x in cards if x.runs_on(architecture)]
    if not usable:
        amd = ", ".join(x.name for x in cards if isinstance(x, RocmChip))
        raise UnsupportedError(
            f"this card is {architecture}; kernels need sm_80 or later, or {amd}"
        )
    return min(
        usable, key=lambda chip: (chip.name not in (architecture, f"{architecture}a"), chip.name)
    )
