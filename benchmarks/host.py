"""The host's time for a call, beside that of the line which it replaces."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gemmgen
import gemmgen.torch
from benchmarks.everyday import group_sizes
from benchmarks.workload import addresses_of

Function = Callable[..., Any]

# Few enough that a card's queue never fills, which would make the host wait.
_CALLS_IN_A_ROUND, _ROUNDS = 200, 30
_STEPS, _LIST_STEPS, _LISTED_IN_ALL = 300, 100, 30_000


class HostRow(NamedTuple):
    name: str
    seconds: float
    peer_seconds: float
    peer: str


def host_rows(device: str) -> Iterator[HostRow]:
    if device == "cpu":
        for name, shape in (("f32-4", (4, 4)), ("f32-4x4", (4, 4, 4))):
            a, b = np.ones((2, *shape), np.float32)
            yield from _warm_rows(name, a, b, np.matmul, device)
    else:
        for name, dtype, size in (("bf16-256", torch.bfloat16, 256), ("f32-32", torch.float32, 32)):
            a, b = torch.randn(2, 4, size, size, dtype=dtype, device=device)
            yield from _warm_rows(name, a, b, torch.bmm, device)
        yield from _option_rows(device)
        yield from _table_rows(device)
        yield from _new_size_rows(device)
    yield from list_rows(device)


def _warm_rows(name: str, a: Any, b: Any, peer: Function, device: str) -> Iterator[HostRow]:
    for suffix, out in (("", {}), ("-out", {"out": peer(a, b)})):
        ours: dict[str, Function] = {
            "gemm": gemmgen.gemm,
            "plan": gemmgen.plan(gemmgen.gemm, a, b, **out),
        }
        calls = {f"{name}{suffix}, {x}": partial(y, a, b, **out) for x, y in ours.items()}
        yield from _repeated(calls, peer.__name__, partial(peer, a, b, **out), device)


def _option_rows(device: str) -> Iterator[HostRow]:
    a, b = torch.randn(2, 4, 256, 256, dtype=torch.bfloat16, device=device)
    calls: dict[str, Function] = {
        "an epilogue": lambda: gemmgen.gemm(a, b, epilogue=lambda x: np.tanh(x) * 2),
        "stream": partial(gemmgen.gemm, a, b, stream=torch.cuda.Stream()),
    }
    yield from _repeated(calls, "bmm", partial(torch.bmm, a, b), device)


def _table_rows(device: str) -> Iterator[HostRow]:
    """`gemm_array` on 256 problems, by what its tables were made of."""
    stacks = torch.randn(3, 256, 32, 32, dtype=torch.bfloat16, device=device).unbind()
    kinds: dict[str, Callable[[torch.Tensor], gemmgen.Pointers]] = {
        "addresses": lambda x: addresses_of(x.unbind()),
        "views": lambda x: gemmgen.Pointers.of(x.unbind()),
        "tensors": lambda x: gemmgen.Pointers.of([each.clone() for each in x]),
    }
    for name, table in kinds.items():
        a, b, d = map(table, stacks)
        ours: dict[str, Function] = {
            "gemm": gemmgen.gemm_array,
            "plan": gemmgen.plan(gemmgen.gemm_array, a, b, out=d),
        }
        calls = {f"256-{name}, {x}": partial(y, a, b, out=d) for x, y in ours.items()}
        yield from _repeated(calls, "bmm", partial(torch.bmm, *stacks[:2], out=stacks[2]), device)


def _new_size_rows(device: str) -> Iterator[HostRow]:
    """No size comes twice. With gradients, the time is that of the forward and backward pass."""
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    tokens, weights = new(40_000, 2048), new(128, 1536, 2048).mT
    queries, scores, keys = new(1024, 4, 128), new(64, 4, 4096), new(64, 4096, 128)
    short_keys = new(1024, 256, 128).mT

    def ends(rows: int) -> torch.Tensor:
        return torch.tensor(np.cumsum(group_sizes(rows, 128)), dtype=torch.int32, device=device)

    def grouped_mm(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(a, b, offs=offsets)

    for number, suffix in enumerate(("", ", grad")):
        counts = random.Random(0).sample(range(8 + 8 * number, len(tokens), 16), _STEPS)
        grown = range(1000 + number * _STEPS, 1000 + (number + 1) * _STEPS)
        batches = range(100 + number * _STEPS, 100 + (number + 1) * _STEPS)
        loops: dict[str, Sequence[Sequence[Any]]] = {
            "ragged m": [(tokens[:m], weights, ends(m)) for m in counts],
            "n": [(queries[:64], keys[:, :n].mT) for n in grown],
            "k": [(scores[..., :k], keys[:, :k]) for k in grown],
            "batch": [(queries[:x], short_keys[:x]) for x in batches],
        }
        for name, steps in loops.items():
            is_ragged, module = name == "ragged m", gemmgen.torch if suffix else gemmgen
            functions = [module.gemm_ragged, grouped_mm] if is_ragged else [module.gemm, torch.bmm]
            if suffix:
                functions = [partial(_with_gradients, x) for x in functions]
                steps = [(*(x.detach().requires_grad_() for x in y[:2]), *y[2:]) for y in steps]
            ours, theirs = _stepwise(functions, steps, device)
            peer = "_grouped_mm" if is_ragged else "bmm"
            yield HostRow(f"new {name}{suffix}", ours, theirs, peer)


def _with_gradients(multiply: Function, *operands: torch.Tensor) -> None:
    result = multiply(*operands)
    torch.autograd.grad(result, operands[:2], result)


def list_rows(device: str) -> Iterator[HostRow]:
    """Lists beside a loop over them. At each step they hold the same arrays, arrays at other
    addresses, or arrays of other sizes too. The CPU's are NumPy's, and its times are whole."""
    loop = partial(_loop, torch.matmul if device == "cuda" else np.matmul)
    pairs: dict[str, list[Function]] = {
        "": [lambda a, b, d: gemmgen.gemm_grouped(a, b), lambda a, b, d: _products(a, b)],
        ", out": [lambda a, b, d: gemmgen.gemm_grouped(a, b, out=d), loop],
    }
    for count in (2, 8, 64, 512 if device == "cuda" else 3000):
        steps = min(_LIST_STEPS, _LISTED_IN_ALL // count)
        lists = partial(random_lists, count, device)
        loops = {
            "same": [lists(0)] * steps,
            "moved": [lists(0) for _ in range(steps)],
            "resized": [lists(1 + x) for x in range(steps)],
        }
        for name, each in loops.items():
            for suffix, functions in pairs.items():
                ours, theirs = _stepwise(functions, each, device)
                yield HostRow(f"{count} {name}{suffix}", ours, theirs, "a loop of @")


def random_lists(count: int, device: str, seed: int) -> list[list[Any]]:
    """The A, B and D of problems with sizes of their own."""
    if device == "cpu":
        sizes = np.random.default_rng(seed).integers(1, 24, (count, 3)).tolist()
        new: Function = np.ones
    else:
        sizes = (np.random.default_rng(seed).integers(4, 17, (count, 3)) * 8).tolist()
        new = partial(torch.empty, dtype=torch.bfloat16, device=device)
    return [[new((x[i], x[j])) for x in sizes] for i, j in ((0, 2), (2, 1), (0, 1))]


def _products(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [x @ y for x, y in zip(a, b, strict=True)]


def _loop(multiply: Function, a: Sequence[Any], b: Sequence[Any], d: Sequence[Any]) -> None:
    for x, y, z in zip(a, b, d, strict=True):
        multiply(x, y, out=z)


def _repeated(
    calls: Mapping[str, Function], peer: str, peer_call: Function, device: str
) -> Iterator[HostRow]:
    def round_of(call: Function) -> None:
        for _ in range(_CALLS_IN_A_ROUND):
            call()

    rounds = [partial(round_of, x) for x in (*calls.values(), peer_call)]
    *ours, theirs = (x / _CALLS_IN_A_ROUND for x in _stepwise(rounds, [()] * _ROUNDS, device))
    return (HostRow(name, x, theirs, peer) for name, x in zip(calls, ours, strict=True))


def _stepwise(
    functions: Sequence[Function], steps: Sequence[Sequence[Any]], device: str
) -> list[float]:
    """Each function's median over the steps, which are its arguments. Each starts on an idle card,
    and they take turns to go first, since that one brings the arguments into the cache."""
    samples: list[list[float]] = [[] for _ in functions]
    for number, arguments in enumerate(steps):
        for function, times in [*zip(functions, samples, strict=True)][:: 1 if number % 2 else -1]:
            if device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            function(*arguments)
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]
