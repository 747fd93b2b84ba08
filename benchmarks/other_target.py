"""Times one target's kernels on a card that runs them, such as sm_80's on an H100."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
import torch
import typer

import gemmgen
from benchmarks.measure import compiling_processes, workload_of
from benchmarks.peers import Peers, or_left_out
from benchmarks.suite import Row, everyday_rows, rows
from benchmarks.timing import ROUNDS, Call, median_seconds
from benchmarks.workload import Workload
from gemmgen.calls.machines import best_device, name_of, targets_of
from gemmgen.plans.planned import planned_call
from gemmgen.targets.heuristics.choose import rank

_USUAL = """square-2048 square-2048-NT square-2048-TN square-2048-TT qwen3-up qwen3-down
qwen3-decode qwen3-weight-grad sizes-64-1024 int8-4096 tf32-1024 tf32-2048 f64-512 mxfp4-up-16
mxfp4-up-4096"""
_OWN = "the card's own target"
_COLUMNS = "{:<20}{:>11}{:>11}{:>11}{:>11}{:>9}  {}"


def main(
    target: Annotated[str, typer.Argument(help="Whose kernels to time.")],
    names: Annotated[list[str] | None, typer.Argument(help="Families or rows.")] = None,
    every_config: Annotated[bool, typer.Option("--every-config", help="Time each one.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Of three calls each.")] = ROUNDS,
) -> None:
    """Time a target's defaults beside Triton on mma.sync, and beside the card's own target.

    Above 1, the target's kernel is the faster.
    """
    device, listed, asked = best_device(), _rows(), set(names or _USUAL.split())
    if not device.is_card or target not in targets_of(device):
        sys.exit(f"no card here runs the code of {target!r}")
    for name in asked - {x for row in listed for x in (row.family, row.name)}:
        sys.exit(f"the suite has no family or row called {name!r}")
    chosen = [x for x in listed if {x.family, x.name} & asked]
    with compiling_processes(2 * len(chosen)) as each:
        each(_call_once, [(row, target, every_config) for row in chosen])
    print(f"{target} on {name_of(device)}; torch {torch.__version__}")
    print(_COLUMNS.format("row", f"{target} us", "Triton us", "own us", "vs Triton", "vs own", ""))
    for row in chosen:
        _measure(row, target, every_config, rounds)


def _rows() -> list[Row]:
    """The suite's, its first in the other layouts too, and the everyday ones that are one call."""
    first, *rest = rows("gpu")
    turned = (
        msgspec.structs.replace(first, name=f"{first.name}-{x}", layout=x)
        for x in ("NT", "TN", "TT")
    )
    return [first, *turned, *rest, *(x for x in everyday_rows("gpu") if "backward" not in x.steps)]


def _calls(work: Workload, target: str, every_config: bool) -> dict[str, Call]:
    """The target's, by configuration. The default is first. Hopper's own family is left out."""
    call = work.gemmgen_call()
    planned = planned_call(call.func, call.args, target, call.keywords)
    ranked = rank(planned.problem, planned.machine, None)
    if str(planned.config).startswith("hopper"):
        ranked.sort(key=lambda x: x.cycles)
    configs = [x.config for x in ranked if not str(x.config).startswith("hopper")]
    configs = configs if every_config else configs[:1]
    plan = partial(gemmgen.plan, call.func, *call.args, target=target, **call.keywords)
    with ThreadPoolExecutor() as pool:
        plans = list(pool.map(lambda config: plan(config=config), configs))
    return {str(x.config): partial(x, *call.args, **call.keywords) for x in plans}


def _peers(work: Workload) -> Peers:
    with or_left_out("Triton"):
        from benchmarks.triton_mma import mma_peers

        return mma_peers(work)
    return {}


def _call_once(row: Row, target: str, every_config: bool) -> None:
    """Whatever fails here fails again, and is reported, when the row is measured."""
    with suppress(Exception):
        work = workload_of(row, "cuda")
        ours = _calls(work, target, every_config)
        for call in (ours | {_OWN: work.gemmgen_call()} | _peers(work)).values():
            call()
        torch.cuda.synchronize()


def _is_right(work: Workload, call: Call) -> bool:
    work.poison_outputs()
    work.keep(call())
    return work.error() is not None


def _measure(row: Row, target: str, every_config: bool, rounds: int) -> None:
    work = workload_of(row, "cuda")
    ours, theirs = _calls(work, target, every_config), dict[str, Call]()
    timed = ours | {_OWN: work.gemmgen_call()}
    for name in (x for x, call in timed.items() if not _is_right(work, call)):
        sys.exit(f"{row.name}: the result of {name} is wrong")
    for name, call in _peers(work).items():
        with or_left_out(f"{row.name}: {name}"):
            if not _is_right(work, call):
                raise ArithmeticError("its result is wrong")
            theirs[name] = call
    seconds = median_seconds(timed | theirs, "cuda", rounds)
    others = min(map(seconds.__getitem__, theirs), default=None), seconds[_OWN]
    for number, name in enumerate([*ours, *(theirs if every_config else ())]):
        times = (f"{x * 1e6:.1f}" if x else "" for x in (seconds[name], *others))
        ratios = (f"{x / seconds[name]:.2f}" if x else "" for x in others)
        print(_COLUMNS.format("" if number else row.name, *times, *ratios, name), flush=True)


if __name__ == "__main__":
    typer.run(main)
