"""Chips as data: one TOML file each, in chips/."""

import tomllib
from functools import cache
from pathlib import Path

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


class CudaChip(msgspec.Struct, frozen=True, cache_hash=True, tag_field="kind", tag="cuda"):
    """`multiprocessors` is for planning with no card. A launch asks the device."""

    name: str
    capability: tuple[int, int]
    ptx: str
    multiprocessors: int
    shared_bytes: int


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


def cuda_chip(capability: tuple[int, int]) -> CudaChip:
    for chip in chips().values():
        if isinstance(chip, CudaChip) and chip.capability == capability:
            return chip
    major, minor = capability
    raise UnsupportedError(
        f"there are no kernels for this card, sm_{major}{minor}; only for sm_90a"
    )
