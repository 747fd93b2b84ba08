"""The host's time for a warm call on small operands, beside its own library's."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

import gemmgen
from benchmarks.workload import addresses_of

# Few enough that a card's queue never fills, which would make the host wait.
_CALLS_IN_A_ROUND, _ROUNDS = 200, 60


def host_rows(device: str) -> Iterator[tuple[str, dict[str, float]]]:
    """Each row's name, and the seconds of gemm, of a plan and of the peer."""
    if device == "cpu":
        for name, shape in (("f32-4", (4, 4)), ("f32-4x4", (4, 4, 4))):
            a, b = np.ones((2, *shape), np.float32)
            yield from _rows(name, a, b, np.matmul, lambda: None)
        return
    for name, dtype, size in (("bf16-256", torch.bfloat16, 256), ("f32-32", torch.float32, 32)):
        a, b = torch.randn(2, 4, size, size, dtype=dtype, device=device)
        yield from _rows(name, a, b, torch.bmm, torch.cuda.synchronize)
    yield from _table_rows(device)


def _table_rows(device: str) -> Iterator[tuple[str, dict[str, float]]]:
    """`gemm_array` on 256 problems, by what its tables were made of."""
    stacks = torch.randn(3, 256, 32, 32, dtype=torch.bfloat16, device=device).unbind()
    kinds: dict[str, Callable[[torch.Tensor], gemmgen.Pointers]] = {
        "addresses": lambda x: addresses_of(x.unbind()),
        "views": lambda x: gemmgen.Pointers.of(x.unbind()),
        "tensors": lambda x: gemmgen.Pointers.of([each.clone() for each in x]),
    }
    for name, table in kinds.items():
        a, b, d = map(table, stacks)
        functions: dict[str, Callable[..., Any]] = {
            "gemm": gemmgen.gemm_array,
            "plan": gemmgen.plan(gemmgen.gemm_array, a, b, out=d),
            "peer": lambda *_, out: torch.bmm(*stacks[:2], out=stacks[2]),
        }
        yield f"256-{name}", _seconds(functions, a, b, d, torch.cuda.synchronize)


def _rows(
    name: str, a: Any, b: Any, peer: Callable[..., Any], wait: Callable[[], None]
) -> Iterator[tuple[str, dict[str, float]]]:
    d = peer(a, b)
    new: dict[str, Any] = {
        "gemm": gemmgen.gemm,
        "plan": gemmgen.plan(gemmgen.gemm, a, b),
        "peer": peer,
    }
    given = new | {"plan": gemmgen.plan(gemmgen.gemm, a, b, out=d)}
    yield name, _seconds(new, a, b, None, wait)
    yield f"{name}-out", _seconds(given, a, b, d, wait)


def _seconds(
    functions: Mapping[str, Callable[..., Any]], a: Any, b: Any, d: Any, wait: Callable[[], None]
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(_ROUNDS):
        for name, function in functions.items():
            wait()
            start = time.perf_counter()
            for _ in range(_CALLS_IN_A_ROUND):
                function(a, b) if d is None else function(a, b, out=d)
            samples[name].append((time.perf_counter() - start) / _CALLS_IN_A_ROUND)
    return {name: statistics.median(times) for name, times in samples.items()}
