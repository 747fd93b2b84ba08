"""NVIDIA's side of `gpu/hardware.py`."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model.dtypes import HALVES, DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.byte_mma import ByteMma
from gemmgen.targets.cuda.mma import HalfMma, StackedMma, Tf32Mma, WideMma
from gemmgen.targets.gpu.fma_atom import FmaAtom
from gemmgen.targets.gpu.geometry import THIN_ROWS
from gemmgen.targets.gpu.hardware import Atom, Near
from gemmgen.targets.gpu.realign import load_words
from gemmgen.targets.gpu.thin_atom import ThinAtom
from gemmgen.targets.parts.scope import Scope


def _has_all_parts(program: TileProgram) -> bool:
    """Whether the products are the four of two complex factors' parts, as an edit's may not be."""
    pairs = {tuple(x.factor(axis).part for axis in "mn") for x in program.products}
    has_two_factors = all(len(program.stored_factors(axis)) == 1 for axis in "mn")
    return has_two_factors and len(pairs) == len(program.products) == 4


def _whole(address: Near) -> Pointer:
    return address.buffer + (address.step + address.own).unsigned()


class CudaHardware:
    thread = staticmethod(threads.thread)
    block = staticmethod(threads.block)
    prefetch = staticmethod(threads.prefetch)

    def __init__(self, chip: CudaChip) -> None:
        self.chip = chip

    def warp(self) -> threads.Warp:
        return threads.Warp()

    def afresh(self, scope: Scope) -> Scope:
        """The scope as it is: instructions take arguments straight from the constant bank."""
        return scope

    def late(self, number: Int) -> Int:
        return number

    def keep_order(self) -> None:
        pass

    def barrier(self) -> None:
        nvvm.barrier()

    def meet(self, threads: int) -> None:
        nvvm.barrier(barrier_id=i32(0), number_of_threads=i32(threads), aligned=False)

    def copy(self, shared: Pointer, source: Pointer, width: int, valid: Int | None) -> None:
        # Only the widest copy may pass L1 by.
        cache = nvvm.LoadCacheModifierKind.CG if width == 16 else nvvm.LoadCacheModifierKind.CA
        size = None if valid is None else i32(valid)
        nvvm.cp_async_shared_global(shared.value, source.value, width, cache, cp_size=size)

    def copy_in_line(self, shared: Pointer, source: Pointer | Near) -> None:
        own = shared + threads.thread() % threads.WARP * WIDEST_ACCESS
        self.copy(own, _whole(source) if isinstance(source, Near) else source, WIDEST_ACCESS, None)

    def buffer(self, start: Pointer) -> Pointer:
        return start

    def load_near(self, source: Near) -> ir.Value:
        return load_words(_whole(source))

    def commit(self) -> None:
        nvvm.cp_async_commit_group()

    def wait(self, pending: int) -> None:
        nvvm.cp_async_wait_group(pending)

    def let_next_launch_start(self) -> None:
        if self.chip.overlaps_launches:
            nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)

    def wait_for_last_launch(self) -> None:
        if self.chip.overlaps_launches:
            nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)

    def atom(self, program: TileProgram, factors: DType, columns: int) -> Atom:
        if factors.size == 1:
            return ByteMma(program, "fp8" in self.chip.multiply_adds)
        if factors in HALVES:
            return HalfMma(factors)
        if program.tile[program.down] == THIN_ROWS:
            return ThinAtom(factors, threads.WARP, program)
        has_16_rows = self.chip.float64_atom[0] == 16
        if factors == DType.COMPLEX128 and has_16_rows and _has_all_parts(program):
            return StackedMma()
        if factors.real == DType.FLOAT64:
            return WideMma(factors, *self.chip.float64_atom, "f64")
        if program.allows_tf32:
            return Tf32Mma(factors)
        return FmaAtom(factors, threads.WARP)
