"""The kernel families, a row each. The caller's process imports this, so it must load no MLIR."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from gemmgen.model import config as configs
from gemmgen.model import facts, fields
from gemmgen.model.config import Config
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, equal, facts_in, is_at_most, most
from gemmgen.targets.chip import Chip, CpuChip, GpuChip
from gemmgen.targets.cpu import geometry as cpu
from gemmgen.targets.cpu.small import geometry as small_cpu
from gemmgen.targets.cpu.tiny import geometry as tiny_cpu
from gemmgen.targets.cuda.hopper import geometry as hopper
from gemmgen.targets.gpu.dots import geometry as dots
from gemmgen.targets.gpu.geometry import JOINING_RESIDENTS, copies
from gemmgen.targets.gpu.staged import geometry as staged
from gemmgen.targets.gpu.streamed import geometry as streamed
from gemmgen.targets.gpu.tiny import geometry as tiny
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM, are_narrowed, longest_sum

_SIZES = {"m", "n", "k", fields.COUNT}


class Family(NamedTuple):
    """A kernel family. Its heuristic and its lowering are only named, so that neither imports the
    other."""

    runs_on: Callable[[Chip], bool]
    geometry: ModuleType  # Has `conditions` and `grid`, each of a call, Spec, Config and chip.
    heuristic: str  # Has `candidates` and `cycles`, and perhaps `exact_sizes` and `is_invariant`.
    lowering: str  # The function that the chip's backend calls.
    is_general: bool = False  # Whether it runs any problem, at any alignment, with no workspace.
    weaves_gates: bool = False  # Whether it takes an interleaved gate as one wide product.
    reduces: bool = False  # Whether it takes reduced or quantized outputs, where k is not sliced.
    widens: bool = False  # Whether it takes quantized factors.
    joins: bool = False  # Whether its k runs on through the members of a segment.
    unrolls_k: bool = False  # Whether every sum must be exactly as long as its tile is deep.
    exact_axes: Callable[[Any, Spec], str] = lambda config, spec: ""  # Those with one size only.
    shortlisted_as: Callable[[Any], Config] | None = None  # Given if a shortlist limits defaults.


# Of candidates with equal estimates, the one whose family comes first is chosen.
FAMILIES: dict[type[Config], Family] = {
    configs.TinyCpuConfig: Family(
        lambda chip: isinstance(chip, CpuChip),
        tiny_cpu,
        "heuristics.tiny_cpu",
        "cpu.tiny.workers:claim_problems",
        joins=True,
        unrolls_k=True,
        exact_axes=tiny_cpu.exact_axes,
    ),
    configs.SmallCpuConfig: Family(
        lambda chip: isinstance(chip, CpuChip),
        small_cpu,
        "heuristics.small_cpu",
        "cpu.small.workers:claim_problems",
    ),
    configs.CpuConfig: Family(
        lambda chip: isinstance(chip, CpuChip),
        cpu,
        "heuristics.cpu",
        "cpu.workers:claim_tiles",
        joins=True,
        is_general=True,
        widens=True,
        reduces=True,
    ),
    configs.TinyConfig: Family(
        lambda chip: isinstance(chip, GpuChip),
        tiny,
        "heuristics.tiny",
        "gpu.tiny.kernel:entries",
        joins=True,
        exact_axes=lambda config, spec: config.exact,
    ),
    configs.HopperConfig: Family(
        lambda chip: chip.name == "sm_90a",
        hopper,
        "heuristics.hopper",
        "cuda.hopper.kernel:entries",
        joins=True,
        widens=True,
        reduces=True,
        weaves_gates=True,
        shortlisted_as=hopper.for_any_pitch,
    ),
    configs.StagedConfig: Family(
        lambda chip: isinstance(chip, GpuChip),
        staged,
        "heuristics.staged",
        "gpu.staged.kernel:entries",
        joins=True,
        is_general=True,
        widens=True,
        reduces=True,
        weaves_gates=True,
        shortlisted_as=lambda config: config,
    ),
    configs.DotsConfig: Family(
        lambda chip: isinstance(chip, GpuChip), dots, "heuristics.dots", "gpu.dots.kernel:entries"
    ),
    configs.StreamedConfig: Family(
        lambda chip: isinstance(chip, GpuChip),
        streamed,
        "heuristics.streamed",
        "gpu.streamed.kernel:entries",
    ),
}


def family_of(config: Config) -> Family:
    return FAMILIES[type(config)]


def load(name: str) -> Any:
    """Import a heuristic or a lowering that a row names."""
    return resolve_name(f"{__package__}.{name}")


class Sizing(NamedTuple):
    """Terms that a kernel carries, so that a stored one needs nothing from the release that
    launches it. A field may be computed from those before it."""

    conditions: list[Size]
    fields: dict[str, Size]


def sizing(spec: Spec, config: Config, chip: Chip, depths: Sequence[Size] = ()) -> Sizing:
    """A kernel's preconditions and grids. `depths` are the lengths of edited IR's sums."""
    call, family, narrowed = facts.Unknown(), family_of(config), are_narrowed(spec, config)
    conditions = [is_at_most(call[longest_sum(spec)], LONGEST_NARROW_SUM)] * narrowed
    conditions += family.geometry.conditions(call, spec, config, chip)
    for depth in (x for x in depths if x != call["k"] and facts_in(x) <= _SIZES):
        conditions += [is_at_most(depth, LONGEST_NARROW_SUM)] * narrowed
        conditions += [equal(depth, config.tile.k)] * family.unrolls_k
    grid = family.geometry.grid(call, spec, config, chip)
    if spec.has_reductions:
        # With no tile, a reduction of nothing must still be written.
        grid[fields.WORKERS] = most(grid[fields.WORKERS], 1)
        grid[fields.JOINING_BLOCKS] = call[facts.PROCESSORS] * JOINING_RESIDENTS
    return Sizing(conditions, grid | copies(call, spec, config.repacked))
