"""The keyword options of the four calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from numbers import Integral
from typing import Any, TypedDict, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gemmgen.model.config import Config
from gemmgen.model.configuration import Configuration, current
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import ARGUMENT, Formula, Index
from gemmgen.model.roles import numbered
from gemmgen.model.spec import Compute, Gate
from gemmgen.tracing.activations import ACTIVATIONS, GATED
from gemmgen.tracing.tracer import Trace, trace

OPTIONS_HELP = """\
alpha: The product's factor: a number, a 0-d array, or an array of the batch's shape. Default 1.
beta: C's factor, likewise. Default 1 with `c`.
bias: In `gemm`, an array that broadcasts against the product. Otherwise `(n,)`,
    `(problems, n)`, or a list of vectors.
counts: In `gemm` with `out`, how many rows of each problem to compute: an int32 or int64 array.
segments: The ends of the runs of products to add up, as an int32 or int64 array. All but the
    factors then have an entry for each run. Not in `gemm_ragged`.
activation: "relu", "sigmoid", "silu", "gelu", "gelu_tanh", "swiglu" or "geglu".
gate: Where a gate and its up lie among the columns: "halves" or "interleaved".
epilogue: An elementwise function of the result and the extras, written with NumPy. A value
    that it returns may end in `.sum` or `.max`, of axis -1 or -2, or of all.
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
check: Whether to wait for the GPU, and refuse wrong offsets, indices and tables on it.
"""


SUBSCRIPTS = "_subscripts"
"""The option with which `einsum` hands a pair of operands to `gemm`."""


class Options(TypedDict, total=False):
    alpha: Any
    beta: Any
    bias: Any
    counts: Any
    segments: Any
    activation: str | None
    gate: Gate | None
    epilogue: Callable[..., Any] | Trace | None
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


class Settings(Struct, frozen=True, cache_hash=True):
    """The options that a plan fixes, checked. Operands, `stream` and `check` are not among them.

    `extras` names the operands and indices that the `epilogue` takes after the product. `max_sms`
    and `batch_invariant` are those that `configure` had set. In a contraction, products are added
    up along the factors' last `summed_axes` batch axes.
    """

    activation: str | None = None
    gate: Gate | None = None
    epilogue: Formula | None = None
    extras: tuple[str, ...] = ()
    returns_tuple: bool = False
    conj_a: bool = False
    conj_b: bool = False
    batch_axis: int = 0
    compute: Compute = "strict"
    config: str | None = None
    max_workspace: int | None = None
    max_sms: int = 0
    batch_invariant: bool = False
    summed_axes: int = 0

    @property
    def products(self) -> int:
        """How many values of the product the epilogue takes: both gate and up, or one."""
        return 2 if self.gate and not self.activation else 1

    @property
    def outputs(self) -> int:
        return len(self.epilogue.results) if self.epilogue else 1

    @property
    def reduced(self) -> dict[str, str]:
        """The axes that are dropped, by output."""
        each = enumerate(self.epilogue.reductions if self.epilogue else ())
        return {numbered("d", i): x.axis for i, x in each if x}

    def conjugates(self, operand: str) -> bool:
        return bool(getattr(self, f"conj_{operand}", False))

    def for_each_output(self, name: str, given: Any) -> tuple[Any, ...]:
        """The values of an option that is a tuple where the epilogue returns one."""
        if not self.returns_tuple:
            return (given,)
        if given is not None and (not isinstance(given, tuple) or len(given) != self.outputs):
            shown = f"tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
            raise ArgumentError(
                f"{name} is a {shown}, but epilogue returns a tuple of {self.outputs};"
                " it must be one too"
            )
        return given or (None,) * self.outputs


@cache
def _defaults(configured: Configuration) -> Settings:
    return Settings(max_sms=configured.max_sms, batch_invariant=configured.batch_invariant)


def settings_of(options: Mapping[str, Any], kept: Settings | None = None) -> Settings:
    """Checks the options. A setting that they leave out stays as it is in `kept`."""
    kept = kept or _defaults(current())
    if not options:
        return kept
    for name in options.keys() - Options.__optional_keys__ - {SUBSCRIPTS}:
        raise ArgumentTypeError(
            f"{name}={options[name]!r} is not an option;"
            f" the options are {', '.join(Options.__annotations__)}"
        )
    given = {name: _READERS[name](name, x) for name, x in options.items() if name in _READERS}
    settings, function = replace(kept, **given), options.get("epilogue", kept.epilogue)
    settings = replace(settings, gate=gate_of(settings.gate, settings.activation, function))
    count = len(settings.extras)
    if function is None:
        if count:
            raise ArgumentError(f"extras has {count} entries, but epilogue is None")
        return replace(settings, epilogue=None, returns_tuple=False)
    if "epilogue" in options:
        return _with_traced(settings, function)
    if count != len(kept.extras):
        raise ArgumentError(f"extras has {count} entries, but was planned with {len(kept.extras)}")
    return settings


def gate_of(gate: Gate | None, activation: str | None, epilogue: object) -> Gate | None:
    """A call's gate, checked. A gated activation has a default, and others need an epilogue."""
    if activation in GATED:
        return gate or "halves"
    if gate and (activation or epilogue is None):
        raise ArgumentError(
            f"gate is {gate!r}, but activation is {activation!r}; a gate needs"
            f" {' or '.join(GATED)}, or no activation and an epilogue of gate and up"
        )
    return gate


def _with_traced(settings: Settings, function: Any) -> Settings:
    """The settings with the epilogue's Formula.

    A function is traced at every call, since only that shows what it now does. The PyTorch
    operators' own never change, so those pass their traces.
    """
    products = settings.products
    if callable(function):
        function = trace(function, products + len(settings.extras))
    elif not isinstance(function, Trace):
        raise ArgumentTypeError(f"epilogue is {function!r}; it must be a function")
    formula, returns_tuple = function
    if not any(x.function == ARGUMENT and int(x.text) < products for x in formula.steps):
        raise ArgumentError("epilogue returns nothing that depends on the product")
    return replace(settings, epilogue=formula, returns_tuple=returns_tuple)


def _extra_names(name: str, extras: Any) -> tuple[str, ...]:
    if extras is not None and not isinstance(extras, tuple | list):
        raise ArgumentTypeError(f"{name} is a {type(extras).__name__}; it must be a tuple")
    each = enumerate(extras or ())
    return tuple([x.name if isinstance(x, Index) else numbered("extra", i) for i, x in each])


def _choice(kind: type, choices: tuple[Any, ...], name: str, value: Any) -> Any:
    if not (value is None or isinstance(value, kind)) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def stream_handle(stream: Any) -> int | None:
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


def _config_name(name: str, config: Any) -> str | None:
    if config is not None and not isinstance(config, Config | str):
        raise ArgumentTypeError(
            f"{name} is {config!r}; it must be one of a plan's candidates(), or its printed form"
        )
    return None if config is None else str(config)


def _byte_limit(name: str, limit: Any) -> int | None:
    if limit is not None and (not isinstance(limit, Integral) or int(limit) < 0):
        raise ArgumentError(f"{name} is {limit!r}; it must be a number of bytes")
    return None if limit is None else int(limit)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "activation": partial(_choice, str, (None, *ACTIVATIONS)),
    "gate": partial(_choice, str, (None, *get_args(Gate))),
    "extras": _extra_names,
    "conj_a": flag,
    "conj_b": flag,
    "batch_axis": partial(_choice, Integral, (0, -1)),
    "compute": partial(_choice, str, get_args(Compute)),
    "config": _config_name,
    "max_workspace": _byte_limit,
}
