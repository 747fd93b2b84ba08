"""The keyword options of the four calls."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict

import numpy as np

from gemmgen.arrays.array import CPU, Array, parse_dtype
from gemmgen.arrays.libraries import is_array, view
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError

ACTIVATIONS = ("relu",)


class Options(TypedDict, total=False):
    """docs/using.md gives the meaning of each."""

    alpha: Any
    beta: Any
    bias: Any
    activation: str | None
    out_dtype: Any
    stream: Any
    config: Config | str | None
    max_workspace: int | None


class Settings(NamedTuple):
    """The options that are not operands, checked."""

    activation: str | None
    out_dtype: DType | None
    stream: int | None
    config: str | None
    max_workspace: int | None


_DEFAULTS = Settings(None, None, None, None, None)


def settings_of(options: Mapping[str, Any]) -> Settings:
    if not options:
        return _DEFAULTS
    for name in options.keys() - Options.__optional_keys__:
        raise ArgumentTypeError(
            f"{name}={options[name]!r} is not an option;"
            f" the options are {', '.join(Options.__annotations__)}"
        )
    activation, out_dtype = options.get("activation"), options.get("out_dtype")
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ArgumentError(
            f"activation is {activation!r}; it must be {', '.join(ACTIVATIONS)} or None"
        )
    return Settings(
        activation,
        None if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        _stream_handle(options.get("stream")),
        _config_name(options.get("config")),
        _byte_limit(options.get("max_workspace")),
    )


def scalar(name: str, value: Any) -> float | Array:
    """A number, or an array for the kernel to read. A 0-d array on the host is a number."""
    if isinstance(value, float | Real):
        try:
            return float(value)
        except OverflowError:
            raise ArgumentError(f"{name} is {value}, which no float can hold") from None
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if not is_array(value):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a real number or an array")
    array = view(name, value)
    return float(array.owner) if array.device == CPU and not array.layout.shape else array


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
