"""gemmgen.jax.ragged_dot beside jax.lax.ragged_dot, both under jit, on the suite's ragged rows."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

import gemmgen.jax
from benchmarks.everyday import group_sizes
from benchmarks.result import Pair
from benchmarks.suite import Row

_CALLS, _ROUNDS = 10, 5


def jax_rows(rows: Sequence[Row]) -> Iterator[Pair]:
    for row in (x for x in rows if (x.mode, x.split) == ("ragged", "m")):
        keys = jax.random.split(jax.random.key(0), 3)
        shapes = (row.m, row.k), (row.batch, row.k, row.n), (row.m, row.n)
        a, b, gradient = (
            jax.random.normal(x, y, row.dtype) for x, y in zip(keys, shapes, strict=True)
        )
        sizes = jax.numpy.array(group_sizes(row.m, row.batch), "int32")

        for name, use in ((row.name, _forward), (f"{row.name}-gradients", _backward)):
            ours, theirs = (
                _seconds(jax.jit(partial(use, x)), a, b, sizes, gradient)
                for x in (gemmgen.jax.ragged_dot, jax.lax.ragged_dot)
            )
            yield Pair("jax", name, ours, theirs, "jax.lax.ragged_dot")


def _forward(dot: Any, a: Any, b: Any, sizes: Any, gradient: Any) -> Any:
    return dot(a, b, sizes)


def _backward(dot: Any, a: Any, b: Any, sizes: Any, gradient: Any) -> Any:
    return jax.vjp(lambda x, y: dot(x, y, sizes), a, b)[1](gradient)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """By the wall clock, over calls that follow one another."""
    jax.block_until_ready(function(*arguments))
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = function(*arguments)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(times)
