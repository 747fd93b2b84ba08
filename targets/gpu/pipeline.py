"""The k loop of a block that copies some steps ahead of the one it multiplies."""

from collections.abc import Callable

from gemmgen.dialects.control import IntVariable, loop, when
from gemmgen.dialects.values import Int
from gemmgen.targets.gpu.hardware import Hardware


def run_steps(
    hardware: Hardware,
    steps: Int,
    stages: int,
    copy: Callable[[Int, Int], None],
    multiply: Callable[[Int], None],
) -> None:
    """`copy` takes a step and its stage, and `multiply` a stage. One stage means one step.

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
            multiply(first)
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
                multiply(filling.get())
        hardware.wait(0)
    hardware.barrier()
