"""One row: every contender is checked, and then timed."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import everyday, peers, quantized, workload
from benchmarks.floor import floor_seconds
from benchmarks.fused import Fused, fuse
from benchmarks.quantized_peers import quantized_peers
from benchmarks.result import Result
from benchmarks.suite import Row
from benchmarks.timing import Call, captured, median_seconds
from gemmgen import Error, configure
from gemmgen.model.config import Config
from gemmgen.plans.planned import planned_call
from gemmgen.targets.heuristics.choose import candidates

_AS_EXACT_AS_THE_REFERENCE = ("float64", "complex128")
_CALLS_WORTH_A_PROCESS = 2
# Each holds a row's operands.
_MOST_PROCESSES = 16


class WrongResultError(Exception):
    pass


class NoPeerError(Exception):
    pass


class Method(NamedTuple):
    device: str
    every_config: bool
    triton: bool
    rounds: int
    batch_invariant: bool


def workload_of(row: Row, device: str) -> workload.Workload:
    if row.is_everyday:
        return everyday.build(row, device)
    if row.quantized:
        return quantized.build(row, device)
    work = workload.build(row, device)
    return fuse(work) if row.fused else work


@contextmanager
def compiling_processes(
    calls: int,
) -> Iterator[Callable[[Callable[..., None], Sequence[Any]], None]]:
    """Gives what runs a function on each of some tuples, in as many processes as repay their start.

    That fills the caches on disk, the driver's too. With only one process, it runs nothing.
    """
    workers = min(len(os.sched_getaffinity(0)), calls // _CALLS_WORTH_A_PROCESS, _MOST_PROCESSES)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:

        def each(function: Callable[..., None], arguments: Sequence[Any]) -> None:
            for task in [pool.submit(function, *x) for x in arguments if workers > 1]:
                task.result()

        yield each


def compile_ahead(rows: Sequence[Row], device: str) -> None:
    with compiling_processes(len(rows)) as each:
        each(call_once, [(row, device) for row in rows])


def call_once(row: Row, device: str, config: Config | None = None) -> None:
    """Whatever fails here fails again, and is reported, when the row is measured."""
    with suppress(Error, RuntimeError):
        work = workload_of(row, device)
        work.gemmgen_call()(**{"config": config} if config else {})
        if device == "cuda":
            torch.cuda.synchronize()
            del work
            torch.cuda.empty_cache()


def measure(row: Row, method: Method) -> Result:
    work = workload_of(row, method.device)
    ours, errors = _our_calls(work, method.every_config), {}
    invariant = {"batch_invariant": partial(_invariantly, work.gemmgen_call())}
    asides: dict[str, Call] = dict(invariant) if method.batch_invariant else {}
    for name, call in (ours | asides).items():
        work.poison_outputs()
        work.keep(call())
        if (error := work.error()) is None:
            raise WrongResultError(f"the result of {name} is wrong")
        errors[name] = error
    # Some of these rows' peers take longer on the host than a flush of L2 hides.
    in_graphs = bool(row.quantized) and method.device == "cuda"
    offered, theirs = _peers(work, method), dict[str, Call]()
    for name, call in offered.items():
        with peers.or_left_out(f"{row.name}: {name}"):
            errors[name] = _peer_error(work, call)
            theirs[name] = captured(call) if in_graphs else call
    if not theirs:
        raise NoPeerError(f"{row.name} is left out: no peer runs it here")
    asides |= work.asides if isinstance(work, Fused) else {}
    timed = {name: captured(x) if in_graphs else x for name, x in (ours | asides).items()}
    seconds = median_seconds(timed | theirs, method.device, method.rounds, in_graphs)
    own, other = errors[next(iter(ours))], errors[min(theirs, key=seconds.__getitem__)]
    return Result(
        row,
        floor_seconds(work, method.device),
        {name: seconds[name] for name in theirs},
        {name: seconds[name] for name in ours},
        {name: seconds[name] for name in asides},
        own / other if other and row.dtype not in _AS_EXACT_AS_THE_REFERENCE else None,
    )


def _invariantly(call: Call) -> object:
    with configure(batch_invariant=True):
        return call()


def _our_calls(work: workload.Workload, every_config: bool) -> dict[str, Call]:
    call = work.gemmgen_call()
    if "backward" in work.row.steps:
        return {"forward and backward": call}
    planned = planned_call(call.func, call.args, None, call.keywords)
    others = candidates(planned.problem, planned.machine, None) if every_config else []
    pinned = {str(x): partial(call, config=x) for x in others if x != planned.config}
    return {str(planned.config): call, **pinned}


def _peers(work: workload.Workload, method: Method) -> peers.Peers:
    if isinstance(work, Fused):
        return work.peers
    if isinstance(work, quantized.QuantizedWorkload):
        return quantized_peers(work)
    if method.device == "cpu":
        return peers.cpu_peers(work)
    return peers.gpu_peers(work) | (peers.triton_peers(work) if method.triton else {})


def _peer_error(work: workload.Workload, call: Call) -> float:
    work.poison_outputs()
    work.keep(call())
    if (error := work.error()) is None:
        raise WrongResultError("its result is wrong")
    return error
