"""AMD's side of `gpu/hardware.py`."""

from dataclasses import replace

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, when
from gemmgen.dialects.values import Int, Pointer, i32, opaque
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.fma_atom import FmaAtom
from gemmgen.targets.gpu.hardware import Atom, Near
from gemmgen.targets.gpu.realign import cut_words
from gemmgen.targets.parts.arguments import Arguments
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.rocm import memory, waves
from gemmgen.targets.rocm.matrix_atom import MatrixAtom


class RocmHardware:
    """An AMD chip's Hardware. A copy that is not in line passes through registers, and has arrived
    when it returns."""

    thread = staticmethod(waves.thread)
    block = staticmethod(waves.block)

    def __init__(self, chip: RocmChip) -> None:
        self.chip = chip

    def warp(self) -> waves.Wave:
        return waves.Wave(self.chip.warp_size)

    def afresh(self, scope: Scope) -> Scope:
        """The scope with arguments that are loaded from here on. LLVM would load them all at the
        start, into more scalar registers than there are."""
        arguments = scope.arguments
        block = Pointer(opaque(arguments.block.value, "s"))
        return replace(scope, arguments=Arguments(block, arguments.layout, arguments.memory))

    def late(self, number: Int) -> Int:
        return Int(opaque(waves.intrinsic("readfirstlane", number.value.type, number.value), "s"))

    def barrier(self) -> None:
        waves.meet("s.barrier", "workgroup")

    def meet(self, threads: int) -> None:
        self.barrier()

    def copy(self, shared: Pointer, source: Pointer, width: int, valid: Int | None) -> None:
        blank = vectors.zeros(width // 4, types.integer(32))
        if valid is None:
            shared.store(source.load(blank.type, width), width)
            return
        words = Variable(blank)
        with when(valid > 0):
            words.set(cut_words(source.load(blank.type, width), valid, 1))
        shared.store(words.get(), width)

    def copy_in_line(self, shared: Pointer, source: Pointer | Near) -> None:
        memory.copy_in_line(shared, source)

    def buffer(self, start: Pointer) -> Pointer:
        return memory.descriptor(self.chip, start)

    def load_near(self, source: Near) -> ir.Value:
        return memory.load_near(source)

    def prefetch(self, place: Pointer) -> None:
        pass

    def keep_order(self) -> None:
        waves.intrinsic("sched.barrier", None, i32(0))

    commit = keep_order

    def wait(self, pending: int) -> None:
        if self.chip.loads_to_shared and not pending:
            memory.wait_for_all()

    def let_next_launch_start(self) -> None:
        """HIP's launches never overlap."""

    wait_for_last_launch = let_next_launch_start

    def atom(self, program: TileProgram, factors: DType, columns: int) -> Atom:
        if factors.real in self.chip.instructions or factors.size == 1:
            return MatrixAtom(program, self.chip, columns)
        return FmaAtom(factors, self.chip.warp_size)
