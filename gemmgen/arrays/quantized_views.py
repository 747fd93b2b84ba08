"""Reads the parts of a Quantized as operands: arrays, or tables where it is listed."""

from dataclasses import replace

from gemmgen.arrays.array import Array
from gemmgen.arrays.libraries import view
from gemmgen.arrays.pointers import table_of
from gemmgen.arrays.quantized import Quantized, check_blocks, check_type
from gemmgen.arrays.table import Table
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import WHOLE


def part_view(name: str, quantized: Quantized, part: str) -> Array:
    """A Quantized's "values", "scales" or "zeros", as an Array of the whole's shape in elements."""
    array = view(name, getattr(quantized, part))
    stored, dtype = array.layout.shape, _type_of(name, quantized, part, array.layout.dtype)
    values = stored if part == "values" else view(name, quantized.values).layout.shape
    if len(values) < 2:
        raise ArgumentError(f"{name} has shape {values}; a Quantized is a matrix, or a stack")
    rows, columns = _block_of(quantized, "values") or (1, 1)
    shape = *values[:-2], values[-2] * rows, values[-1] * columns
    if part != "values":
        check_blocks(name, stored, shape, quantized.block)
    block = _block_of(quantized, part)
    block = block and (1,) * (len(shape) - 2) + block
    return array._replace(layout=array.layout._replace(dtype=dtype, shape=shape, block=block))


def part_table(name: str, quantized: Quantized, part: str) -> Table:
    """A part as a Table, where the parts are lists or Pointers. Its sizes count stored elements."""
    table = table_of(name, getattr(quantized, part))
    dtype = _type_of(name, quantized, part, table.dtype)
    return replace(table, dtype=dtype, block=_block_of(quantized, part))


def _type_of(name: str, quantized: Quantized, part: str, stored: DType) -> DType:
    """A part's element type, checked again since its array may have changed."""
    check_type(name, part, stored, quantized.element)
    if part == "values":
        return quantized.element or stored
    return DType.E8M0 if (part, stored) == ("scales", DType.UINT8) else stored


def _block_of(quantized: Quantized, part: str) -> tuple[int, ...]:
    """The positions that share one of its stored elements."""
    if part != "values":
        return tuple([x or WHOLE for x in quantized.block])
    if quantized.element not in NIBBLES:
        return ()
    return (1, 2) if quantized.packed_axis == -1 else (2, 1)
