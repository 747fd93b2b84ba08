"""The staged kernel. Every warp walks the tiles, copies, multiplies and stores.

Blocks are short-lived, so the chip's own scheduler balances tiles of unequal cost.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from gemmgen.dialects.control import either, repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.kernel import Launch, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.finishing import finishing, sums_of
from gemmgen.targets.gpu.hardware import Entries, Entry, Hardware, Precondition, Warp
from gemmgen.targets.gpu.row_storer import RowStorer, slab_partials
from gemmgen.targets.gpu.staged import share_storer
from gemmgen.targets.gpu.staged.feeds import Feed
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.lookahead import prefetch_later_rows
from gemmgen.targets.gpu.staged.step_scales import StepScales
from gemmgen.targets.gpu.staged.warp_tile import WarpTile
from gemmgen.targets.parts.order import Order, kept_together
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.slices import Slice, finish_or_leave, initial_sums, own_steps
from gemmgen.targets.parts.tail import Share, fill_tails
from gemmgen.targets.parts.walkers import make_walker

_ROWS_IN_A_BAND = 1024
_SCRAMBLER = 40503
"""2^16 over the golden ratio."""


def entries(program: TileProgram, config: StagedConfig, hardware: Hardware) -> Entries:
    layout = StagedLayout(program, config, hardware)
    order = Order(_ROWS_IN_A_BAND // program.tile[program.down])
    launch = Launch("multiply", _grid(program, config), layout.threads, layout.shared_bytes)
    multiply = Entry(launch, partial(_multiply, layout, order), layout.residents)
    needs = tuple(
        Precondition(access.operand.name, layout.alignment(access))
        for access in layout.panels
        if layout.alignment(access) > access.operand.dtype.size
    )
    if not config.sliced:
        return Entries([multiply], needs, partials=slab_partials(program, layout.slab))
    workspace = Workspace(per_worker=layout.sums.size)
    return Entries([multiply, finishing(program, hardware, order)], needs, workspace)


def _grid(program: TileProgram, config: StagedConfig) -> str:
    has_pieces = program.gather and program.gather.has_ends and program.gather.uniform
    return fields.PIECE_BLOCKS if has_pieces and config.sliced else fields.WORKERS


def _multiply(layout: StagedLayout, order: Order, scope: Scope, shared: Pointer) -> None:
    hardware, gather = layout.hardware, scope.program.gather
    warp = hardware.warp()
    blocks = scope.arguments.integer(_grid(scope.program, layout.config)).to(32)
    block = kept_together(hardware.block(), blocks, hardware.chip.caches)
    first, step, team, slices = block, blocks, None, None
    if layout.config.sliced:
        hardware.let_next_launch_start()
        slices = make_slice_walker(scope, warp, order, hardware.afresh)
    elif gather and not gather.uniform and not gather.split:
        # Were every block to scan the whole table, a long one would take longer than its work.
        step = scope.arguments.integer(fields.TEAM_SIZE).to(32)
        first, team = block % step, block // step
        is_wanted = first.equals(0) & warp.number.equals(0)
        prefetch_later_rows(hardware, scope, team * warp.size + warp.lane(), is_wanted)
    walker = slices or make_walker(scope, warp, order, team, hardware.afresh)
    number, stride = warp.variable(first), warp.variable(step, 32)
    with repeat_while(lambda: walker.seek(number.get())):
        own = slices.slice(number.get()) if slices else None
        _compute(layout, hardware.afresh(walker.tile(number.get())), own, warp, shared)
        hardware.barrier()
        number.set(number.get() + stride.get())
    # Only ragged batches have tails, and no teams. So the block's number needs no register kept.
    own_block = number.get() % stride.get()
    rows = Share(own_block * layout.warps + warp.number, stride.get().to(64) * layout.warps)
    scope = hardware.afresh(scope)
    fill_tails(scope, walker.covered(), rows, Share(warp.lane(), warp.size), run_bytes=0)


def _compute(
    layout: StagedLayout, tile: Scope, own: Slice | None, warp: Warp, shared: Pointer
) -> None:
    hardware, down, across = layout.hardware, tile.program.down, tile.program.across
    # Each warp has a scheduler of its own, and at an edge the last shares are the idle ones.
    # So blocks deal the shares out differently.
    role = (warp.number + hardware.block() * _SCRAMBLER // 2**16) % layout.warps
    top = role // layout.config.warps[1] * layout.share[down]
    left = role % layout.config.warps[1] * layout.share[across]
    last_row, last_column = tile.last()
    initial = initial_sums(tile, own)
    scales = StepScales(layout, tile, shared)
    sums = WarpTile(tile, layout, warp.lane(), {down: top, across: left}, initial, scales)

    def corner(slab: Int | int) -> tuple[Int, Int]:
        return top + slab * layout.slab.rows, left

    is_busy = (top <= last_row) & (left <= last_column)
    feed = Feed(layout, tile, shared, *own_steps(tile, own), scales, sums, is_busy)
    if layout.copies_ahead:
        feed.by_copies()
    else:
        feed.through_registers()
    slabs = sums.slabs()

    def store() -> None:
        buffer = shared + warp.number * layout.slab.size
        otherwise: AbstractContextManager[None] = nullcontext()
        if share_storer.suits(tile.program, layout):
            storer = share_storer.ShareStorer(tile, layout, warp, buffer, corner)
            possible, otherwise = either(storer.is_possible(slabs))
            with possible:
                storer.store(slabs)
        with otherwise:
            RowStorer(hardware.afresh(tile), warp, layout.slab, buffer).store(slabs, corner)

    def leave(place: Int) -> None:
        start = sums_of(hardware.afresh(tile), place)
        with when(is_busy):
            for number, slab in enumerate(slabs):
                layout.sums.fill(start + layout.sums.offset(*corner(number)), slab)

    finish_or_leave(tile, own, store, leave)
