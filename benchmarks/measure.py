"""One row: every contender is checked, and then timed."""

import sys
from dataclasses import dataclass
from functools import partial

import gemmgen
from benchmarks import peers, workload
from benchmarks.floor import floor_seconds
from benchmarks.fused import Fused, fuse
from benchmarks.suite import Row
from benchmarks.timing import Call, median_seconds


class WrongResultError(Exception):
    pass


class NoPeerError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    """Seconds. `configs` starts with the default."""

    row: Row
    floor: float
    peers: dict[str, float]
    configs: dict[str, float]
    asides: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def seconds(self) -> float:
        return next(iter(self.configs.values()))


def measure(row: Row, device: str, every_config: bool) -> Result:
    work = workload.build(row, device)
    work = fuse(work) if row.fused else work
    ours = _our_calls(work, every_config)
    for name, call in ours.items():
        work.poison_outputs()
        call()
        if not work.is_right():
            raise WrongResultError(f"{row.name}: the result of {name} is wrong")
    if isinstance(work, Fused):
        offered, asides = work.peers, work.asides
    else:
        offered, asides = (peers.gpu_peers if device == "cuda" else peers.cpu_peers)(work), {}
    theirs = {name: call for name, call in offered.items() if _peer_is_right(work, name, call)}
    if not theirs:
        raise NoPeerError(f"{row.name} is left out: no peer runs it here")
    seconds = median_seconds(ours | theirs | asides, device)
    return Result(
        row,
        floor_seconds(work, device),
        {name: seconds[name] for name in theirs},
        {name: seconds[name] for name in ours},
        {name: seconds[name] for name in asides},
    )


def _our_calls(work: workload.Workload, every_config: bool) -> dict[str, Call]:
    call = work.gemmgen_call()
    planned = gemmgen.plan(call.func, *call.args, **call.keywords)
    others = planned.candidates()[1:] if every_config else []
    return {str(planned.config): call} | {str(x): partial(call, config=x) for x in others}


def _peer_is_right(work: workload.Workload, name: str, call: Call) -> bool:
    work.poison_outputs()
    try:
        result = call()
    except RuntimeError as error:
        print(f"{work.row.name}: {name} is left out: {error}", file=sys.stderr)
        return False
    if result is not None and work.whole:
        work.whole[2].copy_(result)
    if not (is_right := work.is_right()):
        print(f"{work.row.name}: {name} is left out: its result is wrong", file=sys.stderr)
    return is_right
