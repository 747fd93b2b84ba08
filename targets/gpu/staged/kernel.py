"""The staged kernel. Every warp walks the tiles, copies, multiplies and stores.

Blocks are short-lived, so the chip's own scheduler balances tiles of unequal cost. Where k is
sliced, blocks leave their sums in the workspace, and a second launch adds them in a fixed order.
"""

from gemmgen.dialects.control import IntVariable, repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import Launch, Precondition, Workspace
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.gpu.hardware import Entries, Entry, Hardware, Panel, Warp
from gemmgen.targets.gpu.pipeline import run_steps
from gemmgen.targets.gpu.row_storer import RowStorer, SumsBuffer, slab_buffer
from gemmgen.targets.gpu.staged.grid import FINISHING_THREADS, blocks_in_registers
from gemmgen.targets.gpu.staged.loader import Loader
from gemmgen.targets.gpu.staged.lookahead import prefetch_later_rows
from gemmgen.targets.gpu.staged.warp_tile import WarpTile
from gemmgen.targets.outputs import Outputs
from gemmgen.targets.scope import Scope
from gemmgen.targets.slices import add_slices, initial_sums, slice_steps
from gemmgen.targets.tail import Share, fill_tails
from gemmgen.targets.walkers import Walker, make_walker

_ROWS_IN_A_BAND = 1024
_LOADS_IN_FLIGHT = 16
_SCRAMBLER = 40503
"""2^16 over the golden ratio."""


class Staged:
    def __init__(self, program: TileProgram, config: StagedConfig, hardware: Hardware) -> None:
        self._program, self._config, self._hardware = program, config, hardware
        down, across = program.down, program.across
        dtypes = {x.operand.dtype for product in program.products for x in product.factors}
        if len(dtypes) > 1 or next(iter(dtypes)).sums.real != program.sums_dtype:
            raise UnsupportedError(
                f"no atom sums {' by '.join(sorted(dtypes))} in {program.sums_dtype}"
            )
        self._atom = atom = hardware.atom(program, *dtypes)
        self._warps = config.warps[0] * config.warps[1]
        self._threads = self._warps * hardware.warp_size
        self._share = {
            x: program.tile[x] // y for x, y in zip((down, across), config.warps, strict=True)
        }
        self._panels: dict[Access, tuple[Panel, int]] = {}
        self._stage_bytes = 0
        for axis in (down, across):
            sizes = {axis: program.tile[axis], "k": program.tile["k"]}
            for access in program.stored_factors(axis):
                panel = Panel(axis, sizes, access.dtype, *atom.layout(axis, access.unit_axis))
                self._panels[access] = panel, self._stage_bytes
                self._stage_bytes += panel.size
        self._stages = min(config.stages, hardware.shared_bytes // self._stage_bytes)
        self._slab = slab_buffer(program, atom.rows, self._share[across])
        if self._stages < 2 or self._warps * self._slab.size > hardware.shared_bytes:
            raise UnsupportedError(
                f"{len(program.products)} products do not fit in shared memory with {config};"
                " pin a smaller tile with config="
            )
        self._partial = SumsBuffer(
            program.sums_dtype, len(program.products), program.tile[down], program.tile[across]
        )

    def entries(self) -> Entries:
        shared_bytes = max(self._stages * self._stage_bytes, self._warps * self._slab.size)
        launch = Launch("multiply", fields.WORKERS, self._threads, shared_bytes)
        in_shared = self._hardware.shared_bytes // shared_bytes
        residents = min(blocks_in_registers(self._partial.size, self._threads), in_shared)
        entries = [Entry(launch, self._multiply, residents)]
        needs = tuple(
            Precondition(access.operand.name, alignment)
            for access in self._panels
            if (alignment := self._alignment(access)) > access.dtype.size
        )
        if not self._config.sliced:
            return Entries(entries, needs)
        entries.append(
            Entry(Launch("finish", fields.FINISHING_BLOCKS, FINISHING_THREADS), self._finish)
        )
        return Entries(entries, needs, Workspace(per_worker=self._partial.size))

    def _alignment(self, access: Access) -> int:
        """An edit may make a factor of another operand, or start its rows anywhere."""
        known = dict(zip("ab", self._config.alignments, strict=True))
        known |= {fields.repacked(name): x for name, x in known.items()}
        return 1 if access.unit_axis in access.trimmed else known.get(access.operand.name, 1)

    def _multiply(self, scope: Scope, shared: Pointer) -> None:
        hardware, gather = self._hardware, self._program.gather
        warp, block, blocks = hardware.warp(), hardware.block(), hardware.blocks()
        first, step, team = block, blocks, None
        if self._config.sliced:
            slices = scope.arguments.integer(fields.SLICES).to(32)
            first, step = block // slices, blocks // slices
        elif gather and not gather.uniform and not gather.split:
            # Were every block to scan the whole table, a long one would take longer than its work.
            step = scope.arguments.integer(fields.TEAM_SIZE).to(32)
            first, team = block % step, block // step
            is_wanted = first.equals(0) & warp.number.equals(0)
            prefetch_later_rows(hardware, scope, team * warp.size + warp.lane(), is_wanted)
        walker = self._walker(scope, warp, team)
        number = IntVariable(first)
        with repeat_while(lambda: walker.seek(number.get())):
            self._compute(walker.tile(number.get()), warp, shared)
            hardware.barrier()
            number.set(number.get() + step)
        rows = Share(block.to(64) * self._warps + warp.number, blocks.to(64) * self._warps)
        fill_tails(scope, walker.covered(), rows, Share(warp.lane(), warp.size), run=1)

    def _walker(self, scope: Scope, warp: Warp, team: Int | None = None) -> Walker:
        band = _ROWS_IN_A_BAND // self._program.tile[self._program.down]
        return make_walker(scope, warp, band, team)

    def _compute(self, tile: Scope, warp: Warp, shared: Pointer) -> None:
        program, hardware, share = self._program, self._hardware, self._share
        down, across, depth = program.down, program.across, program.tile["k"]
        # Each warp has a scheduler of its own, and at an edge the last shares are the idle ones.
        # So blocks deal the shares out differently.
        role = (warp.number + hardware.block() * _SCRAMBLER // 2**16) % self._warps
        top = role // self._config.warps[1] * share[down]
        left = role % self._config.warps[1] * share[across]
        last_row, last_column = tile.last()
        initial = initial_sums(tile, hardware.block() if self._config.sliced else None)
        sums = WarpTile(tile, self._atom, warp.lane(), {down: top, across: left}, share, initial)
        loaders = [
            (Loader(hardware, self._threads, tile, access, panel, self._alignment(access)), offset)
            for access, (panel, offset) in self._panels.items()
        ]
        first, steps = self._own_steps(tile)
        for loader, _ in loaders if self._config.prefetches else ():
            loader.prefetch(tile.stop("k").to(32))

        def copy(step: Int, stage: Int) -> None:
            k = (first + step) * depth
            for loader, offset in loaders:
                loader.copy(
                    k, tile.stop("k").to(32) - k, shared + (stage * self._stage_bytes + offset)
                )

        def multiply(stage: Int) -> None:
            with when((top <= last_row) & (left <= last_column)):
                sums.multiply(shared + stage * self._stage_bytes, self._panels)

        run_steps(hardware, steps, self._stages, copy, multiply)
        if self._config.sliced:
            own = self._partial_sums(tile, hardware.block())
            with when((top <= last_row) & (left <= last_column)):
                for number, slab in enumerate(sums.slabs()):
                    self._partial.fill(
                        own + self._partial.offset(top + number * self._atom.rows, left), slab
                    )
            return
        storer = RowStorer(tile, warp, self._slab, shared + warp.number * self._slab.size)
        storer.store(sums.slabs(), lambda number: (top + number * self._atom.rows, left))

    def _own_steps(self, tile: Scope) -> tuple[Int, Int]:
        """This block's first step along k, and how many it takes."""
        if self._config.sliced:
            return slice_steps(tile, self._hardware.block())
        return Int.of(0, 32), tile.stop("k").divided_up(self._program.tile["k"]).to(32)

    def _partial_sums(self, scope: Scope, block: Int) -> Pointer:
        return scope.arguments.pointer(fields.WORKSPACE) + block.to(64) * self._partial.size

    def _finish(self, scope: Scope, shared: Pointer) -> None:
        """A thread for each element of each tile."""
        hardware, partial = self._hardware, self._partial
        blocks_each = partial.rows * partial.pitch // FINISHING_THREADS
        number, slices = hardware.block() // blocks_each, scope.arguments.integer(fields.SLICES)
        element = hardware.block() % blocks_each * FINISHING_THREADS + hardware.thread()
        row, column = element // partial.pitch, element % partial.pitch
        walker = self._walker(scope, hardware.warp())
        with when(walker.seek(number)):
            tile = walker.tile(number)
            last_row, last_column = tile.last()
            with when((row <= last_row) & (column <= last_column)):
                first = self._partial_sums(scope, number * slices) + partial.offset(row, column)
                sums = add_slices(
                    scope, lambda i: partial.load([first + i * partial.size], 1), _LOADS_IN_FLIGHT
                )
                Outputs(tile).write(Fragment([row], column, [0], 1, sums))
