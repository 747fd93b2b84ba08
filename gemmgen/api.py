"""The four calls.

Each computes `alpha * scale_a * scale_b * (A @ B) + beta * C + bias` where its operands live, then
the activation and the epilogue, multiplies by `scale_d` and rounds once to the output's type. Given
`out`, which may be `c`, it writes there and returns it.
"""

from collections.abc import Sequence
from typing import Any, Unpack

from gemmgen import log
from gemmgen.arrays.pointers import Pointers
from gemmgen.calls import lookup
from gemmgen.calls.bind import bind
from gemmgen.calls.launch import launch
from gemmgen.calls.machines import machine_of
from gemmgen.calls.names import array_names
from gemmgen.calls.options import Options
from gemmgen.calls.replay import Replays
from gemmgen.model.spec import Mode

Matrices = Sequence[Any] | Pointers

_REPLAYS = {mode: Replays((*array_names(mode), "out")) for mode in ("strided", "ragged")}
_replay_strided, _replay_ragged = (replays.run for replays in _REPLAYS.values())
lookup.on_new_choices.extend(replays.clear for replays in _REPLAYS.values())


def gemm(a: Any, b: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]) -> Any:
    """A strided batch. Ranks and batches broadcast as in `numpy.matmul`, and `c` against that."""
    result = _replay_strided((a, b, c, out), options)
    return _call("strided", (a, b, c, out), options) if result is None else result


def gemm_array(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Matrices of one shape, each at its own address. Without `out`, returns a list."""
    return _call("array", (a, b, c, out), options)


def gemm_grouped(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Problems with sizes and strides of their own. Without `out`, returns a list."""
    return _call("grouped", (a, b, c, out), options)


def gemm_ragged(
    a: Any, b: Any, offsets: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]
) -> Any:
    """Groups packed along one axis, which `offsets` cuts by giving each group's end.

    `(M, k) @ (G, k, n) -> (M, n)`, `(G, m, k) @ (k, N) -> (m, N)` or
    `(m, K) @ (K, n) -> (G, m, n)`. Output past the last offset is C if given, and otherwise zero.
    """
    result = _replay_ragged((a, b, offsets, c, out), options)
    return _call("ragged", (a, b, offsets, c, out), options) if result is None else result


def _call(mode: Mode, arrays: tuple[Any, ...], options: Options) -> Any:
    """`arrays` ends with `out`."""
    call = bind(mode, dict(zip(array_names(mode), arrays, strict=False)), arrays[-1], options)
    log.note(call)
    if not call.problem.is_empty:
        device, settings = call.device, call.settings
        prepared = lookup.prepared_for(
            call.problem, device, machine_of(device), settings.config, settings.max_workspace
        )
        launch(prepared, call.operands, device, call.library, call.stream)
        if mode in _REPLAYS:
            _REPLAYS[mode].remember(arrays, options, call, prepared)
    return call.result
