"""gemmgen.jax.ragged_dot beside jax.lax.ragged_dot, both under jit, on the suite's ragged rows."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.everyday import group_sizes
from benchmarks.suite import Row

_CALLS, _ROUNDS = 10, 5


def jax_rows(rows: Sequence[Row]) -> Iterator[tuple[str, float, float, str]]:
    """A name, gemmgen's seconds, JAX's, and a remark."""
    import jax

    import gemmgen.jax

    for row in rows:
        keys = jax.random.split(jax.random.key(0), 3)
        shapes = (row.m, row.k), (row.batch, row.k, row.n), (row.m, row.n)
        a, b, gradient = (
            jax.random.normal(x, y, row.dtype) for x, y in zip(keys, shapes, strict=True)
        )
        sizes = jax.numpy.array(group_sizes(row.m, row.batch), "int32")

        def forward(dot: Any) -> Any:
            return jax.jit(lambda a, b, sizes, _: dot(a, b, sizes))

        def backward(dot: Any) -> Any:
            return jax.jit(lambda a, b, sizes, x: jax.vjp(lambda *y: dot(*y, sizes), a, b)[1](x))

        for remark, jitted in (("jax.lax.ragged_dot", forward), ("both its gradients", backward)):
            ours, theirs = (
                _seconds(jitted(x), a, b, sizes, gradient)
                for x in (gemmgen.jax.ragged_dot, jax.lax.ragged_dot)
            )
            yield row.name, ours, theirs, remark


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """By the wall clock, over calls that follow one another."""
    import jax

    jax.block_until_ready(function(*arguments))
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = function(*arguments)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / _CALLS)
    return statistics.median(times)
