"""The four calls, and `einsum` and `quantize`, which are made of one."""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import cleandoc
from textwrap import indent
from typing import Any, Unpack, get_args

from gemmgen import log
from gemmgen.arrays.array import Device
from gemmgen.arrays.libraries import view
from gemmgen.arrays.ones import has_ones, one_like
from gemmgen.arrays.pointers import Pointers
from gemmgen.arrays.quantized import Block, Quantized
from gemmgen.arrays.taken import take as take
from gemmgen.arrays.torch_private import Function, hidden_from_dynamo, traced_instead
from gemmgen.calls import lookup, pairing
from gemmgen.calls.bind import Call, bind
from gemmgen.calls.launch import launch
from gemmgen.calls.list_replays import ListReplays
from gemmgen.calls.machines import machine_of
from gemmgen.calls.options import OPTIONS_HELP, SUBSCRIPTS, Options, Settings
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.quantizing import quantized
from gemmgen.model.problem import Problem
from gemmgen.model.roles import Mode, positional_names
from gemmgen.model.subscripts import Pair, labels_of, lone_labels, pairs_of, sizes_of, terms_of

Matrices = Sequence[Any] | Pointers | Quantized

_RETURNS = """Returns:
    `scale_d * epilogue(activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias))`, rounded
    once, in `out` or else in new memory of `a`'s library. Several outputs come as a tuple."""

_ARRAYS = {mode: (*positional_names(mode), "out") for mode in get_args(Mode)}


def _prepared(settings: Settings, device: Device, problem: Problem) -> Prepared:
    pinned, limit = settings.config, settings.max_workspace
    return lookup.prepared_for(problem, device, machine_of(device), pinned, limit)


def _made(
    mode: Mode, arrays: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[Call, Prepared | None]:
    call = bind(mode, dict(zip(_ARRAYS[mode], arrays, strict=True)), options)
    log.note(call)
    if call.problem.is_empty:
        return call, None
    prepared = _prepared(call.settings, call.device, call.problem)
    launch(prepared, call.operands, call.device, call.library, call.stream)
    return call, prepared


def _resolved(
    mode: Mode, arrays: tuple[Any, ...], options: Mapping[str, Any], device: Device
) -> tuple[Call, Prepared]:
    call = bind(mode, dict(zip(_ARRAYS[mode], arrays, strict=True)), options, dry=True)
    return call, _prepared(call.settings, device, call.problem)


_REPLAYS = {
    mode: ListReplays(names, partial(_made, mode), partial(_resolved, mode), _prepared)
    for mode, names in _ARRAYS.items()
}
_strided, _array, _grouped, _ragged = (
    _REPLAYS[mode].run for mode in ("strided", "array", "grouped", "ragged")
)
lookup.on_new_choices.extend(replays.clear for replays in _REPLAYS.values())


def _compilable(function: Function) -> Function:
    """Returns the function, set up so that torch.compile records its calls on tensors, and runs any
    other call as it is."""
    name, code = function.__name__, function.__code__
    positional = code.co_varnames[: code.co_argcount]

    @hidden_from_dynamo
    def as_it_is(*arrays: Any, **options: Any) -> Any:
        return function(*arrays, **options)

    def stand_in(*arrays: Any, **options: Any) -> Any:
        from gemmgen.torch import plain

        given = plain.recordable(positional, arrays, options)
        return as_it_is(*arrays, **options) if given is None else plain.recorded(name, given)

    traced_instead(function, stand_in)
    return hidden_from_dynamo(function)


_compilable(take)


def _public(function: Function) -> Function:
    """Returns one of the four calls, made compilable and with their common help added."""
    own, example = cleandoc(function.__doc__ or "").partition("\n\nExample:")[::2]
    function.__doc__ = f"{own}\n{indent(OPTIONS_HELP, '    ')}\n{_RETURNS}\n\nExample:{example}"
    return _compilable(function)


@_public
def gemm(a: Any, b: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]) -> Any:
    """Multiply a strided batch of matrices.

    Args:
        a: A NumPy, CuPy or PyTorch array, any object with `__dlpack__`, or a `Quantized`. Ranks
            and batches broadcast as in `numpy.matmul`.
        b: The right factor, on the same device.
        c: An array to add, which broadcasts against the product.
        out: The array to write, which may be `c`, or a `Quantized`.

    Example:
        >>> import numpy as np, gemmgen
        >>> a, b = np.ones((8, 2, 4), np.float32), np.ones((4, 3), np.float32)
        >>> gemmgen.gemm(a, b, alpha=0.5, bias=np.arange(3, dtype=np.float32))[0, 0].tolist()
        [2.0, 3.0, 4.0]
    """
    return _strided((a, b, c, out), options)


@_public
def gemm_array(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Multiply matrices of one shape, each at its own address.

    Args:
        a: A sequence of 2-D arrays or of `Quantized`, or a `Pointers`.
        b: The right factors, likewise.
        c: Matrices to add.
        out: The matrices to write, which may be `c`. `Pointers` need it; the default is a new list.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = [np.full((2, 2), x, np.float32) for x in (1, 2)]
        >>> [float(x[0, 0]) for x in gemmgen.gemm_array(a, a)]
        [2.0, 8.0]
    """
    return _array((a, b, c, out), options)


@_public
def gemm_grouped(
    a: Matrices,
    b: Matrices,
    c: Matrices | None = None,
    *,
    out: Matrices | tuple[Matrices | None, ...] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Multiply matrices that have sizes and strides of their own.

    Args:
        a: A sequence of 2-D arrays or of `Quantized`, or a `Pointers`.
        b: The right factors, likewise.
        c: Matrices to add.
        out: The matrices to write, which may be `c`. `Pointers` need it; the default is a new list.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = [np.ones((size, size), np.float32) for size in (2, 5)]
        >>> [float(x[0, 0]) for x in gemmgen.gemm_grouped(a, a)]
        [2.0, 5.0]
    """
    return _grouped((a, b, c, out), options)


@_public
def gemm_ragged(
    a: Any, b: Any, offsets: Any, c: Any = None, *, out: Any = None, **options: Unpack[Options]
) -> Any:
    """Multiply groups that are packed along one axis, as a mixture of experts does.

    Args:
        a: `(M, k)`, `(G, m, k)` or `(m, K)`, where M, N or K is the axis that offsets cut.
        b: For those, `(G, k, n)`, `(k, N)` or `(K, n)`. They give `(M, n)`, `(m, N)`, `(G, m, n)`.
        offsets: Each group's end, as int32 or int64 on the operands' device. Wrong ones are
            refused on the CPU, and clamped on a GPU.
        c: An array to add. Output past the last offset is C if given, and otherwise zero.
        out: The array to write, which may be `c`, or a `Quantized`.

    Example:
        >>> import numpy as np, gemmgen
        >>> tokens = np.ones((4, 2), np.float32)
        >>> experts = np.stack([np.full((2, 3), x, np.float32) for x in (1, 5)])
        >>> gemmgen.gemm_ragged(tokens, experts, np.cumsum([1, 3]))[:, 0].tolist()
        [2.0, 10.0, 10.0, 10.0]
    """
    return _ragged((a, b, offsets, c, out), options)


def _as_a_product(a: Any, b: Any, options: dict[str, Any]) -> Any:
    return _strided((a, b, options.pop("c", None), options.pop("out", None)), options)


def _pair(a: Any, b: Any, options: dict[str, Any]) -> Any:
    if (lone := lone_labels(options[SUBSCRIPTS])) and has_ones(a) and has_ones(b):
        options[SUBSCRIPTS] = str(labels_of(options[SUBSCRIPTS], (a.ndim, b.ndim)))
        sizes_of(options[SUBSCRIPTS], (a.shape, b.shape))
        a, b, options = pairing.summed_alone(_as_a_product, one_like, (a, b), options, lone)
    may_turn = pairing.may_need_columns(options)
    if turned := may_turn and pairing.with_columns_last(options[SUBSCRIPTS]):
        a, b, options = b, a, pairing.turned(options, turned)
    return _as_a_product(a, b, options)


def einsum(subscripts: str, *operands: Any, out: Any = None, **options: Any) -> Any:
    """Contract two arrays or more, as `numpy.einsum` does.

    Two take one kernel and no copy, whatever their strides. More are taken in pairs, in a cheap
    order, and each pair's result is rounded to their type.

    Args:
        subscripts: A letter for each axis, as in "bij,bjk->bik", with NumPy's ellipses,
            broadcasting, diagonals and implicit output.
        operands: Arrays as for `gemm`, of one type, or real and complex of one precision.
        out: The array to write. The default is a new row-major one.
        options: `c`, and those of `gemm` but `counts`, `segments` and `batch_axis`. They act on the
            final result, whose last two axes are its rows and columns, and the rest its batch.

    Example:
        >>> import numpy as np, gemmgen
        >>> slopes, fields = np.diag([1.0, 2.0]), np.ones((1000, 2, 2, 2))
        >>> gemmgen.einsum("jl,eilk->eijk", slopes, fields)[0, 0].tolist()
        [[1.0, 1.0], [2.0, 2.0]]
    """
    is_a_pair = len(operands) == 2 and type(subscripts) is str
    if is_a_pair and not (options or lone_labels(subscripts)):
        return _strided((*operands, None, out), {SUBSCRIPTS: subscripts})
    terms_of(subscripts)
    pairing.check_count(len(operands), options)
    pairs: Sequence[Pair] = [Pair(0, 1, subscripts)]
    if len(operands) > 2:
        shapes = [view(f"operand {i}", x).layout.shape for i, x in enumerate(operands)]
        pairs = pairs_of(subscripts, tuple(shapes))
    return pairing.in_pairs(_pair, pairs, operands, {**options, "out": out})


@hidden_from_dynamo
def _einsum_as_it_is(*arguments: Any, **options: Any) -> Any:
    return einsum(*arguments, **options)


def _einsum_stand_in(subscripts: str, *operands: Any, **options: Any) -> Any:
    from gemmgen.torch import contractions

    if contractions.is_recordable(operands):
        return contractions.contracted(gemm, subscripts, operands, options)
    return _einsum_as_it_is(subscripts, *operands, **options)


traced_instead(hidden_from_dynamo(einsum), _einsum_stand_in)


@_compilable
def quantize(
    x: Any, block: Block, dtype: Any = "float8_e4m3fn", *, power_of_two: bool = False
) -> Quantized:
    """Round an array to 8-bit codes, with the float32 scale `max(amax, 1e-4) / largest` for each
    block.

    Blocks of `(1, 32)` and `(1, 128)` take one launch, unless scales are to be powers of two.

    Args:
        x: A matrix or a stack of floats, or a `take` of one.
        block: `(r, c)`, as for `Quantized`.
        dtype: The codes' type, or its name: fp8 or int8.
        power_of_two: Whether to round each scale up to one.

    Returns:
        A `Quantized` whose `values` and `scales` are new arrays of `x`'s library.

    Example:
        >>> import numpy as np, gemmgen
        >>> rows = gemmgen.quantize(np.array([[254, -100], [127, 3]], np.float32), (1, 32), "int8")
        >>> rows.values.tolist(), rows.scales.tolist()
        ([[127, -50], [127, 3]], [[2.0], [1.0]])
    """
    return quantized(_strided, x, block, dtype, power_of_two)
