"""Chips as data: one TOML file each, in chips/."""

import tomllib
from functools import cache
from pathlib import Path
from typing import ClassVar

import msgspec

from gemmgen.model.errors import ArgumentError, DeviceError, UnsupportedError

HOST = "cpu"
_FOLDER = Path(__file__).with_name("chips")


class CpuChip(msgspec.Struct, frozen=True, cache_hash=True, tag_field="kind", tag="cpu"):
    """`host_flags` are the names by which /proc/cpuinfo shows that a host can run this code."""

    name: str
    triple: str
    llvm_cpu: str
    host_flags: tuple[str, ...]
    vector_bytes: int
    register_rows: int
    register_vectors: int


class CudaChip(msgspec.Struct, frozen=True, tag_field="kind", tag="cuda"):
    """`multiprocessors` is for planning with no card. A launch asks the device.

    `float64_atom` is the rows and depth of its fastest mma.sync. The rest are one
    multiprocessor's rates in a cycle: from memory, and in the staged family's atoms. A chip has
    a rate for fp8 only if mma.sync multiplies that itself.
    """

    warp_size: ClassVar[int] = 32

    name: str
    capability: tuple[int, int]
    ptx: str
    multiprocessors: int
    shared_bytes: int
    float64_atom: tuple[int, int]
    memory_bytes: int
    multiply_adds: dict[str, int]

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= (8, 9)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Newer cards assemble older PTX, unless its target's name ends in "a"."""
        if self.name.endswith("a"):
            return capability == self.capability
        return capability >= self.capability


Chip = CpuChip | CudaChip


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
def cuda_chip(capability: tuple[int, int]) -> CudaChip:
    """The card's own target, or else the oldest."""
    usable = [x for x in chips().values() if isinstance(x, CudaChip) and x.runs_on(capability)]
    if not usable:
        major, minor = capability
        raise UnsupportedError(f"this card is sm_{major}{minor}; kernels need sm_80 or later")
    return min(usable, key=lambda chip: (chip.capability != capability, chip.capability))
