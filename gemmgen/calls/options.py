"""The keyword options of the four calls."""

from collections.abc import Mapping
from numbers import Complex, Integral, Real
from typing import Any, NamedTuple, TypedDict, get_args

import numpy as np

from gemmgen.arrays.array import CPU, Array, parse_dtype
from gemmgen.arrays.libraries import is_array, view
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.spec import Compute

ACTIVATIONS = ("relu",)


class Options(TypedDict, total=False):
    """docs/using.md gives the meaning of each."""

    alpha: Any
    beta: Any
    bias: Any
    activation: str | None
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
    out_dtype: DType | None = None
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
    out_dtype = options.get("out_dtype")
    return Settings(
        _choice(options, "activation", (None, *ACTIVATIONS), str),
        None if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        _flag(options, "conj_a"),
        _flag(options, "conj_b"),
        _choice(options, "batch_axis", (0, -1), Integral),
        _choice(options, "compute", get_args(Compute), str),
        _stream_handle(options.get("stream")),
        _config_name(options.get("config")),
        _byte_limit(options.get("max_workspace")),
        _flag(options, "check"),
    )


def scalar(name: str, value: Any, product: DType) -> complex | Array:
    """A number, or an array for the kernel to read. A 0-d array on the host is a number."""
    if not isinstance(value, float | Complex):
        value = np.asarray(value) if isinstance(value, np.generic) else value
        if not is_array(value):
            raise ArgumentTypeError(f"{name} is {value!r}; it must be a number or an array")
        array = view(name, value)
        if array.device != CPU or array.layout.shape:
            return array
        value = complex(value) if array.layout.dtype.parts > 1 else float(value)
    if product.parts == 1 and not isinstance(value, float | Real):
        raise ArgumentTypeError(f"{name} is {value!r}; where a has type {product}, it must be real")
    try:
        return complex(value)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which no float can hold") from None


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
        raise ArgumentTypeError(f"stream is {stream!r}; it must be a CUDA stream or its handle")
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
