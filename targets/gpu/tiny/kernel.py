"""The tiny kernel: copy many matrices in, multiply in registers, and copy the results out.

Memory is the limit, and the other blocks on a multiprocessor keep it busy while one multiplies.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.control import IntVariable, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.config import TinyConfig
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import Launch, Workspace
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.gpu.finishing import finishing, sums_of, tile_sums
from gemmgen.targets.gpu.hardware import Entries, Entry, Hardware
from gemmgen.targets.gpu.tiny import geometry
from gemmgen.targets.gpu.tiny.image import Image
from gemmgen.targets.gpu.tiny.mover import Mover
from gemmgen.targets.gpu.tiny.roster import Roster
from gemmgen.targets.gpu.tiny.thread_tile import ThreadTile
from gemmgen.targets.gpu.tiny.threads import ThreadMap
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.epilogue import Epilogue, Fragment
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.outputs import by_output
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import finish_or_leave, initial_sums, own_steps
from gemmgen.targets.parts.walkers import with_uniform_sizes

_THREADS_WITH_128_REGISTERS = 512


def entries(program: TileProgram, config: TinyConfig, hardware: Hardware) -> Entries:
    tiny = Tiny(program, config, hardware)
    grid = fields.PIECE_BLOCKS if config.sliced else fields.WORKERS
    launch = Launch("multiply", grid, tiny.threads, tiny.shared_bytes)
    build = tiny.add_segments if program.is_joined else tiny.multiply
    multiply = Entry(launch, build, _THREADS_WITH_128_REGISTERS // tiny.threads)
    if not config.sliced:
        return Entries([multiply])
    workspace = Workspace(per_worker=tile_sums(program).size)
    return Entries([multiply, finishing(program, hardware, Order())], workspace=workspace)


class Tiny:
    """A tiny kernel. Shared memory holds the epilogue's inputs, then the stages or the results.

    One that adds up segments holds their roster in place of the inputs, and stages no results.
    """

    def __init__(self, program: TileProgram, config: TinyConfig, hardware: Hardware) -> None:
        self._program, self._config, self._hardware = program, config, hardware
        self._map = ThreadMap(program, config)
        self.threads = -(-self._map.count // hardware.chip.warp_size) * hardware.chip.warp_size
        if program.writes[0].access.operand.storage == "table" or program.is_joined:
            self.threads = 1 << (self.threads - 1).bit_length()
        self._runs = {run.operand: run for run in config.runs}
        factors = [x.pair or x for axis in "mn" for x in program.stored_factors(axis)]
        if not all(map(self._fits, factors)):
            raise UnsupportedError(
                f"{config} cannot slice or transpose a factor; pin another family with config="
            )
        self._stages = geometry.stages(config, program.is_joined)
        self._factors, self._stage_bytes = self._images(factors)
        self._inputs, self._input_bytes = self._images(
            filter(self._is_staged, (x.stored for x in program.reads))
        )
        self._input_bytes += program.is_joined * config.problems * geometry.ROSTER_BYTES
        self._outputs, output_bytes = self._images(filter(self._is_staged, program.outputs()))
        self.shared_bytes = self._input_bytes + max(self._stages * self._stage_bytes, output_bytes)

    def _fits(self, access: Access) -> bool:
        return access.operand.name in self._runs and access.is_plain

    def _is_staged(self, access: Access) -> bool:
        """Whether it has an image. Lanes along the batch, a row or a column coalesce unaided."""
        is_matrix = (
            self._fits(access) and access.axes.endswith("mn") and not self._program.is_joined
        )
        return is_matrix and not self._runs[access.operand.name].axes.startswith("p")

    def _images(self, accesses: Iterable[Access]) -> tuple[dict[Image, int], int]:
        """An image for each access, with its offset when they lie end to end, and their size."""
        images = [
            Image(x, self._runs[x.operand.name], self._map, self._hardware.chip.warp_size)
            for x in dict.fromkeys(accesses)
        ]
        *offsets, size = accumulate((image.size for image in images), initial=0)
        return dict(zip(images, offsets, strict=True)), size

    def multiply(self, scope: Scope, shared: Pointer) -> None:
        hardware, threads, depth = self._hardware, self._map, self._program.tile["k"]
        first, extents = self._first_problem(with_uniform_sizes(scope).at({"k": Int.of(0)}))
        mover = Mover(hardware, self.threads, first, extents, threads.inner_batch)
        if self._stages == 1:
            mover = mover.looked_up([*self._factors, *self._inputs, *self._outputs])
        corner = threads.corner(hardware.thread().at_most(threads.count - 1))
        is_working = (hardware.thread() < threads.count) & (corner["p"] < extents["p"])
        own = first.at({"p": first.indices["p"] + is_working.select(corner["problem"], 0)})
        sums = ThreadTile(own, threads, corner, initial_sums(own, None))
        stages = shared + self._input_bytes

        def copy(step: Int, stage: Int) -> None:
            left = {}
            if self._stages > 1:
                left["k"] = (first.stop("k").to(32) - step * depth).at_most(depth)
            at_step = replace(mover, first=first.at({"k": step * depth}), extents=extents | left)
            for image, offset in self._factors.items():
                at_step.load(image, stages + (stage * self._stage_bytes + offset))

        def multiply(step: Int, stage: Int) -> None:
            sums.multiply(stages + stage * self._stage_bytes, self._factors)

        for image, offset in self._inputs.items():
            mover.load(image, shared + offset)
        _run_steps(hardware, own_steps(first, None)[1], self._stages, copy, multiply)
        with when(is_working):
            inputs = _views(self._inputs, shared, corner, own)
            outputs = _views(self._outputs, stages, corner, own)
            self._finish(own, sums.fragment(self._last(extents)), inputs | outputs)
        if self._outputs:
            hardware.barrier()
        for image, offset in self._outputs.items():
            mover.store(image, stages + offset)

    def add_segments(self, scope: Scope, shared: Pointer) -> None:
        """The kernel's body for segments. Each step takes one member of every segment, until the
        longest has ended."""
        hardware, threads, program = self._hardware, self._map, self._program
        if self._config.sliced:
            hardware.let_next_launch_start()
        corner = threads.corner(hardware.thread().at_most(threads.count - 1))
        is_working = hardware.thread() < threads.count
        is_first = is_working & corner["m"].equals(0) & corner["n"].equals(0)
        roster = Roster(scope, self._config, hardware, shared, corner["problem"], is_first)
        own, stages = roster.tile, shared + self._input_bytes
        sums = ThreadTile(own, threads, corner, initial_sums(own, roster.slice))

        def copy(step: Int, stage: Int) -> None:
            member_of = partial(roster.member, step=step.to(32))
            mover = Mover(hardware, self.threads, own, {}, 1, member_of=member_of)
            for image, offset in self._factors.items():
                mover.load(image, stages + (stage * self._stage_bytes + offset))

        def multiply(step: Int, stage: Int) -> None:
            with when(step < roster.steps):
                sums.multiply(stages + stage * self._stage_bytes, self._factors)

        _run_steps(hardware, roster.longest, self._stages, copy, multiply)
        fragment, buffer = sums.fragment(self._last({})), tile_sums(program)

        def leave(place: Int) -> None:
            strides: dict[str, Int | int] = {
                program.down: buffer.offset(1, 0),
                program.across: buffer.offset(0, 1),
            }
            for number, values in enumerate(fragment.sums):
                start = sums_of(own, place) + buffer.offset(number * buffer.rows, 0)
                view = View(buffer.dtype, start, strides, own.arguments.memory)
                self._place(view, fragment, values, is_dense=False)

        with when(is_working & roster.exists):
            finish_or_leave(own, roster.slice, lambda: self._finish(own, fragment, {}), leave)

    def _last(self, extents: Mapping[str, Int]) -> tuple[Int, Int]:
        down, across = (
            extents.get(x, Int.of(self._map.box[x], 32)) - 1
            for x in (self._program.down, self._program.across)
        )
        return down, across

    def _finish(self, own: Scope, fragment: Fragment, staged: dict[Access, View]) -> None:
        results = Epilogue(own, reads_runs=False, staged=staged).apply(fragment)
        for access, values in by_output(self._program, results).items():
            is_dense = any(
                x.access is access and x.inner == self._program.across for x in self._outputs
            )
            self._place(staged.get(access) or own.window(access), fragment, values, is_dense)

    def _first_problem(self, scope: Scope) -> tuple[Scope, dict[str, Int]]:
        """The block's first problem, and how much of its box exists along each inexact axis."""
        number, config = self._hardware.block(), self._config
        indices = dict.fromkeys("mn", Int.of(0))
        long = [axis for axis in "mn" if axis not in config.exact]
        for axis in long:
            tiles = scope.stop(axis).to(32)
            number, indices[axis] = number // tiles, number % tiles
        first = scope.at({"p": number * config.problems, **indices})
        problems = (scope.stop("p").to(32) - first.indices["p"]).at_most(config.problems)
        return first, {"p": problems // config.inner_batch} | {
            x: first.extent(x).to(32) for x in long
        }

    def _place(self, output: View, fragment: Fragment, values: ir.Value, is_dense: bool) -> None:
        """Store a thread's results. LLVM drops the masks that an exact shape makes always true."""
        assert fragment.last
        down, across, parts = self._program.down, self._program.across, output.dtype.parts
        width = fragment.run if is_dense else 1
        width = min(width, output.memory.alignment(width * output.dtype.size) // output.dtype.size)
        for lane, (row, start) in list(enumerate(fragment.places()))[::width]:
            column = fragment.left + start
            with when((row <= fragment.last[0]) & (column <= fragment.last[1])):
                run = vectors.lanes_of(values, range(lane * parts, (lane + width) * parts))
                output.store(output.at({down: row, across: column}), run, output.exists)


def _views(
    images: Mapping[Image, int], start: Pointer, corner: Mapping[str, Int], own: Scope
) -> dict[Access, View]:
    """A thread's own problem in each image."""
    return {
        image.access: View(
            image.dtype,
            start + (offset + image.offset({axis: corner[axis] for axis in "pq"})),
            {axis: image.strides[axis] for axis in "mn"},
            own.arguments.memory,
        )
        for image, offset in images.items()
    }


def _run_steps(
    hardware: Hardware,
    steps: Int,
    stages: int,
    copy: Callable[[Int, Int], None],
    multiply: Callable[[Int, Int], None],
) -> None:
    """Run the k loop: `copy` and `multiply` take a step and its stage. One stage means one step.

    Copies that the caller has started also arrive, even with no step. Afterwards the stages are
    free for any use.
    """
    if stages == 1:
        first = Int.of(0, 32)
        with when(steps > 0):
            copy(first, first)
        hardware.commit()
        hardware.wait(0)
        hardware.barrier()
        with when(steps > 0):
            multiply(first, first)
    else:
        ahead, filling = stages - 1, IntVariable(0, 32)
        # One loop both fills and drains the ring, so the copies are compiled just once.
        with loop(0, (steps + ahead).at_least(ahead)) as step:
            hardware.wait(ahead - 1)
            hardware.barrier()
            with when(step < steps):
                copy(step, filling.get())
            hardware.commit()
            filling.set(filling.get().equals(ahead).select(0, filling.get() + 1))
            with when(step >= ahead):
                multiply(step - ahead, filling.get())
        hardware.wait(0)
    hardware.barrier()
