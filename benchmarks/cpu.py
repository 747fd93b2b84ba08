"""The rows of cpu.toml, beside libxsmm, MKL and PyTorch: `python -m benchmarks.cpu [WORDS]`.

Every contender writes the same output. A time is the least of several bursts of calls, since many
take only microseconds. The shortest are also made from C, since Python's checks then take half.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
import torch
import typer

import gemmgen
from benchmarks.cpu_bundle import call_from_c
from benchmarks.cpu_libraries import (
    Call,
    NotOfferedError,
    Triple,
    libxsmm_call,
    mkl_call,
    mkl_version,
)
from gemmgen.calls.repeats import PROBLEMS_THAT_REPAY_A_COMPILE
from gemmgen.model.roles import Mode
from gemmgen.runtime.cpu_threads import thread_count
from gemmgen.targets.chip import host_chip

# In the pause, the last contender's threads stop spinning.
_SECONDS_IN_A_BURST, _SECONDS_IN_A_PAUSE, _LEAST_CALLS = 0.02, 0.05, 3
_LEAST_FOR_PYTORCH = 32**3 + 1
_LARGEST_THAT_IS_REPEATED = 16**3
_MOST_BYTES_FROM_C = 2**20
_OURS = "gemmgen", "from C"
_ALIGNMENT = 64
_FUNCTIONS: dict[str, Any] = {
    "strided": gemmgen.gemm,
    "grouped": gemmgen.gemm_grouped,
    "ragged": gemmgen.gemm_ragged,
}


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    dtype: str
    batch: int = 1
    shape: tuple[int, int, int] = (0, 0, 0)
    sizes: tuple[int, ...] = ()
    up_to: int = 0
    groups: int = 0


class Work(NamedTuple):
    """gemmgen's `mode` and `arrays`, the output last; and the same memory as the peers take it."""

    mode: Mode
    arrays: tuple[Any, ...]
    parts: list[Triple]
    output: np.ndarray
    in_pytorch: Call | None = None


def families() -> dict[str, list[Row]]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Row]])


def work_of(row: Row) -> Work:
    random = np.random.default_rng(0)
    dtype = np.dtype(getattr(ml_dtypes, row.dtype, row.dtype))

    def buffer(*shape: int, dtype: np.dtype = dtype) -> np.ndarray:
        """Small integers, so that every sum is exact. int8's are valid as unsigned too."""
        size = prod(shape) * dtype.itemsize
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        array = raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
        draw = partial(random.integers, 0 if dtype == np.int8 else -3, 4, shape, np.int8)
        array[...] = draw() + 1j * draw() if dtype.kind == "c" else draw()
        return array

    def carved(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        whole = buffer((ends := np.cumsum(rows * columns))[-1])
        pieces = zip(np.split(whole, ends[:-1]), rows, strict=True)
        return whole, [piece.reshape(height, -1) for piece, height in pieces]

    if sizes := row.sizes or range(1, row.up_to + 1):
        rows, columns, depths = random.choice(sizes, (row.batch, 3)).T
        lefts, rights = carved(rows, depths)[1], carved(depths, columns)[1]
        whole, outputs = carved(rows, columns)
        tables = tuple(map(gemmgen.Pointers.of, (lefts, rights, outputs)))
        return Work("grouped", tables, list(zip(lefts, rights, outputs, strict=True)), whole)
    m, n, k = row.shape
    if row.groups:
        a, b, d = buffer(m, k), buffer(row.groups, n, k).mT, buffer(m, n)
        ends = random.multinomial(m, [1 / row.groups] * row.groups).cumsum().astype(np.int32)
        parts = list(zip(np.split(a, ends[:-1]), b, np.split(d, ends[:-1]), strict=True))
        each = partial(_each, [tuple(map(_tensor, x)) for x in parts])
        return Work("ragged", (a, b, ends, d), parts, d, each)
    a, b = buffer(row.batch, m, k), buffer(row.batch, k, n)
    d = buffer(row.batch, m, n, dtype=np.dtype(np.int32) if dtype == np.int8 else dtype)
    left, right, out = map(_tensor, (a, b, d))
    peer = partial(torch.bmm, left, right, out=out)
    if dtype == np.int8:
        peer = partial(torch._int_mm, left[0], right[0], out=out[0])
    return Work(
        "strided", (a, b, d), [(a, b, d)], d, peer if m * n * k >= _LEAST_FOR_PYTORCH else None
    )


def contenders(work: Work) -> dict[str, Call]:
    *factors, out = work.arrays
    found: dict[str, Call] = {"gemmgen": partial(_FUNCTIONS[work.mode], *factors, out=out)}
    (a, b, d), is_strided = work.parts[0], work.mode == "strided"
    if is_strided and prod(a.shape[1:]) * b.shape[-1] <= _LARGEST_THAT_IS_REPEATED:
        # So that a shape which would get its own kernel has it.
        for _ in range(PROBLEMS_THAT_REPAY_A_COMPILE // len(a) + 2):
            found["gemmgen"]()
    if is_strided and a.dtype.char in "fd" and a.nbytes + b.nbytes <= _MOST_BYTES_FROM_C:
        found["from C"] = call_from_c(a, b, d)
    for name, make in (("libxsmm", libxsmm_call), ("MKL", mkl_call)):
        with suppress(NotOfferedError):
            found[name] = make(work.parts)
    return found | ({"PyTorch": work.in_pytorch} if work.in_pytorch else {})


def wrong_among(calls: dict[str, Call], work: Work) -> list[str]:
    wide = work.output.dtype if work.output.dtype.char in "dD" else np.float32
    products = [(a.astype(wide) @ b.astype(wide)).ravel() for a, b, _ in work.parts]
    expected, wrong = np.concatenate(products).astype(work.output.dtype), []
    for name, call in calls.items():
        work.output[...] = 77
        call()
        wrong += [name] * (not np.array_equal(work.output.ravel(), expected))
    return wrong


def _each(parts: Sequence[Sequence[torch.Tensor]]) -> None:
    for a, b, d in parts:
        torch.mm(a, b, out=d)


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _burst(call: Call) -> float:
    time.sleep(_SECONDS_IN_A_PAUSE)
    times, end = list[float](), time.perf_counter() + _SECONDS_IN_A_BURST
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _speeds(row: Row, rounds: int) -> tuple[float, float] | None:
    """From Python; and from C where that is timed, or else from Python again."""
    work = work_of(row)
    calls = contenders(work)
    for name in wrong_among(calls, work):
        if name in _OURS:
            sys.exit(f"{row.name}: gemmgen's result is wrong")
        print(f"{row.name}: {name} is left out: its result is wrong", file=sys.stderr)
        del calls[name]
    every = [{name: _burst(call) for name, call in calls.items()} for _ in range(rounds)]
    least = {name: min(x[name] for x in every) for name in calls}
    times = ", ".join(f"{name} {x * 1e6:.1f}" for name, x in least.items())
    if not (theirs := [x for name, x in least.items() if name not in _OURS]):
        print(f"{row.name:24}{'no peer':>16}  {times}", flush=True)
        return None
    speeds = [min(theirs) / least[x] for x in _OURS if x in least]
    print(f"{row.name:24}{''.join(f'{x:8.2f}' for x in speeds):16}  {times}", flush=True)
    return speeds[0], speeds[-1]


def main(
    words: Annotated[list[str] | None, typer.Argument(help="Of a family or a row.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of one burst each.")] = 5,
) -> None:
    """Speed is the fastest peer's time over gemmgen's."""
    peers = f"{mkl_version()}; torch {torch.__version__}, {torch.get_num_threads()} threads"
    print(f"{host_chip().name}, {thread_count()} threads; {peers}")
    print(f"{'row':24}{'speed':>8}{'from C':>8}  microseconds")
    for family, rows in families().items():
        chosen = (x for x in rows if not words or any(y in f"{family} {x.name}" for y in words))
        if found := [speeds for row in chosen if (speeds := _speeds(row, rounds))]:
            for name, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
                whole, alone = map(summary, zip(*found, strict=True))
                print(f"{name:24}{whole:8.2f}{alone:8.2f}")


if __name__ == "__main__":
    typer.run(main)
