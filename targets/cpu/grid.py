"""How many threads a CPU kernel runs on, and which problems it can run."""

from gemmgen.model import facts, fields
from gemmgen.model.config import CpuConfig, Tile, TinyCpuConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, divides, equal, is_at_most, least, most
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.blocking import Blocking

VECTOR_FMAS_PER_CYCLE = 2
PACKED_BYTES_PER_CYCLE = 8
_STREAMED_BYTES_PER_CYCLE = 16
CYCLES_TO_START_A_TILE = 200
CYCLES_TO_WAKE_A_THREAD = 100_000
_CYCLES_TO_FINISH_A_VECTOR = 3
_LEAST_STEPS_IN_A_SLICE = 8
# Few enough that the shared counter stays quiet, and enough that threads finish together.
_CLAIMS_FOR_EACH_WORKER = 64


def grid(
    call: Facts, spec: Spec, config: CpuConfig | TinyCpuConfig, chip: CpuChip
) -> dict[str, Size]:
    if isinstance(config, CpuConfig) and config.sliced:
        workers = tiles(call, config.tile) * call[fields.SLICES]
        return {fields.SLICES: slices(call, spec, config.tile, chip), fields.WORKERS: workers}
    tile = config.tile if isinstance(config, CpuConfig) else None
    items = call[fields.COUNT] // (config.lanes if isinstance(config, TinyCpuConfig) else 1)
    return {
        fields.WORKERS: useful_threads(call, spec, chip, tile),
        fields.TILES_PER_CLAIM: items // (call[fields.WORKERS] * _CLAIMS_FOR_EACH_WORKER) + 1,
    }


def conditions(
    call: Facts, spec: Spec, config: CpuConfig | TinyCpuConfig, chip: CpuChip
) -> list[Size]:
    if isinstance(config, CpuConfig):
        return [is_at_most(2, slices(call, spec, config.tile, chip))] if config.sliced else []
    needs = [equal(call[axis], config.tile.size(axis)) for axis in config.exact_axes(spec)]
    inner = spec["d"].batch_axes[-1:]
    for operand in (spec[name] for name in config.adjacent):
        needs.append(equal(call[facts.stride(operand, inner)], operand.dtype.size))
    if inner not in ("", "p") and config.lanes > 1:
        needs.append(divides(config.lanes, call[facts.size(spec["d"], inner)]))
    return needs


def blocking_for(spec: Spec, chip: CpuChip, depth: int) -> Blocking:
    return Blocking(chip, spec["a"].dtype.floating.real, depth)


def useful_threads(call: Facts, spec: Spec, chip: CpuChip, tile: Tile | None = None) -> Size:
    is_one_row = tile and tile.size(spec.down) == 1
    cycles = (one_row_cycles if is_one_row else _packed_cycles)(call, spec, chip)
    return most(1, least(call[facts.PROCESSORS], cycles // CYCLES_TO_WAKE_A_THREAD))


def one_row_cycles(call: Facts, spec: Spec, chip: CpuChip) -> Size:
    blocking, products = blocking_for(spec, chip, 1), spec["a"].dtype.parts ** 2 * spec.width("n")
    elements = (call[spec.across] + blocking.lanes) * (call["k"] + blocking.lanes)
    each = elements * (products * blocking.dtype.size) // _STREAMED_BYTES_PER_CYCLE
    return call[fields.COUNT] * call[spec.down] * (each + CYCLES_TO_START_A_TILE)


def _packed_cycles(call: Facts, spec: Spec, chip: CpuChip) -> Size:
    blocking, m, n, k = blocking_for(spec, chip, 1), call["m"], call["n"], call["k"]
    vectors = most(m, blocking.rows) * divided_up(n, blocking.lanes)
    arithmetic = vectors * (k // VECTOR_FMAS_PER_CYCLE + _CYCLES_TO_FINISH_A_VECTOR)
    packing = (m + n) * k * blocking.dtype.size // PACKED_BYTES_PER_CYCLE
    return call[fields.COUNT] * (arithmetic + packing + CYCLES_TO_START_A_TILE)


def tiles(call: Facts, tile: Tile) -> Size:
    return call[fields.COUNT] * divided_up(call["m"], tile.m) * divided_up(call["n"], tile.n)


def slices(call: Facts, spec: Spec, tile: Tile, chip: CpuChip) -> Size:
    if not spec.has_uniform_tiles:
        return 1
    return least(
        useful_threads(call, spec, chip) // most(tiles(call, tile), 1),
        call["k"] // (tile.k * _LEAST_STEPS_IN_A_SLICE),
    )
