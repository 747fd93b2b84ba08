"""The keyword options of the four calls."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypedDict, get_args

import numpy as np

from gemmgen.arrays.array import parse_dtype
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import ARGUMENT
from gemmgen.model.spec import Compute, Gate
from gemmgen.tracing.activations import ACTIVATIONS, GATED
from gemmgen.tracing.tracer import Trace, trace

OPTIONS_HELP = """\
alpha: The product's factor: a number, a 0-d array, or an array of the batch's shape. Default 1.
beta: C's factor, likewise. Default 1 with `c`.
bias: In `gemm`, an array that broadcasts against the product. Otherwise `(n,)`,
    `(problems, n)`, or a list of vectors.
activation: "relu", "sigmoid", "silu", "gelu", "gelu_tanh", "swiglu" or "geglu".
gate: Where a gate and its up lie among the columns: "halves" or "interleaved".
epilogue: An elementwise function of the result and the extras, written with NumPy.
extras: The epilogue's further arguments: numbers, arrays, `ROW`, `COLUMN` or `PROBLEM`.
scale_a: A factor for the product: one value, or one for each problem, row or column.
scale_b: Another.
scale_d: Another, applied after the epilogue.
out_dtype: The result's type, or its name.
conj_a: Whether to conjugate `a`.
conj_b: Whether to conjugate `b`.
batch_axis: With -1, `gemm` reads its arrays as `(rows, columns, batch)`. Default 0.
compute: "strict", the default, or "tf32" to let an NVIDIA GPU round float32 factors.
stream: A PyTorch, CuPy or CUDA stream, or a handle, in place of the current one.
config: One of a plan's `candidates()`, or its printed form.
max_workspace: A cap on scratch memory, in bytes. 0 always works.
check: Whether to wait for the GPU, and refuse wrong offsets and tables that lie on it.
"""


class Options(TypedDict, total=False):
    alpha: Any
    beta: Any
    bias: Any
    activation: str | None
    gate: Gate | None
    epilogue: Callable[..., Any] | None
    extras: Sequence[Any] | None
    scale_a: Any
    scale_b: Any
    scale_d: Any
    out_dtype: Any
    conj_a: bool
    conj_b: bool
    batch_axis: int
    compute: Compute
    stream: Any
    config: Config | str | None
    max_workspace: int | None
    check: bool


class Settings(NamedTuple):
    """The options that are not operands, checked."""

    activation: str | None = None
    gate: Gate | None = None
    epilogue: Trace | None = None
    out_dtypes: tuple[DType | None, ...] = (None,)
    conj_a: bool = False
    conj_b: bool = False
    batch_axis: int = 0
    compute: Compute = "strict"
    stream: int | None = None
    config: str | None = None
    max_workspace: int | None = None
    check: bool = False


_DEFAULTS = Settings()


def settings_of(options: Mapping[str, Any]) -> Settings:
    if not options:
        return _DEFAULTS
    for name in options.keys() - Options.__optional_keys__:
        raise ArgumentTypeError(
            f"{name}={options[name]!r} is not an option;"
            f" the options are {', '.join(Options.__annotations__)}"
        )
    activation = _choice(options, "activation", (None, *ACTIVATIONS), str)
    gate = _gate(options, activation)
    epilogue = _traced(options, 2 if gate and not activation else 1)
    out_dtypes = for_each_output("out_dtype", options.get("out_dtype"), epilogue)
    return Settings(
        activation,
        gate,
        epilogue,
        tuple([None if x is None else parse_dtype("out_dtype", x) for x in out_dtypes]),
        _flag(options, "conj_a"),
        _flag(options, "conj_b"),
        _choice(options, "batch_axis", (0, -1), Integral),
        _choice(options, "compute", get_args(Compute), str),
        _stream_handle(options.get("stream")),
        _config_name(options.get("config")),
        _byte_limit(options.get("max_workspace")),
        _flag(options, "check"),
    )


def for_each_output(name: str, given: Any, epilogue: Trace | None) -> tuple[Any, ...]:
    """An option is a tuple where the epilogue returns one."""
    if epilogue is None or not epilogue.returns_tuple:
        return (given,)
    count = len(epilogue.formula.results)
    if given is not None and (not isinstance(given, tuple) or len(given) != count):
        shown = f"tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
        raise ArgumentError(
            f"{name} is a {shown}, but epilogue returns a tuple of {count}; it must be one too"
        )
    return given or (None,) * count


def _gate(options: Mapping[str, Any], activation: str | None) -> Gate | None:
    gate: Gate | None = _choice(options, "gate", (None, *get_args(Gate)), str)
    if activation in GATED:
        return gate or "halves"
    if gate and (activation or options.get("epilogue") is None):
        raise ArgumentError(
            f"gate is {gate!r}, but activation is {activation!r}; a gate needs"
            f" {' or '.join(GATED)}, or no activation and an epilogue of gate and up"
        )
    return gate


def _traced(options: Mapping[str, Any], products: int) -> Trace | None:
    """Traced at every call, since only that shows what the function now does. A plan passes the
    trace that it kept."""
    function, extras = options.get("epilogue"), options.get("extras")
    if extras is not None and not isinstance(extras, tuple | list):
        raise ArgumentTypeError(f"extras is a {type(extras).__name__}; it must be a tuple")
    count = len(extras or ())
    if function is None:
        if count:
            raise ArgumentError(f"extras has {count} entries, but epilogue is None")
        return None
    if isinstance(function, Trace):
        if products + count != function.arguments:
            planned = function.arguments - products
            raise ArgumentError(f"extras has {count} entries, but was planned with {planned}")
        return function
    if not callable(function):
        raise ArgumentTypeError(f"epilogue is {function!r}; it must be a function")
    traced = trace(function, products + count)
    if not any(x.function == ARGUMENT and int(x.text) < products for x in traced.formula.steps):
        raise ArgumentError("epilogue returns nothing that depends on the product")
    return traced


def _choice(options: Mapping[str, Any], name: str, choices: tuple[Any, ...], kind: type) -> Any:
    """The first choice is the default."""
    value = options.get(name, choices[0])
    if not (value is None or isinstance(value, kind)) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
    return value


def _flag(options: Mapping[str, Any], name: str) -> bool:
    value = options.get(name, False)
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def _stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if not isinstance(stream, Integral) or not 0 <= int(stream) < 2**64:
        raise ArgumentTypeError(
            f"stream is {stream!r}; it must be a CUDA or HIP stream, or its handle"
        )
    return int(stream)


def _config_name(config: Any) -> str | None:
    if config is not None and not isinstance(config, Config | str):
        raise ArgumentTypeError(
            f"config is {config!r}; it must be one of a plan's candidates(), or its printed form"
        )
    return None if config is None else str(config)


def _byte_limit(limit: Any) -> int | None:
    if limit is not None and (not isinstance(limit, Integral) or int(limit) < 0):
        raise ArgumentError(f"max_workspace is {limit!r}; it must be a number of bytes")
    return None if limit is None else int(limit)
