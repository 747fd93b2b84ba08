"""The four calls.

Each computes `alpha * scale_a * scale_b * (A @ B) + beta * C + bias` where its operands live, then
the activation and the epilogue, multiplies by `scale_d` and rounds once to the output's type. Given
`out`, which may be `c`, it writes there and returns it.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from gemmgen import log
from gemmgen.arrays.pointers import Pointers
from gemmgen.calls.bind import bind
from gemmgen.calls.launch import run
from gemmgen.calls.options import Options
from gemmgen.model.spec import Mode

Matrices = Sequence[Any] | Pointers


def gemm(a: Any, b: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]) -> Any:
    """A strided batch. Ranks and batches broadcast as in `numpy.matmul`, and `c` against that."""
    return _call("strided", {"a": a, "b": b, "c": c}, out, options)


def gemm_array(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Matrices of one shape, each at its own address. Without `out`, returns a list."""
    return _call("array", {"a": a, "b": b, "c": c}, out, options)


def gemm_grouped(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Problems with sizes and strides of their own. Without `out`, returns a list."""
    return _call("grouped", {"a": a, "b": b, "c": c}, out, options)


def gemm_ragged(
    a: Any, b: Any, offsets: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]
) -> Any:
    """Groups packed along one axis, which `offsets` cuts by giving each group's end.

    `(M, k) @ (G, k, n) -> (M, n)`, `(G, m, k) @ (k, N) -> (m, N)` or
    `(m, K) @ (K, n) -> (G, m, n)`. Output past the last offset is C if given, and otherwise zero.
    """
    return _call("ragged", {"a": a, "b": b, "offsets": offsets, "c": c}, out, options)


def _call(mode: Mode, arrays: dict[str, Any], out: Any, options: Options) -> Any:
    call = bind(mode, arrays, out, options)
    log.note(call)
    run(call)
    return call.result
