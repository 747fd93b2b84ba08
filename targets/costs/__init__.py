"""The fitted constants of the estimates: a TOML file for the CPU, and one for each GPU.

`python -m benchmarks.fit` writes the files. Costs only rank candidates: no kernel depends on one.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, convert

from gemmgen.targets.chip import Chip, CpuChip

FOLDER = Path(__file__).parent

Cycles = Annotated[float, Meta(gt=0)]  # Of one core or multiprocessor.
Bytes = Annotated[float, Meta(gt=0)]  # Charged as if they moved to or from memory.
PerCycle = Annotated[float, Meta(gt=0)]
Factor = Annotated[float, Meta(gt=0)]
Norm = Annotated[float, Meta(gt=0)]  # Joins overlapping times: 1 adds them, and more hides more.


class _Table(Struct, frozen=True, cache_hash=True, forbid_unknown_fields=True): ...


class CpuCosts(_Table, frozen=True):
    vector_fmas: PerCycle
    packed_bytes: PerCycle  # Of the factors, copied to panels.
    streamed_bytes: PerCycle  # Of a factor that a one-row tile reads in place.
    tile_start: Cycles
    second_launch: Cycles  # Waking the threads again, to add the slices of k.
    atom_start: Cycles  # Of a call that multiplies narrow factors as they are.
    register_tile: Cycles  # The jump to one of a small problem, and its addresses.
    prefetched_line: Cycles  # Listing a line of the next tiny problem, and asking for it.


class StagedCosts(_Table, frozen=True):
    start: Cycles  # Of the launch.
    warp_start: Cycles
    copy: Cycles  # One asynchronous copy by a warp.
    realigned_copy: Cycles  # A warp's 16-byte units, cut from aligned loads.
    multiplying: Factor  # On the time at the chip's `multiply_adds`.
    thin_multiplying: Factor  # On that, in a thin tile, which reads an element for four sums.
    idle_warp: Factor  # What a warp past the output's edge costs, of a busy one.
    running_alone: Factor  # On a step's work, for a block that has its multiprocessor to itself.
    stored_words: PerCycle  # Of 4 bytes, to aligned rows.
    stored_whole: PerCycle  # The same, in a pipelined tile, most of whose shares are whole.
    stored_singly: PerCycle  # Sums, to unaligned rows.
    tile_latency: Cycles  # A block's wait for its first loads and its last stores.
    copy_latency: Cycles  # Shared among the stages in flight.
    realigned_latency: Cycles  # For each byte that a warp realigns in a step.
    buffered_latency: Cycles  # A step's way through registers.
    l2_bytes: PerCycle
    memory: Factor  # On the time to move each operand once.
    tail: Factor  # The share of a wave for which a table's deepest tiles run on alone.
    step_norm: Norm  # Of a step's work and its wait.
    norm: Norm  # Of instructions, latency, L2 and memory.


class TinyCosts(_Table, frozen=True):
    start: Cycles  # Of the launch.
    warp_start: Cycles
    copy: Cycles  # One copy by a warp, in or out.
    work: Factor  # On the cycles of all instructions.
    block_latency: Cycles  # One wait for memory.
    narrow_load_waits: Factor  # Such waits, for each of a thread's loads of 1 or 2 bytes.
    resident_threads: Factor  # How many a multiprocessor runs at once, in effect.
    row_start: Bytes  # For each run along the batch.
    strip_start: Bytes  # For each run along a strip.
    norm: Norm  # Of instructions, latency and memory.


class DotsCosts(_Table, frozen=True):
    start: Cycles  # Of the launch.
    warp_start: Cycles
    work: Factor  # On the cycles of all instructions.
    loaded_line: Cycles  # Each line of L1 that a warp's load touches.
    round_latency: Cycles  # A thread's wait for one round of loads.
    l2_bytes: PerCycle
    finishing: Cycles  # The launch that adds the slices of k.
    norm: Norm  # Of instructions, latency, L2 and memory.


class HopperCosts(_Table, frozen=True):
    start: Cycles  # Of the launch.
    cluster_start: Cycles  # Added for clusters.
    elastic_start: Cycles  # Added for elastic tiles.
    set_up: Cycles  # The launch that writes tensor maps, or zeroes the counter of tiles.
    describing: Cycles  # Writing one problem's tensor maps.
    finishing: Factor  # On the time of the launch that adds the slices of k.
    tile_start: Cycles
    claim_latency: Cycles  # Taking a tile from the counter.
    map_latency: Cycles  # Acquiring a problem's tensor maps.
    load_latency: Cycles  # Shared among the stages in flight.
    received_row: Cycles  # Writing 128 bytes to a stage.
    loaded_line: Cycles  # A row of a box that is one line of L2.
    loaded_sectors: Cycles  # A row of a box that is whole sectors.
    loaded_cut_sectors: Cycles  # A row of a box that starts inside a sector.
    loaded_zeros: Cycles  # A row of a box past the operand's end.
    loaded_short_row: Cycles  # The least for a row of a box that passes the end of k.
    stored_cut_line: Cycles  # The least for a row of a box of results that lies in two lines.
    step_start: Cycles  # The least that a step takes, beside asking for its boxes.
    issued_box: Cycles  # A producer's asking for one box.
    stored_line: Cycles  # 128 bytes of results, on the way to L2.
    lone_turn: Factor  # On a pingpong block's only tile, which leaves one warpgroup idle.
    promoting_alone: Factor  # On fp8's arithmetic, when no other warpgroup multiplies meanwhile.
    row_in_registers: Cycles  # Reading a step of one row of TF32 that does not run along k.
    turned_column: Cycles  # Transposing a step of one such column in its stage.
    turned_bytes: Cycles  # The same for a row or column of 8 bits.
    widened_row: Cycles  # Widening 64 codes of one row in registers.
    widening_alone: Factor  # On that, when the other warpgroup widens nothing meanwhile.
    picked_row: Cycles  # Copying a step of one row that no tensor map describes.
    exposed_pick: Cycles  # The part of that which delays the step, however long that is.
    claimed_picks: Cycles  # Reading a claimed tile's index.
    exposed_widening: Factor  # The share of widening that the arithmetic does not hide.
    hidden_loads: Factor  # The share that still counts: hidden work costs power, so clock speed.
    hidden_epilogue: Factor  # The same, of an epilogue behind the other warpgroup's arithmetic.
    tma_result: Cycles  # One result, through the TMA storer.
    bulk_result: Cycles  # One result, through the bulk storer.
    row_result: Cycles  # One result, through the row storer.
    sliced_sum: Cycles  # One sum, left in the workspace.
    loaded_input: Cycles  # One element of a matrix that TMA brings to the epilogue.
    transposed_input: Cycles  # One element of any other matrix, in an elastic tile.
    unwoven_sum: Cycles  # Bringing a gate's sum to its up's thread, in an elastic tile.
    operation: Cycles  # One of the epilogue's, on one result.
    bulk_row_start: Cycles
    row_start: Cycles  # In the row storer.
    storing_together: Factor  # On the epilogue of a tile that both warpgroups share.
    memory: Factor  # On the time to move each operand once.
    pausing_memory: Factor  # Added to that, where both warpgroups stop loading to store.
    slicing_memory: Factor  # Likewise, where k is sliced.
    rereading: Factor  # The share of a factor that each further tile reads from memory again.
    most_eviction: Cycles  # Writing back what earlier kernels left in L2.
    read_start: Bytes  # For each row of a tile's factor that does not run along k.
    write_start: Bytes  # For each row of a tile's results.
    cut_line: Bytes  # Added if that row starts inside a line.
    cut_row: Bytes  # Added if it starts inside a sector.
    transposed_row: Bytes  # Added in an elastic tile.
    cut_box: Bytes  # Added there for each box of a row that starts inside a sector.
    odd_width: Bytes  # Added if the row's length is no power of two.
    fullest_weight: Factor  # The power of the fullest tile's excess, in the first wave.
    tail: Factor  # Tiles by which the busiest block of an uneven batch exceeds its share.
    uneven_rows: Factor  # More without claims, times the root of the share, where m or n is cut.
    uneven_depths: Factor  # The same, in other uneven batches.
    shortest_piece: Factor  # The least share of a tile that a cut last wave takes.
    norm: Norm  # Of what overlaps in a tile.
    memory_norm: Norm  # Of the busiest block, L2 and memory.


class GpuCosts(_Table, frozen=True):
    memory_speed: Factor  # On the chip's `memory_bytes`: GPUs of one chip differ in their memory.
    repacking_start: Cycles
    table_repacking_start: Cycles
    repacking_speed: Factor  # On memory's speed.
    repacked_element: Cycles  # The least for one that is moved by itself, and not in a row.
    finishing_start: Cycles  # Of the launch that adds the slices of k.
    slice_latency: Cycles  # For each slice that it adds.
    finished_sums: PerCycle  # That it writes.
    scan_latency: Cycles  # A warp's look at the sizes of 32 problems.
    staged: StagedCosts
    tiny: TinyCosts
    dots: DotsCosts
    hopper: HopperCosts


Costs = CpuCosts | GpuCosts


@cache
def costs_for(chip: Chip, card: str) -> Costs:
    """A GPU gets the file with the longest name whose words are all in its own, if there is one.

    On Hopper, large halves are not the staged family's, so a fit there says little of other GPUs.
    """
    if isinstance(chip, CpuChip):
        return convert(tomllib.loads((FOLDER / "cpu.toml").read_text()), CpuCosts)
    words = set(re.split(r"\W+", card))
    matching = [x for x in sorted(FOLDER.glob("*.toml")) if words.issuperset(x.stem.split("-"))]
    unnamed = "H200" if chip.name == "sm_90a" else "others"
    path = max(matching, key=lambda x: len(x.stem), default=FOLDER / f"{unnamed}.toml")
    return convert(tomllib.loads(path.read_text()), GpuCosts)
