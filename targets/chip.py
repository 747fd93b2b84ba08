"""Chips as data: one TOML file each, in chips/."""

import ctypes
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, DeviceError, UnsupportedError

HOST = "cpu"
_FOLDER = Path(__file__).with_name("chips")


class CpuChip(msgspec.Struct, frozen=True, cache_hash=True, tag_field="kind", tag="cpu"):
    """A processor. /proc/cpuinfo shows its `host_flags` on a host that can run its code.

    One instruction loads part of a vector if its elements have one of the `masked_sizes`. A chip
    that `extends` another has all of its fields, further flags, and `atoms` from `cpu/atoms.py`.
    """

    name: str
    triple: str
    llvm_cpu: str
    host_flags: tuple[str, ...]
    vector_bytes: int
    register_rows: int
    register_vectors: int
    masked_sizes: tuple[int, ...] = ()
    extends: str = ""
    atoms: tuple[str, ...] = ()

    @property
    def has_mask_registers(self) -> bool:
        return 1 in self.masked_sizes

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]


class GpuChip(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A GPU. `multiprocessors` is for planning with no card: a launch asks the device.

    The rest are one multiprocessor's, and its rates are for a cycle: from memory, and in the staged
    family's atoms. It has a rate for fp8 only if those multiply that itself. A chip that
    `copies_ahead` can copy to any place in shared memory while its threads go on, and one that
    `loads_to_shared` at least to consecutive places.

    Every card that runs its code has the `shared_bytes`. Its own has `further_shared_bytes`, which
    a kernel may take only under a precondition. A 16-byte read of it is served in
    `wide_read_phases`, given for each four of 32 lanes, or else in the lanes' order. The chip has
    so many L2 `caches`, to whose multiprocessors it deals blocks in turn.
    """

    copies_ahead: ClassVar[bool]

    name: str
    warp_size: int
    multiprocessors: int
    shared_bytes: int
    register_bytes: int
    memory_bytes: int
    multiply_adds: dict[str, int]
    further_shared_bytes: int = 0
    banks: int = 32
    wide_read_phases: tuple[int, ...] = ()
    caches: int = 1
    loads_to_shared: bool = False

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def own_shared_bytes(self) -> int:
        return self.shared_bytes + self.further_shared_bytes

    @property
    def overlaps_launches(self) -> bool:
        return False

    def largest_grid(self, threads: int) -> int:
        return 2**31 - 1


class CudaChip(GpuChip, frozen=True, kw_only=True, tag="cuda"):
    """An NVIDIA GPU. `float64_atom` is the rows and depth of its fastest mma.sync. Like
    `multiprocessors`, `clusters_of_four` is for planning with no card."""

    copies_ahead: ClassVar[bool] = True

    capability: tuple[int, int]
    ptx: str
    float64_atom: tuple[int, int]
    clusters_of_four: int = 0
    loads_to_shared: bool = True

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


class RocmChip(GpuChip, frozen=True, kw_only=True, tag="rocm"):
    """An AMD GPU. With `repeats_factors`, both halves of a wave hold all of each factor. One that
    `transposes_reads` can turn 16-bit elements as it reads them from shared memory.

    `buffer_flags` is the last word of a descriptor of plain bytes. A chip that IREE's flags lack
    is `known_to_iree_as` another.
    """

    copies_ahead: ClassVar[bool] = False

    buffer_flags: int
    instructions: dict[DType, Instruction]
    repeats_factors: bool = False
    transposes_reads: bool = False
    known_to_iree_as: str = ""

    def runs_on(self, architecture: str) -> bool:
        return architecture == self.name

    def largest_grid(self, threads: int) -> int:
        """The most blocks in a launch, whose threads HIP counts in 32 bits."""
        return (2**32 - 1) // threads


CardChip = CudaChip | RocmChip
Chip = CpuChip | CardChip


@cache
def chips() -> dict[str, Chip]:
    """All chips by name, with numbers in their order, but each after the one that it extends."""
    names = sorted((x.stem for x in _FOLDER.glob("*.toml")), key=_place_in_order)
    return {name: msgspec.convert(_fields(name), Chip) for name in names}


@cache
def _fields(name: str) -> dict[str, Any]:
    own = {"name": name, **tomllib.loads((_FOLDER / f"{name}.toml").read_text())}
    if "extends" not in own:
        return own
    base = _fields(own["extends"])
    return base | own | {"host_flags": base["host_flags"] + own["host_flags"]}


def lineage(name: str) -> list[str]:
    """A target, and then those that it extends."""
    base = _fields(name).get("extends")
    return [name, *lineage(base)] if base else [name]


def _place_in_order(name: str) -> list[str]:
    return [re.sub(r"\d+", lambda number: number[0].zfill(8), x) for x in reversed(lineage(name))]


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
    has_the_flags = host_flags().issuperset(chip.host_flags)
    return has_the_flags and ("amx_tile" not in chip.host_flags or may_use_tiles())


@cache
def may_use_tiles() -> bool:
    """Asks Linux for AMX's registers, for all threads and forks. Without that, their use faults."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


@cache
def host_chip() -> CpuChip:
    """The widest level that this processor runs, with the most extensions."""
    usable = [x for x in chips().values() if isinstance(x, CpuChip) and runs_on_host(x)]
    if not usable:
        raise DeviceError("this processor has none of AVX-512, AVX2 and NEON")
    return max(usable, key=lambda chip: (chip.vector_bytes, len(chip.host_flags)))


@cache
def card_chip(architecture: str) -> CardChip:
    """The card's own target, or else the nearest of its generation, or the oldest that it runs."""
    cards = [x for x in chips().values() if not isinstance(x, CpuChip)]
    usable = [x for x in cards if x.runs_on(architecture)]
    if not usable:
        amd = ", ".join(x.name for x in cards if isinstance(x, RocmChip))
        raise UnsupportedError(
            f"this card is {architecture}; kernels need sm_80 or later, or {amd}"
        )
    kin = [x for x in usable if x.name.removesuffix("a")[:-1] == architecture[:-1]]
    return kin[-1] if kin else usable[0]
