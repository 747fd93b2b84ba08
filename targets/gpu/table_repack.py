"""The repack launch for tables. A copy is a table too, whose matrices lie end to end."""

from dataclasses import dataclass

from gemmgen.dialects import gemm
from gemmgen.dialects.control import repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Operand
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.gpu.geometry import CHUNK, LINE, LONG_ROW, REPACKING_THREADS, SECTOR
from gemmgen.targets.gpu.hardware import Hardware, Warp
from gemmgen.targets.gpu.realign import load_realigned
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.walkers import make_walker

_UNITS_IN_A_CHUNK = CHUNK // WIDEST_ACCESS
_CHUNK_INDEX = "chunk"


@dataclass(frozen=True, kw_only=True)
class _Chunks(Order):
    """Numbers the chunks of a factor's copy in place of tiles, for a walker to find."""

    factor: Operand

    @property
    def outer(self) -> str:
        return self.factor.axes.replace(self.factor.unit_axis, "")

    def count(self, problem: Scope) -> Int:
        """The chunks of a problem's copy. Even an empty matrix has one, so that its entry is
        written."""
        return self.units(problem).divided_up(_UNITS_IN_A_CHUNK).at_least(1)

    def place(self, problem: Scope, number: Int) -> Scope:
        return problem.at({_CHUNK_INDEX: number})

    def units(self, problem: Scope) -> Int:
        """The 16-byte units of a problem's copy. There are none where no tile reads the factor, as
        its address may then be null."""
        depth = problem.at(dict.fromkeys("mn", Int.of(0))).stop("k")
        is_read = (problem.stop("m") > 0) & (problem.stop("n") > 0) & (depth > 0)
        return is_read.select(self._size(problem, self.outer) * self.row_units(problem), 0)

    def row_bytes(self, problem: Scope) -> Int:
        return self._size(problem, self.factor.unit_axis) * self.factor.dtype.size

    def row_units(self, problem: Scope) -> Int:
        row = self.row_bytes(problem).at_least(1)
        lines, sectors = (row.divided_up(x) * (x // WIDEST_ACCESS) for x in (LINE, SECTOR))
        return (row >= LONG_ROW).select(lines, sectors)

    def _size(self, problem: Scope, axis: str) -> Int:
        assert problem.group
        return problem.group.sizes[axis].to(64) * (2 if self.factor.gate and axis == "n" else 1)


def copy_tables(
    hardware: Hardware, sources: dict[Operand, Access], scope: Scope, shared: Pointer
) -> None:
    """Copy the tables. Each warp walks the table to its chunks, and a chunk's number gives its
    place in the copy."""
    _check_sizes_are_bounded(scope.program)
    warp, in_a_block = hardware.warp(), REPACKING_THREADS // hardware.chip.warp_size
    warps = scope.arguments.integer(fields.REPACKING_BLOCKS) * in_a_block
    first = hardware.block().to(64) * in_a_block + warp.number
    for copy, access in sources.items():
        chunks = _Chunks(factor=access.operand)
        walker = make_walker(scope, warp, chunks, afresh=hardware.afresh)
        number = warp.variable(first)
        with repeat_while(lambda: walker.seek(number.get())):  # noqa: B023
            _copy_chunk(
                hardware.afresh(walker.tile(number.get())), chunks, copy, number.get(), warp
            )
            number.set(number.get() + warps)
        # So in a small call the two factors fall to different warps.
        first = warps - 1 - first


def _copy_chunk(problem: Scope, chunks: _Chunks, copy: Operand, number: Int, warp: Warp) -> None:
    arguments, index, own = problem.arguments, problem.indices["p"], problem.indices[_CHUNK_INDEX]
    source = arguments.table_entry(chunks.factor, index)
    start = arguments.pointer(fields.address(copy.name))
    start += arguments.integer(fields.first_chunk(copy.name)) + (number - own) * CHUNK
    total, pitch = chunks.units(problem), chunks.row_units(problem)
    with when(own.equals(0) & warp.lane().equals(0)):
        entry = start.address(), pitch * WIDEST_ACCESS
        for place, value in zip(arguments.repacked_row(copy, index), entry, strict=True):
            place.store(value.value, 8)
    with when(total > 0):
        first, row_bytes = own * _UNITS_IN_A_CHUNK + warp.lane(), chunks.row_bytes(problem)
        numbers = [first + i for i in range(0, _UNITS_IN_A_CHUNK, warp.size)]
        units = []
        for each in numbers:
            column = each % pitch * WIDEST_ACCESS
            place = source.at({chunks.outer: each // pitch}) + column
            valid = (each < total).select((row_bytes - column).at_most(WIDEST_ACCESS), 0)
            units.append(load_realigned(place, valid.to(32), source.start, source.dtype.size))
        for each, unit in zip(numbers, units, strict=True):
            with when(each < total):
                (start + each * WIDEST_ACCESS).store(unit, WIDEST_ACCESS)


def _check_sizes_are_bounded(program: TileProgram) -> None:
    """Refuse IR that leaves a table out: the host reserves room by sizes that any may have given
    it."""
    assert program.gather
    sources = program.gather.sources
    given = {gemm.operand_of(x) for x in sources[0].owner.arguments}
    if any(x.storage == "table" for x in given - set(map(gemm.operand_of, sources))):
        raise UnsupportedError("IR that leaves a table out cannot repack; pin another with config=")
