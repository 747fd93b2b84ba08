"""The four plain calls and `quantize` as operators, which Dynamo records in their place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmgen import api
from gemmgen.arrays.quantized import Quantized, blocks_shape, checked_block
from gemmgen.arrays.taken import Taken, check_whole_rows
from gemmgen.arrays.torch_library import lost_gradient
from gemmgen.calls.options import stream_handle
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import Index
from gemmgen.torch import options as reading
from gemmgen.torch.destinations import around_views, keeps_elements, moved_to, with_outputs
from gemmgen.torch.epilogues import text_of, trace_from
from gemmgen.torch.packing import NUMBERS, mapped, packed, tensors_in, unpacked
from gemmgen.torch.product import Product
from gemmgen.torch.registry import define

_LISTED = ("gemm_array", "gemm_grouped")
_OPTIONAL = ("c", "dtype")
_READ = ("epilogue", "out_dtype", "dtype", "config", "stream")
_NOT_FOR_SHAPES = ("batch_axis", "counts", "stream")
_OWN_FIELDS = ("offsets", "bias", "activation", "gate", "alpha")
_LISTS = "Tensor[] tensors, SymInt[] integers, float[] reals, str form"
_PACKED = f"str call, {_LISTS}"
_WRITING = f"{_PACKED}, Tensor[] before, Tensor(a!)[] out"


def recordable(
    positional: tuple[str, ...], arrays: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any] | None:
    """A call's arguments by name, or None if the graph must break for it."""
    given = {**dict(zip(positional, arrays, strict=False)), **options}
    if not is_dynamo_compiling() or len(given) < len(arrays) + len(options):
        return None
    if not all(name in given for name in positional if name not in _OPTIONAL):
        return None
    if given.get("stream") is not None and given.get("out") is not None:
        return None  # That stream would not wait for a copy that compiled code makes to `out`.
    can_pack = all(_can_pack(x) for name, x in given.items() if name not in _READ)
    return given if can_pack and len(tensors_in(given[positional[0]])) else None


def _can_pack(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_can_pack(x) for x in value)
    if isinstance(value, Taken):
        return _can_pack((value.source, value.index))
    if isinstance(value, Quantized):
        return _can_pack(value.parts)
    return value is None or isinstance(value, (Tensor, str, Index, *NUMBERS))


def recorded(call: str, given: dict[str, Any]) -> Any:
    """Makes a plain call through operators. Dynamo traces this.

    An operator may return new tensors or write to given ones, not both.
    """
    if call == "take":
        return _taken(given["x"], given["index"])
    for name, value in given.items() if torch.is_grad_enabled() else ():
        if name not in _READ and any(x.requires_grad for x in tensors_in(value)):
            raise lost_gradient(name)
    if call == "quantize":
        return _quantized(**given)
    out, outputs = given.pop("out", None), _read_options(given)
    results = [*reading.for_each("out", out, outputs)] if outputs else [out]
    missing = [i for i, x in enumerate(results) if x is None]
    if given.get("counts") is not None and 0 < len(missing) < len(results):
        reading.constant("counts", _check_counted, given["epilogue"], tuple(missing))
    if len(missing):
        made = _new(call, *packed(given), len(missing) == len(results))
        for i, result in enumerate(results):
            is_a_list = call in _LISTED and reading.constant("out", _is_each, given["epilogue"], i)
            ends = given.get("segments")
            count = len(given["a"] if ends is None else ends) if is_a_list else 1
            if result is None:
                results[i] = [*made[:count]] if is_a_list else made[0]
            made = made[count:]
    out = tuple(results) if outputs else results[0]
    if len(missing) < len(results):
        written: list[Tensor] = []
        given["out"] = moved_to(written, out)
        before = written if keeps_elements(out, given.get("counts")) else []
        _write(call, *packed(given), before, written)
    return out


def _read_options(given: dict[str, Any]) -> int:
    """Puts options that are objects in forms that can be packed. Returns a Product's `outputs`."""
    epilogue, outputs = given.setdefault("epilogue", None), 0
    if epilogue is not None:
        sums = reading.sums_taken(given.get("activation"), given.get("gate"))
        given["epilogue"] = text_of(epilogue, sums + len(given.get("extras") or ()))
        outputs = reading.constant("epilogue", reading.outputs_of, given["epilogue"])
    if outputs:
        types = reading.for_each("out_dtype", given.get("out_dtype"), outputs)
        given["out_dtype"] = tuple([reading.dtype_of(x) for x in types])
    else:
        given["out_dtype"] = reading.dtype_of(given.get("out_dtype"))
    if given.get("config") is not None:
        given["config"] = reading.config_text(given["config"])
    if given.get("stream") is not None and not isinstance(given["stream"], int):
        given["stream"] = reading.constant("stream", stream_handle, given["stream"])
    return outputs


def _is_each(epilogue: str | None, output: int) -> bool:
    """Whether each problem has an output of its own."""
    reduction = epilogue and trace_from(epilogue).formula.reduction(output)
    return not reduction or reduction.axis != "mn"


def _check_counted(epilogue: str, missing: tuple[int, ...]) -> bool:
    """Refuses a call with `counts` that lacks an output whose other rows would stay unwritten.

    The call itself cannot, since it would take the outputs that are made here for the caller's.
    """
    reductions = [trace_from(epilogue).formula.reduction(i) for i in missing]
    if any(x is None or "m" not in x.axis for x in reductions):
        raise ArgumentError("counts needs out, since it leaves the other rows as they are")
    return True


def _taken(x: Any, index: Any) -> Taken:
    is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if isinstance(x, Quantized) and len(x.shape) == 2:
        check_whole_rows(x)
    if not (isinstance(x, (Tensor, Quantized)) and len(x.shape) and is_index and index.dim() == 1):
        raise ArgumentTypeError("take needs a tensor with rows, and a 1-D int32 or int64 index")
    return Taken(x, index, 0)


def _quantized(x: Any, block: Any, dtype: Any = "float8_e4m3fn", **options: Any) -> Quantized:
    block = checked_block(block)
    given = {"x": x, "block": block, "dtype": reading.dtype_of(dtype, "dtype"), **options}
    values, scales = _quantize(*packed(given))
    return Quantized(values, scales, block)


def _quantized_parts(*arguments: Any) -> tuple[Tensor, Tensor]:
    return api.quantize(**unpacked(*arguments)).parts[:2]


def _unset_parts(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = unpacked(*arguments)
    like, shape = tensors_in(given["x"])[0], tuple(given["x"].shape)
    if len(shape) < 2:
        raise ArgumentError(f"x has shape {shape}; it must be a matrix, or a stack")
    scales = like.new_empty(blocks_shape(shape, given["block"]), dtype=torch.float32)
    return like.new_empty(shape, dtype=given["dtype"]), scales


def _run(call: str, given: dict[str, Any]) -> Any:
    if given.get("epilogue") is not None:
        given["epilogue"] = trace_from(given["epilogue"])
    like = tensors_in(given["a"])[0]
    if given.get("stream") is None or not like.is_cuda:
        return getattr(api, call)(**given)
    with _in_order_with(stream_handle(given.pop("stream")), like.device):
        return getattr(api, call)(**given)


@contextmanager
def _in_order_with(handle: int | None, device: torch.device) -> Iterator[None]:
    """Orders work on the current stream as if it ran on the one with that `handle`.

    Compiled code frees and reuses memory in the current stream's order, so work stays there.
    """
    current = torch.cuda.current_stream(device)
    if handle == current.cuda_stream:
        yield
        return
    other = (
        torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    )
    current.wait_stream(other)
    yield
    other.wait_stream(current)


def _made(call: str, *arguments: Any) -> list[Tensor]:
    *lists, is_computed = arguments
    return tensors_in(_run(call, unpacked(*lists))) if is_computed else _unset(call, *arguments)


def _unset(call: str, *arguments: Any) -> list[Tensor]:
    """Every output, in order. What is wrong with the call is left for it to raise as it runs."""
    given = unpacked(*arguments[:-1])
    a, b, is_last = given.pop("a"), given.pop("b"), given.get("batch_axis")
    if call in _LISTED:
        if (ends := given.pop("segments", None)) is not None:
            a, b = _like_the_segments(a, b, given.get("c"), len(ends))
        tuples = ("extras", "scale_d") if type(given["out_dtype"]) is tuple else ("extras",)
        given = {
            name: (*map(_one_value, x or ()),) or None if name in tuples else _one_value(x)
            for name, x in given.items()
        }
        each = [
            _results(mapped(lambda part: part[None], x), y, given)
            for x, y in zip(a, b, strict=False)
        ]
        return [
            x.new_empty(x.shape[1:])
            for i, output in enumerate(zip(*each, strict=True))
            for x in (output if _is_each(given["epilogue"], i) else output[:1])
        ]
    if not is_last:
        return _results(a, b, given)
    batch_first = _results(reading.last_axis_first(a), reading.last_axis_first(b), given)
    return [x.new_empty((*x.shape[1:], *x.shape[:1])) for x in batch_first]


def _like_the_segments(a: Any, b: Any, c: Any, count: int) -> tuple[list[Any], list[Any]]:
    """Factors whose products have the segments' shapes. Their ends are not known yet."""
    if c is not None:
        left, right = (tensors_in(x[0])[0] for x in (a, b))
        return [left.new_empty(x.shape[0], 1) for x in c], [
            right.new_empty(1, x.shape[1]) for x in c
        ]
    if any(x.shape[0] != a[0].shape[0] for x in a) or any(x.shape[1] != b[0].shape[1] for x in b):
        raise ArgumentError("out is None, but the products differ in shape; give out or c")
    return [a[0]] * count, [b[0]] * count


def _results(a: Any, b: Any, given: dict[str, Any]) -> list[Tensor]:
    more = {name: x for name, x in given.items() if name not in _NOT_FOR_SHAPES and x is not None}
    own = {name: more.pop(name) for name in _OWN_FIELDS if name in more}
    if not isinstance(given["out_dtype"], tuple):
        own["out_dtype"] = more.pop("out_dtype", None)
    return Product(a, b, None, more=more)._replace(**own).unset_results()


def _one_value(operand: Any) -> Any:
    """A stand-in that fits any one problem. Only its type counts, for that of a reduction."""
    tensors = [x for x in tensors_in(operand) if x.dim()]
    return tensors[0].new_empty(1) if tensors else operand


def _written(call: str, *arguments: Any) -> None:
    *lists, before, outputs = arguments
    _run(call, with_outputs(unpacked(*lists), before, outputs))


_new = define(f"_plain({_PACKED}, bool is_computed) -> Tensor[]", _made, _unset)
_write_wholes = define(f"_plain_into({_WRITING}) -> ()", _written, lambda *x: None)
_write = define(f"_plain_out({_WRITING}) -> ()", partial(around_views, _write_wholes), None)
_quantize = define(f"_quantize({_LISTS}) -> (Tensor, Tensor)", _quantized_parts, _unset_parts)
